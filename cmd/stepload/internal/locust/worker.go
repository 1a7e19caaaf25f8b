// Package locust joins a stock Locust master as a worker. The master says how many users
// there are; the worker runs them and reports what they measured.
package locust

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime/metrics"
	"time"

	"github.com/vmihailenco/msgpack/v5"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/projector/load/record"
)

const (
	beat           = time.Second      // between heartbeats, reports and attempts to connect
	patience       = 5 * time.Second  // for a connection, or the master's first answer on it
	longestSilence = 30 * time.Second // of a master that answers heartbeats
	longestAbsence = 10 * time.Second // of a connection, before the users stop
)

// A Worker follows one master until that quits.
type Worker struct {
	Master   string // HOST:PORT
	Settings Settings
	Logf     func(format string, args ...any)

	node   string // its name at the master
	joined bool   // the master has acknowledged that name
	index  int
	meter  meter

	order  spawn  // the latest
	swarm  *swarm // nil between tests
	parts  int    // swarms that this worker has already run in this test
	asked  bool   // the master waits to hear that the swarm has stopped
	unsent *report
	faults chan error
	said   string // the latest complaint, so as not to repeat it
}

var (
	errQuit      = errors.New("the master quit")
	errForgotten = errors.New("it no longer knows this worker")
)

// Run works until the master quits or the context ends. It waits for a master that is
// not there yet, and rejoins one that it has lost.
func (w *Worker) Run(ctx context.Context) {
	w.faults = make(chan error, 1)
	w.forget()
	defer w.abandon()
	for lost := time.Now(); ; backend.Pause(ctx, beat) {
		l, err := dial(ctx, w.Master, w.node)
		if err == nil {
			err = w.greet(ctx, l)
			if err == nil {
				err = w.follow(ctx, l)
				lost = time.Now()
			}
			l.close()
		}
		if ctx.Err() != nil || errors.Is(err, errQuit) {
			return
		}
		w.complain(fmt.Sprintf("waiting for the master at %s: %v", w.Master, err))
		if errors.Is(err, errForgotten) {
			w.forget()
		} else if time.Since(lost) > longestAbsence {
			w.abandon()
		}
	}
}

// forget starts afresh under a new name. ZeroMQ ignores a peer whose name a half-open
// connection still holds.
func (w *Worker) forget() {
	w.abandon()
	host, _ := os.Hostname()
	w.node, w.joined, w.unsent, w.order = host+"_stepload_"+record.NewRunID(), false, nil, spawn{}
}

// abandon ends the test at once, without a word to the master.
func (w *Worker) abandon() {
	if w.swarm != nil {
		w.swarm.halt()
		w.Logf("test %s stopped", w.swarm.test.Name)
		w.swarm, w.asked = nil, false
	}
	select {
	case err := <-w.faults:
		w.complain(err.Error())
	default:
	}
}

func (w *Worker) complain(text string) {
	if text != w.said {
		w.Logf("%s", text)
	}
	w.said = text
}

// greet joins the master. After a lost connection it sends a heartbeat instead: a master
// that still knows the worker answers, and the test goes on undisturbed. To register again
// there would make the master hand this worker a second share of the users.
func (w *Worker) greet(ctx context.Context, l *link) error {
	greeting, unanswered := w.ready, errors.New("it does not answer")
	if w.joined {
		greeting, unanswered = w.heartbeat, errForgotten
	}
	err := greeting(l)
	if err != nil {
		return err
	}
	select {
	case m, open := <-l.inbox:
		if !open {
			return l.broken
		}
		w.said = ""
		w.Logf("joined the master at %s", w.Master)
		return w.handle(ctx, l, m)
	case <-time.After(patience):
		return unanswered
	case <-ctx.Done():
		return ctx.Err()
	}
}

// follow obeys the master until the link fails or the work is over.
func (w *Worker) follow(ctx context.Context, l *link) (err error) {
	tick := time.NewTicker(beat)
	defer tick.Stop()
	var silence <-chan time.Time // older masters answer no heartbeat
	for err == nil {
		var stopped <-chan struct{}
		if w.asked {
			stopped = w.swarm.done
		}
		select {
		case m, open := <-l.inbox:
			if !open {
				return l.broken
			}
			if m.Type == "heartbeat" {
				silence = time.After(longestSilence)
			}
			err = w.handle(ctx, l, m)
		case <-tick.C:
			err = w.heartbeat(l)
			if err == nil {
				err = w.report(l)
			}
		case <-stopped:
			err = w.stopped(l)
		case fault := <-w.faults:
			w.complain(fault.Error())
			err = l.send("exception", map[string]string{"msg": fault.Error(), "traceback": "stepload worker: " + fault.Error()})
		case <-silence:
			return errors.New("it has stopped answering")
		case <-ctx.Done():
			return w.quit(l)
		}
	}
	return err
}

