package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/cmd/internal/suite"
	"stepcheck/parse"
	"stepcheck/report"
	"stepcheck/report/replay"
)

// follow replays a growing log, or every log in a folder, until ctx ends.
func (j *replayJob) follow(ctx context.Context, run suite.Run) ([]*replay.Summary, error) {
	j.monitor = &monitor{logs: map[string]*watchedLog{}}
	if j.Prometheus != "" {
		registry := prometheus.NewRegistry()
		registry.MustRegister(j.monitor)
		server, err := cli.ServeMetrics(j.Prometheus, registry)
		if err != nil {
			return nil, err
		}
		defer server.Close()
		j.env.Sayf("Metrics are at http://%s/metrics", server.Addr)
	}
	j.env.Sayf("Following %s. Ctrl-C ends it and gives the report.", run.Name)
	ctx, stop := context.WithCancel(ctx)
	var shower sync.WaitGroup
	shower.Go(func() { j.monitor.Show(ctx, j.env) })
	defer shower.Wait()
	defer stop()
	if input.IsFolder(run.Log[0]) {
		return j.followFolder(ctx, run)
	}
	summary, err := j.replay(ctx, run, j.output.creator(""))
	return []*replay.Summary{summary}, err
}

const (
	scanEvery   = time.Second
	missesToEnd = 30  // a rotation may leave no file for a moment
	quietToRest = 600 // scans without growth, after which a log is let go
)

// A folderLog is one of a folder's logs. It is followed only while it grows. One at rest keeps just its
// last figures, and is read again from its start if it grows again.
type folderLog struct {
	suite.Run
	size, read    int64 // its bytes at the last scan, and when it was last read; -1 before that
	quiet, missed int   // scans in a row in which it did not grow, or was not there

	stop    context.CancelFunc // nil unless it is followed
	done    chan struct{}      // closed once the rest is set
	summary *replay.Summary
	err     error
}

// followFolder watches each log from when it appears until its last file is deleted. One that
// cannot be replayed is a warning, so long as another can.
func (j *replayJob) followFolder(ctx context.Context, run suite.Run) (runs []*replay.Summary, err error) {
	logs := map[string]*folderLog{}
	for last := false; !last && err == nil; {
		last = ctx.Err() != nil
		next := time.Now().Add(scanEvery)
		err = j.scan(ctx, run, logs)
		for _, l := range logs { // one at a time, so that many take no more memory than one
			if l.stop == nil && l.read != l.size && l.quiet > 0 && time.Now().Before(next) && !last {
				j.start(ctx, l, nil)
				l.rest()
			}
		}
		if len(logs) > 0 && lo.EveryBy(lo.Values(logs), (*folderLog).refused) {
			break
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Until(next)):
		}
	}
	for _, name := range slices.Sorted(maps.Keys(logs)) {
		l := logs[name]
		if l.stop == nil && !l.refused() && (l.read != l.size || j.output.dir != nil) {
			j.start(ctx, l, j.output.creator(name))
		}
		l.rest()
		if l.err == nil {
			runs = append(runs, l.summary)
		}
	}
	if len(runs) == 0 {
		return nil, errors.Join(err, fmt.Errorf("no log in %s could be replayed", run.Log[0]))
	}
	return runs, err
}

// scan follows the logs that have grown, and lets go of those that have stopped or gone.
func (j *replayJob) scan(ctx context.Context, run suite.Run, logs map[string]*folderLog) error {
	found, err := parse.LogsIn(run.Log[0], true)
	for name, parts := range found {
		if logs[name] == nil {
			logs[name] = &folderLog{Run: run, size: -1, read: -1}
		}
		l, size := logs[name], sizeOf(parts)
		l.Name, l.Log, l.missed, l.quiet = name, suite.Paths{parts[0]}, -1, l.quiet+1
		if size < l.size && len(parts) == 1 && l.stop == nil {
			j.monitor.Forget(name) // the file has been replaced
		}
		if size != l.size {
			l.quiet = 0
		}
		if l.stop != nil && l.ended() && harmless(l.err) {
			l.rest()
		}
		if size != l.size && l.size >= 0 && l.stop == nil && !l.refused() {
			j.start(ctx, l, j.output.creator(name))
		}
		l.size = size
	}
	for name, l := range logs {
		l.missed++
		if j.output.dir == nil && (l.missed == missesToEnd || l.quiet == quietToRest) { // a log's files can be written only once
			l.rest()
		}
		if l.missed == missesToEnd && l.stop == nil {
			j.monitor.Forget(name)
			delete(logs, name)
		}
	}
	return err
}

func sizeOf(paths []string) (bytes int64) {
	for _, path := range paths {
		info, err := os.Stat(path)
		if err == nil { // else it has just been rotated away
			bytes += info.Size()
		}
	}
	return bytes
}

func (j *replayJob) start(ctx context.Context, l *folderLog, create report.CreateFunc) {
	ctx, l.stop = context.WithCancel(ctx)
	l.done = make(chan struct{})
	run := l.Run
	go func() {
		defer close(l.done)
		l.summary, l.err = j.replay(ctx, run, create)
		if l.err == nil {
			l.summary.Name = run.Name
			j.monitor.Keep(l.summary)
		} else if !harmless(l.err) {
			j.monitor.Forget(run.Name)
			j.env.Warnf("%s is not followed: %v", run.Name, l.err)
		}
	}()
}

// rest reads the log to its present end, if it is followed, and stops there.
func (l *folderLog) rest() {
	if l.stop != nil {
		l.stop()
		<-l.done
		l.stop, l.read = nil, l.size
	}
}

func (l *folderLog) ended() bool {
	select {
	case <-l.done:
		return true
	default:
		return false
	}
}

func (l *folderLog) refused() bool { return l.ended() && l.err != nil && !harmless(l.err) }

// harmless reports whether a log may yet be read: its oldest part may go at any time.
func harmless(err error) bool {
	return errors.Is(err, parse.ErrNoSteps) || errors.Is(err, fs.ErrNotExist)
}
