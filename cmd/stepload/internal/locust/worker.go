// Package locust joins a stock Locust master as a worker. The master says how many users
// there are; the worker runs them and reports what they measured.
package locust

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"strconv"
	"time"

	"github.com/go-zeromq/zmq4"
	"github.com/samber/lo"
	"github.com/vmihailenco/msgpack/v5"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/projector/load/record"
)

const (
	beat           = time.Second      // between heartbeats, reports and attempts to connect
	patience       = 5 * time.Second  // for the master's first answer on a connection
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
	link   *link
	cpu    *drive.CPUMeter

	order  spawn  // the latest
	swarm  *swarm // nil between tests
	parts  int    // swarms that this worker has already run in this test
	asked  bool   // the master waits to hear that the swarm has stopped
	unsent []*report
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
	w.faults, w.cpu = make(chan error, 1), drive.StartCPUMeter()
	w.forget()
	defer w.abandon()
	for lost := time.Now(); ; backend.Pause(ctx, beat) {
		err := w.dial(ctx)
		if err == nil {
			err = w.greet(ctx)
			if err == nil {
				err, lost = w.follow(ctx), time.Now()
			}
			w.link.close()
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
func (w *Worker) greet(ctx context.Context) error {
	greeting, unanswered := w.ready, errors.New("it does not answer")
	if w.joined {
		greeting, unanswered = w.heartbeat, errForgotten
	}
	greeting()
	select {
	case m := <-w.link.inbox:
		if m.broken == nil {
			w.said = ""
			w.Logf("joined the master at %s", w.Master)
		}
		return w.handle(ctx, m)
	case <-time.After(patience):
		return unanswered
	case <-ctx.Done():
		return ctx.Err()
	}
}

// follow obeys the master until the link fails or the work is over.
func (w *Worker) follow(ctx context.Context) (err error) {
	var silence <-chan time.Time // older masters answer no heartbeat
	for tick := time.Tick(beat); err == nil; {
		var stopped <-chan struct{}
		if w.asked {
			stopped = w.swarm.done
		}
		select {
		case m := <-w.link.inbox:
			if m.Type == "heartbeat" {
				silence = time.After(longestSilence)
			}
			err = w.handle(ctx, m)
		case <-tick:
			w.heartbeat()
			w.report()
		case <-stopped: // the last report goes first, so that the master has it when the test ends
			w.report()
			w.abandon()
			w.send("client_stopped", nil)
			w.ready()
		case fault := <-w.faults:
			w.complain(fault.Error())
			w.send("exception", map[string]string{"msg": fault.Error(), "traceback": "stepload worker: " + fault.Error()})
		case <-silence:
			return errors.New("it has stopped answering")
		case <-ctx.Done():
			return w.quit()
		}
	}
	return err
}

// handle ignores what only a Python worker can use, such as custom messages.
func (w *Worker) handle(ctx context.Context, m message) error {
	switch m.Type {
	case "ack":
		var ack map[string]any
		_ = msgpack.Unmarshal(m.Data, &ack) // then it has no index
		index, err := strconv.Atoi(fmt.Sprint(ack["index"]))
		if err != nil {
			return errors.New("it gives its workers no index; Locust 2.11 and later do")
		}
		w.joined, w.index = true, index
	case "spawn":
		var order spawn
		err := msgpack.Unmarshal(m.Data, &order)
		if err != nil {
			return fmt.Errorf("cannot read its options; give it the file from 'stepload locustfile': %w", err)
		}
		w.spawn(ctx, order)
	case "stop":
		if w.swarm != nil {
			w.asked = true
			w.swarm.end()
		}
	case "quit":
		return w.quit()
	case "reconnect":
		return errors.New("it asked for a new connection")
	}
	return m.broken
}

func (w *Worker) spawn(ctx context.Context, order spawn) {
	if order.Timestamp <= w.order.Timestamp {
		return // overtaken
	}
	w.prepare(ctx, order)
	w.order = order
	w.swarm.resize(order.users(), time.Duration(order.StopTimeout*float64(time.Second)))
	w.send("spawning", nil)
	w.send("spawning_complete", map[string]any{"user_classes_count": order.classes(order.users()), "user_count": order.users()})
}

// prepare starts a swarm, unless one is running with the settings of the order.
func (w *Worker) prepare(ctx context.Context, order spawn) {
	const partStride = 1 << 20 // sets a worker's later swarms in one test apart from every worker's first
	var current Test
	if w.swarm != nil && !w.swarm.ending {
		current = w.swarm.test
	}
	test := Test{Name: order.testName(current.Name), Worker: current.Worker, Host: order.Host, Options: order.Parsed.Options}
	if test == current {
		return
	}
	if test.Name == current.Name { // new settings in mid-test: what was measured so far still counts
		w.swarm.halt()
		w.report()
	}
	w.abandon()
	w.parts++
	if test.Name != w.order.testName(current.Name) {
		w.parts, w.unsent = 0, nil
	}
	test.Worker, w.said = w.index+w.parts*partStride, ""
	w.Logf("test %s started", test.Name)
	w.swarm = newSwarm(ctx, test, w.Settings, w.faults)
}

// quit does not wait for requests in flight, since a master that quits listens for only
// half a second. The master file stops the test properly before that.
func (w *Worker) quit() error {
	if w.swarm != nil {
		w.swarm.halt()
	}
	w.report()
	w.send("quit", nil)
	return errQuit
}

// ready gives -1 for a version, which Locust takes from workers in other languages.
func (w *Worker) ready() { w.send("client_ready", -1) }

// heartbeat gives the CPU as a share of all the worker's cores, so that Locust's warning at 90% means what it means for one.
func (w *Worker) heartbeat() {
	state := "ready"
	if w.swarm != nil {
		state = "running"
	}
	memory, _ := w.cpu.MemoryInfo() // nil where the system does not tell
	w.send("heartbeat", map[string]any{"state": state, "current_cpu_usage": math.Round(w.cpu.Percent()), "current_memory_usage": lo.FromPtr(memory).RSS})
}

// report keeps what it could not send for the next connection.
func (w *Worker) report() {
	if w.swarm != nil {
		p := w.swarm.take()
		p.UserClasses, w.unsent = w.order.classes(p.UserCount), append(w.unsent, p)
	}
	for len(w.unsent) > 0 && w.send("stats", w.unsent[0]) {
		w.unsent = w.unsent[1:]
	}
}

// A message is Locust's unit of talk: a MessagePack array in one ZeroMQ frame.
type message struct {
	_msgpack struct{} `msgpack:",as_array"` //nolint:unused // sets the encoding
	Type     string
	Data     msgpack.RawMessage
	Node     string

	broken error // why there are no more
}

// A link is one connection to the master.
type link struct {
	*backend.Socket
	inbox chan message
}

func (w *Worker) dial(ctx context.Context) error {
	socket, err := backend.DialZMQ(ctx, "tcp", w.Master, zmq4.Dealer, w.node)
	if errors.Is(err, backend.ErrNotZMQ) {
		return errors.New("it does not answer as a Locust master does; name the port for workers (5557), not the web UI's")
	} else if err != nil {
		return err
	}
	w.link = &link{socket, make(chan message)}
	go w.link.receive()
	return nil
}

func (l *link) receive() {
	defer close(l.inbox)
	for {
		var m message
		frame, err := l.Receive()
		if err != nil || msgpack.Unmarshal(frame, &m) != nil {
			l.inbox <- message{broken: cmp.Or(err, errors.New("cannot read its message"))}
			return
		}
		l.inbox <- m
	}
}

// send breaks the link if it fails, and the inbox then says so.
func (w *Worker) send(kind string, data any) (sent bool) {
	encoded, err := msgpack.Marshal([]any{kind, data, w.node})
	_ = w.link.SetWriteDeadline(time.Now().Add(longestSilence))
	sent = err == nil && w.link.Frames.SendMsg(zmq4.NewMsg(encoded)) == nil
	if !sent {
		_ = w.link.Close()
	}
	return sent
}

// close lets the master read what was sent: closing outright, with its replies still
// unread, would reset the connection and could take the last report with it.
func (l *link) close() {
	tcp, _ := l.Conn.(*net.TCPConn) // it was dialled as one
	_ = tcp.CloseWrite()
	_ = tcp.SetReadDeadline(time.Now().Add(time.Second))
	for range l.inbox { // until the master hangs up
	}
	_ = tcp.Close()
}
