package report

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/report/chart"
	"stepcheck/report/replay"
)

// OfOverview sets runs side by side. The page holds each run's own too, so that it can be sent on alone.
func OfOverview(o *replay.Overview) *Document {
	runs := overview(o.Runs)
	findings := runs.findings()
	d := &Document{
		Title: human.Plural(len(runs), "run") + " side by side", Subtitle: runs.subtitle(),
		Facts: []Fact{{"runs", runs.subtitle()}}, Verdict: runs.verdict(findings), Notes: runs.notes(), Next: actions(findings),
		Simulated: slices.ContainsFunc(runs, func(r *Summary) bool { return r.Simulated }),
		Data:      o, DataFile: summaryFile,
	}
	name := Text("", "run", func(r *Summary) string { return r.Name }).
		Caveat(func(r *Summary) string { return sayIf(r.Simulated, "Simulated, not measured.") }).
		Link(func(r *Summary) string { return PartLink(slices.Index(runs, r)) })
	kinds := Text("", "findings", func(r *Summary) string {
		return strings.Join(lo.Uniq(lo.Map(r.Findings, func(f replay.Finding, _ int) string { return f.Kind })), " ")
	})
	scored := lo.Filter(runs, func(r *Summary, _ int) bool { return r.Projector != "" })
	d.Sections = []Section{
		{Title: "Serving", Note: runs.servingKey(), Table: tableOf(runs, name, servingColumns(func(r *Summary) *replay.Serving { return &r.Serving }))},
		{Title: "Accuracy", Table: tableOf(scored, name, figureColumns(OnPage, func(r *Summary) *replay.Figures { return &r.Figures }), []Column[*Summary]{kinds})},
		findingsSection(findings, ""),
		{Plots: runs.plots(d.Simulated)},
		summarySection(runs...),
	}
	for _, r := range runs {
		light := *r // for forty runs to make a page that can be sent
		light.Plots = replay.Plots{Course: lo.Slice(r.Plots.Course, 0, 1)}
		part := OfReplay(&light)
		part.Title = r.Name
		d.Parts = append(d.Parts, part)
	}
	return d
}

type overview []*Summary

func (o overview) subtitle() string {
	shared := func(otherwise string, says func(*Summary, int) string) string {
		all := lo.Uniq(lo.Map(o, says))
		if len(all) == 1 && all[0] != "" {
			return all[0]
		}
		return otherwise
	}
	return shared("Several deployments", func(r *Summary, _ int) string { return scoredAgainst(r) }) + "; " +
		shared("several clocks or levels of detail", func(r *Summary, _ int) string { return fmt.Sprintf("clock %s, detail %s", r.Clock, r.Detail) })
}

// notes returns the runs' notes, each once, with the runs that it is about.
func (o overview) notes() []string {
	notes := lo.Uniq(lo.FlatMap(o, func(r *Summary, _ int) []string { return r.Notes }))
	return lo.Map(notes, func(note string, _ int) string {
		about := lo.FilterMap(o, func(r *Summary, _ int) (string, bool) { return r.Name, slices.Contains(r.Notes, note) })
		if len(about) == len(o) {
			return note + " (every run)"
		}
		return note + " (" + strings.Join(about, ", ") + ")"
	})
}

func (o overview) servingKey() string {
	unqueued := slices.ContainsFunc(o, func(r *Summary) bool { return r.Serving.TTFTMS.Known && !r.Serving.QueueingMS.Known })
	return "Batch is the mean of requests a step, rates are tokens a second of step time, and capacity is that of the steps at the budget." +
		sayIf(unqueued, " TTFT leaves out queueing where the log does not show it.")
}

// findings returns those of all runs, most seconds first, each under its run's name.
func (o overview) findings() (all []replay.Finding) {
	for _, r := range o {
		for _, f := range r.Findings {
			f.Message, f.Advice = r.Name+": "+f.Message, r.Name+": "+f.Advice
			all = append(all, f)
		}
	}
	slices.SortStableFunc(all, func(a, b replay.Finding) int { return cmp.Compare(b.Seconds, a.Seconds) })
	return all
}

func tailITL(r *Summary) float64 { return p99(r.Serving.TokenGapMS) }

func meanITL(r *Summary) float64 { return mean(r.Serving.TokenGapMS) }

func capacity(r *Summary) float64 { return r.Serving.CapacityPerS.Or(math.NaN()) }

// leader names the run with the lowest or the highest figure, and the one at the other end. It is empty unless they differ.
func (o overview) leader(format string, highest bool, unit Unit, figure func(*Summary) float64) (sentence string, windows bool) {
	runs := lo.Reject(o, func(r *Summary, _ int) bool { return math.IsNaN(figure(r)) })
	slices.SortStableFunc(runs, func(a, b *Summary) int { return cmp.Compare(figure(a), figure(b)) })
	if highest {
		slices.Reverse(runs)
	}
	best, worst := lo.FirstOrEmpty(runs), lo.LastOrEmpty(runs)
	if len(runs) < 2 || figure(best) == figure(worst) {
		return "", false
	}
	return fmt.Sprintf(format, best.Name, unit(figure(best)), unit(figure(worst)), worst.Name), best.Windows+worst.Windows > 0
}

// verdict names the slow engines, and the runs that did best.
func (o overview) verdict(findings []replay.Finding) string {
	slow := lo.FilterMap(findings, func(f replay.Finding, _ int) (string, bool) { return f.Message, f.Kind == "slow_engine" })
	itl, _ := o.leader("Lowest p99 ITL: %s, with %s against %s for %s.", false, human.Millis, tailITL)
	byMean, windows := o.leader("Lowest mean ITL: %s, with %s against %s for %s.", false, human.Millis, meanITL)
	if windows {
		itl = cmp.Or(itl, byMean)
	}
	most, _ := o.leader("Highest capacity: %s, with %s tokens a second against %s for %s.", true, human.Number, capacity)
	return cmp.Or(strings.Join(lo.Compact(append(slow, itl, most)), " "), "No run leads in p99 ITL or in capacity.")
}

func (o overview) plots(simulated bool) (plots []chart.Plot) {
	rank := func(plot chart.Plot, c chart.Ranking, figure func(*Summary) float64) {
		for _, r := range o {
			if figure(r) > 0 {
				c.Bars = append(c.Bars, chart.Rank{Name: r.Name, Value: figure(r)})
			}
		}
		c.Note = sayIf(simulated, "Includes SIMULATED runs, which were not measured.")
		if len(c.Bars) > 0 {
			plot.Chart = c
			plots = append(plots, plot)
		}
	}
	rank(chart.Plot{Name: "token-gaps", Caption: "A decoding request waits a whole step for each token, so large prefills lengthen the tail."},
		chart.Ranking{Title: "Inter-token latency (ITL)", Label: "p99 ITL (ms)"}, tailITL)
	rank(chart.Plot{Name: "capacity", Caption: "What a run would deliver if every step were at its token budget. Runs with few such steps are left out."},
		chart.Ranking{Title: "Capacity", Label: "tokens a second in steps at the budget"}, capacity)
	return plots
}
