package external

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"stepcheck/model"
)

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
