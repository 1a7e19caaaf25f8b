package sweep

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/samber/lo"
	"go.yaml.in/yaml/v3"

	"stepcheck/cmd/internal/suite"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/watch"
	"stepcheck/model/document"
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

	Clocks       []Clock        `yaml:"clocks"`
	ClockCommand Command        `yaml:"clock-command"`
	Cooldown     *time.Duration `yaml:"cooldown"`

	Monitor watch.Options `yaml:",inline"`
}

// ReadPlan reads a plan, and checks every point of it as far as can be done without a server.
func ReadPlan(r io.Reader) (*Plan, error) {
	p := Plan{Repeats: 1}
	err := document.Decode(r, planSchema, &p)
	if err != nil {
		if cutObjective.MatchString(err.Error()) {
			err = fmt.Errorf(`%w; between { and } a comma ends a value, so quote it: objective: "ttft=500ms,tpot=50ms"`, err)
		}
		return nil, err
	}
	if len(p.Clocks) == 0 {
		p.Clocks = []Clock{Unlocked}
	}
	if len(p.ClockCommand) == 0 {
		p.ClockCommand = Command{"nvidia-smi"}
	}
	p.Cooldown = cmp.Or(p.Cooldown, new(10*time.Second))
	for _, step := range []func() error{p.check, p.completeServers, p.completeWorkloads, p.checkPoints} {
		err := step()
		if err != nil {
			return nil, err
		}
	}
	return &p, nil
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
	case *p.Cooldown < 0:
		return errors.New("cooldown cannot be negative")
	}
	return cmp.Or(once("clocks", p.Clocks), p.Monitor.Check())
}

func (p *Plan) completeServers() error {
	names := namer{what: "server"}
	for _, s := range p.Servers {
		err := names.settle(&s.Name)
		if err != nil {
			return err
		}
		if len(s.GPUs) == 0 {
			s.GPUs = p.Monitor.GPU.GPUs
		}
		err = s.complete()
		if err != nil {
			return fmt.Errorf("server %s: %w", s.Name, err)
		}
	}
	return nil
}

func (p *Plan) completeWorkloads() error {
	names := namer{what: "workload"}
	for _, w := range p.Workloads {
		err := names.settle(&w.Name)
		if err != nil {
			return err
		}
		err = w.complete(p.Loads)
		if err != nil {
			return fmt.Errorf("workload %s: %w", w.Name, err)
		}
	}
	return nil
}

func (p *Plan) checkPoints() error {
	loads := lo.SumBy(p.Workloads, func(w *Workload) float64 { return float64(max(len(w.Loads.Rates)+len(w.Loads.Concurrencies), 1)) })
	points := loads * float64(len(p.Servers)*len(p.Clocks)*p.Repeats)
	if points > mostPoints {
		return fmt.Errorf("it has %.0f points, and the limit is %d; split it, or list fewer", points, mostPoints)
	}
	for _, s := range p.Servers {
		for _, w := range p.Workloads {
			loads := w.Listed()
			if w.Loads.Search != nil {
				loads = append(loads, Load{Rate: w.Loads.Search.From})
			}
			for _, load := range loads {
				point := Point{Server: s, Workload: w, Load: load}
				err := point.Options().Check()
				if err != nil {
					return fmt.Errorf("point %s: %w", point.Name(), err)
				}
			}
		}
	}
	return nil
}

// A namer sees to it that names can be those of folders, on any file system.
type namer struct {
	what  string
	taken []string
}

var folderName = regexp.MustCompile(`^[\pL\pN]([\pL\pN._+-]{0,78}[\pL\pN_+-])?$`)

func (n *namer) settle(name *string) error {
	*name = cmp.Or(*name, n.what+strconv.Itoa(len(n.taken)+1))
	if !folderName.MatchString(*name) {
		return fmt.Errorf("the %s name %q will name a folder, so keep it to letters, digits and . _ + - (80 at most)", n.what, *name)
	}
	if slices.Contains(n.taken, strings.ToLower(*name)) {
		return fmt.Errorf("two %ss have the name %q", n.what, *name)
	}
	n.taken = append(n.taken, strings.ToLower(*name))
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
