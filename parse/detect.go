package parse

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/parse/internal/stream"
)

// A Format is a kind of log that can be read.
type Format struct {
	Name        string       `json:"name"`
	Description string       `json:"description"`
	Detail      model.Detail `json:"detail"`
	Clocks      []string     `json:"clocks"` // the timers to choose from, best first
}

// A format is a Format with the means to detect and to read it.
type format struct {
	Format
	starts  func(line []byte) bool // reports whether a record is the first of a step
	inside  func(line []byte) bool // or, optionally, a later one
	detects func(line []byte) bool // if set, is asked in place of starts where other formats are candidates too
	message func(line []byte) int  // returns where the format's own text starts in a line, or -1; nil for a table
	whole   bool                   // starts sees a record's prefix too
	sure    bool                   // one such record settles the format
	open    func(*log) (decoder, error)

	// absent, if set, says why a log that starts with the text shows nothing of the format.
	absent func(first []byte) string
}

// builtIn lists the formats. Of two that share a log, the earlier tells more, and is read.
func builtIn() []format {
	return []format{
		nativeFormat(), xpuFormat(), schedulerFormat(), vllmRecordsFormat(), vllmFormat(), forwardFormat(),
		trtllmStatsFormat(), trtllmFormat(), sglangFormat(), fpmFormat(), fpmCSVFormat(), vllmStatsFormat(), pagesFormat(),
	}
}

// Formats lists the formats that NewReader reads.
func Formats() []Format {
	var list []Format
	for _, f := range builtIn() {
		list = append(list, f.Format)
	}
	return append(list, profileDescription(), mapDescription(), patternDescription())
}

// candidates returns the formats that the options leave to choose from.
func (l *log) candidates() ([]format, error) {
	o, name := l.options, strings.ToLower(l.options.Format)
	switch {
	case o.Map != "" && o.Pattern != "":
		return nil, errors.New("--map is for CSV and JSON lines and --pattern for text; give only one")
	case o.Map != "" && (name == "" || name == "map"):
		l.scanner.JSON = true // the user's objects may well have a "message"
		f, err := mapFormat(o.Map)
		return []format{f}, prefixed("--map", err)
	case o.Pattern != "" && (name == "" || name == "pattern"):
		f, err := patternFormat(l, o.Pattern)
		return []format{f}, prefixed("--pattern", err)
	case o.Map != "" || o.Pattern != "":
		return nil, errors.New("--map and --pattern are formats of their own; leave out --format")
	case name == "map" || name == "pattern":
		return nil, fmt.Errorf("the %s format needs --%[1]s", name)
	case name == "":
		return builtIn(), nil
	}
	names := []string{profileName}
	for _, f := range builtIn() {
		if f.Name == name {
			f.detects = nil
			return []format{f}, nil
		}
		names = append(names, f.Name)
	}
	return nil, document.Unknown("format", o.Format, names)
}

func prefixed(flag string, err error) error {
	if err != nil {
		return fmt.Errorf("%s: %w", flag, err)
	}
	return nil
}

// detect passes over the records before the first step, and returns its format.
func (l *log) detect(candidates []format) (format, error) {
	searched := false
	for l.err == nil {
		r, err := l.scanner.Peek()
		if err != nil {
			if l.endsInput(err) {
				return format{}, l.startOnly(l.errorAt(0, l.noSteps(candidates)))
			}
			break
		}
		i := claimant(candidates, r)
		if i >= 0 && !searched && candidates[i].message != nil {
			searched = true
			if l.scanner.FindServers(candidates[i].message, candidates[i].starts) {
				continue // the line is read anew
			}
		}
		_, header := headerIn(r.Text)
		switch {
		case header:
			l.other(r)
			l.scanner.JSON = l.scanner.JSON || !bytes.HasPrefix(r.Text, []byte(textHeaderMark))
		case i < 0 && l.scanner.JSON && l.startup.header.Known:
			i = l.nextClaimant(candidates) // the line may be a damaged first step
		case i < 0:
			l.other(r)
		}
		if i >= 0 {
			return l.bestAhead(candidates, i), l.err
		}
		_, _ = l.scanner.Next() // cannot fail: the record is queued
	}
	return format{}, l.err
}

// claimant returns the index of the first format of which r is part of a step, or -1.
func claimant(candidates []format, r *stream.Record) int {
	return slices.IndexFunc(candidates, func(f format) bool {
		if f.detects != nil {
			return f.detects(r.Text)
		}
		return f.starts(r.Text) || f.inside != nil && f.inside(r.Text) || f.whole && len(r.Full) > len(r.Text) && f.starts(r.Full)
	})
}

