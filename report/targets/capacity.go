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

	names names
}

// NewCapacities gathers the answers for a job from [scenario.Prepare].
func NewCapacities(job scenario.Job, all []scenario.Capacity) *Capacities {
	return &Capacities{"stepload.capacity/1", true, job.Figures.Objective, job.Figures.Attainment, all, newNames(all, capacityLabel)}
}

func capacityLabel(c capacity) string { return c.Target }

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
		return all.names.of(c.Target)
	}
	return fmt.Sprintf("%s, budget %d", all.names.of(c.Target), c.TokenBudget)
}

// Fastest returns the target with the highest rate, if any meets the SLO.
func (all *Capacities) Fastest() (scenario.Capacity, bool) {
	c := best(all.Targets, sureRate)
	return c, c.Rate.Known
}

// Document says which target carries most, and which costs least. The caller draws the search.
func (all *Capacities) Document(plots ...chart.Plot) *report.Document {
	question := fmt.Sprintf("The highest rate at which %g%% of requests keep %s", all.Attainment, all.Objectives)
	d := &report.Document{Program: "stepload", Title: "Capacity", Subtitle: question, Simulated: true, Data: all, DataFile: "capacity.json", Tone: report.Bad}
	for _, c := range all.Targets {
		d.Notes = append(d.Notes, lo.Map(c.Warnings, func(w model.Warning, _ int) string { return all.Name(c) + ": " + w.Message })...)
	}
	verdict := "No target meets the SLO at any rate."
	fastest, met := all.Fastest()
	if met {
		verdict, d.Tone = fmt.Sprintf("%s meets the SLO at up to %g %s a second (%s).", all.Name(fastest), fastest.Rate.Value, all.Unit(), fastest.Evidence), report.Good
	}
	priced := lo.Filter(all.Targets, func(c capacity, _ int) bool { return c.OutputCost.Known })
	if len(priced) > 1 {
		least := best(priced, func(c capacity) float64 { return sureRate(c) / c.Rate.Value / c.OutputCost.Value })
		verdict += fmt.Sprintf(" Of those with a price, %s costs least: %s for a million output tokens, at %g %s a second (%s).",
			all.Name(least), human.Number(least.OutputCost.Value), least.Rate.Value, all.Unit(), least.Evidence)
		bars := lo.Map(priced, func(c capacity, _ int) chart.Rank { return chart.Rank{Name: all.Name(c), Value: c.OutputCost.Value} })
		plots = append(plots, chart.Plot{
			Name: "capacity-cost", Caption: "The cost of each target at its highest rate, in the currency of its price.",
			Chart: chart.Ranking{Title: "Cost", Label: "for a million output tokens", Bars: bars},
		})
	}
	d.Sections = []report.Section{{Title: question, Note: all.names.title(), File: "capacity.csv", Table: report.NewTable(all.Targets, all.columns()...)}, {Plots: plots}}
	return conclude(d, all.Targets, func([]capacity) string { return verdict })
}

// columns gives latencies at the percentile that the objective is about.
func (all *Capacities) columns() []report.Column[capacity] {
	p := "p" + strconv.FormatFloat(all.Attainment, 'f', -1, 64)
	rate := func(c capacity) optional { return c.Rate }
	return columns(all.names, capacityLabel, func(c capacity) []string { return []string{c.Note} },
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
	)
}

func sureRate(c capacity) float64 {
	return c.Sure(c.Rate.Value, max(cmp.Or(c.RateRange, &[2]float64{c.Rate.Value})[0], c.Rate.Value/100))
}
