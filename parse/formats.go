package parse

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"stepcheck/model"
	"stepcheck/model/document"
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
func Formats() (list []Format) {
	for _, f := range builtIn() {
		list = append(list, f.Format)
	}
	return append(list, profileDescription, mapDescription, patternDescription)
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
	own := func(flag string, f format, err error) ([]format, error) {
		if err != nil {
			return nil, fmt.Errorf("%s: %w", flag, err)
		}
		return []format{f}, nil
	}
	switch {
	case o.Map != "" && o.Pattern != "":
		return nil, errors.New("--map is for CSV and JSON lines and --pattern for text; give only one")
	case o.Map != "" && (name == "" || name == "map"):
		f, err := mapFormat(o.Map)
		return own("--map", f, err)
	case o.Pattern != "" && (name == "" || name == "pattern"):
		f, err := patternFormat(l, o.Pattern)
		return own("--pattern", f, err)
	case o.Map != "" || o.Pattern != "":
		return nil, errors.New("--map and --pattern are formats of their own; leave out --format")
	case name == "map" || name == "pattern":
		return nil, fmt.Errorf("the %s format needs --%[1]s", name)
	case name == "":
		return builtIn(), nil
	}
	names := []string{profileDescription.Name}
	for _, f := range builtIn() {
		if f.Name == name {
			f.only = nil
			return []format{f}, nil
		}
		names = append(names, f.Name)
	}
	return nil, document.Unknown("format", o.Format, names)
}
