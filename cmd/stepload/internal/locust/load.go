package locust

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/projector/load/record"
)

// open prepares a test's load, which keeps its records in a new folder OUT/TEST/worker-RUN.
// The context ends with the test, and the requests that are then in flight do not depend on it.
func (s Settings) open(ctx context.Context, t Test) (*share, error) {
	if t.Host == "" && len(s.Flags.Server.URLs) == 0 {
		return nil, errors.New("there is no server to load: set the master's host, or the worker's --url")
	}
	o, err := s.options(t)
	if err != nil {
		return nil, err
	}
	client, err := drive.Open(ctx, o, drive.Setup{Test: t.Name, Worker: t.Worker + 1, Endless: true, DefaultOutput: DefaultOutput, Warn: s.Warn})
	if err != nil {
		return nil, err
	}
	header := client.Header()
	header.Traffic.Arrival = "locust"
	l := &share{client: client}
	err = l.startRecords(filepath.Join(s.Out, t.Name, "worker-"+header.Run), header)
	if err != nil {
		client.Close()
		return nil, err
	}
	return l, nil
}

// A share sends one worker's part of one test. It keeps nothing of its records in memory.
type share struct {
	client *drive.Client

	mu      sync.Mutex
	file    *os.File
	records *record.Writer
	cut     bool  // a request was interrupted
	broken  error // the records cannot be written, so no more is sent
}

func (l *share) startRecords(dir string, header record.Header) error {
	err := os.MkdirAll(dir, 0o777)
	if err == nil {
		l.file, err = os.Create(filepath.Join(dir, results.RecordsFile))
	}
	if err != nil {
		return cannotKeep(err)
	}
	l.records, err = record.NewWriter(l.file, header)
	if err != nil {
		return cannotKeep(errors.Join(err, l.file.Close(), os.RemoveAll(dir)))
	}
	return nil
}

// send makes a user's next request, and is safe for concurrent use. A request that the server
// fails is a record with a cause; the error is for the worker's own faults.
func (l *share) send(ctx context.Context, user *drive.User) (*record.Record, error) {
	err := l.keep(nil)
	if err != nil {
		return nil, err
	}
	r, err := user.Do(ctx)
	if err != nil {
		return nil, fmt.Errorf("cannot make a request: %w", err)
	}
	r.Truncate()
	return r, l.keep(r)
}

// keep appends the record, if there is one, and says whether the file is still good.
func (l *share) keep(r *record.Record) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if r != nil && l.broken == nil {
		l.broken = cannotKeep(l.records.Write(r))
		l.cut = l.cut || r.Cause == record.Interrupted
	}
	return l.broken
}

func (l *share) close() error {
	defer l.client.Close()
	if l.broken != nil { // the last line may be torn, and must stay the last
		return errors.Join(l.broken, l.file.Close())
	}
	end := l.client.End()
	end.Interrupted = l.cut
	return cannotKeep(errors.Join(l.records.End(end), l.file.Close()))
}

func cannotKeep(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("cannot write the records: %w", err)
}
