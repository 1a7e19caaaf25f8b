package locust

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/projector/load/record"
)

// How long a user waits before it tries again. Without the first, a server that refuses
// connections would fill the disk with records.
const (
	failurePause = 100 * time.Millisecond
	faultPause   = 2 * time.Second
)

// A swarm is the users of one test. Each sends a request as soon as its last has ended, or after its think time.
// Only the worker's own goroutine calls its methods.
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

	opened chan struct{} // closed once load is set
	load   *share

	mu     sync.Mutex
	alive  int // users, those that are finishing their last request included
	grace  time.Duration
	report *report
}

// newSwarm opens the load in the background, since that may take longer than the master
// waits for a heartbeat.
func newSwarm(ctx context.Context, test Test, settings Settings, faults chan<- error) *swarm {
	s := &swarm{test: test, faults: faults, done: make(chan struct{}), opened: make(chan struct{}), report: newReport(time.Now())}
	s.flight, s.cut = context.WithCancel(ctx)
	opening, endOpen := context.WithCancel(s.flight)
	s.endOpen = endOpen
	s.running.Go(func() {
		for opening.Err() == nil {
			load, err := settings.open(opening, test)
			if err == nil {
				s.load = load
				close(s.opened)
				return
			}
			s.fault(opening, err)
		}
	})
	return s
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
		if s.load == nil {
			return
		}
		err := s.load.close()
		if err != nil {
			s.tell(err)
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
	case <-active.Done():
	}
	var user *drive.User
	if active.Err() == nil {
		user = s.load.client.NewUser()
	}
	for active.Err() == nil && user.Think(active) {
		r, err := s.load.send(request, user)
		if r != nil {
			s.count(r)
		}
		if err != nil {
			s.fault(active, err)
		} else if r.Cause != "" {
			backend.Pause(active, failurePause)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.alive--
}

// count leaves out a request that the test's end cut short, as Locust's own workers do.
func (s *swarm) count(r *record.Record) {
	if r.Cause == record.Interrupted {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.report.add(r, time.Now(), s.test.Options.Chart == chartFirstToken)
}

// take returns what has not been reported yet. The master ends a test when it hears of no
// more users, so a user counts until its last request is in a report.
func (s *swarm) take() *report {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.report
	s.report = newReport(time.Now())
	p.UserCount = s.alive
	p.seal()
	return p
}

func (s *swarm) fault(ctx context.Context, err error) {
	if ctx.Err() == nil {
		s.tell(err)
		backend.Pause(ctx, faultPause)
	}
}

// tell drops the fault if earlier ones are still waiting: every user meets the same.
func (s *swarm) tell(err error) {
	select {
	case s.faults <- err:
	default:
	}
}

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
	l.records, err = results.CreateRecords(filepath.Join(s.Out, t.Name, "worker-"+header.Run, results.RecordsFile), header)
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
	records *results.Records
	cut     bool  // a request was interrupted
	broken  error // the records cannot be written, so no more is sent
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
		l.broken = l.records.Add(r)
		l.cut = l.cut || r.Cause == record.Interrupted
	}
	return l.broken
}

func (l *share) close() error {
	defer l.client.Close()
	end := l.client.End()
	end.Interrupted = l.cut
	return l.records.End(end)
}
