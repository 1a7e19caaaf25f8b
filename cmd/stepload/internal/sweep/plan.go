package sweep

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/samber/lo"
	"go.yaml.in/yaml/v3"

	"stepcheck/cmd/internal/suite"
	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/recorder"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/watch"
	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/projector/external"
)

const (
	planSchema = "stepload.plan/1"
	mostPoints = 10_000 // a week of points of one minute
)

// A Plan is servers x clocks x workloads x loads. ReadPlan fills in its defaults.
type Plan struct {
	Servers   []*Server   `yaml:"servers"`
	Workloads []*Workload `yaml:"workloads"`
	Loads     Loads       `yaml:",inline"` // of each workload that names none

	Repeats int `yaml:"repeats"` // of the whole plan

	Clocks       []Clock       `yaml:"clocks"`
	ClockCommand Command       `yaml:"clock-command"`
	Cooldown     time.Duration `yaml:"cooldown"`

	Monitor watch.Options `yaml:",inline"`
}

// ReadPlan reads a plan, and checks every point of it as far as can be done without a server.
func ReadPlan(r io.Reader) (*Plan, error) {
	p := &Plan{Repeats: 1, Cooldown: 10 * time.Second}
	err := document.Decode(r, planSchema, p)
	if err != nil && cutObjective.MatchString(err.Error()) {
		err = fmt.Errorf(`%w; between { and } a comma ends a value, so quote it: objective: "ttft=500ms,tpot=50ms"`, err)
	}
	p.Clocks, p.ClockCommand = lo.CoalesceSliceOrEmpty(p.Clocks, []Clock{Unlocked}), lo.CoalesceSliceOrEmpty(p.ClockCommand, Command{"nvidia-smi"})
	for _, step := range []func() error{p.check, p.complete, p.checkPoints} {
		if err == nil {
			err = step()
		}
	}
	return p, err
}

// cutObjective matches the error for the second limit of an objective, read as a key.
var cutObjective = regexp.MustCompile(`unknown key "\w+=`)

func (p *Plan) check() error {
	switch {
	case len(p.Servers) == 0:
		return errors.New(`it has no servers; list them under "servers:", as in "- {name: tp1, command: vllm serve Qwen/Qwen3-8B}"`)
	case len(p.Workloads) == 0:
		return errors.New(`it has no workloads; list them under "workloads:", as in "- {name: chat, duration: 2m, rates: [1, 2]}"`)
	case slices.Contains(p.Servers, nil) || slices.Contains(p.Workloads, nil):
		return errors.New("a server or a workload is empty")
	case p.Repeats < 1 || p.Repeats > results.MostRepeats:
		return fmt.Errorf("repeats must be from 1 to %d", results.MostRepeats)
	case p.Cooldown < 0:
		return errors.New("cooldown cannot be negative")
	}
	return cmp.Or(once("clocks", p.Clocks), p.Monitor.Check())
}

func (p *Plan) complete() (err error) {
	taken := map[string]bool{}
	settle := func(what string, number int, name *string, mistake error) error {
		*name = cmp.Or(*name, what+strconv.Itoa(number))
		twice := taken[what+strings.ToLower(*name)]
		taken[what+strings.ToLower(*name)] = true
		switch {
		case !folderName.MatchString(*name):
			return fmt.Errorf("the %s name %q will name a folder, so keep it to letters, digits and . _ + - (80 at most)", what, *name)
		case twice:
			return fmt.Errorf("two %ss have the name %q", what, *name)
		case mistake != nil:
			return fmt.Errorf("%s %s: %w", what, *name, mistake)
		}
		return nil
	}
	for i, s := range p.Servers {
		err = cmp.Or(err, settle("server", i+1, &s.Name, s.complete(p.Monitor.GPUs)))
	}
	for i, w := range p.Workloads {
		err = cmp.Or(err, settle("workload", i+1, &w.Name, w.complete(p.Loads)))
	}
	return err
}

// folderName matches what can name a folder on any file system.
var folderName = regexp.MustCompile(`^[\pL\pN]([\pL\pN._+-]{0,78}[\pL\pN_+-])?$`)

