package check

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"math"
	"path"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/stat"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/model/human"
	"stepcheck/projector/benchmarks"
)

// ResultOptions say what results are held to.
type ResultOptions struct {
	Limits   Limits
	Baseline *Baseline // may be nil
	// Judged names the figures that can fail the check: "tpot", "ttft", "throughput" and "speedup". None means all.
	Judged []string
	By     []string // labels to group the errors by, besides the device
}

// A ResultsReport is a Report whose runs are the figures of benchmark results, grouped by device, or
// by pair of devices, and then by model.
type ResultsReport struct {
	*Report
	Winners  Winners             `json:"winners"`
	Speedups []Speedup           `json:"speedups"`
	Errors   []LabelError        `json:"errors"`
	Results  []benchmarks.Played `json:"results"`

	// Both go by the first figure that the results have, which is mostly TPOT.
	Worst    Worst     `json:"worst"`
	Outliers []Outlier `json:"outliers"` // the worst first

	pairs []point
	by    []string
}

// Worst is the device and model with the largest MAPE: among those with a few results, if any has them.
type Worst struct {
	Figure  string  `json:"figure"`
	Device  string  `json:"device"`
	Model   string  `json:"model"`
	Results int     `json:"results"`
	MAPEPct float64 `json:"mape_pct"`
	BiasPct float64 `json:"bias_pct"`
}

// An Outlier is a result that the model misses by far more than the others.
type Outlier struct {
	Source    model.Position `json:"source"`
	Setting   string         `json:"setting"`
	Measured  float64        `json:"measured"`
	Projected float64        `json:"projected"`
	ErrorPct  float64        `json:"error_pct"`
}

// A LabelError is the accuracy of each figure on the results that have one value of a label.
type LabelError struct {
	Label   string           `json:"label"`
	Value   string           `json:"value"`
	Results int              `json:"results"`
	Figures map[string]Group `json:"figures"`
}

// detailResults marks the score of a figure of benchmark results.
const detailResults model.Detail = "results"

// A figure is one of benchmarks.Figures.
type figure struct {
	key, column, name, unit string
	of                      func(benchmarks.Figures) model.Optional[float64]
}

var figures = [...]figure{
	{"tpot", "tpot_ms", "TPOT", "ms", func(f benchmarks.Figures) model.Optional[float64] { return f.TPOT }},
	{"ttft", "ttft_ms", "TTFT", "ms", func(f benchmarks.Figures) model.Optional[float64] { return f.TTFT }},
	{"throughput", "output_tok_s", "throughput", "output tokens/s", func(f benchmarks.Figures) model.Optional[float64] { return f.Throughput }},
}

const speedupKey, speedupName = "speedup", "speed-up"

// A point is one measured number and its projection, which is 0 if that failed.
type point struct {
	device, model       string
	experiment          string
	measured, projected float64
	result              *benchmarks.Played // nil for a speed-up
}

// JudgeResults scores TPOT, TTFT, throughput and the speed-ups in TPOT between devices, and holds
// each to the limits and the baseline, on the whole and on each device.
func JudgeResults(results []benchmarks.Played, o ResultOptions) (*ResultsReport, error) {
	err := o.check(results)
	if err != nil {
		return nil, err
	}
	r := &ResultsReport{Results: results, pairs: pairs(figures[0].points(results)), by: append([]string{sourceLabel}, o.By...)}
	var runs []Run
	add := func(key, name string, points []point) {
		if len(points) > 0 {
			judged := len(o.Judged) == 0 || slices.Contains(o.Judged, key)
			runs = append(runs, Run{Score: scorePoints(name, points, results), Limits: o.Limits, Informational: !judged})
		}
	}
	for _, f := range figures {
		add(f.key, f.name, f.points(results))
	}
	add(speedupKey, speedupName, r.pairs)
	if !slices.ContainsFunc(runs, func(run Run) bool { return !run.Informational }) {
		return nil, fmt.Errorf("the results do not have the figures that are to be judged: %v", o.Judged)
	}
	r.Report = Judge(runs, o.Baseline)
	r.Winners, r.Speedups = winners(r.pairs), speedups(r.pairs)
	r.Errors = labelErrors(results, lo.Uniq(slices.Concat(r.by, usualLabels)))
	r.Worst = worst(&r.Runs[0].Score)
	r.Outliers = outliers(r.lead().points(results))
	simulated, seen := lo.CountBy(results, func(r benchmarks.Played) bool { return r.Simulated }), lo.CountBy(results, func(r benchmarks.Played) bool { return r.InSample })
	r.Notes.AddIf(simulated > 0, "Simulated, not measured: %s. That proves nothing about a model's accuracy.", human.Plural(simulated, "result"))
	r.Notes.AddIf(seen > 0, "The model was fitted on %s, so its error there understates the error on others.", human.Plural(seen, "result"))
	return r, nil
}

