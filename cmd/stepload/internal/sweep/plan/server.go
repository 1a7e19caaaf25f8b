package plan

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/gpu"
	"stepcheck/cmd/stepload/internal/recorder"
	"stepcheck/model/deploy"
	"stepcheck/projector/external"
)

// What the sweep fills into a server's command, environment and URL at each start.
const (
	PortMark  = "{port}"  // a free port
	StepsMark = "{steps}" // a file for the step log
)

// A Server is one that the sweep starts, or one that is running if it has no command.
type Server struct {
	Name    string            `yaml:"name"`
	Command Command           `yaml:"command"` // after Read, with the recorder's arguments
	Env     map[string]string `yaml:"env"`
	GPUs    []int             `yaml:"gpus"`
	Client  backend.Options   `yaml:",inline"`

	Health       string        `yaml:"health"` // a path on the server, a URL, or PortOnly
	StartTimeout time.Duration `yaml:"start-timeout"`
	StopTimeout  time.Duration `yaml:"stop-timeout"`

	Recorder   *bool        `yaml:"recorder"`   // not nil after Read
	StepLog    string       `yaml:"step-log"`   // a pattern of the files that the server logs its steps to
	Deployment deploy.Flags `yaml:"deployment"` // for the suite
}

// PortOnly is the Health of a server that is ready once its port is open.
const PortOnly = "port"

// Started reports whether the sweep starts the server.
func (s *Server) Started() bool { return len(s.Command) > 0 }

func (s *Server) complete() error {
	err := cmp.Or(s.check(), gpu.CheckIndices(s.GPUs), s.addRecorder())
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
	case !s.Started() && (len(s.Env) > 0 || strings.Contains(s.Client.URL, PortMark)):
		return errors.New("env and " + PortMark + " need a command")
	case !s.Started() && s.Recorder != nil && *s.Recorder:
		return errors.New("the recorder cannot be added to a running server; start that with 'stepload recorder', and name its logs in step-log")
	case s.StartTimeout < 0 || s.StopTimeout < 0:
		return errors.New("a timeout cannot be negative")
	case s.Health != "" && s.Health != PortOnly && s.Health[0] != '/' && !strings.Contains(s.Health, "://"):
		return fmt.Errorf("health takes a path such as /health, a URL or %q, not %q", PortOnly, s.Health)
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
	if c.mentions(PortMark) {
		return PortMark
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
