// Package sweep measures the points of a plan, each into a folder of its own, and picks
// up where an earlier run of the plan stopped.
package sweep

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/samber/lo"
	"go.yaml.in/yaml/v3"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/prompt"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/watch"
	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/scenario"
)

// A Sweep is a plan and the folder of its results. The plan's paths start from the working directory.
type Sweep struct {
	Plan *Plan
	Out  string // absolute

	rows    map[string]Row    // of the points that are finished or have failed, by name
	measure func(Point) error // finishes a point, or says why it could not; nil while the sweep only reads
}

// errNotRun says that a point was not finished, for no fault of its own.
var errNotRun = errors.New("not run")

// Survey returns the results so far, and checks what the other points need. It starts
// nothing, and writes no result.
func (s *Sweep) Survey(ctx context.Context) (*Results, error) {
	s.rows = map[string]Row{}
	all, err := s.walk()
	if err != nil {
		return nil, err
	}
	return all, checkWaiting(ctx, all)
}

// Run measures the points that are not finished, and writes the results of all. A point
// that fails is no error, and neither is the end of ctx: the results tell of both. They
// are not nil if any point was tried. The caller claims the folder, for [Files].
func (s *Sweep) Run(ctx context.Context, env *cli.Env) (*Results, error) {
	all, err := s.Survey(ctx)
	if err != nil {
		return nil, err
	}
	if all.Count(waiting) > 0 {
		if all.Count(Finished) > 0 {
			env.Sayf("Resuming, with %d of the points finished", all.Count(Finished))
		}
		all, err = s.measureAll(ctx, env)
	}
	if all == nil {
		return nil, err
	}
	return all, errors.Join(err, all.write(s.Out))
}

func (s *Sweep) measureAll(ctx context.Context, env *cli.Env) (*Results, error) {
	monitor, err := watch.Start(ctx, s.Plan.Monitor, env.Warnf)
	if err != nil {
		return nil, err
	}
	defer monitor.Close()
	m := &machine{Sweep: s, Env: env, monitor: monitor}
	s.measure = func(p Point) error { return m.measure(ctx, p) }
	all, err := s.walk()
	m.leave()
	return all, errors.Join(err, m.stuck)
}

// walk goes through the points in the order that needs the fewest starts and changes of
// clock. Each repeat takes the servers and clocks in the reverse order of the one before, so
// that a drift in time favours none.
func (s *Sweep) walk() (*Results, error) {
	all := &Results{Schema: "stepload.sweep/1", Searches: []search{}}
	deployments := lo.CrossJoinBy2(s.Plan.Servers, s.Plan.Clocks, func(server *Server, clock Clock) Point { return Point{Server: server, Clock: clock} })
	for repeat := 1; repeat <= s.Plan.Repeats; repeat++ {
		for _, p := range deployments {
			for _, workload := range s.Plan.Workloads {
				p.Workload, p.Repeat = workload, repeat
				err := s.walkLoads(all, p)
				if err != nil {
					return nil, err
				}
			}
		}
		slices.Reverse(deployments)
	}
	all.compare()
	return all, nil
}

func (s *Sweep) walkLoads(all *Results, p Point) (err error) {
	rows := map[Load]Row{}
	for _, p.Load = range p.Workload.Listed() {
		rows[p.Load], err = s.row(p)
		if err != nil {
			return err
		}
	}
	wanted := p.Workload.Loads.Search
	if wanted != nil {
		bounds := scenario.Bounds{Lowest: wanted.From, Highest: wanted.To, Start: wanted.Start, Tolerance: wanted.Tolerance / 100}
		bracket, err := scenario.Highest(bounds, func(rate float64) (_ bool, err error) {
			p.Load = Load{Rate: rate}
			rows[p.Load], err = s.row(p)
			if err == nil && rows[p.Load].Status != Finished {
				err = errNotRun
			}
			return rows[p.Load].meets, err
		})
		if err != nil && !errors.Is(err, errNotRun) {
			return err
		}
		all.Searches = append(all.Searches, search{seriesOf(p), err == nil, bracket.Met, bracket.Missed, p})
	}
	all.Points = append(all.Points, slices.SortedFunc(maps.Values(rows), byLoad)...)
	return nil
}

// row returns a point's row, and measures the point first if it has not been tried.
func (s *Sweep) row(p Point) (Row, error) {
	if row, known := s.rows[p.Name()]; known {
		return row, nil
	}
	row, err := s.stored(p)
	if err == nil && row.Status == waiting && s.measure != nil {
		failure := s.measure(p)
		if failure == nil {
			row, err = s.stored(p)
		} else if !errors.Is(failure, errNotRun) {
			row.Status, row.Error = failed, failure.Error()
		}
	}
	if row.Status != waiting {
		s.rows[p.Name()] = row
	}
	return row, err
}

