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
	log     *log
	format  format
	decoder decoder
	ended   bool
	steps   int
	elapsed elapsed
}

// NewReader reads r up to its first steps, to learn the format, the clock and the deployment.
func NewReader(r io.Reader, options Options) (_ *Reader, err error) {
	l := &log{options: options, run: model.Run{Name: options.Name}, warned: map[string]bool{}, otherKeys: map[string]bool{}}
	reader := &Reader{log: l}
	l.setInput(r)
	if l.err == nil && (l.trace != nil || strings.EqualFold(options.Format, profileDescription.Name)) {
		reader.decoder = l.openProfile()
		return reader, l.err
	}
	l.formats, err = l.candidates()
	if err == nil {
		err = reader.openPart()
	}
	for errors.Is(err, ErrNoSteps) && options.NextPart != nil {
		if !l.nextPart(err) {
			return nil, cmp.Or(l.err, fmt.Errorf("%w in any of the logs", ErrNoSteps))
		}
		l.run.Name = l.options.Name
		err = reader.openPart()
	}
	if err != nil {
		return nil, err
	}
	return reader, nil
}

func (l *log) setInput(r io.Reader) {
	text, err := stream.Decode(r)
	if err != nil {
		l.fail(0, err)
		return
	}
	l.scanner, l.trace = stream.NewScanner(text), nil
	_, _ = text.Peek(1)                    // an error comes again with the next read
	start, _ := text.Peek(text.Buffered()) // to wait for more would hold up a log that is still written
	if traceStart.Match(start) {
		l.trace = text
	}
}

// openPart reads the input up to its first steps, and chooses their decoder.
func (r *Reader) openPart() (err error) {
	if r.log.err == nil {
		r.log.scanner.JSON = r.log.options.Map != "" // the user's objects may well have a "message"
		r.format, err = r.log.detect()
	}
	if cmp.Or(err, r.log.err) == nil {
		r.decoder = r.log.open(r.format)
	}
	return cmp.Or(err, r.log.err)
}

// Read fills step with the next usable step, reusing its slices. It returns io.EOF after
// the last one, or an error that wraps ErrNoSteps if there was none.
func (r *Reader) Read(step *model.Step) error {
	l := r.log
	for l.head == l.tail {
		if l.err != nil {
			return l.err
		}
		r.advance()
	}
	next := &l.queue[l.head]
	l.head++
	r.elapsed.add(next)
	batch, ids := step.Batch, step.IDs
	*step = next.Step
	next.Batch, next.IDs = batch, ids // the two trade their slices, which spares a copy
	step.Iteration = r.steps
	r.steps++
	return nil
}

func (r *Reader) advance() {
	l := r.log
	clear(l.queue[min(keptSlots, len(l.queue)):])
	l.queue, l.head, l.tail, l.queuedRequests = l.queue[:min(keptSlots, len(l.queue))], 0, 0, 0
	if r.ended {
		l.err = io.EOF
		if r.steps == 0 {
			l.err = l.noUsableStep()
		}
		return
	}
	err := l.decode(r.decoder)
	if err == nil || !l.endsInput(err) || r.joinNext() {
		return
	}
	r.ended = true
	r.finishDecoder()
	for _, e := range l.perEngine {
		l.judgeSpan(&e.span)
	}
}

func (r *Reader) finishDecoder() {
	if r.decoder.finish != nil {
		r.decoder.finish()
	}
	r.decoder = decoder{}
}

// Run returns what the log says of itself, and the counts of what has been left out so far.
func (r *Reader) Run() model.Run {
	run := r.log.run
	run.SkippedFor = maps.Clone(run.SkippedFor)
	maps.DeleteFunc(run.SkippedFor, func(_ string, n int) bool { return n == 0 })
	return run
}

// Elapsed returns the seconds from the first step to the one last read. It goes by the log's
// timestamps, which may be whole seconds; a log without any is taken to have had no pauses.
func (r *Reader) Elapsed() float64 { return r.elapsed.offset + r.elapsed.seconds }

type elapsed struct {
	offset  float64 // that earlier parts took, whose timestamps this one does not go on from
	seconds float64
	file    string
	first   model.Optional[float64] // the first step's timestamp
	busy    [maxEngines]float64     // by engine
}

func (e *elapsed) add(step *queued) {
	if step.Source.File != e.file && (step.logged.Known != e.first.Known || step.logged.Value < e.first.Value+e.seconds && e.first.Known) {
		*e = elapsed{offset: e.offset + e.seconds}
	}
	e.file = step.Source.File
	if step.logged.Known {
		e.first = model.Some(e.first.Or(step.logged.Value))
		e.seconds = step.logged.Value - e.first.Value
	} else if !e.first.Known {
		e.seconds = e.busy[step.Engine]
		e.busy[step.Engine] = e.seconds + step.Seconds
	}
}

func (l *log) noUsableStep() error {
	if l.run.Skipped == 0 && l.run.Idle == 0 {
		return l.errorAt(0, fmt.Errorf("%w: %s", ErrNoSteps, endsEarly))
	}
	err := fmt.Errorf("%w can be used (%d idle, %d skipped)", ErrNoSteps, l.run.Idle, l.run.Skipped)
	if l.run.Skipped > 0 {
		err = fmt.Errorf("%w; the first, at line %d: %s", err, l.firstSkip.Line, l.firstSkip.Message)
	}
	return l.errorAt(0, err)
}

// nextPart makes the next part the input, and reports whether there is one. noSteps, if not
// nil, says why the part before had no steps: one of several may have none.
func (l *log) nextPart(noSteps error) bool {
	if noSteps != nil {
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

// joinNext goes on to the next part that has steps, and reports whether there is one.
func (r *Reader) joinNext() bool {
	l, before := r.log, r.log.scanner
	var noSteps error
	for l.nextPart(noSteps) {
		l.scanner.ContinueFrom(before)
		if r.decoder.record != nil && l.continues(r.format) {
			if r.decoder.resume != nil {
				r.decoder.resume()
			}
			return true
		}
		noSteps = r.reopen()
		if !errors.Is(noSteps, ErrNoSteps) {
			l.err = cmp.Or(l.err, noSteps)
			return true
		}
	}
	return false
}

// reopen reads the new part as a log of its own, which must be fit to join the run.
func (r *Reader) reopen() error {
	l := r.log
	r.finishDecoder()
	first := l.run
	l.startup, l.held = startup{}, 0
	l.run.Format, l.run.Clock, l.run.Detail, l.run.Spec = "", "", "", model.Spec{}
	l.loseTrack()
	err := r.openPart()
	next := l.run
	l.run.Format, l.run.Clock, l.run.Detail, l.run.Spec = first.Format, first.Clock, first.Detail, first.Spec
	if err != nil {
		return err
	}
	next.Name = l.options.Name
	return l.checkJoin(first, next)
}

// checkJoin refuses a file that cannot belong to the same run as the first.
func (l *log) checkJoin(first, next model.Run) error {
	switch {
	case next.Clock != first.Clock:
		return fmt.Errorf("cannot join %s, timed by the %s clock, to %s, timed by the %s clock: a run has one clock", next.Name, next.Clock, first.Name, first.Clock)
	case next.Detail != first.Detail:
		return fmt.Errorf("cannot join %s, whose detail is %s, to %s, whose detail is %s", next.Name, next.Detail, first.Name, first.Detail)
	case next.Spec.Model != "" && first.Spec.Model != "" && !sameDeployment(next.Spec, first.Spec):
		l.warn(0, "another deployment", "the log names another deployment than %s, whose deployment is used for all steps", first.Name)
	}
	return l.err
}
