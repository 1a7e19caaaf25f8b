package parse

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/samber/lo"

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

type format struct {
	Format
	syntax
}

// A syntax is the means to detect a format, and to read it.
type syntax struct {
	starts  func(line []byte) bool // reports whether a record is the first of a step
	inside  func(line []byte) bool // or, optionally, a later one
	only    func(line []byte) bool // if set, must hold too where other formats are candidates
	message func(line []byte) int  // returns where the format's own text starts in a line, or -1; nil for a table
	whole   bool                   // starts sees a record's prefix too
	sure    bool                   // one such record settles the format
	open    func(*log) decoder

	// absent, if set, says why a log that starts with the text shows nothing of the format.
	absent func(first []byte) string
}

// builtIn lists the formats that are detected line by line. Of two that share a log, the earlier tells more, and is read.
func builtIn() []format {
	const requests, totals, estimated, windows = model.DetailRequests, model.DetailTotals, model.DetailEstimated, model.DetailWindows
	return []format{
		{Format{nativeName, "the native step log, which the recorder and convert write", requests, []string{"step"}},
			syntax{starts: isNativeStep, message: braceAt, sure: true, open: openNative}},
		{Format{"xpu", "the trace of Intel's XPU model runner (TRACE=1), with device and host timers", requests, xpuClocks},
			syntax{starts: startsXPUStep, message: markedBy(append([]string{"m = ", "step = "}, xpuKeys...)...), open: openXPU}},
		{Format{"scheduler", "a patched vLLM's text: total_requests_num, a block for each request, execution time", requests, []string{"execution"}},
			syntax{starts: hasAll(keyHeader), inside: hasAll(keyTokens), message: markedBy(schedulerKeys...), open: openScheduler}},
		{Format{"vllm-records", "vLLM's iteration_records, as a stat logger writes them", totals, []string{deviceClock}},
			vllmRecords.syntax()},
		{Format{"vllm", "stock vLLM with --enable-logging-iteration-details", estimated, []string{elapsedClock, stampClock}},
			syntax{starts: hasAll(keyIteration, " context requests"), message: markedBy("Engine ", keyIteration), open: openVLLM}},
		{Format{forwardName, "the results of 'vllm bench forward', which hold no host time", requests, []string{"graph"}},
			forwardRecords.syntax()},
		{Format{"trtllm-stats", "TensorRT-LLM's iteration stats, as GET /metrics returns them", totals, []string{deviceClock}},
			trtllmRecords.syntax()},
		{Format{"trtllm", "TensorRT-LLM's print_iter_log", totals, []string{deviceClock, hostClock}},
			syntax{starts: isLoop, message: markedBy(trtllmTag, keyIter), open: openTRTLLM}},
		{Format{"sglang-fpm", "SGLang's forward-pass metrics, as JSON lines or msgpack", totals, []string{deviceClock}},
			sglangSyntax()},
		{Format{"fpm", "Dynamo's ForwardPassMetrics as JSON lines (--fpm-trace)", totals, []string{"wall"}},
			fpmRecords().syntax()},
		{Format{"fpm-csv", "Dynamo's ForwardPassMetrics as a table, one column a field", totals, []string{"wall"}},
			syntax{starts: isFPMHeader, sure: true, open: openFPMTable}},
		{Format{"vllm-stats", "vLLM's default log, with a line of statistics every ten seconds", windows, []string{"throughput"}},
			syntax{starts: isBusyStatistics, message: markedBy("Engine ", keyThroughput), open: openVLLMStats}},
		{Format{pagesName, "saved pages of vLLM's or SGLang's /metrics", windows, []string{pagesClock}},
			syntax{starts: isMetric, message: markedBy("vllm", "sglang"), sure: true, open: openPages}},
	}
}

const forwardName = "vllm-forward"

