package results

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/report"
)

// A Run is a summary and the path that it was read from.
type Run struct {
	Path    string
	Side    string // if not empty, a path that it shares with its repeats
	Summary *metrics.Summary
}

// A comparison is the JSON of several runs.
type comparison struct {
	Schema string             `json:"schema"`
	Paths  []string           `json:"paths"`
	Runs   []*metrics.Summary `json:"runs"`
	Sides  []side             `json:"sides"`
}

// A side is the repeats of one run.
type side struct {
	Path        string       `json:"path"`
	Runs        []int        `json:"runs"`                  // indices of the comparison's
	Differences []Difference `json:"differences,omitempty"` // from the first side
	Failed      []string     `json:"failed_runs,omitempty"` // in which no request succeeded
	Conclusion  string       `json:"conclusion,omitempty"`

	title   string
	header  record.Header // of the first repeat
	repeats []Run
	sample  Sample
	caveat  string // ends the Conclusion, where there are no Differences
}

// Comparison sets runs side by side, each against the first.
func Comparison(runs []Run) *report.Document {
	c := comparison{Schema: "stepload.comparison/1", Sides: sidesOf(runs)}
	for _, run := range runs {
		c.Paths, c.Runs = append(c.Paths, run.Path), append(c.Runs, run.Summary)
	}
	d := &report.Document{
		Program: Program, Title: "Load tests compared", Verdict: c.verdict(), Tone: c.tone(), Notes: c.warnings(),
		Subtitle:  strings.Join(lo.Uniq(lo.Compact(lo.Map(c.Sides, func(s side, _ int) string { return s.header.Model }))), ", "),
		Simulated: slices.ContainsFunc(c.Runs, func(s *metrics.Summary) bool { return s.Header.Simulated }),
		Sections: []report.Section{
			{Table: report.NewTable(c.Sides,
				report.Text("", "run", func(s side) string { return s.Path }),
				report.Text("", "what was run", side.about))},
			c.figures(), {Plots: c.plots()}, summaryFile("comparison.csv", runs),
		},
		Data: c, DataFile: "comparison.json",
	}
	if len(c.Sides) == 1 {
		d.Title = "Repeated load test"
	}
	return d
}

// sidesOf groups the repeats, and compares each later side with the first. A run that is
// named twice is on two sides, since it is no repeat of itself.
func sidesOf(runs []Run) []side {
	named := map[string]int{}
	sides := lo.Map(lo.PartitionBy(lo.Range(len(runs)), func(i int) string {
		named[runs[i].Path]++
		return fmt.Sprint(named[runs[i].Path], " ", cmp.Or(runs[i].Side, strconv.Itoa(i)))
	}), func(indices []int, _ int) side { return newSide(runs, indices) })
	for i, name := range namesOf(sides) {
		sides[i].title = name
		if i > 0 && len(sides[i].sample) > 0 && len(sides[0].sample) > 0 {
			sides[i].compare(sides[0])
		}
	}
	return sides
}

func newSide(runs []Run, indices []int) side {
	first := runs[indices[0]]
	s := side{Path: first.Path, Runs: indices, header: first.Summary.Header}
	if len(indices) > 1 {
		s.Path = first.Side
	}
	for _, i := range indices {
		s.repeats = append(s.repeats, runs[i])
		if runs[i].Summary.Completed == 0 { // its zeros are no measurement of speed
			s.Failed = append(s.Failed, runs[i].Path)
		} else {
			s.sample = append(s.sample, Tested(runs[i].Summary))
		}
	}
	return s
}

// namesOf gives each side its label. Where labels repeat, it gives what differs, or else the path.
func namesOf(sides []side) []string {
	traits := lo.Map(sides, func(s side, _ int) []string { return traitsOf(s.header) })
	labels := lo.Map(sides, func(s side, _ int) string { return cmp.Or(s.header.Label, s.Path) })
	differences := lo.Map(traits, func(own []string, _ int) string {
		return strings.Join(lo.Without(own, lo.Intersect(traits...)...), ", ")
	})
	paths := lo.Map(sides, func(s side, _ int) string { return s.Path })
	return lo.FindOrElse([][]string{labels, differences}, paths, func(names []string) bool { return len(lo.Uniq(lo.Compact(names))) == len(sides) })
}

func traitsOf(h record.Header) []string {
	t := h.Traffic
	return lo.Compact([]string{
		h.Label, h.Model, h.Backend, describeTraffic(t), h.Route,
		"prompts of " + t.PromptTokens, "outputs of " + t.OutputTokens, cmp.Or(t.Turns, "1") + " turns", fmt.Sprint("seed ", t.Seed),
	})
}

