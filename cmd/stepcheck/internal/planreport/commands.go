package planreport

import (
	"reflect"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/projector/load"
	"stepcheck/projector/plan"
	"stepcheck/projector/scenario"
	"stepcheck/report/describe"
)

// Commands start a plan's servers, and test them. Each is quoted for a POSIX shell.
type Commands struct {
	Serve   string `json:"command"` // of each replica that decodes
	Prefill string `json:"prefill_command,omitempty"`
	Confirm string `json:"confirm_command"`
}

func newCommands(p *plan.Plan, job scenario.Job) Commands {
	c := Commands{Confirm: human.Quote(confirm(p, job))}
	serve := describe.Serve(p.Settings, p.Server.Server)
	if p.Server.Prefill != nil {
		serve = serve.WithKVRole("kv_consumer")
		c.Prefill = human.Quote(describe.Serve(p.Settings, *p.Server.Prefill).WithKVRole("kv_producer"))
	}
	c.Serve = human.Quote(serve)
	return c
}

// mostURLs is the most replicas that the command addresses itself; more are behind a router.
const mostURLs = 8

// direct reports whether stepload can send to a plan's replicas itself.
func direct(p *plan.Plan) bool { return p.Server.Prefill == nil && p.Server.Replicas <= mostURLs }

const firstPort = 8000

// confirm returns the command that plays the plan's workload on the real servers.
func confirm(p *plan.Plan, job scenario.Job) describe.Line {
	c := describe.Line{"stepload", "run"}
	urls := lo.Ternary(direct(p), p.Server.Replicas, 1)
	for i := range urls {
		c.Add("url", "http://localhost:"+strconv.Itoa(firstPort+i))
	}
	if urls > 1 {
		c.Add("route", p.Settings.Route)
	}
	w := job.Workload
	_ = w.SetRate(p.Load) // the search has done the same
	w.Requests = p.Requests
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
