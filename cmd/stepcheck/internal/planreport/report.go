// Package planreport presents the answer of a search for plans: as text, JSON, CSV, a page, and commands to run.
package planreport

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/record"
	"stepcheck/projector/plan"
	"stepcheck/projector/scenario"
	"stepcheck/report/describe"
	"stepcheck/report/page"
)

// A Report marshals to plan.json.
type Report struct {
	Schema     string            `json:"schema"`
	Model      string            `json:"model"`
	Projector  string            `json:"projector"`
	Log        string            `json:"log,omitempty"`
	Simulated  bool              `json:"simulated"` // the log or the calibration was
	Objectives record.Objectives `json:"objectives"`
	Attainment float64           `json:"attainment_pct"`
	GPUs       int               `json:"gpus,omitempty"` // as asked
	Rate       float64           `json:"rate,omitempty"`
	RateUnit   string            `json:"rate_unit"`
	RankedBy   string            `json:"ranked_by"`
	Layouts    int               `json:"layouts_simulated"`

	Plans   []Plan       `json:"plans"`
	Nearest *Plan        `json:"nearest,omitempty"`
	Failure string       `json:"failure,omitempty"`
	Front   []plan.Point `json:"pareto_front,omitempty"`
	Notes   []string     `json:"notes"`

	answer *plan.Answer
}

// A Plan has the commands that try it.
type Plan struct {
	*plan.Plan
	Commands
}

// An Origin says where the step times came from.
type Origin struct {
	Projector, Log string
	Simulated      bool
	Notes          []string
}

// New returns the report of an answer.
func New(q plan.Question, a *plan.Answer, from Origin) *Report {
	r := &Report{
		Schema: "stepcheck.plan/1", Model: q.Given.Model, Projector: cmp.Or(from.Projector, a.Projector), Log: from.Log, Simulated: from.Simulated,
		Objectives: a.Job.Figures.Objective, Attainment: a.Job.Figures.Attainment, GPUs: q.GPUs, Rate: q.Rate,
		RateUnit: lo.Ternary(a.Conversations, "conv/s", "req/s"), RankedBy: lo.Ternary(a.Priced, "cost_per_million_tokens", "goodput_per_gpu"),
		Layouts: a.Layouts, Plans: []Plan{}, Failure: a.Failure, answer: a,
	}
	for _, p := range a.Plans {
		r.Plans = append(r.Plans, Plan{p, newCommands(p, a.Job)})
	}
	if a.Nearest != nil {
		r.Nearest = &Plan{a.Nearest, newCommands(a.Nearest, a.Job)}
	}
	for _, points := range r.pointsByDevice() {
		r.Front = append(r.Front, plan.Front(points)...)
	}
	r.Notes = lo.Union(r.warnings(), a.Notes, from.Notes, r.commandNotes())
	return r
}

func (r *Report) pointsByDevice() [][]plan.Point {
	return lo.PartitionBy(r.answer.Points, func(p plan.Point) string { return p.On })
}

// rows returns the plans, or else the nearest one.
func (r *Report) rows() []Plan {
	if r.Nearest != nil {
		return []Plan{*r.Nearest}
	}
	return r.Plans
}

func (r *Report) facts() []page.Fact {
	question := fmt.Sprintf("the most traffic for %s", human.Plural(r.GPUs, "GPU"))
	if r.Rate > 0 {
		question = fmt.Sprintf("the %s that %g %s take", lo.Ternary(r.answer.Priced, "least money", "fewest GPUs"), r.Rate, r.RateUnit)
	}
	facts := []page.Fact{
		{Name: "question", Value: fmt.Sprintf("%s, with %g%% of requests within %s", question, r.Attainment, r.Objectives)},
		{Name: "model", Value: r.Model},
		{Name: "log", Value: r.Log},
		{Name: "workload", Value: r.answer.Traffic},
		{Name: "projector", Value: r.Projector},
		{Name: "searched", Value: human.Plural(r.Layouts, "layout")},
	}
	return lo.Filter(facts, func(f page.Fact, _ int) bool { return f.Value != "" })
}

