package report

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report/chart"
	"stepcheck/report/page"
	"stepcheck/report/table"
)

const (
	itlPlot      = "token-gaps"
	capacityPlot = "capacity"

	overviewFindings = 6 // on a terminal
)

// An Overview sets several runs side by side. Make one with [NewOverview].
type Overview struct {
	Schema string        `json:"schema"`
	Runs   []OverviewRun `json:"runs"`
}

// An OverviewRun is a run's summary under its short name, which is also that of the
// folder with its own report.
type OverviewRun struct {
	Name string `json:"name"`
	*Summary
}

// NewOverview returns the overview of runs, in that order. Runs of one deployment are taken for
// a fleet: one that is slower than the others gains a "slow_engine" finding.
func NewOverview(runs []OverviewRun) *Overview {
	for _, fleet := range lo.GroupBy(runs, fleetOf) {
		if len(fleet) > 1 {
			findSlowRuns(fleet)
		}
	}
	return &Overview{Schema: "stepcheck.overview/1", Runs: runs}
}

// WriteText writes the overview for a terminal.
func (o *Overview) WriteText(w io.Writer) error {
	var out screen
	out.paragraph("", o.subtitle())
	for _, note := range o.notes() {
		out.paragraph("", note)
	}
	out.table(pick(o.accuracyTable(), "run", "steps", "actual", "efficiency", "MAPE", "bias", "findings"))
	out.table(pick(o.servingTable(), "run", "batch", "prefill/s", "decode/s", "p50 ITL", "p99 ITL", "p99 TTFT", "budget", "capacity"))
	out.paragraph("", o.servingKey())
	out.WriteString("\n")
	for _, sentence := range o.verdict() {
		out.paragraph("", sentence)
	}
	findings := o.findings()
	if len(findings) > 0 {
		out.WriteString("\nFindings, by the time they account for\n")
		for _, f := range findings[:min(len(findings), overviewFindings)] {
			out.finding(f, "")
		}
		out.more(len(findings)-overviewFindings, "finding")
		out.next(actions(findings))
	}
	return out.writeTo(w)
}

// WriteFiles writes the summaries, plots and page of the overview itself. The page holds
// each run's own too, if that was written, so that it can be sent on alone.
func (o *Overview) WriteFiles(create CreateFunc, command string) error {
	links := lo.Map(o.Runs, func(_ OverviewRun, i int) string { return page.PartLink(i) })
	p := &page.Page{
		Title: human.Plural(len(o.Runs), "run") + " side by side", Subtitle: o.subtitle(),
		Verdict: strings.Join(o.verdict(), " "), Next: actions(o.findings()), Notes: o.notes(),
		Lead: []page.Table{
			{Title: "Serving", Table: o.servingTable(), Links: links, Note: o.servingKey()},
			{Title: "Accuracy", Table: o.accuracyTable(), Links: links},
		},
		Findings:   lo.Map(o.findings(), func(f Finding, _ int) page.Finding { return f.card(model.Position.String) }),
		NoFindings: "None.", Plots: o.plots(), Command: command,
	}
	for _, r := range o.Runs {
		p.Deployment = append(p.Deployment, page.Fact{Name: r.Name, Value: strings.Join(lo.Compact([]string{r.Log, r.subtitle(), r.counts()}), ". ")})
		part := lo.FromPtr(r.page)
		part.Title, part.Command = r.Name, ""
		p.Parts = append(p.Parts, &part)
	}
	return create.results(o, lo.Map(o.Runs, func(r OverviewRun, _ int) *Summary { return r.Summary }), p)
}

// shared returns what says gives for every run, or "" if they differ.
func (o *Overview) shared(says func(*Summary) string) string {
	all := lo.Uniq(lo.Map(o.Runs, func(r OverviewRun, _ int) string { return says(r.Summary) }))
	if len(all) == 1 {
		return all[0]
	}
	return ""
}

func (o *Overview) subtitle() string {
	reading := o.shared(func(s *Summary) string { return fmt.Sprintf("clock %s, detail %s", s.Clock, s.Detail) })
	return cmp.Or(o.shared((*Summary).subtitle), "Several deployments") + "; " + cmp.Or(reading, "several clocks or levels of detail")
}

// notes returns the runs' notes, each once, with the runs that it is about.
func (o *Overview) notes() []string {
	var notes []string
	about := map[string][]string{}
	for _, r := range o.Runs {
		for _, note := range slices.Concat(lo.Ternary(r.Simulated, []string{page.SimulatedNote}, nil), r.Notes) {
			about[note] = append(about[note], r.Name)
			notes = append(notes, note)
		}
	}
	return lo.Map(lo.Uniq(notes), func(note string, _ int) string {
		return fmt.Sprintf("%s (%s)", note, lo.Ternary(len(about[note]) == len(o.Runs), "every run", strings.Join(about[note], ", ")))
	})
}

