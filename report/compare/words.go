package compare

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/stats"
	"stepcheck/report"
)

const (
	// A change within this many percent is not worth a reader's time, however sure it is.
	materialPct = 1
	// Below this share of compared steps, the slowdown says little of the run as a whole.
	fewCompared = 0.5
	// Below this share of the time, the steps that were not compared deserve a note.
	mostCompared = 0.95
)

const all = "all"

// A row is the whole, a phase or a size, as tables list them.
type row struct {
	phase, size string
	Change
}

func (r row) name() string {
	if r.size == "" {
		return r.phase + " steps"
	}
	return r.phase + " steps of " + r.size
}

// rows returns the whole, then each phase followed by its sizes.
func (c *Comparison) rows() []row {
	rows := []row{{phase: all, Change: c.Change}}
	for phase := range model.Phase(model.NumPhases) {
		p, ok := c.Phases[phase.String()]
		if !ok {
			continue
		}
		rows = append(rows, row{phase: phase.String(), Change: p.Change})
		for _, s := range p.Sizes {
			rows = append(rows, row{phase.String(), strings.ReplaceAll(stats.Range{Low: s.Min, High: s.Max}.Of(s.Unit), ",", ""), s.Change})
		}
	}
	return rows
}

// clear reports whether the change is both sure and large enough to matter.
func (c Change) clear() bool {
	return c.LowPct.Known && c.LowPct.Value*c.HighPct.Value > 0 && math.Abs(c.SlowdownPct.Value) > materialPct
}

func (c Change) interval() string {
	return human.Signed(c.LowPct.Value) + " to " + human.Signed(c.HighPct.Value)
}

func (c *Comparison) sizeRows() []row {
	return slices.DeleteFunc(c.rows(), func(r row) bool { return r.size == "" })
}

// changedSizes returns the sizes that clearly changed, those that cost or saved most first.
func (c *Comparison) changedSizes() []row {
	rows := slices.DeleteFunc(c.sizeRows(), func(r row) bool { return !r.clear() || r.Compared < minVotes })
	slices.SortStableFunc(rows, func(a, b row) int { return cmp.Compare(math.Abs(b.SpeedS), math.Abs(a.SpeedS)) })
	return rows
}

// verdict leads with what users felt, and goes on to the causes.
func (c *Comparison) verdict() (string, report.Tone) {
	speed, tone := c.speedVerdict()
	switch moved := c.Latency.lead(); {
	case moved != "" && c.Latency.ratio(moved) > 1:
		tone = report.Bad
	case c.Compared > 0 && c.ComparedShare < fewCompared && tone == report.Good:
		tone = report.Warn
	}
	sentences := []string{c.Latency.verdict(), c.causeVerdict(), speed}
	if c.Compared > 0 && c.ComparedShare < fewCompared {
		sentences = append(sentences, fmt.Sprintf("Only %s of B's steps have a comparable step in A.", human.Percent(100*c.ComparedShare)))
	}
	largest := lo.MaxBy(c.sizeRows(), func(a, b row) bool { return math.Abs(a.SpeedS) > math.Abs(b.SpeedS) })
	if largest.clear() && largest.Compared >= minVotes && math.Abs(largest.SpeedS) > materialPct/100.0*c.B.ActualS {
		sentences = append(sentences, fmt.Sprintf("By size, most time is gained or lost in %s: %s.", largest.name(), human.Signed(largest.SlowdownPct.Value)))
	}
	if c.ExpectedPct.Known {
		sentences = append(sentences, fmt.Sprintf("The built-in model expects %s from the change of deployment.", human.Signed(c.ExpectedPct.Value)))
	}
	return strings.Join(lo.Compact(sentences), " "), tone
}

