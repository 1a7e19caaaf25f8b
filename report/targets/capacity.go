package targets

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/record"
	"stepcheck/projector/scenario"
	"stepcheck/report"
	"stepcheck/report/chart"
)

type capacity = scenario.Capacity

// Capacities are the highest rates of some targets. They marshal to capacity.json.
type Capacities struct {
	Schema     string              `json:"schema"`
	Simulated  bool                `json:"simulated"`
	Objectives record.Objectives   `json:"objectives"`
	Attainment float64             `json:"attainment_pct"`
	Targets    []scenario.Capacity `json:"targets"`
}

// NewCapacities starts the answers for a job from [scenario.Prepare].
func NewCapacities(job scenario.Job) *Capacities {
	return &Capacities{Schema: "stepload.capacity/1", Simulated: true, Objectives: job.Figures.Objective, Attainment: job.Figures.Attainment}
}

// Unit is what the rates count.
func (all *Capacities) Unit() string {
	if slices.ContainsFunc(all.Targets, func(c capacity) bool { return c.Summary != nil && len(c.Summary.ByTurn) > 0 }) {
		return "conversations"
	}
	return "requests"
}

// Name adds a target's token budget where that tells two rows apart.
func (all *Capacities) Name(c scenario.Capacity) string {
	if lo.CountBy(all.Targets, func(other capacity) bool { return other.Target == c.Target }) == 1 {
		return all.names().of(c.Target)
	}
	return fmt.Sprintf("%s, budget %d", all.names().of(c.Target), c.TokenBudget)
}

// Fastest returns the target with the highest rate, if any meets the SLO.
func (all *Capacities) Fastest() (scenario.Capacity, bool) {
	c := slices.MaxFunc(all.Targets, func(a, b capacity) int { return cmp.Compare(sureRate(a), sureRate(b)) })
	return c, c.Rate.Known
}

// Document says which target carries most, and which costs least. The caller draws the search.
func (all *Capacities) Document(search ...chart.Plot) *report.Document {
	question := fmt.Sprintf("The highest rate at which %g%% of requests keep %s", all.Attainment, all.Objectives)
	d := &report.Document{
		Program: "stepload", Title: "Capacity", Subtitle: question, Simulated: true, Data: all, DataFile: "capacity.json",
		Verdict: "No target meets the SLO at any rate.", Tone: report.Bad,
		Sections: []report.Section{{Title: question, Note: all.names().title(), File: "capacity.csv", Table: report.NewTable(all.Targets, all.columns()...)}, {Plots: search}},
	}
	for _, c := range all.Targets {
		for _, w := range c.Warnings {
			d.Notes = append(d.Notes, all.Name(c)+": "+w.Message)
		}
	}
	fastest, met := all.Fastest()
	if !slices.ContainsFunc(all.Targets, func(c capacity) bool { return c.Evidence != scenario.Withheld }) {
		d.Verdict = withheld(lo.Map(all.Targets, func(c capacity, _ int) scenario.Grade { return c.Grade }))
	}
	if !met {
		return d
	}
	d.Verdict, d.Tone = fmt.Sprintf("%s meets the SLO at up to %g %s a second (%s).", all.Name(fastest), fastest.Rate.Value, all.Unit(), fastest.Evidence), report.Good
	priced := lo.Filter(all.Targets, func(c capacity, _ int) bool { return c.OutputCost.Known })
	if len(priced) > 1 {
		sureCost := func(c capacity) float64 { return c.OutputCost.Value * c.Rate.Value / sureRate(c) }
		least := slices.MinFunc(priced, func(a, b capacity) int { return cmp.Compare(sureCost(a), sureCost(b)) })
		d.Verdict += fmt.Sprintf(" Of those with a price, %s costs least: %s for a million output tokens, at %g %s a second (%s).",
			all.Name(least), human.Number(least.OutputCost.Value), least.Rate.Value, all.Unit(), least.Evidence)
		bars := lo.Map(priced, func(c capacity, _ int) chart.Rank { return chart.Rank{Name: all.Name(c), Value: c.OutputCost.Value} })
		d.Sections[1].Plots = append(search, chart.Plot{
			Name: "capacity-cost", Caption: "The cost of each target at its highest rate, in the currency of its price.",
			Chart: chart.Ranking{Title: "Cost", Label: "for a million output tokens", Bars: bars},
		})
	}
	return d
}

// columns gives latencies at the percentile that the objective is about.
func (all *Capacities) columns() []report.Column[capacity] {
	type optional = model.Optional[float64]
	p := "p" + strconv.FormatFloat(all.Attainment, 'f', -1, 64)
	rate := func(c capacity) optional { return c.Rate }
	labels := labelColumns(func(c capacity) string { return c.Target }, func(c capacity) string { return all.names().of(c.Target) }, func(c capacity) string {
		return caveat(c.Grade, lo.Without([]string{c.Note}, append([]string{""}, c.Because...)...)...)
	})
	return slices.Concat(labels, []report.Column[capacity]{
		report.Text("device", "", func(c capacity) string { return c.Device }),
		report.Number("tp", "", nil, func(c capacity) int { return c.TP }),
		report.Number("max_num_batched_tokens", "budget", human.Whole, func(c capacity) int { return c.TokenBudget }),
		report.Text("limited_by", "", func(c capacity) string { return c.LimitedBy }),
		report.Text("note", "", func(c capacity) string { return c.Note }),
		report.Flag("simulated", "", func(capacity) bool { return true }),
		report.Number("rate", "", nil, rate),
		report.Number("", all.Unit()+"/s", human.Number, rate).Range(func(c capacity) *[2]float64 { return c.RateRange }),
		report.Number("output_throughput", "output tok/s", human.Number, func(c capacity) optional { return c.OutputRate }),
		report.Number(p+"_ttft_ms", p+" TTFT", human.Millis, func(c capacity) optional { return c.TTFT }),
		report.Number(p+"_tpot_ms", p+" TPOT", human.Millis, func(c capacity) optional { return c.TPOT }),
		report.Number("cost_per_million_output_tokens", "cost/M output", human.Number, func(c capacity) optional { return c.OutputCost }),
		report.Number("cost_per_million_tokens", "cost/M in+out", human.Number, func(c capacity) optional { return c.TotalCost }).Only(report.OnPage),
		report.Text("", "limited by", func(c capacity) string { return c.LimitedBy }),
	}, gradeColumns(func(c capacity) scenario.Grade { return c.Grade }))
}

func (all *Capacities) names() names {
	return newNames(lo.Map(all.Targets, func(c capacity, _ int) string { return c.Target }))
}

// sureRate lets a rough answer win only by more than its range.
func sureRate(c capacity) float64 {
	if c.Evidence == scenario.Rough && c.RateRange != nil {
		return max(c.RateRange[0], c.Rate.Value/100)
	}
	return c.Rate.Value
}
