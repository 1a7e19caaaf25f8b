package results

import (
	"fmt"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/scenario"
	"stepcheck/report/page"
)

// Program is the name that heads each page.
const Program = "stepload"

// RunPage returns the page of one run. It leaves out the command line, which may hold a key.
func RunPage(s *metrics.Summary) *page.Page {
	p := &page.Page{
		Program: Program, Title: "Load test", Subtitle: Describe(s), Simulated: s.Header.Simulated,
		Figures: headline(s), Notes: messages(s.Warnings),
	}
	all := plots(s)
	p.Opening, p.Plots = lo.Slice(all, 0, 2), lo.Drop(all, 2) // the two over time come first
	p.Verdict, p.Tone = runVerdict(s)
	for _, t := range tables(s) {
		if t.Title == totalsTitle {
			t.Header = []string{"figure", "value"}
			p.Tables = append(p.Tables, t)
		} else {
			p.Lead = append(p.Lead, t)
		}
	}
	h := s.Header
	p.Deployment = lo.Filter([]page.Fact{
		{Name: "Server", Value: strings.Join(lo.Uniq(append([]string{h.URL}, h.Replicas...)), ", ")}, {Name: "Model", Value: h.Model},
		{Name: "Prompt tokens", Value: h.Traffic.PromptTokens}, {Name: "Output tokens", Value: h.Traffic.OutputTokens},
		{Name: "Trace", Value: h.Traffic.Trace}, {Name: "Run", Value: h.Run},
	}, func(f page.Fact, _ int) bool { return f.Value != "" })
	return p
}

func messages(warnings []model.Warning) []string {
	return lo.Map(warnings, func(w model.Warning, _ int) string { return w.Message })
}

func runVerdict(s *metrics.Summary) (verdict string, tone page.Tone) {
	if s.Completed == 0 {
		return "No request succeeded.", page.Bad
	}
	verdict = fmt.Sprintf("The server completed %s in %s, or %s a second.",
		human.Plural(s.Completed, "request"), human.Seconds(s.Duration.Seconds()), human.Number(s.RequestRate().Value))
	if s.Attainment().Known {
		verdict = fmt.Sprintf("%s of %s met the SLO %s, for a goodput of %s a second.",
			human.Count(s.Good), human.Plural(s.Completed+s.Failed+s.Ending.Unsent, "request"), s.Options.Objective, human.Number(s.Goodput().Value))
	}
	if s.Failed > 0 {
		verdict += fmt.Sprintf(" %s failed, most often with %q.", human.Plural(s.Failed, "request"), s.Failures[0].Example)
	}
	t := s.Header.Traffic
	overloaded := t.Rate > 0 && t.RampTo == 0 && scenario.Overloaded(s.Requests)
	if overloaded {
		verdict = "The latency was still growing at the end, so the server cannot keep up this rate. " + verdict
	}
	if len(s.Warnings) > 0 {
		verdict += fmt.Sprintf(" See the %s under the plots.", lo.Ternary(len(s.Warnings) == 1, "warning", "warnings"))
	}
	switch want := s.Options.Attainment; {
	case want > 0 && !s.Meets(want):
		return fmt.Sprintf("The SLO is missed: %g%% were to meet it. %s", want, verdict), page.Bad
	case overloaded || s.Failed+len(s.Warnings) > 0 || want == 0 && s.Attainment().Or(100) < 100:
		return verdict, page.Warn
	}
	return verdict, lo.Ternary(s.Attainment().Known, page.Good, "")
}

func headline(s *metrics.Summary) (figures []page.Figure) {
	rate := s.OutputRate()
	if rate.Value > 0 {
		figures = append(figures, page.Figure{Label: "Throughput", Value: human.Number(rate.Value), Hint: "output tokens a second"})
	}
	for _, l := range s.Latencies() {
		if slices.Contains(mainLatencies, l.Key) {
			figures = append(figures, page.Figure{
				Label: "Median " + l.Label, Value: human.Seconds(l.Percentile(50) / 1e3), Hint: "p99 " + human.Seconds(l.Percentile(99)/1e3)})
		}
	}
	return figures
}

func comparisonPage(c comparison) *page.Page {
	figures, note := c.table()
	p := &page.Page{
		Program: Program, Title: "Load tests compared", Verdict: strings.Join(conclusions(c.Sides), " "),
		Simulated: slices.ContainsFunc(c.Runs, func(s *metrics.Summary) bool { return s.Header.Simulated }),
		Notes:     c.warnings(), Lead: []page.Table{{Title: "Figures", Note: note, Table: figures}},
		Plots: comparisonPlots(c.Sides), Tables: []page.Table{{Title: "Runs", Table: c.legend()}},
	}
	p.Tables[0].Header = []string{"folder", "what was run"}
	if len(c.Sides) == 1 {
		p.Title, p.Verdict = "Repeated load test", fmt.Sprintf("%s was run %d times.", c.Sides[0].title, len(c.Runs))
	}
	worseCount, betterCount, _ := Tally(lo.FlatMap(c.Sides, func(s side, _ int) []Difference { return s.Differences }))
	switch {
	case worseCount > 0:
		p.Tone = lo.Ternary(betterCount > 0, page.Warn, page.Bad)
	case betterCount > 0:
		p.Tone = page.Good
	}
	return p
}
