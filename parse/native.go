package parse

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"

	jsonv2 "github.com/go-json-experiment/json"
	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/parse/internal/stream"
	"stepcheck/parse/table"
)

const (
	nativeName   = "jsonl"
	nativeSchema = "stepcheck.steps/1"

	// textHeaderMark precedes the header in the text that Writer writes.
	textHeaderMark = "# "
)

func isNativeStep(line []byte) bool {
	object := fromBrace(line)
	return stream.Has(object, `"time_ms"`) && (stream.Has(object, `"context"`) && stream.Has(object, `"tokens"`) || stream.Has(object, `"window"`))
}

func isNative(line []byte) bool { return isNativeStep(line) || stream.Has(line, headerMark) }

type native struct {
	entry
	otherKeys [][]byte
}

func openNative(l *log) decoder {
	if !l.startup.header.Known {
		l.warn(0, "no header", "the log has no header, so it does not say its deployment, nor whether it is simulated")
	}
	l.scanner.JSON = true
	n := &native{entry: entry{log: l, timeKey: "time"}}
	return decoder{record: n.record}
}

func (n *native) record(r *stream.Record) {
	found := n.eachObject(r, isNative, n.read, func(object []byte) { n.take(r, object) })
	// Other lines are to be expected only where the log went through a container or a terminal.
	if !found && (!r.Stamp.Known() && *r.Origin == (stream.Origin{}) && !stream.Has(r.Text, "%|") || bytes.HasSuffix(r.Text, []byte("}"))) {
		n.log.skipDamaged(r.Line, fmt.Errorf("%.40q is not a JSON object", r.Text))
	}
}

// read goes by a switch for the keys of every step, which is a tenth faster than a table.
func (n *native) read() {
	j := &n.json
	n.rank, n.otherKeys = n.log.startup.engine, n.otherKeys[:0]
	for key := range j.Object() {
		if j.Null() {
			continue
		}
		switch string(key) {
		case "ids":
			n.readIDs(j)
		case "context":
			n.context, n.hasContext = j.Counts(n.context[:0], maxRequests+1), true
		case "tokens":
			n.tokens, n.hasTokens = j.Counts(n.tokens[:0], maxRequests+1), true
		case "time_ms":
			readMillis(&n.entry, j)
		default:
			read := optionalKeys[string(key)]
			if read != nil {
				read(&n.entry, j)
			} else if j.Skip(); len(n.otherKeys) < maxKeys {
				n.otherKeys = append(n.otherKeys, key)
			}
		}
	}
}

func (n *native) take(r *stream.Record, object []byte) {
	l := n.log
	if !n.timed && slices.ContainsFunc(n.otherKeys, func(key []byte) bool { return string(key) == "schema" }) {
		l.header(r, object)
		return
	}
	for _, key := range n.otherKeys {
		l.checkKey(r.Line, key, stepKeys)
	}
	if n.Window == nil {
		n.emitLists(r.Origin.Container)
		return
	}
	n.Engine = l.engineNumber(r.Line, r.Origin.Container, n.rank)
	if l.isNew(markOf(&n.queued, n.number)) {
		l.emitWindow(&n.queued)
	}
}

var stepKeys = []string{"context", "tokens", "time_ms", "ids", "decoding", "queue", "engine", "start_s", "step", "segment", "kv_usage", "arrivals", "prefixes", "preempted", "window"}

var optionalKeys = objectKeys[entry]{
	"step":        readNumber,
	"engine":      readRank,
	"queue":       func(e *entry, j *stream.JSON) { e.Queue = model.Some(j.Count()) },
	"start_s":     func(e *entry, j *stream.JSON) { e.Start = model.Some(j.Float()) },
	"server_step": func(e *entry, j *stream.JSON) { e.Number = model.Some(j.Count()) },
	"segment":     func(e *entry, j *stream.JSON) { e.setSegment(j.Text()) },
	"decoding":    func(e *entry, j *stream.JSON) { e.decoding = appendItems(e.decoding[:0], j, j.Bool) },
	"preempted": func(e *entry, j *stream.JSON) {
		e.Preempted = appendItems(nil, j, func() string { return string(j.Text()) })
	},
	"kv_usage": readUsage,
	"arrivals": func(e *entry, j *stream.JSON) { objectKeys[entry]{"": readArrival}.read(e, j) },
	"prefixes": func(e *entry, j *stream.JSON) { objectKeys[entry]{"": readSharing}.read(e, j) },
	"window":   readWindow,
	"kernels":  readKernels,
}

