package locust

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/projector/load/record"
)

// A swarm is the users of one test. Each sends a request as soon as its last has ended, or after its think time.
// Only the worker's own goroutine calls its methods. It keeps nothing of its records in memory.
type swarm struct {
	test    Test
	faults  chan<- error
	users   []context.CancelFunc // each retires a user
	ending  bool
	endOpen context.CancelFunc
	cut     context.CancelFunc // ends every request in flight
	flight  context.Context    // the life of the swarm's requests
	done    chan struct{}      // closed once the users are gone and the records are closed
	running sync.WaitGroup

	opened  chan struct{} // closed once the next three are set
	client  *drive.Client
	file    *outdir.Record
	records *record.Writer

	mu          sync.Mutex
	alive       int // users, those that are finishing their last request included
	grace       time.Duration
	report      *report
	interrupted bool // a request was
}

// newSwarm opens the load in the background, since that may take longer than the master waits for a heartbeat.
func newSwarm(ctx context.Context, test Test, settings Settings, faults chan<- error) *swarm {
	s := &swarm{test: test, faults: faults, done: make(chan struct{}), opened: make(chan struct{}), report: newReport()}
	s.flight, s.cut = context.WithCancel(ctx)
	ctx, s.endOpen = context.WithCancel(s.flight)
	s.running.Go(func() {
		for ctx.Err() == nil {
			err := s.open(ctx, settings)
			if err == nil {
				close(s.opened)
				return
			}
			s.fault(ctx, err)
		}
	})
	return s
}

// open prepares the load, whose records go to a new folder OUT/TEST/worker-RUN.
func (s *swarm) open(ctx context.Context, settings Settings) error {
	o, err := settings.options(s.test)
	if err != nil || len(o.Server.URLs) == 0 {
		return cmp.Or(err, errors.New("there is no server to load: set the master's host, or the worker's --url"))
	}
	s.client, err = drive.Open(ctx, o, drive.Setup{Test: s.test.Name, Worker: s.test.Worker + 1, Endless: true, DefaultOutput: DefaultOutput, Warn: settings.Warn})
	if err != nil {
		return err
	}
	h := s.client.Header
	h.Traffic.Arrival = "locust"
	s.file, s.records, err = results.CreateRecords(filepath.Join(settings.Out, h.Test, "worker-"+h.Run, results.RecordsFile), h)
	if err != nil {
		s.client.Close()
	}
	return err
}

// resize starts or retires users. A retired one has the grace time to finish its request.
func (s *swarm) resize(users int, grace time.Duration) {
	s.mu.Lock()
	s.alive += max(0, users-len(s.users))
	s.grace = grace
	s.mu.Unlock()
	for len(s.users) < users {
		active, retire := context.WithCancel(s.flight)
		s.users = append(s.users, retire)
		s.running.Go(func() { s.use(active) })
	}
	for _, retire := range s.users[users:] {
		retire()
	}
	s.users = s.users[:users]
}

// end retires every user.
func (s *swarm) end() {
	if s.ending {
		return
	}
	s.ending = true
	s.endOpen()
	s.resize(0, s.grace)
	go func() {
		defer close(s.done)
		defer s.cut()
		s.running.Wait()
		if s.records != nil {
			defer s.client.Close()
			end := s.client.End()
			end.Interrupted = s.interrupted
			s.tell(errors.Join(s.records.End(end), s.file.Close()))
		}
	}()
}

// halt is end with no grace, and returns once the records are closed.
func (s *swarm) halt() {
	s.end()
	s.cut()
	<-s.done
}

// use is a user's life, which goes on while active does.
func (s *swarm) use(active context.Context) {
	request, cut := context.WithCancel(s.flight)
	defer cut()
	context.AfterFunc(active, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		time.AfterFunc(s.grace, cut)
	})
	select {
	case <-s.opened:
		for user := s.client.NewUser(); user.Think(active); {
			s.send(active, request, user)
		}
	case <-active.Done():
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.alive--
}

// send makes a user's next request. One that the server fails is a record with a cause, and no fault of the worker's.
func (s *swarm) send(active, request context.Context, user *drive.User) {
	r, err := user.Do(request)
	if r != nil {
		lost := s.records.Write(r)
		s.count(r)
		for lost != nil && active.Err() == nil { // no more is sent that could not be kept
			s.fault(active, lost)
		}
	}
	if err != nil {
		s.fault(active, fmt.Errorf("cannot make a request: %w", err))
	} else if r.Cause != "" {
		backend.Pause(active, drive.FailurePause)
	}
}

// count leaves out a request that the test's end cut short, as Locust's own workers do.
func (s *swarm) count(r *record.Record) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if r.Cause == record.Interrupted {
		s.interrupted = true
	} else {
		s.report.add(r, s.test.Options.Chart == "first-token")
	}
}

// take returns what has not been reported yet. The master ends a test when it hears of no
// more users, so a user counts until its last request is in a report.
func (s *swarm) take() *report {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.report
	s.report, p.UserCount = newReport(), s.alive
	p.Entries = lo.Filter(p.Entries, func(e *entry, _ int) bool { return e.Requests > 0 })
	return p
}

// fault tells of an error, and waits before the next try.
func (s *swarm) fault(ctx context.Context, err error) {
	if ctx.Err() == nil {
		s.tell(err)
		backend.Pause(ctx, 2*time.Second)
	}
}

// tell drops the fault if an earlier one is still waiting: every user meets the same.
func (s *swarm) tell(err error) {
	if err == nil {
		return
	}
	select {
	case s.faults <- err:
	default:
	}
}
