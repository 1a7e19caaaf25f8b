// Package plans says what a search for plans has found, with the commands that try the first.
package plans

import (
	"cmp"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/plan"
	"stepcheck/projector/scenario"
	"stepcheck/report"
	"stepcheck/report/describe"
)

// A result marshals to plan.json.
type result struct {
	Schema string `json:"schema"`
	*plan.Answer
	Plans   []row `json:"plans"`
	Nearest *row  `json:"nearest,omitempty"`

	rows []row // the plans, or else the nearest one
}

// A row is a plan with the commands that try it.
type row struct {
	*plan.Plan
	describe.Commands
	Confirm string `json:"confirm_command"`
	number  int    // from 1
}

// Document returns the report of an answer.
func Document(a *plan.Answer) *report.Document {
	r := &result{Schema: "stepcheck.plan/1", Answer: a, Plans: lo.Map(a.Plans, func(p *plan.Plan, i int) row { return newRow(p, a.Job, i+1) })}
	r.rows = r.Plans
	if a.Nearest != nil {
		r.Nearest = new(newRow(a.Nearest, a.Job, 1))
		r.rows = []row{*r.Nearest}
	}
	d := &report.Document{
		Title: "What to deploy", Subtitle: r.Model, Simulated: r.Simulated,
		Facts: []report.Fact{
			{Name: "question", Value: r.goal() + ", with " + r.slo()}, {Name: "model", Value: r.Model}, {Name: "log", Value: r.Log},
			{Name: "workload", Value: r.Traffic}, {Name: "projector", Value: r.Projector}, {Name: "searched", Value: human.Plural(r.Layouts, "layout")},
		},
		Verdict: r.verdict(), Tone: report.Good, Notes: r.Notes, Next: r.actions(), Data: r, DataFile: "plan.json",
		Sections: []report.Section{
			{Title: "Plans", Note: r.key(), Table: r.table(), File: "plan.csv", Plots: r.plots()},
			{Title: "Each plan's target", Reach: report.OnPage, Table: report.NewTable(r.rows,
				report.Text("", "plan", row.label), report.Text("", "target", func(p row) string { return p.Target }))},
		},
	}
	if a.Log == "" && slices.ContainsFunc(r.rows, row.dependsOnText) {
		d.Notes = append(d.Notes, "The prompts are taken to be random tokens. Real text reaches more experts and is slower; --no-random-tokens plans for that.")
	}
	switch {
	case len(r.Plans) == 0:
		d.Tone = report.Bad
	case r.Evidence != scenario.Supported || r.mayFallShort(r.Plans[0]):
		d.Tone = report.Warn
	}
	return d
}

// goal is what ranks the plans.
func (r *result) goal() string {
	switch {
	case r.Rate > 0 && r.Priced():
		return fmt.Sprintf("the lowest cost at %g %s", r.Rate, r.RateUnit)
	case r.Rate > 0:
		return fmt.Sprintf("the fewest GPUs at %g %s", r.Rate, r.RateUnit)
	case r.Priced():
		return "the cheapest tokens on " + human.Plural(r.GPUs, "GPU")
	}
	return "the most traffic on " + human.Plural(r.GPUs, "GPU")
}

func (r *result) slo() string {
	return fmt.Sprintf("%g%% of requests within %s", r.Attainment, r.Objectives)
}

func (r *result) verdict() string {
	switch {
	case r.Evidence == scenario.Withheld:
		return "The answer is withheld: " + r.Failure + "."
	case len(r.Plans) == 0:
		return fmt.Sprintf("No plan keeps %s: %s.", r.slo(), r.Failure)
	}
	p := r.Plans[0]
	text := fmt.Sprintf("For %s with %s, run %s on %s (%s). It carries up to %g %s", r.goal(), r.slo(), p.Layout, p.On, p.hardware(), p.Rate, r.RateUnit)
	if p.RateRange != nil {
		text += fmt.Sprintf(" (range %g to %g)", p.RateRange[0], p.RateRange[1])
	}
	text += ", which is " + cmp.Or(p.caveat(), string(p.Evidence)) + "."
	if r.mayFallShort(p) {
		text += fmt.Sprintf(" The range starts below the %g that you need, so confirm it before you buy.", r.Rate)
	}
	if p.TotalCost.Known {
		text += fmt.Sprintf(" At your prices its GPUs cost %s an hour, or %s for a million tokens in and out.", human.Number(p.HourlyCost.Value), human.Number(p.TotalCost.Value))
	}
	ahead := func(other row) bool { return other.Score > p.Score }
	return text + r.those("Projected better, but rough, and not better at the low end of the range", ahead) +
		r.those("Too close to call", func(p row) bool { return p.TooClose && !ahead(p) })
}

