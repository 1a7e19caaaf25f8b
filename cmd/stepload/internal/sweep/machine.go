package sweep

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/watch"
	"stepcheck/model/human"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// A machine is brought into the state that each point needs, changing as little as it can.
type machine struct {
	plan    *Plan
	out     folder
	env     *cli.Env
	monitor *watch.Monitor

	planned     *Server // of the last point
	server      *server // nil until it is started, and after it has failed
	startErr    error   // it is not tried again for each point
	clock       Clock
	restore     func() error // nil unless the clock is locked
	lockErr     error
	stuck       error // the clocks could not be restored, so nothing more can be measured
	lastLoadEnd time.Time
}

// measure finishes a point, or says why it could not.
func (m *machine) measure(ctx context.Context, p Point) error {
	if p.Server != m.planned || p.Clock != m.clock {
		m.unlock()
	}
	if p.Server != m.planned {
		m.stopServer()
		m.planned, m.startErr = p.Server, nil
	}
	if ctx.Err() != nil || m.stuck != nil {
		return errNotRun
	}
	err := m.prepare(ctx, p)
	if err == nil {
		err = m.run(ctx, p)
		if err != nil && ctx.Err() == nil {
			m.env.Warnf("%s: %v", p.Name(), err)
		}
	}
	if err != nil && ctx.Err() != nil {
		return errNotRun
	}
	return err
}

func (m *machine) prepare(ctx context.Context, p Point) error {
	if m.server == nil && m.startErr == nil {
		m.server, m.startErr = m.start(ctx, p.Server)
	}
	if m.startErr != nil {
		return m.startErr
	}
	if p.Clock != m.clock {
		m.sayf("Locking the clock at %s", p.Clock)
		m.clock = p.Clock
		m.restore, m.lockErr = lockClock(m.plan.ClockCommand, p.Server.GPUs, int(p.Clock))
		if m.lockErr != nil {
			m.env.Warnf("%v", m.lockErr)
		}
	}
	if m.lockErr != nil {
		return m.lockErr
	}
	return m.coolDown(ctx)
}

func (m *machine) start(ctx context.Context, s *Server) (*server, error) {
	doing, failure := "Waiting for", "cannot be used"
	if s.Started() {
		doing, failure = "Starting", "did not start"
	}
	m.sayf("%s server %s", doing, s.Name)
	began := time.Now()
	srv, err := startServer(ctx, s, m.out)
	if err != nil {
		err = fmt.Errorf("server %s %s: %w", s.Name, failure, err)
		if ctx.Err() == nil {
			m.env.Warnf("%v", err)
		}
		return nil, err
	}
	m.sayf("Server %s is healthy after %s", s.Name, time.Since(began).Round(100*time.Millisecond))
	return srv, nil
}

func (m *machine) coolDown(ctx context.Context) error {
	left := time.Until(m.lastLoadEnd.Add(*m.plan.Cooldown))
	if left >= time.Second {
		m.sayf("Cooling down for %s", left.Round(time.Second))
	}
	backend.Pause(ctx, left)
	return ctx.Err()
}

func (m *machine) unlock() {
	if m.restore != nil {
		m.sayf("Restoring the clock")
		m.stuck = errors.Join(m.stuck, m.restore())
	}
	m.clock, m.restore, m.lockErr = Unlocked, nil, nil
}

func (m *machine) stopServer() {
	if m.server != nil && m.planned.Started() {
		m.sayf("Stopping server %s", m.planned.Name)
		m.server.stop()
	}
	m.server = nil
}

// leave puts the machine back as it was.
func (m *machine) leave() error {
	m.unlock()
	m.stopServer()
	return m.stuck
}

func (m *machine) sayf(format string, args ...any) {
	fmt.Fprintln(m.env.Stderr, cli.SafeLines(fmt.Sprintf(format, args...)))
}

// run measures a point on the prepared machine. A point that does not finish gets no
// marker, and its files are set aside when it is tried again.
func (m *machine) run(ctx context.Context, p Point) error {
	dir := m.out.join(pointsFolder, filepath.FromSlash(p.Name()))
	err := results.SetAside(dir.path, append(results.RunFiles(), "steps.jsonl", "steps.log")...)
	if err != nil {
		return err
	}
	m.sayf("Running %s", p.Name())
	srv := m.server
	summary, before, err := m.load(ctx, p, dir)
	var steps string
	if summary != nil {
		var sliceErr error
		steps, sliceErr = writeSlice(dir.path, before, srv.logs.settledMark())
		if sliceErr != nil {
			err = errors.Join(err, fmt.Errorf("cannot keep the point's steps: %w", sliceErr))
		}
	}
	// A load that came to its end with no failure stands, whatever has happened since.
	flawless := err == nil && summary.Completed > 0 && summary.Failed == 0 && !summary.Ending.Interrupted
	ill := srv.recheck(ctx)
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

// load also returns where the step logs ended when the measured requests began.
func (m *machine) load(ctx context.Context, p Point, dir folder) (summary *metrics.Summary, before mark, err error) {
	ctx, cancel := m.server.whileAlive(ctx)
	defer cancel()
	options := p.Options()
	options.Server.URL = m.server.url
	m.monitor.Point(p.Name())
	defer m.monitor.Point("")

	before = m.server.logs.mark()
	warmups := 0
	summary, err = drive.Run(ctx, options, drive.Setup{
		Out: dir.path, Warn: m.env.Warnf, Status: m.env.Status, Monitor: m.monitor, GPUs: p.Server.GPUs,
		Observe: func(r *record.Record) { // the measured requests wait for the last of these calls
			if !r.Warmup {
				return
			}
			warmups++
			if warmups == options.Workload.Warmup {
				before = m.server.logs.settledMark()
			}
		},
	})
	m.lastLoadEnd = time.Now()
	return summary, before, err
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
	m.sayf("  %d completed, %d failed, %s requests a second", s.Completed, s.Failed, human.Whole(s.RequestRate().Or(0)))
	for _, w := range s.Warnings {
		m.env.Warnf("%s: %s", p.Name(), w.Message)
	}
	switch {
	case steps != "":
	case p.Server.StepLog != "":
		m.env.Warnf("%s: nothing was added to %s, so the point has no step log", p.Name(), p.Server.StepLog)
	case *p.Server.Recorder:
		m.env.Warnf("%s: the recorder logged no step; look for \"stepcheck recorder\" in %s", p.Name(), m.out.join("servers", p.Server.Name).shown)
	}
}