// lead returns the first figure that the results have.
func (r *ResultsReport) lead() figure {
	return lo.FindOrElse(figures[:], figures[0], func(f figure) bool { return f.name == r.Runs[0].Name })
}

func worst(s *Score) Worst {
	const few = 3
	g := lo.MaxBy(lo.Filter(s.Groups, func(g Group, _ int) bool { return g.Part != "" }), func(a, b Group) bool {
		return cmp.Or(cmp.Compare(min(a.Count, few), min(b.Count, few)), cmp.Compare(a.MAPEPct, b.MAPEPct)) > 0
	})
	return Worst{s.Name, g.Name, g.Part, g.Count, g.MAPEPct, g.BiasPct}
}

// outliers returns the worst few of the points that are off by a quarter, and by four times as much as the median one.
func outliers(points []point) []Outlier {
	const most = 20
	miss := func(p point) float64 { return math.Abs(math.Log(p.projected / p.measured)) }
	points = projectedOnly(points)
	slices.SortStableFunc(points, func(a, b point) int { return cmp.Compare(miss(b), miss(a)) })
	return lo.FilterMap(lo.Slice(points, 0, most), func(p point, _ int) (Outlier, bool) {
		o := Outlier{p.result.Source, p.setting(), p.measured, p.projected, 100 * (p.projected/p.measured - 1)}
		return o, miss(p) > max(math.Log(1.25), 4*miss(points[len(points)/2]))
	})
}

// setting says what ran, as in "qwen3-32b on h200, TP 2, 1024 in, 128 out, 64 at once".
func (p point) setting() string {
	text := path.Base(p.model) + " on " + p.device
	for _, part := range [][2]string{{"tp", ", TP %s"}, {"isl", ", %s in"}, {"osl", ", %s out"}, {"concurrency", ", %s at once"}} {
		if p.result != nil && p.result.Labels[part[0]] != "" {
			text += fmt.Sprintf(part[1], p.result.Labels[part[0]])
		}
	}
	return text
}

func (o ResultOptions) check(results []benchmarks.Played) error {
	keys := append(lo.Map(figures[:], func(f figure, _ int) string { return f.key }), speedupKey)
	unknown := lo.Without(o.Judged, keys...)
	if len(unknown) > 0 {
		return document.Unknown("figure", unknown[0], keys)
	}
	labels := lo.UniqKeys(lo.Map(results, func(r benchmarks.Played, _ int) map[string]string { return r.Labels })...)
	slices.Sort(labels)
	unknown = lo.Without(o.By, append(labels, sourceLabel)...)
	if len(unknown) > 0 {
		return document.Unknown("column", unknown[0], labels)
	}
	return nil
}

func (f figure) points(results []benchmarks.Played) []point {
	return lo.FilterMap(results, func(r benchmarks.Played, i int) (point, bool) {
		return point{r.Device, r.Model, r.Experiment, f.of(r.Measured).Value, f.of(r.Projected).Or(0), &results[i]}, f.of(r.Measured).Known
	})
}

func scorePoints(name string, points []point, results []benchmarks.Played) Score {
	s := Score{Name: name, Detail: detailResults, Groups: []Group{groupOf(points, whole, "")}}
	s.Projector = cmp.Or(lo.Map(results, func(r benchmarks.Played, _ int) string { return r.Projector })...)
	s.Batches = digestOf(points, func(p point) string { return p.device + p.experiment })
	s.Times = digestOf(points, func(p point) string { return fmt.Sprintf("%s %s %.6g", p.device, p.experiment, p.measured) })
	for device, onDevice := range sorted(lo.GroupBy(points, func(p point) string { return p.device })) {
		s.Groups = append(s.Groups, groupOf(onDevice, device, ""))
		for name, ofModel := range sorted(lo.GroupBy(onDevice, func(p point) string { return p.model })) {
			s.Groups = append(s.Groups, groupOf(ofModel, device, name))
		}
	}
	return s
}

func groupOf(points []point, name, part string) Group {
	var t tally
	for _, p := range points {
		if p.projected > 0 {
			t.Add(p.projected, p.measured)
		} else {
			t.failed++
		}
	}
	return t.group(name, part)
}

