package compare

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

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
	// A mean that differs by this factor makes a different workload.
	otherWorkload = 1.25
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

func (c Change) slowdown() string {
	if !c.SlowdownPct.Known {
		return "not comparable"
	}
	return human.Signed(c.SlowdownPct.Value)
}

func (c Change) interval() string {
	if !c.LowPct.Known {
		return human.Missing
	}
	return human.Signed(c.LowPct.Value) + " to " + human.Signed(c.HighPct.Value)
}

// changedSizes returns the sizes that clearly changed, those that cost or saved most first.
func (c *Comparison) changedSizes() []row {
	rows := slices.DeleteFunc(c.rows(), func(r row) bool { return r.size == "" || !r.clear() || r.Compared < minVotes })
	slices.SortStableFunc(rows, func(a, b row) int { return cmp.Compare(math.Abs(b.SpeedS), math.Abs(a.SpeedS)) })
	return rows
}

func (c *Comparison) verdict() (string, report.Tone) {
	text, tone := c.speedVerdict()
	sizes := c.changedSizes()
	if len(sizes) > 0 {
		text += fmt.Sprintf(" By size, most time is gained or lost in %s: %s.", sizes[0].name(), sizes[0].slowdown())
		if tone == report.Good && sizes[0].SpeedS > 0 {
			tone = report.Warn
		}
	}
	if c.ExpectedPct.Known {
		text += fmt.Sprintf(" The built-in model expects %s from the change of deployment.", human.Signed(c.ExpectedPct.Value))
	}
	if c.Compared > 0 && c.ComparedShare < fewCompared {
		return fmt.Sprintf("%sOnly %s of B's steps have a comparable step in A. %s", c.workloadVerdict(), human.Percent(100*c.ComparedShare), text), report.Warn
	}
	return c.workloadVerdict() + text, tone
}

func (c *Comparison) speedVerdict() (string, report.Tone) {
	pct := c.SlowdownPct.Value
	switch {
	case !c.SlowdownPct.Known:
		return "Not comparable: no step of B is similar to a step of A.", report.Warn
	case !c.LowPct.Known:
		return fmt.Sprintf("On comparable steps B's time differs by %s, but they are too few for an interval.", c.slowdown()), report.Warn
	case math.Abs(pct) <= materialPct:
		return fmt.Sprintf("On comparable steps B is within %d%% of A overall: %s (%s).", materialPct, c.slowdown(), c.interval()), report.Good
	case !c.clear():
		return fmt.Sprintf("On comparable steps B shows no clear change of speed overall: %s (%s).", c.slowdown(), c.interval()), report.Good
	case pct > 0:
		return fmt.Sprintf("On comparable steps B takes %s longer than A (%s).", human.Percent(pct), c.interval()), report.Bad
	}
	return fmt.Sprintf("On comparable steps B takes %s less time than A (%s).", human.Percent(-pct), c.interval()), report.Good
}

func (c *Comparison) workloadVerdict() string {
	var changes []string
	differ := func(what string, a, b float64) {
		if max(a, b) > otherWorkload*min(a, b) {
			changes = append(changes, fmt.Sprintf("%s %s against %s", human.Number(b), what, human.Number(a)))
		}
	}
	differ("requests a step", c.A.RequestsPerStep, c.B.RequestsPerStep)
	differ("tokens a step", c.A.TokensPerStep, c.B.TokensPerStep)
	differ("tokens of context a request", c.A.ContextPerRequest, c.B.ContextPerRequest)
	if len(changes) == 0 {
		return ""
	}
	return "B's workload differs: " + strings.Join(changes, ", ") + ". "
}

func (c *Comparison) split() string {
	return fmt.Sprintf("B's steps took %s against %s: %s from a different workload, %s from the speed of comparable steps, %s from stalls.",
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

// caveats takes B's time in stalls, which no compared step counts.
func (c *Comparison) caveats(stalledS float64) []string {
	notes := []string{}
	left := (c.B.ActualS - stalledS - c.ComparedS) / c.B.ActualS
	if c.Compared < c.StepsB && left > 1-mostCompared {
		notes = append(notes, fmt.Sprintf("Not comparable: %s of B, about %.0f%% of its time, with sizes or contexts that A lacks. Any change in their speed is counted as workload.",
			human.Plural(c.StepsB-c.Compared, "step"), 100*left))
	}
	if c.A.Clock != c.B.Clock {
		notes = append(notes, fmt.Sprintf("The clocks differ (A: %s, B: %s), and what one spans and the other does not looks like a change of speed.",
			c.A.Clock, c.B.Clock))
	}
	for i, side := range []Side{c.A, c.B} {
		if side.Detail != model.DetailRequests {
			notes = append(notes, fmt.Sprintf("%c has the detail %q, so its batches are known only roughly.", 'A'+i, side.Detail))
		}
		if side.Skipped > 0 {
			notes = append(notes, fmt.Sprintf("%c leaves out %s: %s.", 'A'+i, human.Plural(side.Skipped, "skipped step"), human.Causes(side.SkippedFor)))
		}
	}
	return notes
}
