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
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/samber/lo"
	"go.yaml.in/yaml/v3"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/watch"
	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/scenario"
)

// A Sweep is a plan and the folder of its results. The plan's paths start from the
// working directory.
type Sweep struct {
	plan *Plan
	out  folder
	rows map[string]Row // of the points that are finished or have failed, by name
}

// New returns the sweep whose results are in the absolute path dir. Messages call that shown.
func New(p *Plan, dir, shown string) *Sweep {
	return &Sweep{plan: p, out: folder{dir, shown}, rows: map[string]Row{}}
}

// Survey returns the results so far, and checks what the other points need. It starts
// nothing, and writes no result.
func (s *Sweep) Survey(ctx context.Context) (*Results, error) {
	all, err := s.walk(nil)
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
	finished := all.Count(Finished)
	if finished < len(all.Rows) {
		if finished > 0 {
			fmt.Fprintf(env.Stderr, "Resuming, with %d of the points finished\n", finished)
		}
		all, err = s.measure(ctx, env)
		if all == nil {
			return nil, err
		}
	}
	return all, errors.Join(err, all.write(s.out.path))
}

func (s *Sweep) measure(ctx context.Context, env *cli.Env) (all *Results, err error) {
	watch, err := watch.Start(ctx, s.plan.Monitor, func(message string) { env.Warnf("%s", message) })
	if err != nil {
		return nil, err
	}
	defer watch.Close()
	m := &machine{plan: s.plan, out: s.out, env: env, monitor: watch}
	defer func() { err = errors.Join(err, m.leave()) }()
	return s.walk(func(p Point) error { return m.measure(ctx, p) })
}

// errNotRun is the answer of a measurer that has not finished a point, for no fault of the point.
var errNotRun = errors.New("not run")

// A measurer finishes a point, or says why it could not.
type measurer func(Point) error

