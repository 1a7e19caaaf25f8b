package parse

import (
	"bytes"
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/document"
	"stepcheck/parse/internal/stream"
)

// detect passes over the records before the first step, and returns its format.
func (l *log) detect() (format, error) {
	for searched := false; l.err == nil; {
		r, err := l.scanner.Peek()
		if err != nil && l.endsInput(err) {
			return format{}, l.startOnly(l.errorAt(0, fmt.Errorf("%w: %s", ErrNoSteps, l.whyNoSteps())))
		} else if err != nil {
			break
		}
		i := l.claimant(r)
		if i >= 0 && !searched && l.formats[i].message != nil {
			searched = true
			if l.scanner.FindServers(l.formats[i].message, l.formats[i].starts) {
				continue // the line is read anew
			}
		}
		_, header := headerIn(r.Text)
		switch {
		case header:
			l.other(r)
			l.scanner.JSON = l.scanner.JSON || !bytes.HasPrefix(r.Text, []byte(textHeaderMark))
		case i < 0 && l.scanner.JSON && l.startup.header.Known:
			i = l.nextClaimant() // the line may be a damaged first step
		case i < 0:
			l.other(r)
		}
		if i >= 0 {
			return l.bestAhead(i), l.err
		}
		_, _ = l.scanner.Next() // cannot fail: the record is queued
	}
	return format{}, l.err
}

// claimant returns the index of the first format of which r is part of a step, or -1.
func (l *log) claimant(r *stream.Record) int {
	return slices.IndexFunc(l.formats, func(f format) bool {
		return f.starts(r.Text) && (f.only == nil || f.only(r.Text)) || f.inside != nil && f.inside(r.Text) || f.whole && len(r.Full) > len(r.Text) && f.starts(r.Full)
	})
}

// nextClaimant returns the index of the format of the coming steps. Behind a header it is the native one, unless they show another.
func (l *log) nextClaimant() int {
	for r := range l.scanner.Ahead() {
		i := l.claimant(r)
		if i >= 0 {
			return i
		}
	}
	return slices.IndexFunc(l.formats, func(f format) bool { return f.Name == nativeName })
}

// bestAhead looks at the first few steps, in case the server also writes a better format.
func (l *log) bestAhead(best int) format {
	const enough = 3
	if l.formats[best].sure {
		return l.formats[best]
	}
	seen := make([]int, len(l.formats))
	for r := range l.scanner.Ahead() {
		for i, f := range l.formats {
			if !f.sure && f.starts(r.Text) {
				best = min(best, i)
				seen[i]++
			}
		}
		if seen[best] >= enough {
			break
		}
	}
	return l.formats[best]
}

// continues reports whether a new part goes on with the log of the part before, as after a
// rotation. That one's decoder then reads on, so that a step may span the two.
func (l *log) continues(before format) bool {
	const enough = 6 // steps
	best, seen, inside := len(l.formats), 0, false
	for r := range l.scanner.Ahead() {
		i := l.claimant(r)
		if i < 0 && seen == 0 && (stream.Has(r.Text, keyArguments) || stream.Has(r.Text, keyBanner)) {
			return false
		}
		inside = inside || before.message(r.Text) >= 0
		if i >= 0 && (l.formats[i].whole || l.formats[i].starts(r.Text)) {
			best, seen = min(best, i), seen+1
		}
		if seen > enough || seen > 0 && l.formats[best].sure {
			break
		}
	}
	if seen == 0 {
		return inside && !before.sure
	}
	// The end of an xpu step looks like a scheduler's.
	return l.formats[best].Name == before.Name || seen == 1 && before.Name == "xpu" && l.formats[best].Name == "scheduler"
}

// open names the run's format and clock, and returns its decoder.
func (l *log) open(f format) decoder {
	if l.run.Clock != "" { // a converted log has the one clock that its header names
		f.Clocks = []string{l.run.Clock}
	}
	clock := strings.ToLower(l.options.Clock)
	if clock != "" && !slices.Contains(f.Clocks, clock) {
		l.fail(0, fmt.Errorf("in the %s format: %w", f.Name, document.Unknown("clock", clock, f.Clocks)))
		return decoder{}
	}
	l.options.Clock, l.run.Format, l.run.Clock, l.run.Detail = clock, f.Name, cmp.Or(clock, f.Clocks[0]), cmp.Or(l.run.Detail, f.Detail)
	l.run.Spec.NoHostTime = l.run.Spec.NoHostTime || f.Name == forwardName
	l.named, l.taken = map[engineKey]int{}, [maxEngines]*engineKey{}
	l.resolve()
	return f.open(l)
}

