package parse

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"stepcheck/model"
	"stepcheck/model/document"
)

// A Writer writes a log that NewReader reads back. It is not safe for concurrent use.
type Writer struct {
	out     *bufio.Writer
	line    []byte
	text    bool // the scheduler format, and not the native one
	engines bool // text: lines are tagged with their engine

	// A step says which requests decode only where a reader would infer otherwise.
	spec     model.Spec
	trackers map[int]*tracker // by engine
	inferred model.Step
}

// NewWriter starts a log with a header that holds the run's deployment, clock, detail and
// simulated mark. The form is "jsonl", the native step log, or "text", the scheduler format,
// which has no place for a step's queue, start time or segment. Call Flush at the end.
func NewWriter(w io.Writer, run model.Run, form string) (*Writer, error) {
	line, err := json.Marshal(header{Schema: nativeSchema, Simulated: run.Simulated, Clock: run.Clock, Detail: run.Detail, Spec: run.Spec, Kernels: run.Kernels})
	switch {
	case err != nil:
		return nil, fmt.Errorf("cannot write the header: %w", err)
	case form == "text" && (run.Kernels != nil || run.Detail == model.DetailWindows):
		return nil, errors.New("the text form has no place for windows, or for a trace's kernels; write jsonl")
	case form == "text":
		line = append([]byte(textHeaderMark), line...)
	case form != nativeName:
		return nil, document.Unknown("form", form, []string{nativeName, "text"})
	}
	out := bufio.NewWriterSize(w, 64<<10)
	_, err = out.Write(append(line, '\n'))
	return &Writer{out: out, text: form == "text", engines: run.Spec.DP > 1, spec: run.Spec, trackers: map[int]*tracker{}}, err
}

// Write adds a step. One with an empty batch is written as idle.
func (w *Writer) Write(step *model.Step) error {
	if len(step.IDs) != 0 && len(step.IDs) != len(step.Batch) {
		return fmt.Errorf("step %d has %d ids for %d requests", step.Iteration, len(step.IDs), len(step.Batch))
	}
	sum := step.Seconds + step.Start.Or(0)
	if math.IsNaN(sum) || math.IsInf(sum, 0) {
		return fmt.Errorf("step %d has a time that is not finite", step.Iteration)
	}
	switch {
	case step.Window != nil:
		window, err := json.Marshal(step.Window)
		if err != nil {
			return fmt.Errorf("window %d: %w", step.Iteration, err)
		}
		w.line = appendRest(append(append(w.line[:0], `{"window":`...), window...), step)
	case w.text:
		w.line = w.appendText(w.line[:0], step, w.needsMarks(step))
	default:
		w.line = appendRest(appendBatch(w.line[:0], step, w.needsMarks(step)), step)
	}
	_, err := w.out.Write(w.line)
	return err
}

// Flush writes out what is buffered.
func (w *Writer) Flush() error { return w.out.Flush() }

// needsMarks reports whether the step would be misread without marks on its decodes.
func (w *Writer) needsMarks(step *model.Step) bool {
	if len(step.Batch) == 0 {
		return false
	}
	if w.trackers[step.Engine] == nil {
		w.trackers[step.Engine] = &tracker{}
	}
	t, inferred := w.trackers[step.Engine], &w.inferred
	inferred.IDs, inferred.Batch = step.IDs, inferred.Batch[:0]
	plain := true
	for _, r := range step.Batch {
		inferred.Batch = append(inferred.Batch, model.NewRequest(r.Context, r.Tokens))
		plain = plain && r == model.NewRequest(r.Context, r.Tokens)
	}
	t.classify(inferred, w.spec.SpeculativeTokens.Value, w.spec.PP, false)
	copy(t.batch, step.Batch)
	return !plain || !slices.Equal(inferred.Batch, step.Batch)
}

func appendBatch(b []byte, step *model.Step, marked bool) []byte {
	b = append(b, '{')
	if len(step.IDs) > 0 {
		b = append(appendList(b, `"ids":[`, step.IDs, appendString), ',')
	}
	b = appendList(b, `"context":[`, step.Batch, func(b []byte, r model.Request) []byte { return appendInt(b, "", r.Context) })
	b = appendList(b, `,"tokens":[`, step.Batch, func(b []byte, r model.Request) []byte { return appendInt(b, "", r.Tokens) })
	if marked {
		b = appendList(b, `,"decoding":[`, step.Batch, func(b []byte, r model.Request) []byte { return strconv.AppendBool(b, r.Decoding) })
	}
	return b
}