// appendItems stops growing just past the limit.
func appendItems[T any](items []T, j *stream.JSON, read func() T) []T {
	for range j.List() {
		items = append(items[:min(len(items), maxRequests)], read())
	}
	return items
}

func readUsage(e *entry, j *stream.JSON) {
	usage := j.Float()
	if usage >= 0 && usage <= 1 {
		e.KVUsage = model.Some(usage)
	} else {
		e.log.warnOnce(e.Source.Line, "impossible KV usage", "kv_usage is not a share from 0 to 1, so it is not used")
	}
}

func readArrival(e *entry, j *stream.JSON) {
	arrival := model.Arrival{ID: string(j.Key), At: j.Float()}
	if math.Abs(arrival.At) < maxStart && len(e.Arrivals) < maxRequests {
		e.Arrivals = append(e.Arrivals, arrival)
	}
}

// readSharing takes the first four numbers of a list, so that a later release may add more.
func readSharing(e *entry, j *stream.JSON) {
	id, n := string(j.Key), j.Counts(make([]int, 0, 4), 4)
	if len(n) == 4 && len(e.Prefixes) < maxRequests {
		e.Prefixes = append(e.Prefixes, model.Sharing{ID: id, Number: n[0], From: n[1], Tokens: n[2], Continues: n[3]})
	}
}

func readKernels(e *entry, j *stream.JSON) {
	k := &model.Kernels{}
	if jsonv2.Unmarshal(j.Skip(), k) != nil || min(slices.Min(k.Seconds[:]), k.Wait, k.Idle) < 0 || max(slices.Max(k.Seconds[:]), k.Wait, k.Idle) > maxSeconds {
		j.Fail(errors.New("its kernels' times cannot be read, or are impossible"))
	}
	e.Kernels = k
}

func readWindow(e *entry, j *stream.JSON) {
	e.Window = &model.Window{}
	if jsonv2.Unmarshal(j.Skip(), e.Window) != nil {
		j.Fail(errors.New("its window cannot be read"))
	}
}

// A header is the first line of a native log.
type header struct {
	Schema    string       `json:"schema"`
	Simulated bool         `json:"simulated,omitempty"`
	Clock     string       `json:"clock,omitempty"`
	Detail    model.Detail `json:"detail,omitempty"`
	Engine    int          `json:"engine,omitempty"` // of the steps that name none
	model.Spec

	Kernels []model.KernelSum `json:"kernels,omitempty"` // of a converted trace
}

const headerMark = `"stepcheck.steps/`

// headerIn returns the header, of any version, that the line holds.
func headerIn(line []byte) (object []byte, ok bool) {
	if !stream.Has(line, headerMark) {
		return nil, false
	}
	object = fromBrace(line)
	j := stream.NewJSON(object)
	j.Skip()
	return object[:len(object)-len(j.Rest())], len(object) > 0
}

func parseHeader(line []byte) (h header, err error) {
	err = json.Unmarshal(document.ValidJSON(line), &h) // a config.json in it may hold Infinity
	if string(h.Config) == "null" {
		h.Config = nil
	}
	details := []string{string(model.DetailRequests), string(model.DetailTotals), string(model.DetailEstimated), string(model.DetailWindows)}
	wrong, mistyped := errors.AsType[*json.UnmarshalTypeError](err)
	switch newer := document.CheckSchema(h.Schema, nativeSchema); {
	case newer != nil && (err == nil || h.Schema != ""):
		return h, newer
	case mistyped:
		return h, fmt.Errorf("in the header: %q cannot be a %s", wrong.Field, wrong.Value)
	case err != nil:
		return h, fmt.Errorf("the header is damaged: %w", err)
	case h.Detail != "" && !slices.Contains(details, string(h.Detail)):
		return h, document.Unknown("detail", string(h.Detail), details)
	case h.Engine < 0:
		return h, errors.New(`in the header: "engine" cannot be negative`)
	}
	return h, nil
}