var (
	profileDescription = Format{"torch-profiler", "vLLM's or SGLang's profiler trace, a file for each rank", model.DetailTotals, []string{"kernels"}}
	mapDescription     = Format{"map", "your own CSV or JSON lines, with --map", model.DetailRequests, []string{}}
	patternDescription = Format{"pattern", "your own text, with --pattern", model.DetailRequests, []string{}}
)

// Formats lists the formats that NewReader reads.
func Formats() []Format {
	return append(lo.Map(builtIn(), func(f format, _ int) Format { return f.Format }), profileDescription, mapDescription, patternDescription)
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

// candidates returns the formats that the options leave to choose from.
func (l *log) candidates() ([]format, error) {
	o, name := l.options, strings.ToLower(l.options.Format)
	switch {
	case o.Map != "" && o.Pattern != "":
		return nil, errors.New("--map is for CSV and JSON lines and --pattern for text; give only one")
	case o.Map != "" && (name == "" || name == "map"):
		return mapFormat(o.Map)
	case o.Pattern != "" && (name == "" || name == "pattern"):
		return patternFormat(l, o.Pattern)
	case o.Map != "" || o.Pattern != "":
		return nil, errors.New("--map and --pattern are formats of their own; leave out --format")
	case name == "map" || name == "pattern":
		return nil, fmt.Errorf("the %s format needs --%[1]s", name)
	case name == "":
		return builtIn(), nil
	}
	f, known := lo.Find(builtIn(), func(f format) bool { return f.Name == name })
	if !known {
		return nil, document.Unknown("format", o.Format, lo.Map(Formats(), func(f Format, _ int) string { return f.Name }))
	}
	f.only = nil
	return []format{f}, nil
}

// detect passes over the records before the first step, and returns its format, or else why there is none.
func (l *log) detect() (_ format, noSteps error) {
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
		case i < 0 && l.scanner.JSON && l.startup.header.Known: // the line may be a damaged first step
			i, _ = l.stepsAhead(slices.IndexFunc(l.formats, func(f format) bool { return f.Name == nativeName }))
		case i < 0:
			l.other(r)
		case !l.formats[i].sure:
			i, _ = l.stepsAhead(i)
		}
		if i >= 0 {
			return l.formats[i], nil
		}
		_, _ = l.scanner.Next() // cannot fail: the record is queued
	}
	return format{}, nil
}

// claimant returns the index of the first format of which r is part of a step, or -1.
func (l *log) claimant(r *stream.Record) int {
	return slices.IndexFunc(l.formats, func(f format) bool {
		return f.starts(r.Text) && (f.only == nil || f.only(r.Text)) || f.inside != nil && f.inside(r.Text) || f.whole && len(r.Full) > len(r.Text) && f.starts(r.Full)
	})
}

// stepsAhead returns the index of the format of the next few steps, or else best, and how many of them it has seen.
// A server may write two formats, and the better one counts.
func (l *log) stepsAhead(best int) (_, seen int) {
	const enough = 3
	for r := range l.scanner.Ahead() {
		switch i := l.claimant(r); {
		case i < 0 || !l.formats[i].whole && !l.formats[i].starts(r.Text):
		case seen == 0 || i < best && !l.formats[i].sure:
			best, seen = i, 1
		case i == best:
			seen++
		}
		if seen == enough || seen > 0 && l.formats[best].sure {
			break
		}
	}
	return best, seen
}

// continues reports whether a new part goes on with the log of the part before, as after a
// rotation. That one's decoder then reads on, so that a step may span the two.
func (l *log) continues(before format) (inside bool) {
	for r := range l.scanner.Ahead() {
		inside = inside || before.message(r.Text) >= 0
		if l.claimant(r) >= 0 {
			break
		} else if stream.Has(r.Text, keyArguments) || stream.Has(r.Text, keyBanner) {
			return false
		}
	}
	best, seen := l.stepsAhead(-1)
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
	return fmt.Sprintf("the log holds no step records that are known; it starts with %.40q.\n%s\n%s", c.first, remedyVLLM, remedyOwn)
}
