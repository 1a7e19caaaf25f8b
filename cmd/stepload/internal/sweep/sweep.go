// Package sweep measures the points of a plan, each into a folder of its own, and picks
// up where an earlier run of the plan stopped.
package sweep

import (
	"context"
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"slices"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/stepload/internal/monitor"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/sweep/outcome"
	"stepcheck/cmd/stepload/internal/sweep/plan"
	"stepcheck/projector/scenario"
)

// A Sweep is a plan and the folder of its results. The plan's paths start from the
// working directory.
type Sweep struct {
	plan *plan.Plan
	out  folder
	rows map[string]outcome.Row // of the points that are finished or have failed, by name
}

// New returns the sweep whose results are in the absolute path dir. Messages call that shown.
func New(p *plan.Plan, dir, shown string) *Sweep {
	return &Sweep{plan: p, out: folder{dir, shown}, rows: map[string]outcome.Row{}}
}

// Survey returns the results so far, and checks what the other points need. It starts
// nothing, and writes no result.
func (s *Sweep) Survey(ctx context.Context) (*outcome.Results, error) {
	all, err := s.walk(nil)
	if err != nil {
		return nil, err
	}
	return all, checkWaiting(ctx, all)
}

// Run measures the points that are not finished, and writes the results of all. A point
// that fails is no error, and neither is the end of ctx: the results tell of both. They
// are not nil if any point was tried. The caller claims the folder, for [outcome.Files].
func (s *Sweep) Run(ctx context.Context, env *cli.Env) (*outcome.Results, error) {
	all, err := s.Survey(ctx)
	if err != nil {
		return nil, err
	}
	finished := all.Count(outcome.Finished)
	if finished < len(all.Rows) {
		if finished > 0 {
			fmt.Fprintf(env.Stderr, "Resuming, with %d of the points finished\n", finished)
		}
		all, err = s.measure(ctx, env)
		if all == nil {
			return nil, err
		}
	}
	return all, errors.Join(err, all.Write(s.out.path))
}

func (s *Sweep) measure(ctx context.Context, env *cli.Env) (all *outcome.Results, err error) {
	watch, err := monitor.Start(ctx, s.plan.Monitor, func(message string) { env.Warnf("%s", message) })
	if err != nil {
		return nil, err
	}
	defer watch.Close()
	m := &machine{plan: s.plan, out: s.out, env: env, monitor: watch}
	defer func() { err = errors.Join(err, m.leave()) }()
	return s.walk(func(p plan.Point) error { return m.measure(ctx, p) })
}

// errNotRun is the answer of a measurer that has not finished a point, for no fault of the point.
var errNotRun = errors.New("not run")

// A measurer finishes a point, or says why it could not.
type measurer func(plan.Point) error

// walk goes through the points in the order that needs the fewest starts and changes of
// clock. Each repeat takes the servers and clocks in the reverse order of the one before, so
// that a drift in time favours none. With a nil measurer it only reads.
func (s *Sweep) walk(measure measurer) (*outcome.Results, error) {
	all := &outcome.Results{}
	deployments := lo.CrossJoinBy2(s.plan.Servers, s.plan.Clocks, func(server *plan.Server, clock plan.Clock) plan.Point {
		return plan.Point{Server: server, Clock: clock}
	})
	for repeat := 1; repeat <= s.plan.Repeats; repeat++ {
		for _, p := range deployments {
			for _, workload := range s.plan.Workloads {
				p.Workload, p.Repeat = workload, repeat
				err := s.walkLoads(all, p, measure)
				if err != nil {
					return nil, err
				}
			}
		}
		slices.Reverse(deployments)
	}
	return all, nil
}

func (s *Sweep) walkLoads(all *outcome.Results, p plan.Point, measure measurer) error {
	var rows []outcome.Row
	visit := func(load plan.Load) (outcome.Row, error) {
		p.Load = load
		row, err := s.row(p, measure)
		if !slices.ContainsFunc(rows, func(r outcome.Row) bool { return r.Point.Load == load }) {
			rows = append(rows, row)
		}
		return row, err
	}
	for _, load := range p.Workload.Listed() {
		_, err := visit(load)
		if err != nil {
			return err
		}
	}
	wanted := p.Workload.Loads.Search
	if wanted != nil {
		bracket, err := scenario.Highest(wanted.Bounds(), func(rate float64) (bool, error) {
			row, err := visit(plan.Load{Rate: rate})
			if err == nil && row.Status != outcome.Finished {
				err = errNotRun
			}
			return row.Meets, err
		})
		if err != nil && !errors.Is(err, errNotRun) {
			return err
		}
		all.Searches = append(all.Searches, outcome.Search{Point: p, Bracket: bracket, Finished: err == nil})
	}
	slices.SortFunc(rows, outcome.ByLoad)
	all.Rows = append(all.Rows, rows...)
	return nil
}

// row returns a point's row, and measures the point first if it has not been tried.
func (s *Sweep) row(p plan.Point, measure measurer) (outcome.Row, error) {
	if row, known := s.rows[p.Name()]; known {
		return row, nil
	}
	row, err := s.stored(p)
	if err == nil && row.Status == outcome.Waiting && measure != nil {
		failure := measure(p)
		if failure == nil {
			row, err = s.stored(p)
		} else if !errors.Is(failure, errNotRun) {
			row.Status, row.Failure = outcome.Failed, failure.Error()
		}
	}
	if row.Status != outcome.Waiting {
		s.rows[p.Name()] = row
	}
	return row, err
}

// stored makes a point's row from its folder, so that a resumed sweep reports as an unbroken one,
// and an interrupted one still reports.
func (s *Sweep) stored(p plan.Point) (outcome.Row, error) {
	dir := s.out.join(outcome.PointsFolder, filepath.FromSlash(p.Name()))
	r, err := readMarker(dir, p)
	if r == nil || err != nil {
		return outcome.Row{Point: p, Status: outcome.Waiting}, err
	}
	runs, err := results.Load(context.Background(), []string{dir.join(results.RecordsFile).path}, false, p.Workload.Run.Figures)
	if err != nil {
		return outcome.Row{}, fmt.Errorf("%w; delete %s to measure the point again", err, dir.shown)
	}
	row := outcome.NewRow(p, runs[0].Summary)
	if r.Steps != "" {
		row.Steps = path.Join(outcome.PointsFolder, p.Name(), r.Steps)
	}
	return row, nil
}