// How to make each server log its steps.
const (
	useRecorder = "record its steps with 'stepload recorder'"
	remedyVLLM  = "Start vLLM with --enable-logging-iteration-details (without --disable-log-stats, and under data " +
		"parallelism with --api-server-count 1), or, for each request's exact context, " + useRecorder + "."
	remedySGLang = "Start SGLang with --enable-forward-pass-metrics --forward-pass-metrics-ipc-name ipc://fpm, " +
		"and record its steps with 'stepload subscribe ipc://fpm.0 --out steps.jsonl'."
	remedyTRTLLM = "Set print_iter_log: true in its LLM API options (PyTorch backend)."
	remedyOwn    = "For a format of your own, name its fields with --map (CSV, JSON lines) or --pattern (text)."
)

const endsEarly = "the log ends before its first step; has the server had a request?"

const oneDocument = "this looks like one JSON document, but steps are read as a list of objects, or one object a line, as jq -c writes them"

// isDocument reports whether a file that starts so is JSON, but not JSON lines.
func isDocument(first []byte) bool {
	return string(first) == "{" || string(first) == "[" || bytes.HasPrefix(first, []byte("[{"))
}

// headerLike matches three or more short names between separators.
var headerLike = regexp.MustCompile(`^(?:"?\pL[\pL\d _./()-]{0,40}"?[,;\t|] ?){2,}"?\pL[\pL\d _./()-]{0,40}"?$`)

// clues are what the lines before the first step say about the log's kind, to explain one that has no step.
type clues struct {
	first   []byte // the start of the first record
	notText error
	seen    []string // of the phrases
}

var (
	vllmPhrases    = []string{"vLLM", keyBanner, keyArguments, keyThroughput}
	servingPhrases = []string{keyThroughput, "Application startup complete", "Starting vLLM"}
	phrases        = slices.Concat(vllmPhrases, servingPhrases, []string{detailsOn, sglangBatch, keySGLang, trtllmTag})
)

const detailsOn, sglangBatch, trtllmTag = "enable_logging_iteration_details=True", "#running-req", "[TRT-LLM]"

func (c *clues) note(line []byte) {
	if c.first == nil {
		c.first, c.notText = bytes.Clone(stream.Space(line[:min(len(line), 4096)])), document.CheckText(line)
	}
	for _, phrase := range phrases {
		if stream.Has(line, phrase) && !slices.Contains(c.seen, phrase) {
			c.seen = append(c.seen, phrase)
		}
	}
}

// whyNoSteps says what a log without steps looks like, and how to get one with them.
func (l *log) whyNoSteps() string {
	c := &l.startup.clues
	saw := func(phrases ...string) bool { return lo.Some(c.seen, phrases) }
	switch {
	case l.startup.header.Known:
		return endsEarly
	case c.first == nil:
		return "the file is empty"
	case c.notText != nil:
		return c.notText.Error()
	case l.formats[0].absent != nil:
		return l.formats[0].absent(c.first)
	case len(l.formats) == 1:
		return fmt.Sprintf("nothing in the log is in the %s format; without --format, the format is detected", l.formats[0].Name)
	case saw(sglangBatch): // their throughput is over all that happened since the last such line
		return "this is SGLang's log, whose batch lines hold no step time.\n" + remedySGLang
	case saw(keySGLang):
		return "this is SGLang's log, which holds no step records.\n" + remedySGLang
	case saw(trtllmTag):
		return "this is TensorRT-LLM's log, but it holds no step records.\n" + remedyTRTLLM
	case l.startup.cutArgs || l.startup.cutBanner:
		return "this is vLLM's log, but it holds no step records, and its lines are cut off, as by a terminal's width; save it to a file"
	case saw(vllmPhrases...) && !saw(servingPhrases...):
		return "this is vLLM's log, but it ends before the server is up, so it holds no step records.\n" + remedyVLLM
	case saw(vllmPhrases...) && saw(detailsOn):
		return "this is vLLM's log with iteration details switched on, but it holds no step records.\n" +
			"Send it a request. It logs none with --disable-log-stats, or with more than one API server (use --api-server-count 1)."
	case saw(vllmPhrases...):
		return "this is vLLM's log, but it holds no step records.\n" + remedyVLLM
	case isDocument(c.first):
		return oneDocument
	case bytes.HasPrefix(c.first, []byte("{")):
		return "this looks like JSON, but holds no step records that are known.\n" + remedyOwn
	case headerLike.Match(c.first):
		return fmt.Sprintf("this looks like a table with the columns %.200q.\nName them with --map context=COLUMN,tokens=COLUMN,time_ms=COLUMN, "+
			"or for totals with prefills, prefill_tokens, prefill_context, decodes and decode_context.", c.first)
	}
	return fmt.Sprintf("the log holds no step records that are known; it starts with %s.\n%s\n%s", quote(c.first), remedyVLLM, remedyOwn)
}