func (p *Plan) checkPoints() error {
	loads := lo.SumBy(p.Workloads, func(w *Workload) float64 { return float64(max(len(w.Listed()), 1)) })
	points := loads * float64(len(p.Servers)*len(p.Clocks)*p.Repeats)
	if points > mostPoints {
		return fmt.Errorf("it has %.0f points, and the limit is %d; split it, or list fewer", points, mostPoints)
	}
	for _, point := range lo.CrossJoinBy2(p.Servers, p.Workloads, func(s *Server, w *Workload) Point { return Point{Server: s, Workload: w} }) {
		loads := point.Workload.Listed()
		if point.Workload.Loads.Search != nil {
			loads = append(loads, Load{Rate: point.Workload.Loads.Search.From})
		}
		for _, point.Load = range loads {
			err := point.Options().Check()
			if err != nil {
				return fmt.Errorf("point %s: %w", point.Name(), err)
			}
		}
	}
	return nil
}

func once[T comparable](key string, values []T) error {
	twice := lo.FindDuplicates(values)
	if len(twice) > 0 {
		return fmt.Errorf("%s has %v twice", key, twice[0])
	}
	return nil
}

// A Clock is a GPU clock to lock, in MHz.
type Clock int

// Unlocked leaves the clock to the driver.
const Unlocked Clock = 0

func (c Clock) String() string {
	if c == Unlocked {
		return "default"
	}
	return strconv.Itoa(int(c)) + " MHz"
}

// UnmarshalYAML reads what String writes, or a bare number.
func (c *Clock) UnmarshalYAML(node *yaml.Node) error {
	text := strings.TrimSpace(strings.TrimSuffix(strings.ToLower(node.Value), "mhz"))
	mhz, err := strconv.Atoi(text)
	if text != Unlocked.String() && (err != nil || mhz < 1) {
		return fmt.Errorf(`line %d: expected a clock in MHz or "default", found %q`, node.Line, node.Value)
	}
	*c = Clock(mhz)
	return nil
}

// A Point is one run of a sweep.
type Point struct {
	Server   *Server
	Clock    Clock
	Workload *Workload
	Load     Load
	Repeat   int // from 1
}

// First returns the point's first repeat, whose name does not say that it is one.
func (p Point) First() Point {
	p.Repeat = 1
	return p
}

// Name is also the slash-separated path of the point's folder, as in "tp8/chat/rate-1.5-1410mhz".
func (p Point) Name() string {
	level := "once"
	switch {
	case p.Load.Rate > 0:
		level = "rate-" + strconv.FormatFloat(p.Load.Rate, 'f', -1, 64)
	case p.Load.Concurrency > 0:
		level = "concurrency-" + strconv.Itoa(p.Load.Concurrency)
	}
	if p.Clock != Unlocked {
		level += fmt.Sprintf("-%dmhz", int(p.Clock))
	}
	if p.Repeat > 1 {
		level += "-" + results.RepeatName(p.Repeat)
	}
	return p.Server.Name + "/" + p.Workload.Name + "/" + level
}

// Options returns those of the point's run. Its URL may still hold portMark.
func (p Point) Options() drive.Options {
	o := p.Workload.Run
	o.Label = cmp.Or(o.Label, p.First().Name())
	o.Workload.Rate = cmp.Or(p.Load.Rate, o.Workload.Rate)
	o.Workload.Concurrency = cmp.Or(p.Load.Concurrency, o.Workload.Concurrency)
	// What the workload does not say of its requests, the server does.
	o.Server = suite.Overlay(o.Server, p.Server.Client)
	return o
}

// What the sweep fills into a server's command, environment and URL at each start.
const (
	portMark  = "{port}"  // a free port
	stepsMark = "{steps}" // a file for the step log
)

// A Server is one that the sweep starts, or one that is running if it has no command.
type Server struct {
	Name    string            `yaml:"name"`
	Command Command           `yaml:"command"` // after ReadPlan, with the recorder's arguments
	Env     map[string]string `yaml:"env"`
	GPUs    []int             `yaml:"gpus"`
	Client  backend.Options   `yaml:",inline"`

	Health       string        `yaml:"health"` // a path on the server, a URL, or portOnly
	StartTimeout time.Duration `yaml:"start-timeout"`
	StopTimeout  time.Duration `yaml:"stop-timeout"`

	Recorder   *bool      `yaml:"recorder"`   // not nil after ReadPlan
	StepLog    string     `yaml:"step-log"`   // a pattern of the files that the server logs its steps to
	Deployment model.Spec `yaml:"deployment"` // for the suite
}