// nextClaimant returns the index of the format of the coming steps. Behind a header it is the native one, unless they show another.
func (l *log) nextClaimant(candidates []format) int {
	for r := range l.scanner.Ahead() {
		i := claimant(candidates, r)
		if i >= 0 {
			return i
		}
	}
	return slices.IndexFunc(candidates, func(f format) bool { return f.Name == nativeName })
}

// markedBy returns a format's message function: its text starts at the first of the marks.
func markedBy(marks ...string) func([]byte) int {
	return func(line []byte) int {
		first := -1
		for _, mark := range marks {
			at := bytes.Index(line, []byte(mark))
			if at >= 0 {
				first, line = at, line[:at]
			}
		}
		return first
	}
}

// bestAhead looks at the first few steps, in case the server also writes a better format.
func (l *log) bestAhead(candidates []format, best int) format {
	const enough = 3
	if candidates[best].sure {
		return candidates[best]
	}
	seen := make([]int, len(candidates))
	for r := range l.scanner.Ahead() {
		for i, f := range candidates {
			if !f.sure && f.starts(r.Text) {
				best = min(best, i)
				seen[i]++
			}
		}
		if seen[best] >= enough {
			break
		}
	}
	return candidates[best]
}

// open names the run's format and clock, and returns its decoder.
func (l *log) open(f format) (decoder, error) {
	if l.run.Clock != "" { // a converted log has the one clock that its header names
		f.Clocks = []string{l.run.Clock}
	}
	clock := strings.ToLower(l.options.Clock)
	if clock != "" && !slices.Contains(f.Clocks, clock) {
		return decoder{}, l.errorAt(0, fmt.Errorf("in the %s format: %w", f.Name, document.Unknown("clock", clock, f.Clocks)))
	}
	l.options.Clock, l.run.Format = clock, f.Name
	l.run.Clock = cmp.Or(clock, f.Clocks[0])
	if l.run.Detail == "" {
		l.run.Detail = f.Detail
	}
	l.numbers, l.named = engineNumbers{}, map[engineKey]int{}
	l.resolve()
	d, err := f.open(l)
	if err != nil {
		l.fail(0, err)
	}
	return d, l.err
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

	vllm, serving, detailsOn bool
	sglang, sglangBatches    bool
	trtllm                   bool
}

func (c *clues) note(r *stream.Record) {
	line := r.Text
	if c.first == nil {
		c.first = bytes.Clone(stream.Space(line[:min(len(line), 4096)]))
		c.notText = document.CheckText(line)
	}
	has := func(key string) bool { return stream.Has(line, key) }
	c.serving = c.serving || has("Avg prompt throughput") || has("Application startup complete") || has("Starting vLLM")
	c.vllm = c.vllm || has("vLLM") || has(" LLM engine (v") || has("non-default args") || has("Avg prompt throughput")
	c.detailsOn = c.detailsOn || has("enable_logging_iteration_details=True")
	c.sglangBatches = c.sglangBatches || has("#running-req") && (has("Prefill batch") || has("Decode batch"))
	c.sglang = c.sglang || has("server_args=ServerArgs(") || has("server_args={")
	c.trtllm = c.trtllm || has("[TRT-LLM]")
}

// noSteps says what a log without steps looks like, and how to get one with them.
func (l *log) noSteps(candidates []format) error {
	c := &l.startup.clues
	var why string
	switch {
	case l.startup.header.Known:
		why = endsEarly
	case c.first == nil:
		why = "the file is empty"
	case c.notText != nil:
		why = c.notText.Error()
	case len(candidates) == 1 && candidates[0].absent != nil:
		why = candidates[0].absent(c.first)
	case len(candidates) == 1:
		why = fmt.Sprintf("nothing in the log is in the %s format; without --format, the format is detected", candidates[0].Name)
	default:
		why = c.explain()
	}
	return fmt.Errorf("%w: %s", ErrNoSteps, why)
}

func (c *clues) explain() string {
	switch {
	case c.sglangBatches: // their throughput is over all that happened since the last such line
		return "this is SGLang's log, whose batch lines hold no step time.\n" + remedySGLang
	case c.sglang:
		return "this is SGLang's log, which holds no step records.\n" + remedySGLang
	case c.trtllm:
		return "this is TensorRT-LLM's log, but it holds no step records.\n" + remedyTRTLLM
	case c.vllm && !c.serving:
		return "this is vLLM's log, but it ends before the server is up, so it holds no step records.\n" + remedyVLLM
	case c.vllm && c.detailsOn:
		return "this is vLLM's log with iteration details switched on, but it holds no step records.\n" +
			"Send it a request. It logs none with --disable-log-stats, or with more than one API server (use --api-server-count 1)."
	case c.vllm:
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