// header takes in what a header says. A later one belongs to a file that was appended.
func (l *log) header(r *stream.Record, text []byte) {
	h, err := parseHeader(text)
	if err != nil {
		l.fail(r.Line, err)
		return
	}
	for _, key := range jsonKeys(text) {
		if !slices.Contains(headerKeys, strings.ToLower(key)) {
			l.checkKey(r.Line, []byte(key), headerKeys)
		}
	}
	l.startPart()
	l.run.Simulated = l.run.Simulated || h.Simulated
	l.startup.engine = h.Engine
	first := &l.startup.header
	switch {
	case !first.Known && l.run.Format == "":
		*first = model.Some(h)
		l.run.Spec, l.run.Clock, l.run.Detail, l.run.Kernels = h.Spec, h.Clock, h.Detail, h.Kernels
	case h.Clock != first.Value.Clock && h.Clock != l.run.Clock, h.Detail != first.Value.Detail && h.Detail != l.run.Detail, h.NoHostTime != first.Value.NoHostTime:
		l.fail(r.Line, errors.New("a header names another clock or detail than the log began with; a run has one of each"))
	case first.Known && !sameDeployment(h.Spec, first.Value.Spec):
		l.run.Restarted = &h.Spec
		l.warnDeployment(r.Line)
	}
}

func (l *log) warnDeployment(line int) {
	l.warn(line, "another deployment", "from here on the server has other settings, but those of the first step apply to all; select one side with --where time=FROM..TO, or set the two side by side with stepcheck compare")
}

// sameDeployment leaves out the sizes in memory, which vary from start to start.
func sameDeployment(a, b model.Spec) bool {
	return reflect.DeepEqual(a.WithoutSizes(), b.WithoutSizes())
}

// maxKeys bounds the unknown keys of a log that are looked at.
const maxKeys = 256

// otherNames has what other programs call our keys, in letters alone.
var otherNames = map[string]string{
	"id": "ids", "requestids": "ids", "reqids": "ids", "isdecode": "decoding", "isdecoding": "decoding", "decode": "decoding",
	"start": "start_s", "startms": "start_s", "starttime": "start_s", "timestamp": "start_s", "waiting": "queue",
	"dprank": "engine", "engineid": "engine", "engineidx": "engine", "engineindex": "engine", "times": "time_ms", "timeus": "time_ms",
	"tensorparallelsize": "tp", "tpsize": "tp", "pipelineparallelsize": "pp", "ppsize": "pp", "dataparallelsize": "dp", "dpsize": "dp",
	"kvcachedtype": "kv_bits", "quantization": "weight_bits", "enforceeager": "eager", "enableexpertparallel": "expert_parallel",
	"gpu": "device", "modelname": "model", "asyncscheduling": "scheduling", "numspeculativetokens": "speculative_tokens",
}

var headerKeys = lo.FilterMap(reflect.VisibleFields(reflect.TypeFor[header]()), func(field reflect.StructField, _ int) (string, bool) {
	key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
	return key, key != "" && key != "-"
})

// resembles returns the one of our keys that a key is another name for, or misspells, or else "".
func resembles(key string, ours []string) string {
	key = table.Fold(key)
	return lo.FindOrElse(ours, "", func(our string) bool { return otherNames[key] == our || table.Misspells(key, our) })
}

// checkKey warns, once, if a key that is not used looks like one of ours.
func (l *log) checkKey(line int, key []byte, ours []string) {
	if l.otherKeys[string(key)] || len(l.otherKeys) == maxKeys {
		return
	}
	l.otherKeys[string(key)] = true
	our := resembles(string(key), ours)
	if our != "" {
		l.warn(line, "unused key", "the key %q is not used; did you mean %q?", key, our)
	}
}