// portOnly is the Health of a server that is ready once its port is open.
const portOnly = "port"

// Started reports whether the sweep starts the server.
func (s *Server) Started() bool { return len(s.Command) > 0 }

// complete is given the plan's GPUs.
func (s *Server) complete(gpus []int) error {
	s.GPUs = lo.CoalesceSliceOrEmpty(s.GPUs, gpus)
	err := cmp.Or(s.check(), watch.CheckGPUs(s.GPUs), s.addRecorder())
	if len(s.Client.URLs) == 0 {
		s.Client.URL = cmp.Or(s.Client.URL, "http://127.0.0.1:"+s.Command.port())
	}
	if s.Started() {
		s.StartTimeout = cmp.Or(s.StartTimeout, 30*time.Minute)
	}
	s.Health, s.StartTimeout, s.StopTimeout = cmp.Or(s.Health, "/health"), cmp.Or(s.StartTimeout, 30*time.Second), cmp.Or(s.StopTimeout, 30*time.Second)
	return err
}

func (s *Server) check() error {
	_, badPattern := filepath.Match(s.StepLog, "")
	switch {
	case len(s.Client.URLs) > 0 && (s.Started() || s.Client.URL != ""):
		return errors.New("urls lists replicas that are running, so it takes no command and no url")
	case !s.Started() && s.Client.Servers()[0] == "":
		return errors.New("give it a command to start it, or the url where it runs")
	case !s.Started() && (len(s.Env) > 0 || strings.Contains(s.Client.URL, portMark)):
		return errors.New("env and " + portMark + " need a command")
	case !s.Started() && s.Recorder != nil && *s.Recorder:
		return errors.New("the recorder cannot be added to a running server; start that with 'stepload recorder', and name its logs in step-log")
	case s.StartTimeout < 0 || s.StopTimeout < 0:
		return errors.New("a timeout cannot be negative")
	case s.Health != "" && s.Health != portOnly && s.Health[0] != '/' && !strings.Contains(s.Health, "://"):
		return fmt.Errorf("health takes a path such as /health, a URL or %q, not %q", portOnly, s.Health)
	case badPattern != nil:
		return fmt.Errorf("step-log: %w", badPattern)
	}
	return nil
}

func (s *Server) addRecorder() error {
	ours, some := s.Command.mentions(recorder.Class), s.Command.mentions(recorder.Flag) || s.Command.mentions("--scheduler_cls")
	s.Recorder = cmp.Or(s.Recorder, new(ours || !some && s.StepLog == "" && s.Command.runsVLLM()))
	switch {
	case !*s.Recorder || ours:
	case some:
		return errors.New("the recorder would replace the command's own " + recorder.Flag)
	default:
		s.Command = append(slices.Clip(s.Command), recorder.Flag, recorder.Class)
	}
	return nil
}

// A Command is a program and its arguments. In a plan it is one line, or a list.
type Command []string

