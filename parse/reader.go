// Package parse reads the step logs of inference servers, and writes the native one.
//
// [NewReader] detects compression, wrappers and format from the content, and then yields one
// step at a time in bounded memory. A step that is damaged is skipped, counted and
// reported as a warning; it never takes the time of another.
package parse

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"strings"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

// ErrNoSteps is wrapped by the error for a log that yields no step at all.
var ErrNoSteps = errors.New("no steps")

// Options say how to read a log. The zero value detects everything.
type Options struct {
	Name    string // of the file, for positions and errors
	Format  string // one of Formats
	Clock   string // one of the format's clocks
	Map     string // names the fields of CSV or JSON lines: "context=FIELD,tokens=FIELD,time_ms=FIELD"
	Pattern string // a Perl-style pattern whose named groups are such fields

	// NumberFormat is 1234.5 as a table writes it, such as "1.234,5". It decides what the table leaves ambiguous.
	NumberFormat string

	// Warn receives each warning. If it returns an error, reading ends with that error.
	Warn func(model.Warning) error

	// Deployment, if set, resolves what the log says of itself, with whatever the user has added.
	// Its draft tokens tell decodes from prefills, and its KV cache turns vLLM's cache usage into
	// contexts. It may return a deployment that has only its Speculation.
	Deployment func(logged model.Spec) model.Deployment

	// For a profiler's trace. KernelPatterns are tried before the built-in ones. Where its marks lack contexts, they
	// come from the steps that ContextLog visits, or else each decode has Context cached tokens, if that is not 0.
	KernelPatterns []KernelPattern
	ContextLog     func(visit func(*model.Step)) error
	Context        int

	// NextPart, if set, is called at the end of the input for the run's next file, and returns
	// io.EOF after the last. A step may span two parts, and one that is in both is read once.
	NextPart func() (r io.Reader, name string, err error)
}

// A Reader yields the steps of one log. It is not safe for concurrent use.
type Reader struct {
	log
	format  format
	decoder decoder
	ended   bool
	steps   int
	logged  model.Optional[float64] // when the last of them was
}

// NewReader reads r up to its first steps, to learn the format, the clock and the deployment.
func NewReader(input io.Reader, options Options) (*Reader, error) {
	r := &Reader{log: log{options: options, run: model.Run{Name: options.Name}, warned: map[string]bool{}, otherKeys: map[string]bool{}}}
	r.setInput(input)
	if r.err == nil && (r.trace != nil || strings.EqualFold(options.Format, profileDescription.Name)) {
		r.decoder = r.openProfile()
	} else if r.err == nil {
		r.formats, r.err = r.candidates()
		noSteps := r.enterPart()
		if noSteps != nil && options.NextPart != nil {
			noSteps = fmt.Errorf("%w in any of the logs", ErrNoSteps)
		}
		r.err = cmp.Or(r.err, noSteps)
	}
	if r.err != nil {
		return nil, r.err
	}
	return r, nil
}

func (l *log) setInput(r io.Reader) {
	text, err := stream.Decode(r)
	if err != nil {
		l.fail(0, err)
		return
	}
	l.scanner, l.trace = stream.NewScanner(text, l.scanner), nil
	_, _ = text.Peek(1)                    // an error comes again with the next read
	start, _ := text.Peek(text.Buffered()) // to wait for more would hold up a log that is still written
	if traceStart.Match(start) {
		l.trace = text
	}
}

// enterPart starts on the input, or on the first later part that has steps. If there is none, it says why the last had none.
func (r *Reader) enterPart() (noSteps error) {
	for more := r.err == nil; more; more = r.nextPart(noSteps) {
		if r.decoder.record != nil && r.continues(r.format) {
			r.decoder.resume.run()
			return nil
		}
		noSteps = r.openPart()
		if noSteps == nil {
			break
		}
	}
	return noSteps
}