func (r *Report) verdict() string {
	if len(r.Plans) == 0 {
		return "No plan meets the SLO: " + r.Failure + "."
	}
	p := r.Plans[0]
	text := fmt.Sprintf("Run %s on %s. Its %s carry up to %g %s", p.Layout, p.On, human.Plural(p.GPUs, "GPU"), p.Rate, r.RateUnit)
	if p.GPUs == 1 {
		text = fmt.Sprintf("Run one %s. It carries up to %g %s", p.On, p.Rate, r.RateUnit)
	}
	if p.RateRange != nil {
		text += " (range " + scenario.FormatRange(p.RateRange) + ")"
	}
	if p.TotalCost.Known {
		text += fmt.Sprintf(", at %s an hour, or %s for a million tokens", human.Number(p.HourlyCost.Value), human.Number(p.TotalCost.Value))
	}
	close := r.numbers(func(p Plan) bool { return p.TooClose })
	if close == "" {
		return text + "."
	}
	return text + ". Too close to call: " + close + "."
}

// numbers names the rows that have some property, as in "plans 2, 3", or returns "".
func (r *Report) numbers(has func(Plan) bool) string {
	numbers := lo.FilterMap(r.rows(), func(p Plan, i int) (string, bool) { return fmt.Sprint(i + 1), has(p) })
	if len(numbers) == 0 {
		return ""
	}
	return lo.Ternary(len(numbers) == 1, "plan ", "plans ") + strings.Join(numbers, ", ")
}

// warnings gives the first of each kind, and each on what is unmeasured, with the plans that have it.
func (r *Report) warnings() (notes []string) {
	all := lo.FlatMap(r.rows(), func(p Plan, _ int) []model.Warning { return p.Warnings })
	for _, w := range lo.UniqBy(all, func(w model.Warning) string { return lo.Ternary(w.Kind == "unmeasured", w.Message, w.Kind) }) {
		notes = append(notes, fmt.Sprintf("For %s, %s.", r.numbers(func(p Plan) bool { return lo.Contains(p.Warnings, w) }), w.Message))
	}
	return notes
}

// commandNotes says what the first plan's commands leave to the user.
func (r *Report) commandNotes() (notes []string) {
	if len(r.rows()) == 0 {
		return nil
	}
	p := r.rows()[0]
	d := p.Server.Deployment
	_, err := model.LookupModel(p.Settings.Model)
	if err == nil && !strings.Contains(p.Settings.Model, "/") || strings.HasSuffix(describe.Checkpoint(p.Settings.Model), ".json") {
		notes = append(notes, fmt.Sprintf("In the command, replace %s by its checkpoint's Hugging Face id or folder.", p.Settings.Model))
	}
	weights := describe.OtherWeights(p.Settings, d)
	if weights != "" && weights != "fp8" {
		notes = append(notes, fmt.Sprintf("The command needs a checkpoint whose weights are %s.", weights))
	}
	if strings.Contains(p.Serve, `"DRAFT"`) {
		notes = append(notes, "In the command, replace DRAFT by the draft model's checkpoint.")
	}
	if d != nil && d.Device.NodeSize > 0 && d.Devices() > d.Device.NodeSize {
		notes = append(notes, fmt.Sprintf("A replica spans nodes of %d GPUs, so the command also needs vLLM's flags for several nodes.", d.Device.NodeSize))
	}
	return notes
}

// actions are the commands of the first plan.
func (r *Report) actions() (actions []page.Action) {
	if len(r.rows()) == 0 {
		return nil
	}
	p := r.rows()[0]
	replicas := p.Server.Replicas
	switch {
	case p.Prefill != "":
		actions = []page.Action{
			{Text: "Start " + human.Plural(p.Server.Prefill.Replicas, "prefill replica") + lo.Ternary(p.Server.Prefill.Replicas > 1, ", each", "") + " with its own GPUs and ports", Command: p.Prefill},
			{Text: "Start " + human.Plural(replicas, "decode replica") + " likewise, and a proxy for disaggregated serving on port 8000", Command: p.Serve},
		}
	case replicas == 1:
		actions = []page.Action{{Text: "Start the server", Command: p.Serve}}
	case direct(p.Plan):
		text := fmt.Sprintf("Start %d replicas, each with its own GPUs and a --port from %d to %d", replicas, firstPort, firstPort+replicas-1)
		actions = []page.Action{{Text: text, Command: p.Serve}}
	default:
		text := fmt.Sprintf("Start %d replicas, behind a %s router on port %d", replicas, cmp.Or(p.Settings.Route, "round-robin"), firstPort)
		actions = []page.Action{{Text: text, Command: p.Serve}}
	}
	return append(actions, page.Action{Text: lo.Ternary(r.Nearest == nil, "Confirm the plan", "Measure it"), Command: p.Confirm})
}