func (r *result) mayFallShort(p row) bool { return p.RateRange != nil && p.RateRange[0] < r.Rate }

// hardware returns "28 GPUs in 7 hosts", and how requests are routed where that takes more than turns.
func (p row) hardware() string {
	text := human.Plural(p.GPUs, "GPU")
	if p.Hosts > 1 {
		text += fmt.Sprintf(" in %d hosts", p.Hosts)
	}
	if p.routed() {
		text += ", route " + string(p.Route)
	}
	return text
}

func (p row) dependsOnText() bool {
	s := p.Server
	return s.Model.Cost != nil && !s.Spec.RandomTokens.Known && s.Deployment.Model.HasExperts()
}

func (p row) routed() bool { return p.Route != "" && p.Route != model.RoundRobin }

// those returns a sentence that names the plans with some property, or "".
func (r *result) those(property string, has func(row) bool) string {
	numbers := lo.FilterMap(r.Plans, func(p row, _ int) (string, bool) { return strconv.Itoa(p.number), has(p) })
	if len(numbers) == 0 {
		return ""
	}
	_, noun, _ := strings.Cut(human.Plural(len(numbers), "plan"), " ")
	return fmt.Sprintf(" %s: %s %s.", property, noun, strings.Join(numbers, ", "))
}

// key says how to read the table.
func (r *result) key() string {
	if len(r.Plans) == 0 {
		return "This is the nearest plan, and it does not meet the question."
	}
	text := "The rate is the highest that keeps the SLO in the long run."
	first := r.Plans[0]
	switch held := first.Server.Margin.Held; {
	case first.RateRange == nil:
		text += " It has no range, since this model's error is not known."
	case held > 0:
		text += fmt.Sprintf(" Its range allows for the model's error on %.0f%% of the benchmarks that were left out of its fit.", 100*held)
	}
	if r.Rate > 0 {
		text += fmt.Sprintf(" The other figures are at %g %s.", r.Rate, r.RateUnit)
	}
	if slices.ContainsFunc(r.Plans, func(p row) bool { return p.TooClose }) {
		text += " A plan marked ~ could be the best, as it is or resized."
	}
	return text
}

type figure = model.Optional[float64]

func (r *result) table() report.Table {
	percentile := fmt.Sprintf("p%g ", r.Attainment)
	differ := func(value func(row) any) bool {
		return slices.ContainsFunc(r.rows, func(p row) bool { return value(p) != value(r.rows[0]) })
	}
	return report.NewTable(r.rows,
		report.Text("", "plan", row.label).Caveat(row.caveat),
		report.Text("target", "", func(p row) string { return p.Target }),
		report.Text("", "on", func(p row) string { return p.On }).Only(inText(differ(func(p row) any { return p.On }))),
		report.Text("layout", "layout", func(p row) string { return p.Layout }),
		report.Number("", "budget", digits, func(p row) int { return p.Budget }),
		report.Text("", "route", func(p row) string { return string(p.Route) }).Only(inText(slices.ContainsFunc(r.rows, row.routed))),
		report.Number("gpus", "GPUs", digits, func(p row) int { return p.GPUs }).Only(inText(r.GPUs == 0 || differ(func(p row) any { return p.GPUs }))),
		report.Flag("meets_slo", "", func(row) bool { return r.Nearest == nil }),
		report.Number("rate", r.RateUnit, digits, func(p row) float64 { return p.Rate }).Range(func(p row) *[2]float64 { return p.RateRange }),
		report.Text("limit", "limited by", func(p row) string { return p.Limit }),
		report.Flag("too_close_to_call", "", func(p row) bool { return p.TooClose }),
		report.Number("goodput_per_gpu", "per GPU", human.Number, func(p row) float64 { return p.Goodput }).Only(report.OnPage),
		report.Number("cost_per_million_tokens", "cost/M tok", human.Number, func(p row) figure { return p.TotalCost }),
		report.Number("cost_per_million_output_tokens", "cost/M output", human.Number, func(p row) figure { return p.OutputCost }).Only(report.OnPage),
		report.Number("cost_per_hour", "cost/hour", human.Number, func(p row) figure { return p.HourlyCost }).Only(inText(r.Rate > 0)),
		report.Number("output_throughput", "", nil, func(p row) float64 { return p.OutputRate }),
		report.Number("ttft_ms", percentile+"TTFT", human.Millis, func(p row) figure { return p.TTFT }),
		report.Number("tpot_ms", percentile+"TPOT", human.Millis, func(p row) figure { return p.TPOT }),
		report.Number("e2el_ms", percentile+"E2EL", human.Millis, func(p row) figure { return p.E2EL }).Only(inText(r.Objectives.E2EL > 0)),
		report.Text("evidence", "", func(p row) string { return string(p.Evidence) }),
		report.Text("because", "", func(p row) string { return strings.Join(p.Because, "; ") }),
		report.Text("route", "", func(p row) string { return string(p.Route) }),
		report.Number("hosts", "hosts", digits, func(p row) int { return p.Hosts }).Sparse().Only(report.OnPage),
	)
}

