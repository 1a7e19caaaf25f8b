package parse

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"regexp"
	"slices"
	"sort"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/parse/internal/stream"
)

// A trace is one JSON object of up to gigabytes, whose events come in any order. Only those that
// tie a kernel to its step are kept, in a few bytes each.
const (
	maxEvent       = 4 << 20 // bytes of an event, or of any other value of the trace
	maxKernels     = 1 << 26
	kernelsInChunk = 1 << 14
)

// events are what one rank's trace holds. Times are microseconds.
type events struct {
	Devices []struct {
		Name   string  `json:"name"`
		Memory float64 `json:"totalGlobalMem"`
		SMs    int     `json:"numSms"`
	} `json:"deviceProperties"`
	Distributed struct {
		Rank   int `json:"rank"`
		World  int `json:"world_size"`
		Groups []struct {
			Name string `json:"pg_desc"`
			Size int    `json:"pg_size"`
		} `json:"pg_config"`
	} `json:"distributedInfo"`
	Version string  `json:"vllm_version"`
	Base    float64 `json:"baseTimeNanoseconds"` // the Unix time from which the others count

	marks    []markEvent
	launches []launch
	kernels  [][]kernel // in chunks, since a slice that grows needs twice its size
	bursts   []burst
	classes  *classifier
}

type markEvent struct {
	stepMark
	start, length float64
	process       string
}

// A launch is a call on the host. The kernels that it started have its correlation.
type launch struct {
	at          float64
	correlation uint32
}

type kernel struct {
	start  float64
	length float32
	name   uint16 // among the classifier's
	rows   uint16 // the first dimension of its grid; 0 if that is larger
}

// A burst is the kernels from first up to end, which one launch started, as a graph's does hundreds.
type burst struct{ correlation, first, end uint32 }

// traceValues splits a trace into JSON values as they are written, and the brackets around them.
type traceValues struct {
	*bufio.Scanner
	enter bool // the next object or list is not wanted whole
}

func (t *traceValues) split(data []byte, atEOF bool) (advance int, value []byte, _ error) {
	rest := bytes.TrimLeft(data, " \t\r\n,:")
	advance = len(data) - len(rest)
	if len(rest) == 0 {
		return advance, nil, nil
	}
	n := 1
	if !t.enter && rest[0] != ']' && rest[0] != '}' {
		n = valueLength(rest)
	}
	if n == 0 || n == len(rest) && !atEOF { // it may go on
		return advance, nil, nil
	}
	return advance + n, rest[:n], nil
}

// next returns the next value, or with enter its first byte. It is false at a closing bracket, and at the end.
func (t *traceValues) next(enter bool) ([]byte, bool) {
	t.enter = enter
	more := t.Scan() && t.Bytes()[0] != ']' && t.Bytes()[0] != '}'
	return t.Bytes(), more
}

// valueLength returns 0 for a value that is damaged, or not whole.
func valueLength(b []byte) int {
	n, j := objectLength(b), stream.NewJSON(b)
	if n == 0 {
		n = len(j.Skip())
	}
	if j.Err() != nil {
		return 0
	}
	return n
}

// objectLength finds the end of the object that b starts with by its braces and quotes alone, several
// times as fast as reading it. It returns 0 if the object has an escape, or no end.
func objectLength(b []byte) int {
	if b[0] != '{' {
		return 0
	}
	for at, depth, quotes := 0, 0, 0; ; {
		n := bytes.IndexByte(b[at:], '}') + 1
		piece := b[at : at+n]
		if n == 0 || bytes.IndexByte(piece, '\\') >= 0 {
			return 0
		}
		for found := true; found; {
			var before []byte
			before, piece, found = bytes.Cut(piece, []byte("{"))
			quotes += bytes.Count(before, []byte(`"`))
			if found && quotes%2 == 0 {
				depth++
			}
		}
		at, depth = at+n, depth-1+quotes%2
		if depth == 0 {
			return at
		}
	}
}

// readEvents reads a whole trace.
func readEvents(r io.Reader, classes *classifier) (e *events, err error) {
	e, values := &events{classes: classes}, &traceValues{Scanner: bufio.NewScanner(r)}
	values.Buffer(make([]byte, 64<<10), maxEvent)
	values.Split(values.split)
	values.next(true)
	for key, more := values.next(false); more && err == nil; key, more = values.next(false) {
		name := string(key)
		value, _ := values.next(name == `"traceEvents"`)
		if string(value) != "[" {
			// What the header says only fills in flags, so a value of another type is passed over.
			_ = json.Unmarshal(document.ValidJSON(fmt.Appendf(nil, "{%s:%s}", name, value)), e)
			continue
		}
		for event, more := values.next(false); more && err == nil; event, more = values.next(false) {
			err = e.add(event)
		}
	}
	if err == nil && string(values.Bytes()) != "}" {
		err = fmt.Errorf("the trace is damaged, or was not written to its end: %w", cmp.Or(values.Err(), errors.New("its JSON is not closed")))
	}
	slices.SortStableFunc(e.marks, func(a, b markEvent) int { return cmp.Compare(a.start, b.start) })
	slices.SortFunc(e.launches, func(a, b launch) int { return cmp.Compare(a.correlation, b.correlation) })
	return e, err
}