// handle ignores what only a Python worker can use, such as custom messages.
func (w *Worker) handle(ctx context.Context, l *link, m message) error {
	switch m.Type {
	case "ack":
		var ack struct {
			Index *int `msgpack:"index"`
		}
		if msgpack.Unmarshal(m.Data, &ack) != nil || ack.Index == nil {
			return errors.New("it gives its workers no index; Locust 2.11 and later do")
		}
		w.joined, w.index = true, *ack.Index
	case "spawn":
		return w.spawn(ctx, l, m.Data)
	case "stop":
		if w.swarm != nil {
			w.asked = true
			w.swarm.end()
		}
	case "quit":
		return w.quit(l)
	case "reconnect":
		return errors.New("it asked for a new connection")
	}
	return nil
}

func (w *Worker) spawn(ctx context.Context, l *link, data []byte) error {
	var order spawn
	err := msgpack.Unmarshal(data, &order)
	if err != nil {
		return fmt.Errorf("cannot read its options; give it the file from 'stepload locustfile': %w", err)
	}
	if order.Timestamp <= w.order.Timestamp {
		return nil // overtaken
	}
	err = w.prepare(ctx, l, order)
	if err != nil {
		return err
	}
	w.order = order
	w.swarm.resize(order.users(), time.Duration(order.StopTimeout*float64(time.Second)))
	err = l.send("spawning", nil)
	if err != nil {
		return err
	}
	return l.send("spawning_complete", map[string]any{"user_classes_count": order.classes(order.users()), "user_count": order.users()})
}

// partStride sets a worker's later swarms in one test apart from every worker's first.
const partStride = 1 << 20

// prepare starts a swarm, unless one is running with the settings of the order.
func (w *Worker) prepare(ctx context.Context, l *link, order spawn) error {
	var current Test
	if w.swarm != nil && !w.swarm.ending {
		current = w.swarm.test
	}
	test := Test{Name: order.testName(current.Name), Worker: current.Worker, Host: order.Host, Options: order.Parsed.Options}
	if test == current {
		return nil
	}
	if test.Name == current.Name { // new settings in mid-test: what was measured so far still counts
		err := w.cutAndReport(l)
		if err != nil {
			return err
		}
	}
	w.abandon()
	w.parts++
	if test.Name != w.order.testName(current.Name) {
		w.parts, w.unsent = 0, nil
	}
	test.Worker = w.index + w.parts*partStride
	w.said = ""
	w.Logf("test %s started", test.Name)
	w.swarm = newSwarm(ctx, test, w.Settings, w.faults)
	return nil
}

// stopped sends the last report first, so that the master has it when the test ends.
func (w *Worker) stopped(l *link) error {
	err := w.report(l)
	if err != nil {
		return err
	}
	w.abandon()
	err = l.send("client_stopped", nil)
	if err != nil {
		return err
	}
	return w.ready(l)
}

// quit does not wait for requests in flight, since a master that quits listens for only
// half a second. The master file stops the test properly before that.
func (w *Worker) quit(l *link) error {
	if w.cutAndReport(l) == nil {
		_ = l.send("quit", nil)
	}
	return errQuit
}

func (w *Worker) cutAndReport(l *link) error {
	if w.swarm != nil {
		w.swarm.halt()
	}
	return w.report(l)
}

// ready gives -1 for a version, which Locust takes from workers in other languages.
func (w *Worker) ready(l *link) error { return l.send("client_ready", -1) }

func (w *Worker) heartbeat(l *link) error {
	state := "ready"
	if w.swarm != nil {
		state = "running"
	}
	cpu, memory := w.meter.read()
	return l.send("heartbeat", map[string]any{"state": state, "current_cpu_usage": cpu, "current_memory_usage": memory})
}

// report keeps what it could not send for the next connection.
func (w *Worker) report(l *link) error {
	if w.unsent != nil {
		err := l.send("stats", w.unsent)
		if err != nil {
			return err
		}
		w.unsent = nil
	}
	if w.swarm == nil {
		return nil
	}
	p := w.swarm.take()
	p.UserClasses = w.order.classes(p.UserCount)
	err := l.send("stats", p)
	if err != nil {
		w.unsent = p
	}
	return err
}

// A meter gives the master's Workers tab its figures. The CPU's is a share of all the
// worker's cores, so that Locust's warning at 90% means what it means for one core.
type meter struct {
	cpu     drive.CPUMeter
	since   time.Time
	percent float64
}

func (m *meter) read() (cpuPercent float64, memory uint64) {
	if time.Since(m.since) > 2*beat {
		if !m.since.IsZero() {
			m.percent = math.Round(m.cpu.Percent()*10) / 10
		}
		m.cpu, m.since = drive.StartCPUMeter(), time.Now()
	}
	samples := []metrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}
	metrics.Read(samples)
	return m.percent, samples[0].Value.Uint64() - samples[1].Value.Uint64()
}
