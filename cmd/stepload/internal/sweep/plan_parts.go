package sweep

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/recorder"
	"stepcheck/cmd/stepload/internal/watch"
	"stepcheck/model"
	"stepcheck/projector/external"
	"stepcheck/projector/scenario"
)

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

func (s *Server) complete() error {
	err := cmp.Or(s.check(), watch.CheckGPUs(s.GPUs), s.addRecorder())
	if err != nil {
		return err
	}
	if len(s.Client.URLs) == 0 {
		s.Client.URL = cmp.Or(s.Client.URL, "http://127.0.0.1:"+s.Command.port())
	}
	s.Health = cmp.Or(s.Health, "/health")
	s.StopTimeout = cmp.Or(s.StopTimeout, 30*time.Second)
	if s.Started() {
		s.StartTimeout = cmp.Or(s.StartTimeout, 30*time.Minute)
	}
	s.StartTimeout = cmp.Or(s.StartTimeout, 30*time.Second)
	return nil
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
	if c.mentions(portMark) {
		return portMark
	}
	for i, arg := range c {
		port, ok := strings.CutPrefix(arg, "--port=")
		if ok {
			return port
		}
		if arg == "--port" && i+1 < len(c) {
			return c[i+1]
		}
	}
	return "8000"
}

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

// Bounds returns the search's limits.
func (s *Search) Bounds() scenario.Bounds {
	return scenario.Bounds{Lowest: s.From, Highest: s.To, Start: s.Start, Tolerance: s.Tolerance / 100}
}

// A Load sets a rate or a concurrency. The zero Load runs a workload as it stands.
type Load struct {
	Rate        float64
	Concurrency int
}

// Listed returns the workload's loads, but for those of its search.
func (w *Workload) Listed() []Load {
	var loads []Load
	for _, rate := range w.Loads.Rates {
		loads = append(loads, Load{Rate: rate})
	}
	for _, concurrency := range w.Loads.Concurrencies {
		loads = append(loads, Load{Concurrency: concurrency})
	}
	if w.Loads.empty() {
		return []Load{{}}
	}
	return loads
}

func (l Loads) empty() bool { return len(l.Rates)+len(l.Concurrencies) == 0 && l.Search == nil }

const (
	defaultAttainment = 90
	defaultTolerance  = 5
)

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
		v := float64(level)
		if v <= 0 || math.IsNaN(v) || math.IsInf(v, 0) {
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
	s.Start, s.Tolerance = cmp.Or(s.Start, math.Sqrt(s.From*s.To)), cmp.Or(s.Tolerance, defaultTolerance)
	figures.Attainment = cmp.Or(figures.Attainment, defaultAttainment)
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
