package parse

import (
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
	maxEvent       = 1 << 20 // bytes of an event, or of any other value of the trace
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
			Size int `json:"pg_size"`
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

// A traceWindow is the part of a stream that is in memory: at least maxEvent bytes, but for its end.
type traceWindow struct {
	from      io.Reader
	all, rest []byte
	err       error
}

// next passes over white space and separators, and returns the byte after them; 0 at the end.
func (w *traceWindow) next() byte {
	for {
		w.rest = bytes.TrimLeft(w.rest, " \t\r\n,:")
		if len(w.rest) >= maxEvent || w.err != nil {
			break
		}
		kept := copy(w.all, w.rest)
		n, err := io.ReadFull(w.from, w.all[kept:])
		w.rest, w.err = w.all[:kept+n], err
	}
	if len(w.rest) == 0 {
		return 0
	}
	return w.rest[0]
}

// value returns the next JSON value as it is written.
func (w *traceWindow) value() ([]byte, error) {
	w.next()
	n := objectLength(w.rest)
	if n == 0 {
		j := stream.NewJSON(w.rest)
		n = len(j.Skip())
		_, err := j.Rest()
		if w.err != nil && !errors.Is(w.err, io.EOF) && !errors.Is(w.err, io.ErrUnexpectedEOF) {
			return nil, w.err
		}
		if err != nil {
			return nil, fmt.Errorf("the trace is damaged, or was not written to its end: %w", err)
		}
	}
	value := w.rest[:n]
	w.rest = w.rest[n:]
	return value, nil
}

// objectLength finds the end of the object that b starts with by its braces and quotes alone, several
// times as fast as reading it. It returns 0 if the object has an escape, or no end.
func objectLength(b []byte) int {
	if len(b) == 0 || b[0] != '{' {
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
func readEvents(r io.Reader, classes *classifier) (*events, error) {
	e, w := &events{classes: classes}, &traceWindow{from: r, all: make([]byte, 4*maxEvent)}
	if w.next() != '{' {
		return nil, errors.New("this is no profiler trace")
	}
	w.rest = w.rest[1:]
	for w.next() != '}' {
		key, err := w.value()
		key = slices.Clone(key)
		if err == nil && string(key) == `"traceEvents"` && w.next() == '[' {
			err = e.readList(w)
		} else if err == nil {
			err = e.readHeader(key, w)
		}
		if err != nil {
			return nil, err
		}
	}
	slices.SortStableFunc(e.marks, func(a, b markEvent) int { return cmp.Compare(a.start, b.start) })
	slices.SortFunc(e.launches, func(a, b launch) int { return cmp.Compare(a.correlation, b.correlation) })
	return e, nil
}

func (e *events) readHeader(key []byte, w *traceWindow) error {
	value, err := w.value()
	// What the header says only fills in flags, so a value of another type is passed over.
	_ = json.Unmarshal(document.ValidJSON(fmt.Appendf(nil, "{%s:%s}", key, value)), e)
	return err
}

func (e *events) readList(w *traceWindow) error {
	w.rest = w.rest[1:]
	for w.next() != ']' {
		text, err := w.value()
		if err == nil && mayMatter(text) {
			err = e.add(text)
		}
		if err != nil {
			return err
		}
	}
	w.rest = w.rest[1:]
	return nil
}

// mayMatter turns away the bulk of a trace by a look at its category.
func mayMatter(event []byte) bool {
	_, after, found := bytes.Cut(event, []byte(`"cat"`))
	after = bytes.TrimLeft(after, ": ")
	return found && !bytes.HasPrefix(after, []byte(`"python_function"`)) && !bytes.HasPrefix(after, []byte(`"cpu_op"`)) && !bytes.HasPrefix(after, []byte(`"ac2g"`))
}

func (e *events) add(text []byte) error {
	var category, name []byte
	var k kernel
	var length float64
	var correlation uint32
	j := stream.NewJSON(text)
	for key := range j.Object() {
		switch string(key) {
		case "cat":
			category = j.Text()
		case "name":
			name = j.Text()
		case "ts":
			k.start = j.Float()
		case "dur":
			length = j.Float()
		case "args":
			correlation, k.rows = readKernelArguments(&j)
		default:
			j.Skip()
		}
	}
	err := j.End()
	if err != nil {
		return fmt.Errorf("the trace has a damaged event: %w", err)
	}
	switch string(category) {
	case "user_annotation":
		m, isStep := readMark(string(name))
		if isStep {
			e.marks = append(e.marks, markEvent{m, k.start, length})
		}
	case "cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver", "privateuse1_runtime", "privateuse1_driver":
		e.launches = append(e.launches, launch{k.start, correlation})
	case "kernel", "gpu_memcpy", "gpu_memset":
		k.length = float32(max(length, 0))
		return e.addKernel(k, name, correlation)
	}
	return nil
}

func readKernelArguments(j *stream.JSON) (correlation uint32, rows uint16) {
	if j.Null() {
		return 0, 0
	}
	for key := range j.Object() {
		switch {
		case string(key) == "correlation":
			correlation = uint32(j.Count())
		case string(key) == "grid" && j.Peek() == '[':
			var grid [1]int
			j.Counts(grid[:0], 1)
			rows = uint16(min(grid[0], math.MaxUint16+1))
		default:
			j.Skip()
		}
	}
	return correlation, rows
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
	if len(e.kernels) == 0 || len(e.kernels[len(e.kernels)-1]) == kernelsInChunk {
		e.kernels = append(e.kernels, make([]kernel, 0, kernelsInChunk))
	}
	last := &e.kernels[len(e.kernels)-1]
	*last = append(*last, k)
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