// inText keeps a column that tells little out of a terminal, which is narrow.
func inText(tells bool) report.Reach {
	if tells {
		return report.Everywhere
	}
	return report.OnPage
}

// digits writes a number as a flag would take it.
func digits(v float64) string { return strconv.FormatFloat(v, 'f', -1, 64) }

func (p row) label() string {
	if p.TooClose {
		return strconv.Itoa(p.number) + " ~"
	}
	return strconv.Itoa(p.number)
}

func (p row) caveat() string {
	if len(p.Because) == 0 {
		return ""
	}
	return "rough: " + strings.Join(p.Because, "; ")
}

func newRow(p *plan.Plan, job scenario.Job, number int) row {
	start := describe.Start(p.Server, p.Longest)
	return row{p, start, human.Quote(confirm(p, job, start)), number}
}

// confirm returns the command that plays the plan's workload on the real servers.
func confirm(p *plan.Plan, job scenario.Job, start describe.Commands) describe.Line {
	c := describe.Line{"stepload", "run"}
	for _, url := range start.URLs {
		c.Add("url", url)
	}
	if len(start.URLs) > 1 {
		c.Add("route", p.Server.Spec.Route)
	} else if strings.Contains(start.Router, "cache_aware") { // which finds prefixes in text, and not in token ids
		c.Add("tokenizer", start.Checkpoint)
	}
	w := job.Workload
	_ = w.SetRate(p.ConfirmRate) // the search has done the same
	w.Requests = p.ConfirmRequests
	w.Speed, _ = strconv.ParseFloat(strconv.FormatFloat(w.Speed, 'g', 4, 64), 64)
	for field, value := range reflect.ValueOf(w).Fields() {
		flag, _, _ := strings.Cut(field.Tag.Get("yaml"), ",") // a key in a sweep's plan is the name of its flag
		if flag != "" && flag != "-" {
			c.Add(flag, value.Interface())
		}
	}
	c.Add("objective", job.Figures.Objective)
	c.Add("attainment", job.Figures.Attainment)
	return c
}

// actions are the commands of the first plan.
func (r *result) actions() []report.Action {
	if len(r.rows) == 0 {
		return nil
	}
	p := r.rows[0]
	test := report.Action{Text: "Confirm the plan", Command: p.Confirm}
	switch {
	case r.Nearest != nil:
		test.Text = "Measure it"
	case p.ConfirmRate < p.Load:
		test.Text += fmt.Sprintf(", at %.0f%% of %g %s, so that chance does not fail a run of this length", math.Floor(100*p.ConfirmRate/p.Load), p.Load, r.RateUnit)
	}
	target := report.Action{Text: "As a target of 'stepload simulate' and 'stepcheck whatif'", Command: describe.Line{"--to", p.Target}.String()}
	return append(slices.Clone(p.Actions), test, target)
}