// walk goes through the points in the order that needs the fewest starts and changes of
// clock. Each repeat takes the servers and clocks in the reverse order of the one before, so
// that a drift in time favours none. With a nil measurer it only reads.
func (s *Sweep) walk(measure measurer) (*Results, error) {
	all := &Results{}
	deployments := lo.CrossJoinBy2(s.plan.Servers, s.plan.Clocks, func(server *Server, clock Clock) Point {
		return Point{Server: server, Clock: clock}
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

func (s *Sweep) walkLoads(all *Results, p Point, measure measurer) error {
	var rows []Row
	visit := func(load Load) (Row, error) {
		p.Load = load
		row, err := s.row(p, measure)
		if !slices.ContainsFunc(rows, func(r Row) bool { return r.Point.Load == load }) {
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
			row, err := visit(Load{Rate: rate})
			if err == nil && row.Status != Finished {
				err = errNotRun
			}
			return row.Meets, err
		})
		if err != nil && !errors.Is(err, errNotRun) {
			return err
		}
		all.Searches = append(all.Searches, searched{Point: p, Bracket: bracket, Finished: err == nil})
	}
	slices.SortFunc(rows, byLoad)
	all.Rows = append(all.Rows, rows...)
	return nil
}

// row returns a point's row, and measures the point first if it has not been tried.
func (s *Sweep) row(p Point, measure measurer) (Row, error) {
	if row, known := s.rows[p.Name()]; known {
		return row, nil
	}
	row, err := s.stored(p)
	if err == nil && row.Status == Waiting && measure != nil {
		failure := measure(p)
		if failure == nil {
			row, err = s.stored(p)
		} else if !errors.Is(failure, errNotRun) {
			row.Status, row.Failure = Failed, failure.Error()
		}
	}
	if row.Status != Waiting {
		s.rows[p.Name()] = row
	}
	return row, err
}

// stored makes a point's row from its folder, so that a resumed sweep reports as an unbroken one,
// and an interrupted one still reports.
func (s *Sweep) stored(p Point) (Row, error) {
	dir := s.out.join(pointsFolder, filepath.FromSlash(p.Name()))
	r, err := readMarker(dir, p)
	if r == nil || err != nil {
		return Row{Point: p, Status: Waiting}, err
	}
	runs, err := results.Load(context.Background(), []string{dir.join(results.RecordsFile).path}, false, p.Workload.Run.Figures)
	if err != nil {
		return Row{}, fmt.Errorf("%w; delete %s to measure the point again", err, dir.shown)
	}
	row := newRow(p, runs[0].Summary)
	if r.Steps != "" {
		row.Steps = path.Join(pointsFolder, p.Name(), r.Steps)
	}
	return row, nil
}

// checkWaiting reads what the points that are still to run will need: a slip should not cost
// the start of a large model, nor show only hours into the sweep.
func checkWaiting(ctx context.Context, all *Results) error {
	checked := map[*Workload]bool{}
	for _, row := range all.Rows {
		if row.Status != Waiting {
			continue
		}
		p, o := row.Point, row.Point.Options()
		o.Server.URL = strings.ReplaceAll(o.Server.URL, portMark, "1")
		_, err := backend.Configure(o.Server)
		if err != nil {
			return inPlan("server "+p.Server.Name, err)
		}
		if checked[p.Workload] && o.Server.Route != model.Sticky {
			continue
		}
		checked[p.Workload] = true
		err = cmp.Or(drive.CheckWorkload(ctx, o, false), drive.CheckTokenizer(ctx, o.Text.Tokenizer))
		if err != nil {
			return inPlan("workload "+p.Workload.Name, err)
		}
	}
	return nil
}

func inPlan(part string, err error) error {
	_, onDisk := errors.AsType[*fs.PathError](err)
	if onDisk && errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%s: %w; paths start from the plan's folder", part, err)
	}
	return fmt.Errorf("%s: %w", part, err)
}

// A folder is a place under the sweep's output.
type folder struct {
	path  string // absolute, since a sweep works in its plan's folder
	shown string // as the user named it
}

func (f folder) join(names ...string) folder {
	rest := filepath.Join(names...)
	return folder{filepath.Join(f.path, rest), filepath.Join(f.shown, rest)}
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

func settingsOf(p Point) (map[string]string, error) {
	run := p.Options()
	run.Label, run.Figures = "", metrics.Options{} // these can be changed after the fact
	var values map[string]any
	text, err := yaml.Marshal(run)
	if err == nil {
		err = yaml.Unmarshal(text, &values)
	}
	if err != nil {
		return nil, err
	}
	if p.Server.Started() {
		values["command"] = p.Server.Command
	}
	if len(p.Server.GPUs) > 0 {
		values["gpus"] = p.Server.GPUs
	}
	for name, value := range p.Server.Env {
		values["env "+name] = value
	}
	settings := map[string]string{}
	for key, value := range values {
		sum := sha256.Sum256(fmt.Appendf(nil, "%v", value))
		settings[key] = fmt.Sprintf("%x", sum[:3])
	}
	return settings, nil
}

func writeMarker(dir folder, p Point, steps string) error {
	settings, err := settingsOf(p)
	if err != nil {
		return err
	}
	return outdir.WriteFile(command, dir.join(markerFile).path, func(w io.Writer) error {
		return json.NewEncoder(w).Encode(marker{pointSchema, steps, settings})
	})
}

// readMarker returns nil for a point that is not finished. It is an error if the point
// was measured with other settings: its figures must neither pass as p's nor be overwritten.
func readMarker(dir folder, p Point) (*marker, error) {
	file := dir.join(markerFile)
	data, err := os.ReadFile(file.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var r marker
	if err == nil {
		err = json.Unmarshal(data, &r)
	}
	if err == nil || r.Schema != "" {
		err = errors.Join(document.CheckSchema(r.Schema, pointSchema), err)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", file.shown, err)
	}
	settings, err := settingsOf(p)
	changed := differingKeys(r.Settings, settings)
	if err == nil && len(changed) > 0 {
		return nil, fmt.Errorf("%s was measured with another %s; name another --out, give the server or workload a new name, or delete that folder",
			dir.shown, strings.Join(changed, " and "))
	}
	return &r, err
}

// differingKeys leaves out where the API key comes from, which shapes no measurement.
func differingKeys(a, b map[string]string) []string {
	return lo.Filter(slices.Sorted(maps.Keys(lo.Assign(a, b))), func(key string, _ int) bool { return a[key] != b[key] && key != "api-key-env" })
}
