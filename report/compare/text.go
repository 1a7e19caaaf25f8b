package compare

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"stepcheck/model/human"
	"stepcheck/report/page"
	"stepcheck/report/table"
)

const sizesShown = 6

// WriteText writes the summary for a terminal.
func (c *Comparison) WriteText(w io.Writer) error {
	var b strings.Builder
	for i, side := range []Side{c.A, c.B} {
		fmt.Fprintf(&b, "%c  %s\n", 'A'+i, human.TerminalText(side.label()))
	}
	if c.Simulated {
		b.WriteString(page.SimulatedNote + "\n")
	}
	verdict, _ := c.verdict()
	fmt.Fprintf(&b, "\n%s\n%s\n%s\n%s", human.Wrap("", verdict), c.workloadTable(), changeTable(c.phaseRows()), human.Wrap("", c.split()))
	sizes := c.changedSizes()
	if len(sizes) > 0 {
		shown := sizes[:min(len(sizes), sizesShown)]
		fmt.Fprintf(&b, "\nSizes that clearly changed\n%s", changeTable(shown))
		more := len(sizes) - len(shown)
		if more > 0 {
			fmt.Fprintf(&b, "and %d more\n", more)
		}
	}
	if len(c.Notes) > 0 {
		b.WriteString("\n")
	}
	for _, note := range c.Notes {
		b.WriteString(human.Wrap("note: ", human.TerminalText(note)))
	}
	_, err := io.WriteString(w, b.String())
	return err
}

// label names the log and its deployment.
func (s Side) label() string {
	if s.Deployment == "" {
		return s.Log
	}
	return s.Log + " (" + s.Deployment + ")"
}

func (c *Comparison) phaseRows() []row {
	return slices.DeleteFunc(c.rows(), func(r row) bool { return r.size != "" })
}

func (c *Comparison) workloadTable() table.Table {
	t := table.Table{Header: []string{"run", "steps", "mean step", "requests/step", "tokens/step", "context/request", "prefill tok/s", "decode tok/s"}}
	for i, s := range []Side{c.A, c.B} {
		t.Add(string(rune('A'+i)), human.Count(s.Steps), human.Seconds(s.ActualS/float64(s.Steps)),
			human.Number(s.RequestsPerStep), human.Number(s.TokensPerStep), human.Number(s.ContextPerRequest),
			human.Number(float64(s.PrefillTokens)/s.ActualS), human.Number(float64(s.DecodeTokens)/s.ActualS))
	}
	return t
}

func changeTable(rows []row) table.Table {
	t := table.Table{Header: []string{"steps", "slowdown", "95% interval", "in B", "compared", "speed", "workload"}}
	for _, r := range rows {
		slowdown, compared, speed := "only in A", human.Missing, human.Missing
		if r.StepsB > 0 {
			slowdown, compared = r.slowdown(), human.Percent(100*r.ComparedShare)
		}
		if r.SlowdownPct.Known {
			speed = signedSeconds(r.SpeedS)
		}
		t.Add(strings.TrimSuffix(r.phase+", "+r.size, ", "), slowdown, r.interval(), human.Count(r.StepsB), compared, speed, signedSeconds(r.WorkloadS))
	}
	return t
}
