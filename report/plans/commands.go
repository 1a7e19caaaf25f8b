package plans

import (
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"stepcheck/model/human"
	"stepcheck/projector/load"
	"stepcheck/projector/plan"
	"stepcheck/projector/scenario"
	"stepcheck/report"
	"stepcheck/report/describe"
)

// commands start a plan's servers, and test them. Each is quoted for a POSIX shell.
type commands struct {
	describe.Commands
	Confirm string `json:"confirm_command"`
}

func newCommands(p *plan.Plan, job scenario.Job) commands {
	start := describe.Start(p.Server, p.Longest)
	return commands{start, human.Quote(confirm(p, job, start.URLs))}
}

// confirm returns the command that plays the plan's workload on the real servers.
func confirm(p *plan.Plan, job scenario.Job, urls []string) describe.Line {
	c := describe.Line{"stepload", "run"}
	for _, url := range urls {
		c.Add("url", url)
	}
	if len(urls) > 1 {
		c.Add("route", p.Server.Spec.Route)
	}
	w := job.Workload
	_ = w.SetRate(p.ConfirmRate) // the search has done the same
	w.Requests = p.ConfirmRequests
	addWorkload(&c, w)
	c.Add("objective", job.Figures.Objective)
	c.Add("attainment", job.Figures.Attainment)
	return c
}

// addWorkload appends the flags that give the options. A key in a sweep's plan is the name of its flag.
func addWorkload(c *describe.Line, w load.Options) {
	w.Speed, _ = strconv.ParseFloat(strconv.FormatFloat(w.Speed, 'g', 4, 64), 64)
	for field, value := range reflect.ValueOf(w).Fields() {
		flag, _, _ := strings.Cut(field.Tag.Get("yaml"), ",")
		if flag != "" && flag != "-" {
			c.Add(flag, value.Interface())
		}
	}
}

// actions are the commands of the first plan.
func (r *result) actions() []report.Action {
	if len(r.rows()) == 0 {
		return nil
	}
	p := r.rows()[0]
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
