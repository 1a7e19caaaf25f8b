package plans

import (
	"cmp"
	"fmt"
	"reflect"
	"strconv"
	"strings"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load"
	"stepcheck/projector/plan"
	"stepcheck/projector/scenario"
	"stepcheck/report"
	"stepcheck/report/describe"
)

// commands start a plan's servers, and test them. Each is quoted for a POSIX shell.
type commands struct {
	Serve   string `json:"command"` // of each replica that decodes
	Prefill string `json:"prefill_command,omitempty"`
	Confirm string `json:"confirm_command"`
}

func newCommands(p *plan.Plan, job scenario.Job) commands {
	c := commands{Confirm: human.Quote(confirm(p, job))}
	serve := describe.Serve(p.Settings, *p.Server)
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
	urls := 1
	if direct(p) {
		urls = p.Server.Replicas
	}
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

// commandNotes says what the first plan's commands leave to the user.
func (r *result) commandNotes() (notes []string) {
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
func (r *result) actions() (actions []report.Action) {
	if len(r.rows()) == 0 {
		return nil
	}
	p := r.rows()[0]
	replicas := p.Server.Replicas
	switch {
	case p.Prefill != "":
		actions = []report.Action{
			{Text: "Start " + human.Plural(p.Server.Prefill.Replicas, "prefill replica") + ", with GPUs and ports of their own", Command: p.Prefill},
			{Text: "Start " + human.Plural(replicas, "decode replica") + " likewise, and a proxy for disaggregated serving on port 8000", Command: p.Serve},
		}
	case replicas == 1:
		actions = []report.Action{{Text: "Start the server", Command: p.Serve}}
	case direct(p.Plan):
		text := fmt.Sprintf("Start %d replicas, each with its own GPUs and a --port from %d to %d", replicas, firstPort, firstPort+replicas-1)
		actions = []report.Action{{Text: text, Command: p.Serve}}
	default:
		text := fmt.Sprintf("Start %d replicas, behind a %s router on port %d", replicas, cmp.Or(p.Settings.Route, "round-robin"), firstPort)
		actions = []report.Action{{Text: text, Command: p.Serve}}
	}
	test := report.Action{Text: "Confirm the plan", Command: p.Confirm}
	if r.Nearest != nil {
		test.Text = "Measure it"
	}
	target := report.Action{Text: "As a target of 'stepload simulate' and 'stepcheck whatif'", Command: describe.Line{"--to", p.Target}.String()}
	return append(actions, test, target)
}