// mayMatter turns away the bulk of a trace by a look at its category.
func mayMatter(event []byte) bool {
	_, after, found := bytes.Cut(event, []byte(`"cat"`))
	after = bytes.TrimLeft(after, ": ")
	return found && !bytes.HasPrefix(after, []byte(`"python_function"`)) && !bytes.HasPrefix(after, []byte(`"cpu_op"`)) && !bytes.HasPrefix(after, []byte(`"ac2g"`))
}

// An event is what is read of one.
type event struct {
	category, name, process []byte
	start, length           float64
	correlation             uint32
	grid                    [1]int
}

// read takes the keys of an event, and those of its arguments.
func (v *event) read(j *stream.JSON) {
	for key := range j.Object() {
		switch k := string(key); {
		case j.Null():
		case k == "cat":
			v.category = j.Text()
		case k == "name":
			v.name = j.Text()
		case k == "pid":
			v.process = j.Text()
		case k == "ts":
			v.start = j.Float()
		case k == "dur":
			v.length = j.Float()
		case k == "args":
			v.read(j)
		case k == "correlation":
			v.correlation = uint32(j.Count())
		case k == "grid" && j.Peek() == '[':
			j.Counts(v.grid[:0], 1)
		default:
			j.Skip()
		}
	}
}

func (e *events) add(text []byte) error {
	if !mayMatter(text) {
		return nil
	}
	var v event
	j := stream.NewJSON(text)
	v.read(&j)
	if j.Err() != nil {
		return fmt.Errorf("the trace has a damaged event: %w", j.Err())
	}
	switch string(v.category) {
	case "user_annotation":
		m, isStep := readMark(string(v.name))
		if isStep {
			e.marks = append(e.marks, markEvent{m, v.start, v.length, string(v.process)})
		}
	case "cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver", "privateuse1_runtime", "privateuse1_driver":
		e.launches = append(e.launches, launch{v.start, v.correlation})
	case "kernel", "gpu_memcpy", "gpu_memset":
		return e.addKernel(kernel{start: v.start, length: float32(max(v.length, 0)), rows: uint16(min(v.grid[0], math.MaxUint16+1))}, v.name, v.correlation)
	}
	return nil
}

func (e *events) addKernel(k kernel, name []byte, correlation uint32) error {
	number, at := e.classes.number(name), lo.LastOrEmpty(e.bursts).end
	switch {
	case at == maxKernels || number > math.MaxUint16:
		return fmt.Errorf("the trace is over the limit of %d kernels, or of %d names for them", maxKernels, math.MaxUint16)
	case !(math.Abs(k.start) < 1e6*maxStart && k.length < 1e6*maxSeconds):
		return fmt.Errorf("a kernel starts at %g us and takes %g us, which none does", k.start, k.length)
	case at == 0 || e.bursts[len(e.bursts)-1].correlation != correlation:
		e.bursts = append(e.bursts, burst{correlation, at, at})
	}
	k.name = uint16(number)
	e.bursts[len(e.bursts)-1].end++
	if at%kernelsInChunk == 0 {
		e.kernels = append(e.kernels, make([]kernel, kernelsInChunk))
	}
	e.kernels[at/kernelsInChunk][at%kernelsInChunk] = k
	return nil
}

// byStep returns the bursts that were launched from each mark until the next. A kernel may run long
// after its mark has ended, and sampling is launched outside any.
func (e *events) byStep() [][]burst {
	steps := make([][]burst, len(e.marks))
	for _, b := range e.bursts {
		at, found := slices.BinarySearchFunc(e.launches, b.correlation, func(l launch, c uint32) int { return cmp.Compare(l.correlation, c) })
		if !found {
			continue // it was launched before the trace began
		}
		later := sort.Search(len(e.marks), func(i int) bool { return e.marks[i].start > e.launches[at].at })
		if later > 0 {
			steps[later-1] = append(steps[later-1], b)
		}
	}
	return steps
}

// A stepMark is what the name of a step's annotation tells of its batch.
type stepMark struct {
	text            string
	prefill, decode phaseSums
	hasContexts     bool
	countsOnly      bool // it has no tokens
	verifies        bool // its decodes have draft tokens
}

// phaseSums are over a phase's requests, with q a request's scheduled tokens and k those and the cached ones.
type phaseSums struct{ requests, q, k, qq, qk int }

func (m stepMark) requests() int { return m.prefill.requests + m.decode.requests }

var (
	oldestMark = regexp.MustCompile(`^execute_new_(\d{1,9})_cached_(\d{1,9})$`)
	vllmMark   = regexp.MustCompile(`^execute_(?:\d+_)?context_(\d{1,9})\((.*)\)_generation_(\d{1,9})\((.*)\)$`)
	vllmSums   = regexp.MustCompile(`^(?:sq)?(\d{1,9})(?:sk(\d{1,15})sqsq(\d{1,18})sqsk(\d{1,18}))?`)
	sglangMark = regexp.MustCompile(`^step\[(DECODE|(?:TARGET_)?VERIFY|EXTEND|MIXED|IDLE)\b(.*)\]$`) // a drafter's pass is no step
)