// UnmarshalYAML splits a line as a shell would, and expands nothing.
func (c *Command) UnmarshalYAML(node *yaml.Node) (err error) {
	if node.Kind != yaml.ScalarNode {
		return node.Decode((*[]string)(c))
	}
	*c, err = external.Split(node.Value)
	if err != nil {
		return fmt.Errorf("line %d: %w", node.Line, err)
	}
	name, _, assigns := strings.Cut((*c)[0], "=")
	if assigns && !strings.ContainsAny(name, `/\`) {
		return fmt.Errorf("line %d: no shell runs the command, so set %s under env", node.Line, name)
	}
	return nil
}

func (c Command) mentions(text string) bool {
	return slices.ContainsFunc(c, func(arg string) bool { return strings.Contains(arg, text) })
}

// runsVLLM is false for a vLLM that the recorder's environment would not reach.
func (c Command) runsVLLM() bool {
	for i, arg := range c {
		switch program := filepath.Base(arg); {
		case slices.Contains([]string{"docker", "podman", "kubectl", "ssh", "sudo"}, program):
			return false
		case program == "vllm", i > 0 && c[i-1] == "-m" && strings.HasPrefix(arg, "vllm."):
			return true
		}
	}
	return false
}

// port returns where the command listens, as far as it shows.
func (c Command) port() string {
	given := portFlag.FindStringSubmatch(strings.Join(c, " "))
	switch {
	case c.mentions(portMark):
		return portMark
	case given != nil:
		return given[1]
	}
	return "8000"
}

var portFlag = regexp.MustCompile(` --port[= ](\d+)`)

// A Workload has the keys of stepload run, and the loads to run it at.
type Workload struct {
	Name  string        `yaml:"name"`
	Run   drive.Options `yaml:",inline"`
	Loads Loads         `yaml:",inline"`
}

// Loads are the levels at which a workload is run.
type Loads struct {
	Rates         []float64 `yaml:"rates"`
	Concurrencies []int     `yaml:"concurrencies"`
	Search        *Search   `yaml:"search"`
}

// A Search looks for the highest rate that meets the workload's objective.
type Search struct {
	From      float64 `yaml:"from"`
	To        float64 `yaml:"to"`
	Start     float64 `yaml:"start"`
	Tolerance float64 `yaml:"tolerance"` // percent
}

// A Load sets a rate or a concurrency. The zero Load runs a workload as it stands.
type Load struct {
	Rate        float64
	Concurrency int
}

// Listed returns the workload's loads, but for those of its search.
func (w *Workload) Listed() []Load {
	if w.Loads.empty() {
		return []Load{{}}
	}
	return append(lo.Map(w.Loads.Rates, func(rate float64, _ int) Load { return Load{Rate: rate} }),
		lo.Map(w.Loads.Concurrencies, func(n, _ int) Load { return Load{Concurrency: n} })...)
}

func (l Loads) empty() bool { return len(l.Rates)+len(l.Concurrencies) == 0 && l.Search == nil }

func (w *Workload) complete(shared Loads) error {
	own := w.Run.Workload
	if w.Loads.empty() && own.Rate == 0 && own.Concurrency == 0 {
		w.Loads = shared
	}
	switch {
	case w.Run.Server.Servers()[0] != "":
		return errors.New("url belongs to a server")
	case own.Rate != 0 && (len(w.Loads.Rates) > 0 || w.Loads.Search != nil):
		return errors.New("give rate, or rates or search, but not both")
	case own.Concurrency != 0 && len(w.Loads.Concurrencies) > 0:
		return errors.New("give concurrency or concurrencies, but not both")
	}
	return cmp.Or(checkLevels("rates", w.Loads.Rates), checkLevels("concurrencies", w.Loads.Concurrencies), w.completeSearch())
}

func checkLevels[T int | float64](key string, levels []T) error {
	for _, level := range levels {
		if !(level > 0 && float64(level) < math.Inf(1)) {
			return fmt.Errorf("%s must be numbers above zero, not %v", key, level)
		}
	}
	return once(key, levels)
}

func (w *Workload) completeSearch() error {
	s, figures := w.Loads.Search, &w.Run.Figures
	if s == nil {
		return nil
	}
	s.Start, s.Tolerance = cmp.Or(s.Start, math.Sqrt(s.From*s.To)), cmp.Or(s.Tolerance, 5)
	figures.Attainment = cmp.Or(figures.Attainment, 90)
	switch {
	case figures.Objective.IsZero():
		return errors.New(`search needs an objective, such as "objective: ttft=500ms,tpot=50ms"`)
	case !(0 < s.From && s.From < s.To && s.To <= math.MaxInt32):
		return errors.New(`search needs the lowest and the highest rate to try, as in "search: {from: 1, to: 50}"`)
	case !(s.From <= s.Start && s.Start <= s.To):
		return errors.New("the start of a search must lie between from and to")
	case !(s.Tolerance > 0):
		return errors.New("the tolerance of a search must be above zero")
	}
	return nil
}
