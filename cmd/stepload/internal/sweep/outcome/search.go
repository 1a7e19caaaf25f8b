package outcome

import (
	"fmt"
	"strings"

	"github.com/samber/lo"

	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/sweep/plan"
	"stepcheck/projector/scenario"
)

// A Search is the result of one for a server, a clock and a workload.
type Search struct {
	Point    plan.Point // less its Load
	Bracket  scenario.Bracket
	Finished bool
}

// An answer is the repeats of one search.
type answer struct {
	point   plan.Point
	repeats []Search
}

func (all *Results) answers() []answer {
	searches := lo.PartitionBy(all.Searches, func(s Search) series { return seriesOf(s.Point) })
	return lo.Map(searches, func(repeats []Search, _ int) answer { return answer{repeats[0].Point, repeats} })
}

func (a answer) finished() []Search {
	return lo.Filter(a.repeats, func(s Search, _ int) bool { return s.Finished })
}

// lowest returns the finished repeat that found the lowest rate, which is the one to rely on.
func (a answer) lowest() Search {
	return lo.MinBy(a.finished(), func(x, y Search) bool { return x.Bracket.Met < y.Bracket.Met })
}

// rate is 0 if no search is finished, or one has met the SLO at no rate.
func (a answer) rate() float64 { return a.lowest().Bracket.Met }

func (a answer) name() string { return deployment(a.point) + ", " + a.point.Workload.Name }

func (a answer) String() string {
	figures := a.point.Workload.Run.Figures
	text := fmt.Sprintf("%s: %s (%g%% of requests within %s)", a.name(), a.lowest().finding(unit(a.point.Workload)), figures.Attainment, figures.Objective)
	rates := lo.Map(a.finished(), func(s Search, _ int) string { return fmt.Sprint(s.Bracket.Met) })
	if len(lo.Uniq(rates)) > 1 {
		text += "; that is the lowest of the repeats, which found " + strings.Join(rates, ", ")
	}
	return text
}

func unit(w *plan.Workload) string { return results.RateUnit(!w.Run.Workload.Turns.IsZero()) }

func (s Search) finding(unit string) string {
	b := s.Bracket
	switch {
	case !s.Finished:
		return "the search for the highest rate is not finished"
	case b.Met == 0:
		return fmt.Sprintf("even %g %s a second miss the SLO", b.Missed, unit)
	case b.Missed == 0:
		return fmt.Sprintf("even %g %s a second, the end of the search, meet the SLO", b.Met, unit)
	}
	return fmt.Sprintf("%g %s a second meet the SLO, and %g do not", b.Met, unit, b.Missed)
}
