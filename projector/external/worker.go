package external

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
)

// A Worker is a projector whose processes live on between batches. It starts one for
// each call that runs at the same time, and replaces one that dies or times out.
type Worker struct {
	command *Command // that would run once for each batch
	start   []string // the command line of a process
	ask     func(context.Context, *child, model.Batch) (model.Estimate, error)
	idle    chan *child
}

// mostIdle processes are kept.
const mostIdle = 1024

// NewWorker returns the projector for a program that answers JSON lines, as
// docs/external-models.md describes. Close it after use.
//
// If args have a placeholder for the batch, they must be the command line of a Python
// script that would suit [NewCommand]. The script is then run again and again inside one
// interpreter, which pays for start-up and imports once.
func NewWorker(args []string, options Options) (*Worker, error) {
	command, err := NewCommand(args, options)
	if err != nil {
		return nil, err
	}
	w := &Worker{command: command, start: command.fill(nil), idle: make(chan *child, mostIdle)}
	switch {
	case command.fixed < len(args):
		return w, w.keepScript()
	case options.ResultPattern != "":
		return nil, errors.New("a result pattern is for a script's output, and this worker answers in JSON: its command has no {context} or {tokens}")
	}
	w.ask = w.askJSON
	return w, nil
}

// Uses reports whether the model is told the named setting, as one that answers JSON lines is told all.
func (w *Worker) Uses(setting string) bool {
	return w.command.fixed == len(w.command.args) || w.command.Uses(setting)
}

// Project asks a process that is idle, or a new one. An error quotes the end of what the
// process wrote to standard error meanwhile.
func (w *Worker) Project(ctx context.Context, batch model.Batch) (estimate model.Estimate, err error) {
	ctx, cancel := w.command.options.withTimeout(ctx)
	defer cancel()
	var c *child
	select {
	case c = <-w.idle:
	default:
		c, err = startChild(w.start, w.command.options.Dir)
		if err != nil {
			return estimate, err
		}
	}
	estimate, err = w.ask(ctx, c, batch)
	err = withOutput(err, "stderr", c.takeStderr())
	if c.broken {
		c.stop()
		return estimate, err
	}
	select {
	case w.idle <- c:
	default:
		c.stop()
	}
	return estimate, err
}

// Close ends the processes' input, and kills those that have not exited two seconds
// later. No call may be under way.
func (w *Worker) Close() error {
	var stopping sync.WaitGroup
	for range len(w.idle) {
		stopping.Go((<-w.idle).stop)
	}
	stopping.Wait()
	return nil
}

// askJSON is the documented protocol: a batch in, an estimate out.
func (w *Worker) askJSON(ctx context.Context, c *child, batch model.Batch) (model.Estimate, error) {
	var reply struct {
		estimateJSON
		Error string `json:"error"`
	}
	err := c.exchange(ctx, request{
		Context:  lo.Map(batch, func(r model.Request, _ int) int { return r.Context }),
		Tokens:   lo.Map(batch, func(r model.Request, _ int) int { return r.Tokens }),
		Decoding: lo.Map(batch, func(r model.Request, _ int) bool { return r.Decoding }),
		Settings: lo.OmitByValues(w.command.options.Settings, []string{""}),
	}, &reply)
	switch {
	case err != nil && c.lastID == 1:
		return model.Estimate{}, fmt.Errorf("%w\n  A worker must answer each JSON line and flush. To keep a command-line script running, give its whole template, with {context} and {tokens}", err)
	case err != nil:
		return model.Estimate{}, err
	case reply.Error != "":
		return model.Estimate{}, fmt.Errorf("the model failed: %.2000s", reply.Error)
	}
	return reply.estimate()
}

// estimateJSON is an estimate as a worker sends it and a cache stores it.
type estimateJSON struct {
	Seconds      model.Optional[float64] `json:"seconds"`
	Breakdown    map[string]any          `json:"breakdown,omitempty"`
	FLOPs        float64                 `json:"flops,omitzero"`
	Bytes        float64                 `json:"bytes,omitzero"`
	Bound        model.Bound             `json:"bound,omitzero"`
	Extrapolated bool                    `json:"extrapolated,omitzero"`
}

func toJSON(e model.Estimate) estimateJSON {
	terms := lo.MapValues(maps.Collect(e.Terms()), func(seconds float64, _ string) any { return seconds })
	return estimateJSON{model.Some(e.Seconds), terms, e.FLOPs, e.Bytes, e.Bound, e.Extrapolated}
}