func (c *Comparison) causeVerdict() string {
	const most, leastPct = 3, 15
	phrases := func(kind string) string {
		all := lo.FilterMap(c.Changes, func(cause Cause, _ int) (string, bool) {
			return cause.phrase(), cause.Kind == kind && (!cause.effect || len(c.Changes) == 1)
		})
		if len(all) > most {
			all = append(all[:most], fmt.Sprintf("and %d more", len(all)-most))
		}
		return strings.Join(all, ", ")
	}
	var sentences []string
	if phrases("setting") != "" {
		sentences = append(sentences, "Settings differ: "+phrases("setting")+".")
	}
	switch {
	case phrases("load") != "":
		sentences = append(sentences, "The load differs: "+phrases("load")+".")
	case c.loadKnown && len(c.Changes) == 0 && c.Latency.lead() != "":
		sentences = append(sentences, "The settings and the requests are alike, so that may be the chance of when they arrived.")
	case c.loadKnown && !slices.ContainsFunc(c.Changes, func(cause Cause) bool { return cause.effect }):
		sentences = append(sentences, "The requests are alike.")
	}
	main := lo.Filter(c.Changes, func(cause Cause, _ int) bool { return math.Abs(cause.ExplainsPct.Value) >= leastPct })
	slices.SortStableFunc(main, func(a, b Cause) int { return cmp.Compare(b.ExplainsPct.Value, a.ExplainsPct.Value) })
	if len(main) > 0 {
		shares := lo.Map(main, func(cause Cause, _ int) string {
			return fmt.Sprintf("%.0f%% to %s", cause.ExplainsPct.Value, cause.name())
		})
		sentences = append(sentences, fmt.Sprintf("The change in %s is due %s.", nameOf(c.Explained), human.List(shares, "and")))
	}
	if c.compound {
		sentences = append(sentences, "Each alone would have done far less.")
	}
	return strings.Join(sentences, " ")
}

func (c Cause) name() string {
	return cmp.Or(map[string]string{
		"max-num-batched-tokens": "the token budget (max-num-batched-tokens)", "enable-prefix-caching": "prefix caching", "server-version": "the release",
		cacheBlocks: "the KV cache's blocks", cacheTokens: "the KV cache's tokens", rate: "the rate", concurrency: "the requests in flight", promptTokens: "the mean prompt", outputTokens: "the mean output",
		prefixHits: "the prefix hit rate", stepTime: "the time of comparable steps",
	}[c.Setting], c.Setting)
}

func (c Cause) phrase() string {
	return c.name() + " went from " + c.spell(c.A) + " to " + c.spell(c.B)
}

func (c Cause) spell(value any) string {
	switch v := value.(type) {
	case nil:
		return "the default"
	case bool:
		return map[bool]string{true: "on", false: "off"}[v]
	case float64:
		if c.Kind == "setting" || c.Setting == concurrency {
			return human.Whole(v)
		}
		return human.Number(v) + map[string]string{rate: "/s", prefixHits: "%", stepTime: "x"}[c.Setting]
	}
	return fmt.Sprint(value)
}

func (c *Comparison) speedVerdict() (string, report.Tone) {
	pct := c.SlowdownPct.Value
	switch {
	case !c.SlowdownPct.Known && (c.A.windows() || c.B.windows()):
		return "The speed of steps cannot be compared: that needs steps on both sides, or a minute of windows on both.", report.Warn
	case !c.SlowdownPct.Known:
		return "Not comparable: no step of B is similar to a step of A.", report.Warn
	case !c.LowPct.Known:
		return fmt.Sprintf("On comparable steps B's time differs by %s, but they are too few for an interval.", human.Signed(pct)), report.Warn
	case !c.clear() && c.HighPct.Value-c.LowPct.Value > 4*feltPct:
		return "The logs do not tell whether comparable steps changed their speed.", report.Warn
	case !c.clear():
		return fmt.Sprintf("Comparable steps show no clear change of speed: %s (%s).", human.Signed(pct), c.interval()), report.Good
	case pct > 0:
		return fmt.Sprintf("On comparable steps B takes %s longer than A (%s).", human.Percent(pct), c.interval()), report.Bad
	}
	return fmt.Sprintf("On comparable steps B takes %s less time than A (%s).", human.Percent(-pct), c.interval()), report.Good
}

func (c *Comparison) split() string {
	return fmt.Sprintf("B's steps took %s against %s: %s from other batches, %s from the speed of comparable steps, %s from stalls.",
		human.Seconds(c.B.ActualS), human.Seconds(c.A.ActualS), signedSeconds(c.WorkloadS), signedSeconds(c.SpeedS), signedSeconds(c.StallsS))
}

func signedSeconds(s float64) string {
	if math.Abs(s) < 1e-6 {
		return "0 s"
	}
	if s > 0 {
		return "+" + human.Seconds(s)
	}
	return human.Seconds(s)
}
