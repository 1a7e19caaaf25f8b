package results

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/projector/scenario"
	"stepcheck/report"
)

// Program is the name that heads each page.
const Program = "stepload"

// Show prints a document, or its JSON. Its notes are warnings, and go to standard error.
func Show(env *cli.Env, d *report.Document, asJSON bool) error {
	for _, note := range d.Notes {
		env.Warnf("%s", note)
	}
	shown := *d
	shown.Notes = nil
	return env.Print(&shown, asJSON)
}

// Print shows a run.
func Print(env *cli.Env, s *metrics.Summary, asJSON bool) error {
	d := withoutPlots(s)
	d.Facts = []report.Fact{{Name: "run", Value: d.Subtitle}}
	return Show(env, d, asJSON)
}

// Document says what one run measured. It leaves out the command line, which may hold a key.
func Document(s *metrics.Summary) *report.Document {
	d := withoutPlots(s)
	if s.Completed > 0 {
		d.Sections = slices.Concat([]report.Section{{Plots: timePlots(s)}}, d.Sections, []report.Section{{Plots: percentilePlots(s)}})
	}
	return d
}

func withoutPlots(s *metrics.Summary) *report.Document {
	h := s.Header
	d := &report.Document{
		Program: Program, Title: "Load test", Subtitle: Describe(s), Simulated: h.Simulated, Figures: headline(s),
		Notes: lo.Map(s.Warnings, func(w model.Warning, _ int) string { return w.Message }),
		Facts: []report.Fact{
			{Name: "Server", Value: strings.Join(lo.Uniq(append([]string{h.URL}, h.Replicas...)), ", ")}, {Name: "Model", Value: h.Model},
			{Name: "Prompt tokens", Value: h.Traffic.PromptTokens}, {Name: "Output tokens", Value: h.Traffic.OutputTokens},
			{Name: "Trace", Value: h.Traffic.Trace}, {Name: "Run", Value: h.Run},
		},
		Sections: []report.Section{
			{Title: "Latency", Table: latencyTable(s)},
			groupSection("turn", s.ByTurn, nil),
			groupSection("replica", s.ByReplica, h.Replicas),
			{Title: "Failures", Table: report.NewTable(s.Failures,
				report.Text("", "cause", func(f metrics.Failure) string { return string(f.Cause) }),
				report.Number("", "count", human.Whole, func(f metrics.Failure) int { return f.Count }),
				report.Text("", "first message", func(f metrics.Failure) string { return f.Example }))},
			{Title: "Totals", Table: totalsTable(s)},
			summaryFile("summary.csv", []Run{{Summary: s}}),
		},
		Data: s, DataFile: "summary.json",
	}
	if len(s.Ending.Server) > 0 {
		d.Sections = append(d.Sections, report.Section{Reach: report.InFile, File: serverFile, Table: serverTable(s)})
	}
	d.Verdict, d.Tone = runVerdict(s)
	if len(h.Because) > 0 {
		d.Verdict += " This is " + h.Evidence + ": " + strings.Join(h.Because, "; ") + "."
	} else if h.Evidence != "" {
		d.Verdict += " This is " + h.Evidence + " by measurements."
	}
	return d
}

