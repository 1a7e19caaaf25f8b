package knobs

import (
	"fmt"
	"io"
	"strings"

	"stepcheck/model/human"
	"stepcheck/report/table"
)

// WriteText writes the values and the held-out errors for a terminal.
func (c *Calibration) WriteText(w io.Writer) error {
	knobs := table.Table{Header: []string{"knob", "fitted", "noise", "range", ""}, Left: []int{3, 4}}
	values := Settings(c.Knobs)
	for _, k := range c.Knobs {
		noise := human.Missing
		if k.Informed && !k.AtBound {
			noise = fmt.Sprintf("±%g", k.Noise)
		}
		knobs.Add(k.Name, values[k.Name], noise, fmt.Sprintf("%g..%g", k.Low, k.High), k.remark())
	}
	runs := table.Table{Header: []string{"run", "steps", "sampled", "held-out MAPE"}}
	for _, r := range c.Runs {
		runs.Add(r.Name, human.Count(r.Steps), human.Count(r.Sampled), human.Percent(r.HeldOutMAPEPct))
	}
	_, err := fmt.Fprintf(w, "%s\n%s\nHeld out: of ten blocks of time, the odd ones are projected by a fit to the even ones, and the reverse.\nThe fit took %s of the model.\n",
		knobs, runs, human.Plural(c.Calls, "call"))
	return err
}

func (k Knob) remark() string {
	var remarks []string
	if !k.Informed {
		remarks = append(remarks, "uninformed: these steps do not depend on it")
	}
	if k.AtBound {
		remarks = append(remarks, "at its bound")
	}
	if len(k.TiedTo) > 0 {
		remarks = append(remarks, "tied to "+strings.Join(k.TiedTo, ", "))
	}
	return strings.Join(remarks, "; ")
}