func (o *Overview) accuracyTable() table.Table {
	t := table.Table{Header: row("run", figuresHeader(), []string{"findings"}), Left: []int{8}}
	for _, r := range o.Runs {
		kinds := lo.Uniq(lo.Map(r.Findings, func(f Finding, _ int) string { return f.Kind }))
		t.Add(row(r.Name, r.cells(), []string{strings.Join(kinds, " ")})...)
	}
	return t
}

func (o *Overview) servingTable() table.Table {
	t := table.Table{Header: row("run", servingHeader())}
	for _, r := range o.Runs {
		t.Add(row(r.Name, r.Serving.cells())...)
	}
	return t
}

func (o *Overview) servingKey() string {
	key := "Batch is the mean of requests a step, rates are tokens a second of step time, and capacity is that of the steps at the budget."
	if slices.ContainsFunc(o.Runs, func(r OverviewRun) bool { return r.Serving.TTFTMS.Known && !r.Serving.QueueingMS.Known }) {
		key += " TTFT leaves out queueing where the log does not show it."
	}
	return key
}

// findings returns those of all runs, most seconds first, each under its run's name.
func (o *Overview) findings() []Finding {
	var all []Finding
	for _, r := range o.Runs {
		for _, f := range r.Findings {
			f.Message, f.Advice = r.Name+": "+f.Message, r.Name+": "+f.Advice
			all = append(all, f)
		}
	}
	slices.SortStableFunc(all, mostSeconds)
	return all
}

func tailITL(r OverviewRun) float64 {
	return r.Serving.TokenGapMS.Or(Distribution{P99: math.NaN()}).P99
}

func capacity(r OverviewRun) float64 { return r.Serving.CapacityPerS.Or(math.NaN()) }

// verdict names the slow engines, and the runs that did best.
func (o *Overview) verdict() []string {
	sentences := lo.FilterMap(o.findings(), func(f Finding, _ int) (string, bool) { return f.Message, f.Kind == "slow_engine" })
	ranked := func(figure func(OverviewRun) float64) (first, last OverviewRun, ok bool) {
		runs := lo.Reject(o.Runs, func(r OverviewRun, _ int) bool { return math.IsNaN(figure(r)) })
		slices.SortStableFunc(runs, func(a, b OverviewRun) int { return cmp.Compare(figure(a), figure(b)) })
		first, last = lo.FirstOrEmpty(runs), lo.LastOrEmpty(runs)
		return first, last, len(runs) > 1 && figure(first) < figure(last)
	}
	best, worst, ok := ranked(tailITL)
	if ok {
		sentences = append(sentences, fmt.Sprintf("Lowest p99 ITL: %s, with %s against %s for %s.",
			best.Name, ms(best.Serving.TokenGapMS, p99), ms(worst.Serving.TokenGapMS, p99), worst.Name))
	}
	worst, best, ok = ranked(capacity)
	if ok {
		sentences = append(sentences, fmt.Sprintf("Highest capacity: %s, with %s tokens a second against %s for %s.",
			best.Name, human.Number(capacity(best)), human.Number(capacity(worst)), worst.Name))
	}
	if len(sentences) == 0 {
		return []string{"No run leads in p99 ITL or in capacity."}
	}
	return sentences
}

func (o *Overview) plots() []page.Plot {
	ranking := func(title, label string, figure func(OverviewRun) float64) chart.Ranking {
		c := chart.Ranking{Title: title, Label: label}
		for _, r := range o.Runs {
			bar := chart.Rank{Name: r.Name, Value: figure(r)}
			if math.IsNaN(bar.Value) {
				bar = chart.Rank{Name: r.Name + " (unknown)"}
			}
			c.Bars = append(c.Bars, bar)
			if r.Simulated {
				c.Note = "Includes SIMULATED runs, which were not measured."
			}
		}
		return c
	}
	plots := []page.Plot{{
		Name: itlPlot, Chart: ranking("Inter-token latency (ITL)", "p99 ITL (ms)", tailITL),
		Caption: "A decoding request waits a whole step for each token, so large prefills lengthen the tail.",
	}, {
		Name: capacityPlot, Chart: ranking("Capacity", "tokens a second in steps at the budget", capacity),
		Caption: "What a run would deliver if every step were at its token budget. It is unknown where few steps were.",
	}}
	return slices.DeleteFunc(plots, func(p page.Plot) bool {
		return !slices.ContainsFunc(p.Chart.(chart.Ranking).Bars, func(bar chart.Rank) bool { return bar.Value > 0 })
	})
}