func runVerdict(s *metrics.Summary) (verdict string, tone report.Tone) {
	if s.Completed == 0 {
		return "No request succeeded.", report.Bad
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
	switch {
	case s.Ending.Interrupted || warned(s, "unfinished"):
		verdict = "The run was cut short, which leaves out its slowest requests. " + verdict
	case warned(s, "busy"):
		verdict = "The client was short of CPU, so the figures are partly its own. " + verdict
	}
	switch want := s.Options.Attainment; {
	case want > 0 && !s.Meets(want):
		return fmt.Sprintf("The SLO is missed: %g%% were to meet it. %s", want, verdict), report.Bad
	case overloaded || s.Failed+len(s.Warnings) > 0 || want == 0 && s.Attainment().Or(100) < 100:
		return verdict, report.Warn
	case s.Attainment().Known:
		return verdict, report.Good
	}
	return verdict, ""
}

func warned(s *metrics.Summary, kind string) bool {
	return slices.ContainsFunc(s.Warnings, func(w model.Warning) bool { return w.Kind == kind })
}

func headline(s *metrics.Summary) (figures []report.Figure) {
	rate := s.OutputRate()
	if rate.Value > 0 {
		figures = append(figures, report.Figure{Label: "Throughput", Value: human.Number(rate.Value), Hint: "output tokens a second"})
	}
	for _, l := range s.Latencies() {
		if slices.Contains(mainLatencies, l.Key) {
			figures = append(figures, report.Figure{
				Label: "Median " + l.Label, Value: human.Seconds(l.Percentile(50) / 1e3), Hint: "p99 " + human.Seconds(l.Percentile(99)/1e3)})
		}
	}
	return figures
}

// Verdict returns the error that a command ends with: status 1 if a check failed, and 2
// if there is nothing to report.
func Verdict(s *metrics.Summary, failOnError bool) error {
	switch want := s.Options.Attainment; {
	case failOnError && s.Failed > 0:
		return cli.Failedf("%d of %d requests failed; most often: %s", s.Failed, s.Failed+s.Completed, s.Failures[0].Example)
	case want > 0 && !s.Meets(want):
		return cli.Failedf("%g%% of the requests met the SLO %s, not the %g%% asked for",
			math.Floor(s.Attainment().Or(0)*100)/100, s.Options.Objective, want)
	case s.Completed == 0 && s.Failed > 0:
		return fmt.Errorf("no request succeeded: %s%s", s.Failures[0].Example, advice(s.Failures[0].Cause, s.Header))
	case s.Completed == 0:
		return errors.New("no request was completed")
	}
	return nil
}

// advice says what to try when every request fails for a cause that is usually a slip.
func advice(cause record.Cause, h record.Header) string {
	switch cause {
	case record.Refused, record.Unreachable:
		return "; check that a server listens at " + h.URL
	case record.TLS:
		return "; check that " + h.URL + " speaks TLS, and --ca-cert"
	case "http_404", "http_405":
		return "; check the URL's path, --backend and --model"
	}
	return ""
}

// Describe says in one line what was run.
func Describe(s *metrics.Summary) string {
	h := s.Header
	line := strings.TrimSpace(h.Model + " (" + h.Backend + "): " + describeTraffic(h.Traffic))
	if h.Label != "" {
		line = h.Label + ": " + line
	}
	t := h.Traffic
	if t.Turns != "" && t.Turns != "trace" {
		line += "; " + t.Turns + " turns each"
	}
	if h.Traffic.Think != "" {
		line += "; think time " + h.Traffic.Think
	}
	if len(h.Replicas) > 0 {
		line += fmt.Sprintf("; %d replicas, %s", len(h.Replicas), h.Route)
	}
	if s.Runs > 1 {
		line += fmt.Sprintf("; %d runs merged", s.Runs)
	}
	if !h.Objectives.IsZero() {
		line += "; SLO " + h.Objectives.String()
	}
	return line
}

func describeTraffic(t record.Traffic) string {
	var text string
	unit := RateUnit(t.Turns != "") + "/s"
	switch {
	case t.Arrival == "burst" && t.Concurrency > 0:
		return fmt.Sprintf("closed loop, %d at a time", t.Concurrency)
	case t.Arrival == "burst":
		return "all at once"
	case t.Arrival == "trace" && t.Speed > 0:
		text = fmt.Sprintf("%s at %g times its speed", t.Trace, t.Speed)
	case t.Arrival == "trace":
		text = t.Trace + " at its own times"
	case t.RampTo > 0:
		text = fmt.Sprintf("%s arrivals, from %.4g to %.4g %s", t.Arrival, t.Rate, t.RampTo, unit)
	case t.Rate > 0:
		text = fmt.Sprintf("%s arrivals at %.5g %s", t.Arrival, t.Rate, unit)
	default:
		text = t.Arrival
	}
	if t.Concurrency > 0 {
		text += fmt.Sprintf(", at most %d at a time", t.Concurrency)
	}
	return text
}

// RateUnit returns what a workload's rate counts.
func RateUnit(conversations bool) string {
	if conversations {
		return "conversations"
	}
	return "requests"
}
