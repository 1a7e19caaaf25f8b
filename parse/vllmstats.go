package parse

import (
	"bytes"
	"errors"
	"hash/maphash"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

const keyThroughput = "Avg prompt throughput: "

// isBusyStatistics passes over an idle server's lines, which may come before the first step of a better format.
func isBusyStatistics(line []byte) bool {
	s, ok := parseStatistics(line)
	return ok && s.prompt+s.output > 0
}

// statistics are one of vLLM's lines. Its fields come and go with the release, so each is found by its name.
type statistics struct {
	engine, engines               int     // the line is of so many together
	prompt, output                float64 // tokens a second
	running, waiting, preemptions int
	finished                      model.Optional[int]
	usage, hitRate                model.Optional[float64]
	external                      float64 // a KV connector's hits, in what the prefix cache lacks
	swaps                         bool    // it is of the V0 engine
}

// parseStatistics reports whether the line is one, and whole.
func parseStatistics(line []byte) (s statistics, ok bool) {
	lead, rest, ok := bytes.Cut(line, []byte(keyThroughput))
	if !ok {
		return s, false
	}
	s.engine, _ = stream.CountAfter(lead, "Engine ")
	s.engines = 1
	words := bytes.TrimSuffix(lead, []byte(" Engines Aggregated: "))
	if len(words) < len(lead) {
		s.engines, _, _ = stream.Count(words[bytes.LastIndexByte(words, ' ')+1:])
	}
	s.prompt, rest, ok = stream.Float(rest)
	rest, hasOutput := stream.Cut(rest, " tokens/s, Avg generation throughput: ")
	output, rest, isNumber := stream.Float(rest)
	s.output = output
	hasRunning := false
	for field := range bytes.SplitSeq(rest, []byte(", ")) {
		name, value, _ := bytes.Cut(field, []byte(": "))
		n, unit, _ := stream.Count(value)
		switch string(name) {
		case "Running":
			s.running, hasRunning = n, bytes.HasPrefix(unit, []byte(" req"))
		case "Swapped", "Waiting", "Pending":
			s.waiting, s.swaps = s.waiting+n, s.swaps || name[0] == 'S'
		case "Finished":
			s.finished = model.Some(n)
		case "Preemptions":
			s.preemptions = n
		case "Prefix cache hit rate":
			s.hitRate = parseShare(value)
		case "External prefix cache hit rate":
			s.external = parseShare(value).Value
		default:
			if bytes.HasSuffix(name, []byte(" KV cache usage")) && !s.usage.Known { // V0 goes on with the swap space's
				s.usage = parseShare(value)
			}
		}
	}
	return s, ok && hasOutput && isNumber && hasRunning && s.usage.Known && s.engines >= 1 && s.engines <= maxEngines
}

type vllmStats struct {
	*log
	interval float64             // seconds between an engine's lines
	busyAt   [maxEngines]float64 // when each engine last reported work
	held     queued              // until it is known whether a line on speculation follows
	engines  int                 // that held is of; 0 if there is none
	counted  bool                // the log has had an access line
	doubled  bool                // its first lines of statistics each come twice
}

// openVLLMStats takes the least time between two of an engine's first lines for their interval. Longer ones may span idle time.
func openVLLMStats(l *log) decoder {
	const enough = 6
	v := &vllmStats{log: l, interval: 10}
	var gaps []float64
	var lines []string
	last := map[engineKey]float64{}
	for r := range l.scanner.Ahead() {
		s, ok := parseStatistics(r.Text)
		if !ok {
			continue
		}
		if s.swaps {
			v.interval = 5
		}
		key := engineKey{r.Origin.Container, s.engine}
		if last[key] > 0 && r.Stamp.Seconds > last[key] {
			gaps = append(gaps, r.Stamp.Seconds-last[key])
		}
		last[key], lines = r.Stamp.Seconds, append(lines, string(r.Full))
		if len(gaps) == enough || !r.Stamp.Known() {
			break
		}
	}
	v.doubled = len(gaps) > 1 && len(lines)-len(slices.Compact(lines)) >= len(gaps)
	// Lines of several servers come sooner than the interval, and unevenly.
	uneven := lo.CountBy(gaps, func(gap float64) bool { return gap > lo.Min(gaps)+1.5 && gap < v.interval })
	if uneven > 1 {
		l.fail(0, errors.New("one engine's lines of statistics come at uneven times, so the log mixes servers that it does not name; "+
			"keep the lines of one, or put each one's name before its lines, as kubectl logs --prefix does"))
	}
	if len(gaps) >= 2 && math.Abs(lo.Min(gaps)-v.interval) > 1 {
		v.interval = lo.Min(gaps)
	}
	return decoder{record: v.record, finish: v.flush}
}

func (v *vllmStats) record(r *stream.Record) {
	s, ok := parseStatistics(r.Text)
	switch {
	case ok:
		v.flush()
		v.statistics(r, s)
	case v.startup.requests.take(r.Text):
	case stream.Has(r.Text, keyThroughput):
		v.flush()
		v.skip(r.Line, damagedStep, "%v", errDamagedLine)
	case stream.Has(r.Text, "SpecDecoding metrics: "), stream.Has(r.Text, "Speculative metrics: "):
		v.speculation(r.Text)
	default:
		v.flush()
		v.other(r)
	}
}

// accessLines counts the web server's lines on requests for tokens that succeeded.
type accessLines struct {
	count, copies int // the latter are the same as the line before, as in a doubled log or on one connection
	last          string
}

// take reports whether the line is one.
func (a *accessLines) take(line []byte) bool {
	path, status, _ := bytes.Cut(stream.After(line, `"POST `), []byte(" HTTP/"))
	path, _, _ = bytes.Cut(path, []byte("?"))
	name := string(path[bytes.LastIndexByte(path, '/')+1:])
	switch {
	case !stream.Has(status, `" 200`) || !slices.Contains([]string{"completions", "responses", "messages", "generate", "invocations"}, name):
		return false
	case a.last == string(line):
		a.copies, a.last = a.copies+1, ""
	default:
		a.last = string(line)
	}
	a.count++
	return true
}

func (v *vllmStats) statistics(r *stream.Record, s statistics) {
	l, step, requests := v.log, &v.held, &v.startup.requests
	engine := l.engineNumber(r.Line, r.Origin.Container, s.engine)
	if r.Stamp.Known() && !l.isNew(mark{line: r.Line, engine: engine, number: -1, content: maphash.Bytes(seed, r.Full), at: stampOf(r.Stamp), exact: true, named: true}) {
		*requests = accessLines{} // they were counted with its first copy
		return
	}
	step.begin(r.Line)
	step.Engine, step.Seconds, step.Queue, step.KVUsage = engine, v.interval, model.Some(s.waiting), s.usage
	// A busy engine reports every time, so a line that follows one closely ends a window that began with it.
	gap := r.Stamp.Seconds - v.busyAt[engine]
	if s.prompt+s.output > 0 {
		v.busyAt[engine] = r.Stamp.Seconds
	}
	if gap > v.interval/2 && gap < 1.9*v.interval && (r.Stamp.Fine || math.Abs(gap-v.interval) > 1) {
		step.Seconds = gap
	}
	if r.Stamp.Known() {
		step.Start = model.Some(r.Stamp.Seconds - step.Seconds)
	}
	w := &model.Window{Running: float64(s.running), Preemptions: float64(s.preemptions), PromptTokens: s.prompt * step.Seconds, OutputTokens: s.output * step.Seconds}
	if v.doubled {
		requests.count, requests.copies = requests.count-requests.copies, 0
	}
	v.counted = v.counted || requests.count > 0
	w.Requests = model.Optional[float64]{Value: float64(s.finished.Or(requests.count)), Known: s.finished.Known || v.counted}
	if w.PromptTokens+w.OutputTokens > 0 { // else they are left for the window that has their tokens
		*requests = accessLines{}
	}
	v.splitPrompt(w, s)
	step.Window, v.engines = w, s.engines
}

// splitPrompt works out the cached tokens. The rate is that of the last thousand requests, which is the best that the log has.
func (v *vllmStats) splitPrompt(w *model.Window, s statistics) {
	const computedSince, highest = 16, 0.999
	hits, release := min(s.hitRate.Value+(1-s.hitRate.Value)*s.external, highest), v.startup.version
	if release > 0 && release < computedSince { // the throughput includes them
		w.PromptTokens *= 1 - hits
	}
	w.CachedTokens = model.Optional[float64]{Value: w.PromptTokens * hits / (1 - hits), Known: s.hitRate.Known}
}

// speculation takes the line that follows an engine's statistics.
func (v *vllmStats) speculation(line []byte) {
	if v.engines == 0 {
		return
	}
	number := func(key string) float64 {
		x, _, _ := stream.Float(stream.After(line, key))
		return x
	}
	w := v.held.Window
	length, accepted, drafted := number("Mean acceptance length: "), number("Accepted: "), number("Drafted: ")
	drafts := number("Number of speculative tokens: ")
	if drafts > 0 { // V0 gives only rates since its start
		length = number("System efficiency: ") * (drafts + 1)
		accepted, drafted = w.OutputTokens, w.OutputTokens/length*drafts
	}
	if length > 1 {
		w.AcceptedTokens = min(accepted, w.OutputTokens*(1-1/length))
		w.Drafts, w.DraftTokens = w.AcceptedTokens/(length-1), drafted
	}
}

func (v *vllmStats) flush() {
	for i := range v.engines {
		step := &queued{Step: oneOf(v.held.Step, v.engines)}
		step.Engine += i
		v.emitWindow(step)
	}
	v.engines = 0
}
