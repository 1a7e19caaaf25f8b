package check

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/samber/lo"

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

// A ResultsReport is a Report whose runs are the figures of benchmark results. In a figure's
// groups, a phase is a device or a pair of devices, a size is a model, and a step is a result.
type ResultsReport struct {
	*Report
	Winners  Winners             `json:"winners"`
	Speedups []Speedup           `json:"speedups"`
	Errors   []LabelError        `json:"errors"`
	Results  []benchmarks.Played `json:"results"`

	pairs []sample
	by    []string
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

// A figure is one of Figures.
type figure struct {
	key, name, unit string
	of              func(benchmarks.Figures) model.Optional[float64]
}

var figures = [...]figure{
	{"tpot", "TPOT", "ms", func(f benchmarks.Figures) model.Optional[float64] { return f.TPOT }},
	{"ttft", "TTFT", "ms", func(f benchmarks.Figures) model.Optional[float64] { return f.TTFT }},
	{"throughput", "throughput", "output tokens/s", func(f benchmarks.Figures) model.Optional[float64] { return f.Throughput }},
}

const speedupKey, speedupName = "speedup", "speed-up"

// A sample is one measured number and its projection, which is 0 if that failed.
type sample struct {
	device, model       string
	experiment          string
	measured, projected float64
}

// JudgeResults scores TPOT, TTFT, throughput and the speed-ups in TPOT between devices, and holds
// each to the limits and the baseline, on the whole and on each device.
func JudgeResults(results []benchmarks.Played, o ResultOptions) (*ResultsReport, error) {
	err := o.check(results)
	if err != nil {
		return nil, err
	}
	r := &ResultsReport{Results: results, pairs: pairs(figures[0].samples(results)), by: o.By}
	var runs []Run
	add := func(key, name string, samples []sample) {
		if len(samples) > 0 {
			judged := len(o.Judged) == 0 || slices.Contains(o.Judged, key)
			runs = append(runs, Run{Score: scoreSamples(name, samples, results), Limits: o.Limits, Informational: !judged})
		}
	}
	for _, f := range figures {
		add(f.key, f.name, f.samples(results))
	}
	add(speedupKey, speedupName, r.pairs)
	if !slices.ContainsFunc(runs, func(run Run) bool { return !run.Informational }) {
		return nil, fmt.Errorf("the results do not have the figures that are to be judged: %v", o.Judged)
	}
	r.Report = Judge(runs, o.Baseline)
	r.Winners, r.Speedups = winners(r.pairs), speedups(r.pairs)
	r.Errors = labelErrors(results, lo.Uniq(slices.Concat(o.By, usualLabels)))
	n := lo.CountBy(results, func(r benchmarks.Played) bool { return r.Simulated })
	if n > 0 {
		r.notef("Simulated, not measured: %s. That proves nothing about a model's accuracy.", human.Plural(n, "result"))
	}
	n = lo.CountBy(results, func(r benchmarks.Played) bool { return r.InSample })
	if n > 0 {
		r.notef("The model was fitted on %s, so its error there understates the error on others.", human.Plural(n, "result"))
	}
	return r, nil
}

func (o ResultOptions) check(results []benchmarks.Played) error {
	keys := append(lo.Map(figures[:], func(f figure, _ int) string { return f.key }), speedupKey)
	unknown := lo.Without(o.Judged, keys...)
	if len(unknown) > 0 {
		return document.Unknown("figure", unknown[0], keys)
	}
	labels := lo.UniqKeys(lo.Map(results, func(r benchmarks.Played, _ int) map[string]string { return r.Labels })...)
	slices.Sort(labels)
	unknown = lo.Without(o.By, labels...)
	if len(unknown) > 0 {
		return document.Unknown("column", unknown[0], labels)
	}
	return nil
}

func (f figure) samples(results []benchmarks.Played) (samples []sample) {
	for _, r := range results {
		measured := f.of(r.Measured)
		if measured.Known {
			samples = append(samples, sample{r.Device, r.Model, r.Experiment, measured.Value, f.of(r.Projected).Or(0)})
		}
	}
	return samples
}

func scoreSamples(name string, samples []sample, results []benchmarks.Played) Score {
	s := Score{Name: name, Detail: detailResults, Groups: []Group{groupOf(samples, whole, "")}}
	s.Projector = cmp.Or(lo.Map(results, func(r benchmarks.Played, _ int) string { return r.Projector })...)
	s.Batches = digestOf(samples, func(s sample) string { return s.device + s.experiment })
	s.Times = digestOf(samples, func(s sample) string { return fmt.Sprintf("%s %s %.6g", s.device, s.experiment, s.measured) })
	for device, onDevice := range sorted(lo.GroupBy(samples, func(s sample) string { return s.device })) {
		s.Groups = append(s.Groups, groupOf(onDevice, device, ""))
		for name, ofModel := range sorted(lo.GroupBy(onDevice, func(s sample) string { return s.model })) {
			s.Groups = append(s.Groups, groupOf(ofModel, device, name))
		}
	}
	return s
}

func groupOf(samples []sample, phase, size string) Group {
	var t tally
	for _, s := range samples {
		if s.projected > 0 {
			t.Add(s.projected, s.measured)
		} else {
			t.failed++
		}
	}
	return t.group(phase, size)
}

// digestOf does not depend on the order of the samples. Stored baselines depend on its bytes.
func digestOf(samples []sample, text func(sample) string) string {
	lines := lo.Map(samples, func(s sample, _ int) string { return text(s) })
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

var usualLabels = []string{"model", "weights_dtype", "tp", "concurrency", "isl", "engine"}

// labelErrors groups the results by each of the labels that tells some of them apart.
func labelErrors(results []benchmarks.Played, labels []string) []LabelError {
	rows := []LabelError{}
	for _, label := range labels {
		byValue := lo.GroupBy(results, func(r benchmarks.Played) string { return r.Labels[label] })
		if len(byValue) < 2 {
			continue
		}
		for value, alike := range sorted(byValue) {
			row := LabelError{Label: label, Value: value, Results: len(alike), Figures: map[string]Group{}}
			for _, f := range figures {
				g := groupOf(f.samples(alike), whole, "")
				if g.Steps > 0 {
					row.Figures[f.key] = g
				}
			}
			rows = append(rows, row)
		}
	}
	return rows
}