// estimate converts j, and refuses figures that cannot be.
func (j estimateJSON) estimate() (model.Estimate, error) {
	e := model.Estimate{Seconds: j.Seconds.Value, FLOPs: j.FLOPs, Bytes: j.Bytes, Bound: j.Bound, Extrapolated: j.Extrapolated}
	terms := map[string]float64{}
	for name, value := range j.Breakdown {
		seconds, ok := value.(float64) // other values are the worker's own business
		if ok {
			terms[name] = seconds
		}
	}
	e = withTerms(e, terms)
	bounds := []string{string(model.BoundCompute), string(model.BoundMemory), string(model.BoundCommunication), string(model.BoundOverhead)}
	var err error
	switch b := e.Breakdown; {
	case !j.Seconds.Known:
		err = errors.New(`the worker's reply has neither a number in "seconds" nor an "error"`)
	case !usable(e.Seconds):
		err = fmt.Errorf("the model answered %v; a time must be finite and positive", e.Seconds)
	case min(b.Linear, b.Attention, b.Head, b.Communication, b.Overhead, e.FLOPs, e.Bytes) < 0:
		err = errors.New("the worker's reply has a negative figure")
	case e.Bound != "" && !lo.Contains(bounds, string(e.Bound)):
		err = fmt.Errorf("the worker's reply has an %w", document.Unknown("bound", string(e.Bound), bounds))
	}
	return e, err
}

// pythonWorker is given to the interpreter with -c, so that it needs no file.
//
//go:embed worker.py
var pythonWorker string

var interpreter = regexp.MustCompile(`(?i)^(py|(python|pypy)[\d.]*t?)(\.exe)?$`)

// keepScript makes the worker's processes run worker.py, for the script that its command would run.
func (w *Worker) keepScript() error {
	fixed := w.start[:w.command.fixed]
	start, end := findScript(fixed)
	if start < 0 {
		return errors.New("a worker with a placeholder for the batch must be a Python script or module, " +
			"as in 'python3 model.py -c {context} -t {tokens}'; other programs must answer JSON lines, or run as a command")
	}
	w.start = slices.Concat(fixed[:start], []string{"-c", pythonWorker}, fixed[start:end])
	w.ask = func(ctx context.Context, c *child, batch model.Batch) (model.Estimate, error) {
		return c.reuse.ask(func(fresh bool) (model.Estimate, bool, error) {
			return w.runScript(ctx, c, w.command.fill(batch)[end:], fresh)
		})
	}
	return nil
}

// findScript returns the range of args that names what Python is to run, a file or
// "-m MODULE", or -1. A launcher such as "uv run" may come before the interpreter.
func findScript(args []string) (start, end int) {
	python := slices.IndexFunc(args, func(arg string) bool { return interpreter.MatchString(filepath.Base(arg)) })
	for i := python + 1; python >= 0 && i < len(args) && args[i] != "-c"; i++ {
		switch arg := args[i]; {
		case arg == "-m" && i+1 < len(args):
			return i, i + 2
		case arg == "-W" || arg == "-X":
			i++ // these options have a value
		case !strings.HasPrefix(arg, "-"):
			return i, i + 1
		}
	}
	return -1, -1
}

// runScript runs the script once; if fresh, with its own modules imported anew. It reports whether the
// script has any: modules that are not installed libraries.
func (w *Worker) runScript(ctx context.Context, c *child, args []string, fresh bool) (_ model.Estimate, ownModules bool, _ error) {
	var reply struct {
		Status     int    `json:"status"`
		Output     string `json:"output"`
		OwnModules bool   `json:"own_modules"`
	}
	err := c.exchange(ctx, request{Args: args, Fresh: fresh}, &reply)
	if err != nil {
		return model.Estimate{}, false, err
	} else if reply.Status != 0 {
		return model.Estimate{}, reply.OwnModules, withOutput(fmt.Errorf("the model failed (exit status %d)", reply.Status), "stdout", reply.Output)
	}
	answer, err := w.command.result.read(reply.Output)
	return answer.Estimate, reply.OwnModules, err
}

// A reuseCheck finds out whether a script's own modules can be kept between batches.
//
// A script was written to run once, so a module of its own may read the command line on
// import, or add to a total. Its answers would then be wrong, and look right. So the first
// batches, and ever fewer later ones, are projected twice: with the modules kept, and
// with them imported anew. If the answers differ, they are imported anew from then on.
type reuseCheck struct {
	calls    int
	checked  int     // the last call that was projected twice
	passed   int     // checks on which a stale answer would have shown
	last     float64 // the answer to the last check
	gap      bool    // some answer has gone unchecked
	stateful bool
}

// ask runs the script, and again if a check is due. It fails if answers that have been passed on may be wrong.
func (t *reuseCheck) ask(run func(fresh bool) (e model.Estimate, ownModules bool, err error)) (model.Estimate, error) {
	const firstChecks, spacing = 2, 16 // spacing is the factor between the calls that are checked later
	t.calls++
	kept, ownModules, err := run(t.stateful)
	if t.stateful || t.calls == 1 || !ownModules {
		t.last = kept.Seconds
		return kept, err
	} else if t.passed >= firstChecks && t.calls < spacing*t.checked {
		t.gap = true
		return kept, err
	}
	fresh, ownModules, err := run(true)
	if fresh.Seconds != t.last {
		t.passed++
	}
	t.checked, t.last, t.stateful = t.calls, fresh.Seconds, kept.Seconds != fresh.Seconds
	if t.stateful && t.gap && (ownModules || err == nil) {
		err = errors.Join(errors.New("the script's modules carry state from one batch to the next, so its earlier answers may be wrong; run it as a command, not as a worker"), err)
	}
	return fresh, err
}
