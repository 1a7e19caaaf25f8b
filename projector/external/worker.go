package external

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
)

// A Worker is a projector whose processes live on between batches. It starts one for
// each call that runs at the same time, and replaces one that dies or times out.
type Worker struct {
	args     []string
	protocol protocol
	options  Options

	mu   sync.Mutex
	idle []*child
}

// A protocol is a way to ask a child about a batch.
type protocol interface {
	ask(ctx context.Context, c *child, batch model.Batch) (model.Estimate, error)
	uses(setting string) bool
}

// NewWorker returns the projector for a program that answers JSON lines, as
// docs/external-models.md describes. Close it after use.
//
// If args have a placeholder for the batch, they must be the command line of a Python
// script that would suit [NewCommand]. The script is then run again and again inside one
// interpreter, which pays for start-up and imports once.
func NewWorker(args []string, options Options) (*Worker, error) {
	t, err := parseTemplate(args, options.Settings)
	if err != nil {
		return nil, err
	}
	w := &Worker{options: options}
	switch {
	case t.firstGap() >= 0:
		w.args, w.protocol, err = newScript(t, options)
	case options.ResultPattern != "":
		err = errors.New("a result pattern is for a script's output, and this worker answers in JSON: its command has no {context} or {tokens}")
	default:
		w.args, w.protocol = t.fill(nil), jsonLines{lo.OmitByValues(options.Settings, []string{""})}
	}
	if err != nil {
		return nil, err
	}
	err = findProgram(w.args[0], options.Dir)
	if err != nil {
		return nil, err
	}
	return w, nil
}

// Uses reports whether the model is told the named setting.
func (w *Worker) Uses(setting string) bool { return w.protocol.uses(setting) }

// Project asks a process that is idle, or a new one. An error quotes the end of what the
// process wrote to standard error meanwhile.
func (w *Worker) Project(ctx context.Context, batch model.Batch) (model.Estimate, error) {
	ctx, cancel := w.options.withTimeout(ctx)
	defer cancel()
	c, err := w.take()
	if err != nil {
		return model.Estimate{}, err
	}
	defer w.giveBack(c)
	estimate, err := w.protocol.ask(ctx, c, batch)
	if err != nil {
		return model.Estimate{}, withOutput(err, "stderr", c.stderrEnd())
	}
	return estimate, nil
}

func (w *Worker) take() (*child, error) {
	w.mu.Lock()
	last := len(w.idle) - 1
	if last >= 0 {
		defer w.mu.Unlock()
		c := w.idle[last]
		w.idle = w.idle[:last]
		return c, nil
	}
	w.mu.Unlock()
	return startChild(w.args, w.options.Dir)
}

func (w *Worker) giveBack(c *child) {
	if c.broken {
		c.stop()
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.idle = append(w.idle, c)
}

// Close ends the processes' input, and kills those that have not exited two seconds
// later. No call may be under way.
func (w *Worker) Close() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	var stopping sync.WaitGroup
	for _, c := range w.idle {
		stopping.Go(c.stop)
	}
	stopping.Wait()
	w.idle = nil
	return nil
}

// jsonLines is the documented protocol: a batch in, an estimate out.
type jsonLines struct{ settings map[string]string }

const firstCallHint = "A worker must answer each JSON line and flush. To keep a command-line script running, give its whole template, with {context} and {tokens}."

func (jsonLines) uses(string) bool { return true }

func (j jsonLines) ask(ctx context.Context, c *child, batch model.Batch) (model.Estimate, error) {
	request := struct {
		header
		Context  []int             `json:"context"`
		Tokens   []int             `json:"tokens"`
		Decoding []bool            `json:"decoding"`
		Settings map[string]string `json:"settings"`
	}{header: c.next(), Settings: j.settings}
	for _, r := range batch {
		request.Context = append(request.Context, r.Context)
		request.Tokens = append(request.Tokens, r.Tokens)
		request.Decoding = append(request.Decoding, r.Decoding)
	}
	var reply struct {
		estimateJSON
		Error string `json:"error"`
	}
	err := c.exchange(ctx, request, &reply)
	if err != nil {
		if request.ID == 1 {
			err = fmt.Errorf("%w\n  %s", err, firstCallHint)
		}
		return model.Estimate{}, err
	}
	if reply.Error != "" {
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
	terms := map[string]any{}
	for name, seconds := range e.Terms() {
		terms[name] = seconds
	}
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
	if err != nil {
		return model.Estimate{}, err
	}
	return e, nil
}