// digestOf does not depend on the order of the points. Stored baselines depend on its bytes.
func digestOf(points []point, text func(point) string) string {
	lines := lo.Map(points, func(p point, _ int) string { return text(p) })
	slices.Sort(lines)
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", lines))
	return hex.EncodeToString(sum[:8])
}

// sorted yields a map's entries by key, with shorter numbers first.
func sorted[V any](m map[string]V) func(yield func(string, V) bool) {
	return func(yield func(string, V) bool) {
		for _, key := range slices.SortedFunc(maps.Keys(m), compareLabels) {
			if !yield(key, m[key]) {
				return
			}
		}
	}
}

func compareLabels(a, b string) int {
	x, _ := strconv.Atoi(a) // 0 for a word
	y, _ := strconv.Atoi(b)
	return cmp.Or(cmp.Compare(x, y), cmp.Compare(a, b))
}

// sourceLabel groups the results by their data source.
const sourceLabel = "source"

var usualLabels = []string{"model", "weights_dtype", "tp", "concurrency", "isl", "engine"}

// labelErrors groups the results by each of the labels that tells some of them apart.
func labelErrors(results []benchmarks.Played, labels []string) []LabelError {
	rows := []LabelError{}
	for _, label := range labels {
		byValue := errorsBy(results, label, func(r benchmarks.Played) string {
			if label == sourceLabel {
				return cmp.Or(r.Labels[label], filepath.Base(r.Source.File))
			}
			return r.Labels[label]
		})
		if len(byValue) > 1 {
			rows = append(rows, byValue...)
		}
	}
	return rows
}

func errorsBy(results []benchmarks.Played, label string, valueOf func(benchmarks.Played) string) (rows []LabelError) {
	for value, alike := range sorted(lo.GroupBy(results, valueOf)) {
		row := LabelError{Label: label, Value: value, Results: len(alike), Figures: map[string]Group{}}
		for _, f := range figures {
			g := groupOf(f.points(alike), whole, "")
			if g.Count > 0 {
				row.Figures[f.key] = g
			}
		}
		rows = append(rows, row)
	}
	return rows
}

// clearLead is how much faster one device of a pair must be measured to count as its winner.
// The same setting, measured again weeks later, differs by about as much.
const clearLead = 1.05

// Winners counts the pairs of results that differ only in their device, by TPOT.
type Winners struct {
	Pairs int `json:"pairs"`
	Clear int `json:"clear"` // one device is measured over 5% faster
	Wrong int `json:"wrong"` // of the clear ones, those in which the model picks the other
}

// A Speedup is the geometric mean of the speed-ups in TPOT from one device to another.
type Speedup struct {
	Devices   string  `json:"devices"` // as in "h200 -> b200"
	Measured  float64 `json:"measured"`
	Projected float64 `json:"projected"`
	Winners

	errors Group
}

// pairs returns the speed-up between each two devices that ran the same experiment.
func pairs(tpot []point) (found []point) {
	for experiment, alike := range sorted(lo.GroupBy(projectedOnly(tpot), func(p point) string { return p.experiment })) {
		var seen []point
		for device, repeats := range sorted(lo.GroupBy(alike, func(p point) string { return p.device })) {
			from := meanOf(repeats)
			for _, to := range seen {
				found = append(found, point{device + " -> " + to.device, from.model, experiment, from.measured / to.measured, from.projected / to.projected, nil})
			}
			seen = append(seen, from)
		}
	}
	return found
}

// meanOf returns the first point with the geometric means of all.
func meanOf(points []point) point {
	mean := points[0]
	mean.measured = stat.GeometricMean(lo.Map(points, func(p point, _ int) float64 { return p.measured }), nil)
	mean.projected = stat.GeometricMean(lo.Map(points, func(p point, _ int) float64 { return p.projected }), nil)
	return mean
}

func projectedOnly(points []point) []point {
	return lo.Filter(points, func(p point, _ int) bool { return p.projected > 0 })
}

func winners(pairs []point) Winners {
	led := lo.Filter(pairs, func(p point, _ int) bool { return max(p.measured, 1/p.measured) > clearLead })
	return Winners{len(pairs), len(led), lo.CountBy(led, func(p point) bool { return (p.measured > 1) != (p.projected > 1) })}
}

func speedups(pairs []point) []Speedup {
	rows := []Speedup{}
	for devices, alike := range sorted(lo.GroupBy(pairs, func(p point) string { return p.device })) {
		mean := meanOf(alike)
		rows = append(rows, Speedup{devices, mean.measured, mean.projected, winners(alike), groupOf(alike, devices, "")})
	}
	return rows
}
