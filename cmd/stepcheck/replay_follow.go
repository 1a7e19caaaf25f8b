package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"time"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/cmd/internal/suite"
	"stepcheck/parse"
	"stepcheck/report/replay"
)

// follow replays a growing log, or every log in a folder, until ctx ends.
func (j *replayJob) follow(ctx context.Context, run suite.Run) ([]*replay.Summary, error) {
	j.monitor = &monitor{}
	if j.Prometheus != "" {
		server, err := j.monitor.Serve(j.Prometheus)
		if err != nil {
			return nil, err
		}
		defer server.Close()
		fmt.Fprintf(j.env.Stderr, "Metrics are at http://%s/metrics\n", server.Addr)
	}
	fmt.Fprintf(j.env.Stderr, "Following %s. Ctrl-C ends it and gives the report.\n", cli.SafeLines(run.Name))
	defer showStatus(j.env, j.monitor)()
	if input.IsFolder(run.Log[0]) {
		return j.followFolder(ctx, run)
	}
	summary, err := j.replay(ctx, run, "")
	return []*replay.Summary{summary}, err
}

const (
	scanEvery   = time.Second
	missesToEnd = 30 // a rotation may leave no file for a moment
)

// A followedLog is one of a folder's logs.
type followedLog struct {
	stop    context.CancelFunc
	missed  int           // scans in a row that did not find it
	done    chan struct{} // closed once the rest is set
	summary *replay.Summary
	err     error
}

// followFolder follows each log from when it appears until its last file is deleted. One that
// cannot be replayed is a warning, so long as another can.
func (j *replayJob) followFolder(ctx context.Context, run suite.Run) ([]*replay.Summary, error) {
	logs := map[string]*followedLog{}
	var scanErr error
	for last := false; !last; {
		last = ctx.Err() != nil
		var found map[string][]string
		found, scanErr = parse.LogsIn(run.Log[0])
		for name, parts := range found {
			if logs[name] == nil || logs[name].lost() {
				run.Name = name
				logs[name] = j.startFollowing(ctx, run, parts[0])
			}
			logs[name].missed = -1
		}
		for _, l := range logs {
			l.missed++
			if l.missed == missesToEnd && j.folder == nil { // a log's report can be written only once
				l.stop()
				<-l.done
			}
		}
		if scanErr != nil || len(logs) > 0 && lo.EveryBy(lo.Values(logs), (*followedLog).refused) {
			break
		}
		select {
		case <-ctx.Done():
		case <-time.After(scanEvery):
		}
	}
	runs := endFollowing(logs)
	if len(runs) == 0 {
		return nil, errors.Join(scanErr, fmt.Errorf("no log in %s could be replayed", run.Log[0]))
	}
	return runs, scanErr
}

func (j *replayJob) startFollowing(ctx context.Context, run suite.Run, path string) *followedLog {
	l := &followedLog{done: make(chan struct{})}
	ctx, l.stop = context.WithCancel(ctx)
	run.Log = suite.Paths{path}
	go func() {
		defer close(l.done)
		l.summary, l.err = j.replay(ctx, run, run.Name)
		if l.err != nil && !harmless(l.err) {
			j.env.Warnf("%s is not followed: %v", run.Name, l.err)
		}
	}()
	return l
}

func (l *followedLog) ended() bool {
	select {
	case <-l.done:
		return true
	default:
		return false
	}
}

// lost reports whether the log has ended for want of a file: its oldest part may go at any
// time, and all of them may go before a server starts again under that name.
func (l *followedLog) lost() bool {
	return l.ended() && (l.missed >= missesToEnd || errors.Is(l.err, fs.ErrNotExist))
}

func (l *followedLog) refused() bool { return l.ended() && l.err != nil && !harmless(l.err) }

func harmless(err error) bool {
	return errors.Is(err, parse.ErrNoSteps) || errors.Is(err, fs.ErrNotExist)
}

// endFollowing returns the summaries, in the order of their names.
func endFollowing(logs map[string]*followedLog) (runs []*replay.Summary) {
	for _, name := range slices.Sorted(maps.Keys(logs)) {
		l := logs[name]
		l.stop()
		<-l.done
		if l.err == nil {
			l.summary.Name, runs = name, append(runs, l.summary)
		}
	}
	return runs
}
