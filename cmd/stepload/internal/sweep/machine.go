package sweep

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/watch"
	"stepcheck/model/human"
	"stepcheck/projector/external"
	"stepcheck/projector/load/metrics"
)

// A machine is brought into the state that each point needs, changing as little as it can.
type machine struct {
	*Sweep
	*cli.Env
	monitor *watch.Monitor

	last        Point
	server      *server      // nil until it is started, and after it has failed
	startErr    error        // it is not tried again for each point
	restore     func() error // nil unless the clock is locked
	lockErr     error
	stuck       error // the clocks could not be restored, so nothing more can be measured
	lastLoadEnd time.Time
}

// measure finishes a point, or says why it could not.
func (m *machine) measure(ctx context.Context, p Point) error {
	if p.Server != m.last.Server {
		m.leave()
	} else if p.Clock != m.last.Clock {
		m.unlock()
	}
	m.last = p
	if ctx.Err() != nil || m.stuck != nil {
		return errNotRun
	}
	if m.server == nil && m.startErr == nil {
		m.startErr = m.warn(ctx, m.start(ctx, p.Server))
	}
	if m.server != nil && p.Clock != Unlocked && m.restore == nil && m.lockErr == nil {
		m.Sayf("Locking the clock at %s", p.Clock)
		m.lockErr = m.warn(ctx, m.lock(p))
	}
	err := cmp.Or(m.startErr, m.lockErr)
	if err == nil {
		err = m.run(ctx, p)
	}
	switch {
	case err != nil && ctx.Err() != nil:
		return errNotRun
	case err != nil && m.startErr == nil && m.lockErr == nil:
		m.Warnf("%s: %v", p.Name(), err)
	}
	return err
}

// warn passes an error on, after showing it unless the user has caused it.
func (m *machine) warn(ctx context.Context, err error) error {
	if err != nil && ctx.Err() == nil {
		m.Warnf("%v", err)
	}
	return err
}

func (m *machine) start(ctx context.Context, s *Server) (err error) {
	doing, failure := "Waiting for", "cannot be used"
	if s.Started() {
		doing, failure = "Starting", "did not start"
	}
	m.Sayf("%s server %s", doing, s.Name)
	began := time.Now()
	m.server, err = startServer(ctx, s, m.Out)
	if err != nil {
		return fmt.Errorf("server %s %s: %w", s.Name, failure, err)
	}
	m.Sayf("Server %s is healthy after %s", s.Name, time.Since(began).Round(100*time.Millisecond))
	return nil
}

// lock locks the clock of the server's GPUs, or of all if it names none. It is restored by unlock, or when this process dies.
func (m *machine) lock(p Point) error {
	smi := m.Plan.ClockCommand
	if len(p.Server.GPUs) > 0 {
		smi = slices.Concat(smi, Command{"-i", watch.ListGPUs(p.Server.GPUs)})
	}
	reset := slices.Concat(smi, Command{"-rgc"})
	release, err := guard(reset...)
	if err != nil {
		return err
	}
	restore := func() error {
		defer release()
		return runSMI(reset)
	}
	err = runSMI(slices.Concat(smi, Command{"-lgc", fmt.Sprintf("%d,%[1]d", int(p.Clock))}))
	if err != nil {
		_ = restore() // some GPUs may have taken the lock; without the right to, this fails too
		return fmt.Errorf("cannot lock the clock: %w; it takes root, as with \"clock-command: sudo -n nvidia-smi\"", err)
	}
	m.restore = restore
	return nil
}

func (m *machine) unlock() {
	if m.restore != nil {
		m.Sayf("Restoring the clock")
		err := m.restore()
		if err != nil {
			m.stuck = fmt.Errorf("the GPU clocks may still be locked: %w; run that command yourself", err)
		}
	}
	m.restore, m.lockErr = nil, nil
}

// runSMI is deaf to Ctrl-C, so that the state of the clocks is always known.
func runSMI(args []string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	output, err := external.Process(ctx, args).CombinedOutput()
	said := strings.Join(strings.Fields(string(output)), " ")
	if err == nil && !strings.Contains(strings.ToLower(said), "not supported") { // of which nvidia-smi makes only a warning
		return nil
	}
	return fmt.Errorf("%s: %w (%.300s)", human.Quote(args), cmp.Or(err, errors.New("refused")), cmp.Or(said, "it printed nothing"))
}

