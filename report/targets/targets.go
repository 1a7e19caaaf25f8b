// Package targets says the answers of project, whatif and simulate, each as a report.Document
// whose main table has a row for each target.
package targets

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/record"
	"stepcheck/projector/scenario"
	"stepcheck/report"
	"stepcheck/report/chart"
)

// columns puts before some others each row's target, as it was typed in a file and for people by its name with its caveats.
// A file's columns end with its evidence.
func columns[R scenario.Graded](common names, label func(R) string, notes func(R) []string, own ...report.Column[R]) []report.Column[R] {
	caveat := func(r R) string {
		g, sentences := r.Graded(), lo.Without(notes(r), r.Graded().Because...)
		if len(g.Because) > 0 {
			sentences = slices.Insert(sentences, 0, string(g.Evidence)+": "+strings.Join(g.Because, "; "))
		}
		return strings.Join(lo.Map(lo.Compact(sentences), func(s string, _ int) string { return strings.ToUpper(s[:1]) + s[1:] + "." }), " ")
	}
	name := report.Text("", "target", func(r R) string { return common.of(label(r)) }).Caveat(caveat)
	return append(slices.Insert(own, 0, report.Text("target", "", label), name),
		report.Text("evidence", "", func(r R) string { return string(r.Graded().Evidence) }),
		report.Text("because", "", func(r R) string { return strings.Join(r.Graded().Because, "; ") }))
}

// conclude gives a document the verdict on the targets that are answered, or else the reasons that none is.
func conclude[R scenario.Graded](d *report.Document, targets []R, verdict func(answered []R) string) *report.Document {
	answered := scenario.Answered(targets)
	reasons := lo.Uniq(lo.FlatMap(targets, func(r R, _ int) []string { return r.Graded().Because }))
	switch {
	case len(answered) == len(targets):
		d.Verdict = verdict(answered)
	case len(answered) > 0:
		d.Verdict = verdict(answered) + " The answer is withheld for " + human.Plural(len(targets)-len(answered), "other target") + "."
	case len(reasons) > 2:
		d.Verdict, d.Tone = "Every answer is withheld; each row says why.", report.Bad
	default:
		d.Verdict, d.Tone = "The answer is withheld: "+strings.Join(reasons, "; and ")+".", report.Bad
	}
	return d
}

// names shortens targets to what differs between them. It holds the parts that they all have.
type names []string

func newNames[R any](targets []R, label func(R) string) names {
	parts := lo.Map(targets, func(r R, _ int) []string { return strings.Split(label(r), ",") })
	common := lo.Filter(parts[0], func(part string, _ int) bool {
		return lo.EveryBy(parts, func(own []string) bool { return slices.Contains(own, part) })
	})
	if slices.ContainsFunc(parts, func(own []string) bool { return len(own) <= len(common) }) {
		return nil
	}
	return common
}

func (common names) of(label string) string {
	return strings.TrimSpace(strings.Join(lo.Without(strings.Split(label, ","), common...), ","))
}

func (common names) title() string {
	if len(common) == 0 {
		return ""
	}
	return "Each target has " + strings.Join(common, ",")
}

func joined[R any](rows []R, label func(R) string) string {
	return strings.Join(lo.Map(rows, func(r R, _ int) string { return label(r) }), "; ")
}

func between(unit report.Unit, ends [2]float64) string { return unit(ends[0]) + " to " + unit(ends[1]) }

func times(factor float64) string { return human.Number(factor) + "x" }

// heatMaps draws a figure for each list of targets that has two axes. value takes an index of scenario.AllTargets.
func heatMaps(lists []scenario.TargetList, key, caption string, value func(int) float64, draw func(x, y chart.Axis, values [][]float64) chart.Picture) (plots []chart.Plot) {
	first := 0
	for _, l := range lists {
		if len(l.Axes) == 2 {
			rows, columns := l.Axes[0], l.Axes[1]
			values := lo.Chunk(lo.Times(len(l.Targets), func(i int) float64 { return value(first + i) }), len(columns.Values))
			plots = append(plots, chart.Plot{
				Name: fmt.Sprintf("map%d_%s", len(plots)+1, key), Caption: caption + " An empty cell has no answer.",
				Chart: draw(chart.Axis{Label: columns.Key, Names: columns.Values}, chart.Axis{Label: rows.Key, Names: rows.Values}, values),
			})
		}
		first += len(l.Targets)
	}
	return plots
}

type optional = model.Optional[float64]

// best returns the first of those with the highest score.
func best[R any](rows []R, score func(R) float64) R {
	return lo.MaxBy(rows, func(a, b R) bool { return score(a) > score(b) })
}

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
