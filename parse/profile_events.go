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
	"slices"
	"sort"

	"github.com/samber/lo"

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
			v.readArguments(j)
		default:
			j.Skip()
		}
	}
}

func (v *event) readArguments(j *stream.JSON) {
	for key := range j.Object() {
		switch {
		case string(key) == "correlation":
			v.correlation = uint32(j.Count())
		case string(key) == "grid" && j.Peek() == '[':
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