// appendRest ends the line of a step or a window.
func appendRest(b []byte, step *model.Step) []byte {
	b = appendMilliseconds(append(b, `,"time_ms":`...), step.Seconds)
	if step.Queue.Known {
		b = appendInt(b, `,"queue":`, step.Queue.Value)
	}
	if step.Engine != 0 {
		b = appendInt(b, `,"engine":`, step.Engine)
	}
	if step.Start.Known {
		b = appendFloat(b, `,"start_s":`, step.Start.Value)
	}
	if step.Segment != "" {
		b = appendString(append(b, `,"segment":`...), step.Segment)
	}
	if step.Number.Known {
		b = appendInt(b, `,"server_step":`, step.Number.Value)
	}
	if step.KVUsage.Known {
		b = strconv.AppendFloat(append(b, `,"kv_usage":`...), step.KVUsage.Value, 'g', 6, 64)
	}
	if len(step.Arrivals) > 0 {
		b = appendList(b, `,"arrivals":{`, step.Arrivals, func(b []byte, a model.Arrival) []byte { return appendFloat(appendString(b, a.ID), ":", a.At) })
	}
	if len(step.Prefixes) > 0 {
		b = appendList(b, `,"prefixes":{`, step.Prefixes, func(b []byte, p model.Sharing) []byte {
			return fmt.Appendf(appendString(b, p.ID), ":[%d,%d,%d,%d]", p.Number, p.From, p.Tokens, p.Continues)
		})
	}
	if len(step.Preempted) > 0 {
		b = appendList(b, `,"preempted":[`, step.Preempted, appendString)
	}
	if step.Kernels != nil {
		kernels, _ := json.Marshal(step.Kernels) // its times are finite
		b = append(append(b, `,"kernels":`...), kernels...)
	}
	return append(b, "}\n"...)
}

func (w *Writer) appendText(b []byte, step *model.Step, marked bool) []byte {
	tag := ""
	if w.engines || step.Engine != 0 {
		tag = fmt.Sprintf("(EngineCore_DP%d pid=0) ", step.Engine)
	}
	b = appendInt(append(b, tag...), keyHeader+" ", len(step.Batch))
	for i, r := range step.Batch {
		id := noID
		if len(step.IDs) > 0 && step.IDs[i] != "" {
			id = plainID(step.IDs[i])
		}
		b = append(append(append(append(b, '\n'), tag...), "    "+keyID+" "...), id...)
		b = appendInt(append(append(b, '\n'), tag...), "        "+keyContext+" ", r.Context)
		b = appendInt(append(append(b, '\n'), tag...), "        "+keyTokens+" ", r.Tokens)
		if marked && r.Decoding {
			b = append(b, markDecoding...)
		} else if marked {
			b = append(b, markPrefill...)
		}
	}
	b = append(append(append(b, '\n'), tag...), keyTime+" "...)
	return append(appendMilliseconds(b, step.Seconds), " ms\n"...)
}

// plainID escapes an id, as in a URL, if it could be read as more of the log.
func plainID(id string) string {
	if strings.ContainsFunc(id, func(r rune) bool { return r <= ' ' || r == '[' || r == ',' }) || firstField([]byte(id), schedulerKeys...).key != "" {
		return url.QueryEscape(id)
	}
	return id
}

// appendList writes the items behind a key that ends with a list's or an object's bracket, and closes that.
func appendList[T any](b []byte, key string, items []T, appendItem func([]byte, T) []byte) []byte {
	b = append(b, key...)
	for i, item := range items {
		if i > 0 {
			b = append(b, ',')
		}
		b = appendItem(b, item)
	}
	return append(b, key[len(key)-1]+']'-'[')
}

func appendInt(b []byte, key string, n int) []byte {
	return strconv.AppendInt(append(b, key...), int64(n), 10)
}

func appendFloat(b []byte, key string, x float64) []byte {
	return strconv.AppendFloat(append(b, key...), x, 'f', -1, 64)
}

func appendString(b []byte, s string) []byte {
	b, _ = jsontext.AppendQuote(b, s) // what is not UTF-8 is replaced
	return b
}

// appendMilliseconds writes the shortest number that reads back as the same seconds, so that
// 35.918 does not become 35.918000000000006.
func appendMilliseconds(b []byte, seconds float64) []byte {
	ms := seconds * 1e3
	rounded := math.Round(ms*1e6) / 1e6
	if rounded/1e3 == seconds {
		ms = rounded
	}
	return appendFloat(b, "", ms)
}
