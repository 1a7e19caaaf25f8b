package parse

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/hbollon/go-edlib"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/parse/internal/stream"
	"stepcheck/parse/table"
)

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
	for _, key := range jsonKeys(text, nil) {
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

var headerKeys = slices.Sorted(maps.Keys(jsonFields[header]()))

// resembles returns the one of our keys that a key is another name for, or misspells, or else "".
func resembles(key string, ours []string) string {
	key = table.Fold(key)
	if slices.Contains(ours, otherNames[key]) {
		return otherNames[key]
	}
	for _, our := range ours {
		plain := table.Fold(our)
		if key == plain || len(plain) > 4 && len(key) <= len(plain)+1 && edlib.OSADamerauLevenshteinDistance(key, plain) == 1 {
			return our
		}
	}
	return ""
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