func (s side) about() string {
	if s.header.Simulated {
		return Describe(s.repeats[0].Summary) + "; simulated"
	}
	return Describe(s.repeats[0].Summary)
}

func (s *side) compare(base side) {
	s.Differences = Differences(base.sample, s.sample)
	if len(s.Differences) > 0 {
		s.Conclusion = Conclusion(s.title, base.title, s.Differences)
		return
	}
	advice := "Repeat both, as with --repeat 5."
	if s.header.Virtual() {
		advice = "A simulation's noise is that of its --seed, so try others."
	}
	s.caveat = "With one run a side, stepload cannot know whether a change is more than noise. " + advice
	var changes []string
	for _, f := range s.sample[0] {
		from := base.sample.Mean(f.Key)
		if from > 0 && slices.Contains([]string{"output_throughput", "median_ttft_ms", "median_tpot_ms"}, f.Key) {
			changes = append(changes, inProse(f.Label)+" "+human.Signed(100*(s.sample.Mean(f.Key)/from-1)))
		}
	}
	s.Conclusion = s.caveat
	if len(changes) > 0 {
		s.Conclusion = fmt.Sprintf("%s against %s: %s. %s", s.title, base.title, strings.Join(changes, ", "), s.caveat)
	}
}

// verdict leads with what would void a comparison. Then it gives each later side's conclusion,
// with what they have in common once and last.
func (c comparison) verdict() string {
	var sentences, caveats []string
	simulated, measured := lo.FilterReject(c.Sides, func(s side, _ int) bool { return s.header.Simulated })
	if len(simulated) > 0 && len(measured) > 0 {
		sentences = append(sentences, fmt.Sprintf("Only %s was measured, and %s is simulated, so their differences include the model's error.", titles(measured), titles(simulated)))
	}
	failed := lo.FlatMap(c.Sides, func(s side, _ int) []string { return s.Failed })
	if len(failed) > 0 {
		sentences = append(sentences, fmt.Sprintf("No request succeeded in %s, which the comparison leaves out.", strings.Join(failed, " and ")))
	}
	partial := lo.Filter(c.Sides, func(s side, _ int) bool {
		return lo.SomeBy(s.repeats, func(r Run) bool { return r.Summary.Failed > 0 && r.Summary.Completed > 0 })
	})
	if len(partial) > 0 {
		sentences = append(sentences, fmt.Sprintf("Some requests failed in %s, and are in no latency.", titles(partial)))
	}
	if len(c.Sides) == 1 {
		sentences = append(sentences, fmt.Sprintf("%s was run %d times.", c.Sides[0].title, len(c.Runs)))
	}
	for _, s := range c.Sides[1:] {
		sentences = append(sentences, strings.TrimSpace(strings.TrimSuffix(s.Conclusion, s.caveat)))
		caveats = append(caveats, s.caveat)
	}
	return strings.Join(lo.Compact(append(sentences, lo.Uniq(caveats)...)), " ")
}

func titles(sides []side) string {
	return strings.Join(lo.Map(sides, func(s side, _ int) string { return s.title }), " and ")
}

func (c comparison) tone() report.Tone {
	count := lo.CountValuesBy(lo.FlatMap(c.Sides, func(s side, _ int) []Difference { return s.Differences }), func(d Difference) string { return d.Verdict })
	switch {
	case lo.SomeBy(c.Sides, func(s side) bool { return len(s.Failed) > 0 }), count[worse] > 0 && count[better] == 0:
		return report.Bad
	case count[worse] > 0:
		return report.Warn
	case count[better] > 0:
		return report.Good
	}
	return ""
}

// figures gives each side's figures, and each later side's changes from the first. Of repeats
// it gives the means of those that are tested.
func (c comparison) figures() (section report.Section) {
	samples := lo.Map(c.Sides, func(s side, _ int) Sample { return Sample{comparedFigures(s.repeats[0].Summary)} })
	if len(c.Runs) > len(c.Sides) {
		section.Note = "Each figure is the mean of its repeats."
		for i, s := range c.Sides {
			counts := []record.Figure{{Key: "runs", Label: "Runs", Value: float64(len(s.sample))}, {Key: "failed", Label: "Failed requests, in all", Value: float64(lo.SumBy(s.repeats, func(r Run) int { return r.Summary.Failed }))}}
			samples[i] = append(slices.Clone(s.sample), counts)
		}
	}
	columns := []report.Column[record.Figure]{labelColumn()}
	for i, s := range c.Sides {
		columns = append(columns,
			report.Number("", c.heading(s), human.Whole, func(f record.Figure) float64 { return samples[i].Mean(f.Key) }),
			report.Number("", "± (95%)", human.Percent, func(f record.Figure) float64 { return samples[i].margin(f.Key) }).Only(report.OnPage))
		if i > 0 {
			columns = append(columns, s.changeColumns(samples[0], samples[i])...)
		}
	}
	rows := lo.Filter(union(slices.Concat(samples...)...), func(f record.Figure, _ int) bool {
		return lo.SomeBy(samples, func(s Sample) bool { return s.Mean(f.Key) > 0 })
	})
	section.Table = report.NewTable(rows, columns...)
	return section
}

