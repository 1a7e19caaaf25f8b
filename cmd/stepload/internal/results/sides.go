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
	"stepcheck/model/human"
	"stepcheck/projector/load/record"
	"stepcheck/report/table"
)

// A side is the repeats of one run.
type side struct {
	Path        string       `json:"path"`
	Runs        []int        `json:"runs"`                  // indices of the comparison's
	Differences []Difference `json:"differences,omitempty"` // from the first side
	Conclusion  string       `json:"conclusion,omitempty"`

	title   string
	repeats []Run
	sample  Sample

	changes, caveat string // the two parts of the Conclusion, where there are no Differences
}

// sidesOf groups the repeats, and compares each later side with the first.
func sidesOf(runs []Run) []side {
	var sides []side
	for _, indices := range repeatsOf(runs) {
		first := runs[indices[0]]
		s := side{Path: lo.Ternary(len(indices) > 1, first.Side, first.Path), Runs: indices}
		s.title = cmp.Or(first.Summary.Header.Label, s.Path)
		for _, i := range indices {
			s.repeats, s.sample = append(s.repeats, runs[i]), append(s.sample, Tested(runs[i].Summary))
		}
		if len(sides) > 0 {
			s.compare(sides[0])
		}
		sides = append(sides, s)
	}
	return sides
}

// repeatsOf returns the indices of each side's runs. A run that is named twice is on two
// sides, since it is no repeat of itself.
func repeatsOf(runs []Run) [][]int {
	named := map[string]int{}
	return lo.PartitionBy(lo.Range(len(runs)), func(i int) string {
		named[runs[i].Path]++
		return fmt.Sprint(named[runs[i].Path], " ", cmp.Or(runs[i].Side, strconv.Itoa(i)))
	})
}

func (s *side) compare(base side) {
	s.Differences = Differences(base.sample, s.sample)
	if len(s.Differences) > 0 {
		s.Conclusion = Conclusion(s.title, base.title, s.Differences)
		return
	}
	advice := "Repeat both, as with --repeat 5."
	if s.repeats[0].Summary.Header.Virtual() {
		advice = "A simulation's noise is that of its --seed, so try others."
	}
	s.caveat = "With one run a side, stepload cannot know whether a change is more than noise. " + advice
	s.changes = s.mainChanges(base)
	s.Conclusion = strings.TrimSpace(s.changes + " " + s.caveat)
}

// mainChanges returns a sentence, or none if the sides have no such figure in common.
func (s *side) mainChanges(base side) string {
	var changes []string
	for _, key := range []string{"output_throughput", "median_ttft_ms", "median_tpot_ms"} {
		figure, found := lo.Find(s.sample[0], func(f record.Figure) bool { return f.Key == key })
		from := lo.Mean(base.sample.values(key))
		if found && from > 0 {
			changes = append(changes, inProse(figure.Label)+" "+human.Signed(100*(lo.Mean(s.sample.values(key))/from-1)))
		}
	}
	return lo.Ternary(changes == nil, "", fmt.Sprintf("%s against %s: %s.", s.title, base.title, strings.Join(changes, ", ")))
}

// conclusions gives each later side's, with what they have in common once and last.
func conclusions(sides []side) []string {
	var sentences, caveats []string
	for _, s := range sides[1:] {
		sentences = append(sentences, lo.Ternary(s.caveat == "", s.Conclusion, s.changes))
		caveats = append(caveats, s.caveat)
	}
	return lo.Compact(append(sentences, lo.Uniq(caveats)...))
}

func repeated(sides []side) bool {
	return slices.ContainsFunc(sides, func(s side) bool { return len(s.Runs) > 1 })
}

const repeatsNote = "Each figure is the mean of its repeats, ± its 95% confidence interval."

// repeatsTable gives each side's means, and each later side's differences from the first.
func repeatsTable(sides []side) table.Table {
	t := table.Table{Header: []string{""}}
	runs, failed := []string{"Runs"}, []string{"Failed requests, in all"}
	var figures []record.Figure
	for _, s := range sides {
		figures = slices.Concat(figures, slices.Concat(s.sample...))
		t.Header = append(t.Header, s.title)
		runs = append(runs, strconv.Itoa(len(s.Runs)))
		failed = append(failed, human.Count(lo.SumBy(s.repeats, func(r Run) int { return r.Summary.Failed })))
		if len(s.Differences) > 0 {
			t.Header, t.Left = append(t.Header, "change", "95% interval", ""), append(t.Left, len(t.Header)+2)
			runs, failed = append(runs, "", "", ""), append(failed, "", "", "")
		}
	}
	t.Add(runs...)
	t.Add(failed...)
	for _, f := range lo.UniqBy(figures, func(f record.Figure) string { return f.Key }) {
		row := []string{f.Label}
		for _, s := range sides {
			row = append(append(row, meanText(s.sample.values(f.Key))), s.differenceCells(f.Key)...)
		}
		t.Add(row...)
	}
	return withoutZeros(t)
}

func (s side) differenceCells(key string) []string {
	d, found := lo.Find(s.Differences, func(d Difference) bool { return d.Key == key })
	switch {
	case found:
		return []string{human.Signed(d.Change), d.interval(), d.Verdict}
	case len(s.Differences) > 0:
		return []string{"", "", ""}
	}
	return nil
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