func (m *machine) stopServer() {
	if m.server != nil && m.server.Started() {
		m.Sayf("Stopping server %s", m.server.Name)
		m.server.stop()
	}
	m.server, m.startErr = nil, nil
}

// leave puts the machine back as it was.
func (m *machine) leave() {
	m.unlock()
	m.stopServer()
}

// run measures a point on the prepared machine. A point that does not finish gets no
// marker, and its files are set aside when it is tried again.
func (m *machine) run(ctx context.Context, p Point) error {
	left := time.Until(m.lastLoadEnd.Add(m.Plan.Cooldown))
	if left >= time.Second {
		m.Sayf("Cooling down for %s", left.Round(time.Second))
	}
	if !backend.Pause(ctx, left) {
		return ctx.Err()
	}
	dir := m.folderOf(p)
	err := results.SetAside(dir, append(results.RunFiles(), "steps.jsonl", "steps.log")...)
	if err != nil {
		return err
	}
	m.Sayf("Running %s", p.Name())
	summary, steps, err := m.load(ctx, p, dir)
	// A load that came to its end with no failure stands, whatever has happened since.
	flawless := err == nil && summary.Completed > 0 && summary.Failed == 0 && !summary.Ending.Interrupted
	ill := m.server.await(ctx, 15*time.Second)
	if ill != nil && ctx.Err() == nil {
		m.stopServer() // the next point starts it again
		if !flawless {
			return fmt.Errorf("the server failed under load: %w", ill)
		}
	}
	if err == nil && !flawless {
		err = errors.Join(ctx.Err(), unusable(summary))
	}
	if err != nil {
		return err
	}
	m.describe(p, summary, steps)
	return writeMarker(dir, p, steps)
}

// load also keeps the steps of the measured requests, and returns the name of their file.
func (m *machine) load(ctx context.Context, p Point, dir string) (_ *metrics.Summary, steps string, _ error) {
	ctx, cancel := m.server.whileAlive(ctx)
	defer cancel()
	options, logs := p.Options(), m.server.logs
	options.Server.URL = m.server.url
	m.monitor.Point(p.Name())
	defer m.monitor.Point("")
	before := logs.mark()
	summary, err := drive.Run(ctx, options, drive.Setup{
		Out: dir, Warn: m.Warnf, Status: m.Status, Monitor: m.monitor, GPUs: p.Server.GPUs, Warm: func() { before = logs.settledMark() },
	})
	m.lastLoadEnd = time.Now()
	if summary == nil {
		return nil, "", err
	}
	steps, sliceErr := writeSlice(dir, before, logs.settledMark())
	if sliceErr != nil {
		err = errors.Join(err, fmt.Errorf("cannot keep the point's steps: %w", sliceErr))
	}
	return summary, steps, err
}

// unusable returns why a run is no measurement, or nil. Some failed requests are one.
func unusable(s *metrics.Summary) error {
	switch {
	case s.Ending.Interrupted:
		return errors.New("the load broke off")
	case s.Completed == 0 && len(s.Failures) > 0:
		return fmt.Errorf("every request failed (%s: %s)", s.Failures[0].Cause, s.Failures[0].Example)
	case s.Completed == 0:
		return errors.New("no request was sent; lengthen the duration, or raise the rate")
	}
	return nil
}

func (m *machine) describe(p Point, s *metrics.Summary, steps string) {
	m.Sayf("  %d completed, %d failed, %s requests a second", s.Completed, s.Failed, human.Whole(s.RequestRate().Or(0)))
	for _, w := range s.Warnings {
		m.Warnf("%s: %s", p.Name(), w.Message)
	}
	switch {
	case steps != "":
	case p.Server.StepLog != "":
		m.Warnf("%s: nothing was added to %s, so the point has no step log", p.Name(), p.Server.StepLog)
	case *p.Server.Recorder:
		m.Warnf("%s: the recorder logged no step; look for \"stepcheck recorder\" in %s", p.Name(), filepath.Join(m.Out, "servers", p.Server.Name))
	}
}