func readMark(text string) (m stepMark, isStep bool) {
	m.text = text
	if part := oldestMark.FindStringSubmatch(text); part != nil {
		m.prefill.requests, m.decode.requests, m.countsOnly = wholeNumber(part[1]), wholeNumber(part[2]), true
		return m, true
	}
	if part := vllmMark.FindStringSubmatch(text); part != nil {
		sums := func(requests, text string) phaseSums {
			n := append(lo.Map(vllmSums.FindStringSubmatch(text), func(s string, _ int) int { return wholeNumber(s) }), make([]int, 5)...)
			return phaseSums{wholeNumber(requests), n[1], n[2], n[3], n[4]}
		}
		m.prefill, m.decode, m.hasContexts = sums(part[1], part[2]), sums(part[3], part[4]), strings.Contains(text, "sqsk")
		return m, true
	}
	part := sglangMark.FindStringSubmatch(text)
	if part == nil {
		return m, false
	}
	return sglangStep(text, part[1], part[2]), true
}

// sglangStep reads "bs=2 toks=12 c_sk=20 ...".
func sglangStep(text, mode, fields string) stepMark {
	m, n := stepMark{text: text, verifies: strings.HasSuffix(mode, "VERIFY")}, map[string]int{}
	for field := range strings.FieldsSeq(fields) {
		key, value, _ := strings.Cut(field, "=")
		n[key] = min(wholeNumber(value), math.MaxInt/4)
	}
	switch {
	case mode == "DECODE", m.verifies:
		n["g"], n["g_sq"] = n["bs"], cmp.Or(n["g_sq"], n["toks"])
	case mode == "EXTEND", mode == "MIXED":
		n["c"] = cmp.Or(n["c"], n["bs"]-n["g"])
	}
	m.decode = phaseSums{n["g"], cmp.Or(n["g_sq"], n["g"]), n["g_sk"], n["g_sqsq"], n["g_sqsk"]}
	m.prefill = phaseSums{n["c"], cmp.Or(n["c_sq"], max(0, n["toks"]-m.decode.q)), n["c_sk"], n["c_sqsq"], n["c_sqsk"]}
	m.hasContexts, m.countsOnly = m.prefill.k+m.decode.k > 0, m.prefill.requests > 0 && m.prefill.q <= 0 || m.verifies && n["g_sq"] == 0
	if m.verifies { // its lengths leave out the tokens that are verified
		m.decode.k += m.decode.q
	}
	return m
}

func (s rankStep) describes(logged model.Step) bool {
	t := logged.Batch.Totals()
	return s.requests() == t.Requests() && (s.countsOnly || s.prefill.q+s.decode.q == t.Tokens())
}

// batch returns requests with the mark's sums, or nil if it does not tell the tokens. Where it lacks
// contexts, each decode gets the given one.
func (s rankStep) batch(context, drafts int) model.Batch {
	const padding = 8 // a CUDA graph's, beyond twice the batch
	prefill, decode := s.prefill, s.decode
	if s.countsOnly && s.verifies {
		decode.q = decode.requests * (1 + drafts) * min(drafts, 1)
	} else if s.countsOnly {
		// A request that is not new is a decode, unless the tokens show a prompt's next chunk.
		if prefill.requests == 0 && s.tokens > 2*decode.requests+padding {
			prefill.requests, decode.requests = 1, decode.requests-1
		}
		decode.q, prefill.q = decode.requests, min(prefill.requests, 1)*(s.tokens-decode.requests)
	}
	if !s.hasContexts {
		prefill.k, decode.k = prefill.q, decode.q+decode.requests*max(context, 1)
	}
	if prefill.q < prefill.requests || decode.q < decode.requests || prefill.k < prefill.q || decode.k < decode.q || uint(s.requests()) > maxRequests {
		return nil
	}
	return prefill.prefills(spread(nil, decode.requests, decode.q, decode.k-decode.q, true))
}

// prefills appends one long request and others that are alike, so that the sums of squares, on which
// attention depends, come out as well.
func (s phaseSums) prefills(batch model.Batch) model.Batch {
	n, q, cached := float64(s.requests), float64(s.q), float64(s.k-s.q)
	long := math.Round(q/n + math.Sqrt((n-1)*(float64(s.qq)/n-q*q/(n*n))))
	short := (q - long) / (n - 1)
	if !(n > 1 && long > short && short >= 1) {
		return spread(batch, s.requests, s.q, s.k-s.q, false)
	}
	context := int(min(max(math.Round((float64(s.qk-s.qq)-cached*short)/(long-short)), 0), cached))
	return spread(append(batch, model.Request{Context: context, Tokens: int(long)}), s.requests-1, s.q-int(long), s.k-s.q-context, false)
}