// openPart reads the input up to its first steps, and chooses their decoder. A later part must be fit to join the run.
func (r *Reader) openPart() (noSteps error) {
	r.decoder.finish.run()
	first := r.run
	if first.Format != "" {
		r.startup, r.held, r.decoder = startup{}, 0, decoder{}
		r.run.Format, r.run.Clock, r.run.Detail, r.run.Spec = "", "", "", model.Spec{}
		for _, e := range r.perEngine {
			e.name, e.requests.steps = nil, 0
		}
	}
	r.scanner.JSON = r.options.Map != "" // the user's objects may well have a "message"
	r.format, noSteps = r.detect()
	if noSteps == nil && r.err == nil {
		r.decoder, r.run.Name = r.open(r.format), r.options.Name
	}
	if first.Format != "" && noSteps == nil {
		r.checkJoin(first, r.run)
	}
	if first.Format != "" {
		r.run.Name, r.run.Format, r.run.Clock, r.run.Detail, r.run.Spec = first.Name, first.Format, first.Clock, first.Detail, first.Spec
	}
	return noSteps
}

// Read fills step with the next usable step, reusing its slices. It returns io.EOF after
// the last one, or an error that wraps ErrNoSteps if there was none.
func (r *Reader) Read(step *model.Step) error {
	for r.head == r.tail {
		if r.err != nil {
			return r.err
		}
		r.advance()
	}
	next, batch, ids := &r.queue[r.head], step.Batch, step.IDs
	*step = next.Step
	next.Batch, next.IDs = batch, ids // the two trade their slices, which spares a copy
	step.Iteration, r.logged = r.steps, next.logged
	r.head++
	r.steps++
	return nil
}

// advance reads on, once every step in the queue has been taken.
func (r *Reader) advance() {
	clear(r.queue[min(keptSlots, len(r.queue)):])
	r.queue, r.head, r.tail, r.queuedRequests = r.queue[:min(keptSlots, len(r.queue))], 0, 0, 0
	if r.ended {
		r.err = r.end()
		return
	}
	err := r.decode(r.decoder)
	if err == nil || !r.endsInput(err) || r.nextPart(nil) && r.enterPart() == nil {
		return
	}
	r.ended = true
	r.decoder.finish.run()
	for _, e := range r.perEngine {
		r.judgeSpan(&e.span)
	}
}

func (r *Reader) end() error {
	err := fmt.Errorf("%w can be used (%d idle, %d skipped)", ErrNoSteps, r.run.Idle, r.run.Skipped)
	switch {
	case r.steps > 0:
		return io.EOF
	case r.run.Skipped > 0:
		err = fmt.Errorf("%w; the first, at line %d: %s", err, r.firstSkip.Line, r.firstSkip.Message)
	case r.run.Idle == 0:
		err = fmt.Errorf("%w: %s", ErrNoSteps, endsEarly)
	}
	return r.errorAt(0, err)
}

// Run returns what the log says of itself, and the counts of what has been left out so far.
func (r *Reader) Run() model.Run {
	run := r.run
	run.SkippedFor = maps.Clone(run.SkippedFor)
	maps.DeleteFunc(run.SkippedFor, func(_ string, n int) bool { return n == 0 })
	return run
}

// nextPart makes the next part the input, and reports whether there is one. noSteps, if not
// nil, says why the part before had no steps: one of several may have none.
func (l *log) nextPart(noSteps error) bool {
	if noSteps != nil && l.options.NextPart != nil {
		l.report(model.Warning{Kind: "part without steps", Message: noSteps.Error()})
	}
	if l.err != nil || l.options.NextPart == nil {
		return false
	}
	r, name, err := l.options.NextPart()
	if errors.Is(err, io.EOF) {
		return false
	}
	l.options.Name, l.err, l.startup.clues = name, err, clues{}
	if err == nil {
		l.setInput(r)
	}
	l.startPart()
	return l.err == nil
}

// checkJoin refuses a file that cannot belong to the same run as the first.
func (l *log) checkJoin(first, next model.Run) {
	switch {
	case l.err != nil:
	case next.Clock != first.Clock:
		l.err = fmt.Errorf("cannot join %s, timed by the %s clock, to %s, timed by the %s clock: a run has one clock", next.Name, next.Clock, first.Name, first.Clock)
	case next.Detail != first.Detail:
		l.err = fmt.Errorf("cannot join %s, whose detail is %s, to %s, whose detail is %s", next.Name, next.Detail, first.Name, first.Detail)
	case next.Spec.Model != "" && first.Spec.Model != "" && !sameDeployment(next.Spec, first.Spec):
		l.warn(0, "another deployment", "the log names another deployment than %s, whose deployment is used for all steps", first.Name)
	}
}