func (s *Sweep) folderOf(p Point) string {
	return filepath.Join(s.Out, pointsFolder, filepath.FromSlash(p.Name()))
}

// stored makes a point's row from its folder, so that a resumed sweep reports as an unbroken one,
// and an interrupted one still reports.
func (s *Sweep) stored(p Point) (Row, error) {
	row, dir := newRow(p), s.folderOf(p)
	m, err := readMarker(dir, p)
	if m == nil || err != nil {
		return row, err
	}
	runs, err := results.Load(context.Background(), []string{filepath.Join(dir, results.RecordsFile)}, false, p.Workload.Run.Figures)
	if err != nil {
		return row, fmt.Errorf("%w; delete %s to measure the point again", err, dir)
	}
	row.finish(runs[0].Summary)
	if m.Steps != "" {
		row.Steps = path.Join(pointsFolder, p.Name(), m.Steps)
	}
	return row, nil
}

// checkWaiting reads what the points that are still to run will need: a slip should not cost
// the start of a large model, nor show only hours into the sweep.
func checkWaiting(ctx context.Context, all *Results) error {
	toRun := lo.Filter(all.Points, func(r Row, _ int) bool { return r.Status == waiting })
	for _, row := range lo.UniqBy(toRun, func(r Row) [2]string { return [2]string{r.Server, r.Workload} }) {
		o := row.point.Options()
		o.Server.URL = strings.ReplaceAll(o.Server.URL, portMark, "1")
		part := "server " + row.Server
		_, err := backend.Configure(o.Server)
		first, _ := lo.Find(toRun, func(r Row) bool { return r.Workload == row.Workload })
		if err == nil && (first.Server == row.Server || o.Server.Route == model.Sticky) { // a workload may be slow to read
			_, unread := o.Text.LocalTokenizer(ctx)
			if errors.Is(unread, prompt.ErrUnsupported) { // it is left to the server
				unread = nil
			}
			part, err = "workload "+row.Workload, cmp.Or(o.CheckWorkload(ctx, false), unread)
		}
		if errors.As(err, new(*fs.PathError)) && errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("%s: %w; paths start from the plan's folder", part, err)
		} else if err != nil {
			return fmt.Errorf("%s: %w", part, err)
		}
	}
	return nil
}

const (
	markerFile  = "point.json"
	pointSchema = "stepload.point/1"
)

// A marker is written last into a point's folder, and marks the point as finished.
type marker struct {
	Schema string `json:"schema"`
	Steps  string `json:"steps,omitempty"` // the name of its step log
	// Settings has a short digest of each setting that shaped the measurement. The
	// settings themselves may hold secrets.
	Settings map[string]string `json:"settings"`
}

func settingsOf(p Point) map[string]string {
	run, values := p.Options(), map[string]any{}
	run.Label, run.Figures = "", metrics.Options{} // these can be changed after the fact
	text, _ := yaml.Marshal(run)                   // it was read from YAML
	_ = yaml.Unmarshal(text, &values)
	if p.Server.Started() {
		values["command"] = p.Server.Command
	}
	if len(p.Server.GPUs) > 0 {
		values["gpus"] = p.Server.GPUs
	}
	for name, value := range p.Server.Env {
		values["env "+name] = value
	}
	return lo.MapValues(values, func(value any, _ string) string {
		return fmt.Sprintf("%.3x", sha256.Sum256(fmt.Appendf(nil, "%v", value)))
	})
}

func writeMarker(dir string, p Point, steps string) error {
	return outdir.WriteFile(command, filepath.Join(dir, markerFile), func(w io.Writer) error {
		return json.NewEncoder(w).Encode(marker{pointSchema, steps, settingsOf(p)})
	})
}

// readMarker returns nil for a point that is not finished. It is an error if the point
// was measured with other settings: its figures must neither pass as p's nor be overwritten.
func readMarker(dir string, p Point) (*marker, error) {
	m, err := document.ReadFile("marker", filepath.Join(dir, markerFile), func(r io.Reader) (m marker, err error) {
		err = json.NewDecoder(r).Decode(&m)
		return m, cmp.Or(err, document.CheckSchema(m.Schema, pointSchema))
	})
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	changed := differingKeys(m.Settings, settingsOf(p))
	if err == nil && len(changed) > 0 {
		err = fmt.Errorf("%s was measured with another %s; name another --out, give the server or workload a new name, or delete that folder", dir, strings.Join(changed, " and "))
	}
	return &m, err
}

// differingKeys leaves out where the API key comes from, which shapes no measurement.
func differingKeys(a, b map[string]string) []string {
	return lo.Filter(slices.Sorted(maps.Keys(lo.Assign(a, b))), func(key string, _ int) bool { return a[key] != b[key] && key != "api-key-env" })
}