// heading marks a simulated side that stands beside a measured one.
func (c comparison) heading(s side) string {
	if s.header.Simulated && lo.SomeBy(c.Sides, func(other side) bool { return !other.header.Simulated }) {
		return s.title + " (simulated)"
	}
	return s.title
}

func (s side) changeColumns(base, own Sample) []report.Column[record.Figure] {
	if len(s.Differences) == 0 {
		return []report.Column[record.Figure]{report.Number("", "change", human.Signed, func(f record.Figure) model.Optional[float64] {
			from, to := base.Mean(f.Key), own.Mean(f.Key)
			return knownIf(from > 0 && from != to, 100*(to/from-1))
		})}
	}
	byKey := lo.SliceToMap(s.Differences, func(d Difference) (string, *Difference) { return d.Key, &d })
	return report.Within(func(f record.Figure) *Difference { return byKey[f.Key] },
		report.Number("", "change", human.Signed, func(d Difference) float64 { return d.Change }),
		report.Text("", "95% interval", Difference.interval),
		report.Text("", "verdict", func(d Difference) string { return d.Verdict }))
}

// comparedFigures keeps, of each latency, the median and the highest percentile.
func comparedFigures(s *metrics.Summary) record.Figures {
	figures := totals(s)
	for _, l := range s.Latencies() {
		all := s.Statistics(l) // mean, std, median, the percentiles, max
		for _, f := range []record.Figure{all[2], all[len(all)-2]} {
			f.Label = fmt.Sprintf("%s, %s (ms)", l.Label, f.Label)
			figures = append(figures, f)
		}
	}
	return figures
}

// warnings gives each kind once for a side, by the first repeat that has it.
func (c comparison) warnings() (all []string) {
	for _, s := range c.Sides {
		seen := map[string]bool{}
		for _, run := range s.repeats {
			for _, w := range lo.Reject(run.Summary.Warnings, func(w model.Warning, _ int) bool { return seen[w.Kind] }) {
				all = append(all, run.Path+": "+w.Message)
				seen[w.Kind] = true
			}
			if run.Summary.Failed > 0 && run.Summary.Completed > 0 {
				all = append(all, fmt.Sprintf("%s: %d of %s failed (%s), and a failed request is in no latency",
					run.Path, run.Summary.Failed, human.Plural(run.Summary.Count(), "request"), run.Summary.Failures[0].Cause))
			}
		}
		if len(s.Differences) > 0 && workloadOf(s.header) != workloadOf(c.Sides[0].header) {
			all = append(all, fmt.Sprintf("%s and %s ran different workloads, which may be all that their differences show", c.Sides[0].Path, s.Path))
		}
	}
	return all
}

// workloadOf returns what a run's repeats have in common.
func workloadOf(h record.Header) record.Traffic {
	h.Traffic.Seed, h.Traffic.MaxLength = 0, 0
	return h.Traffic
}

// CheckSlowdown fails if a figure of a later side is distinguishably worse than the first
// side's, and by more than limit percent. It is an error if the runs cannot tell.
func CheckSlowdown(env *cli.Env, runs []Run, limit float64) error {
	sides := sidesOf(runs)
	if len(sides) < 2 {
		return errors.New("--max-slowdown needs two things to compare, the baseline first")
	}
	var failures []error
	for _, s := range sides[1:] {
		if len(s.Failed)+len(sides[0].Failed) > 0 {
			return errors.New("--max-slowdown passes nothing while a run has failed")
		}
		if len(s.Differences) == 0 {
			return fmt.Errorf("--max-slowdown cannot know whether %s is slower with one run a side; repeat both, as with --repeat 5", s.title)
		}
		slower := lo.Filter(s.Differences, func(d Difference, _ int) bool { return d.slowdown() > limit })
		slices.SortStableFunc(slower, func(a, b Difference) int { return cmp.Compare(b.slowdown(), a.slowdown()) })
		d, found := lo.Find(slower, func(d Difference) bool { return d.Verdict == worse })
		if found {
			failures = append(failures, cli.Failedf("%s is more than %g%% worse than %s: %s", s.title, limit, sides[0].title, d))
		} else if len(slower) > 0 {
			env.Warnf("%s passes, but the runs are too noisy to rule out a slowdown: %s; more repeats would tell", s.title, slower[0])
		}
	}
	return errors.Join(failures...)
}
