package parse

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/hbollon/go-edlib"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/parse/internal/stream"
)

// A header is the first line of a native log.
type header struct {
	Schema    string       `json:"schema"`
	Simulated bool         `json:"simulated,omitempty"`
	Clock     string       `json:"clock,omitempty"`
	Detail    model.Detail `json:"detail,omitempty"`
	Engine    int          `json:"engine,omitempty"` // of the steps that name none
	model.Spec
}

// headerIn returns the header, of any version, that the line holds.
func headerIn(line []byte) (object []byte, ok bool) {
	if !stream.Has(line, `"stepcheck.steps/`) {
		return nil, false
	}
	object = fromBrace(line)
	j := stream.NewJSON(object)
	j.Skip()
	rest, _ := j.Rest()
	return object[:len(object)-len(rest)], len(object) > 0
}

func parseHeader(line []byte) (h header, err error) {
	var version struct{ Schema string }
	line = document.ValidJSON(line) // a config.json in it may hold Infinity
	err = json.Unmarshal(line, &version)
	if err != nil {
		return h, fmt.Errorf("the header is damaged: %w", err)
	}
	err = document.CheckSchema(version.Schema, nativeSchema)
	if err != nil {
		return h, err
	}
	err = json.Unmarshal(line, &h)
	if err != nil {
		wrong, ok := errors.AsType[*json.UnmarshalTypeError](err)
		if ok {
			err = fmt.Errorf("%q cannot be a %s", wrong.Field, wrong.Value)
		}
		return h, fmt.Errorf("in the header: %w", err)
	}
	if string(h.Config) == "null" {
		h.Config = nil
	}
	details := []string{string(model.DetailRequests), string(model.DetailTotals), string(model.DetailEstimated), string(model.DetailWindows)}
	if h.Detail != "" && !slices.Contains(details, string(h.Detail)) {
		return h, document.Unknown("detail", string(h.Detail), details)
	}
	if h.Engine < 0 {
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
	l.checkHeaderKeys(r.Line, text)
	l.startPart()
	l.run.Simulated = l.run.Simulated || h.Simulated
	l.startup.engine = h.Engine
	first := &l.startup.header
	switch {
	case !first.Known && l.run.Format == "":
		*first = model.Some(h)
		l.run.Spec, l.run.Clock, l.run.Detail = h.Spec, h.Clock, h.Detail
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

// otherNames has what other programs call our keys, as plainKey spells it.
var otherNames = map[string]string{
	"id": "ids", "requestids": "ids", "reqids": "ids", "isdecode": "decoding", "isdecoding": "decoding", "decode": "decoding",
	"start": "start_s", "startms": "start_s", "starttime": "start_s", "timestamp": "start_s", "waiting": "queue",
	"dprank": "engine", "engineid": "engine", "engineidx": "engine", "engineindex": "engine", "times": "time_ms", "timeus": "time_ms",
	"tensorparallelsize": "tp", "tpsize": "tp", "pipelineparallelsize": "pp", "ppsize": "pp", "dataparallelsize": "dp", "dpsize": "dp",
	"kvcachedtype": "kv_bits", "quantization": "weight_bits", "enforceeager": "eager", "enableexpertparallel": "expert_parallel",
	"gpu": "device", "modelname": "model", "asyncscheduling": "scheduling", "numspeculativetokens": "speculative_tokens",
}

func stepKeys() []string {
	return []string{"context", "tokens", "time_ms", "ids", "decoding", "queue", "engine", "start_s", "step", "segment", "kv_usage", "arrivals", "prefixes", "preempted", "window"}
}

// plainKey drops letter case and punctuation.
func plainKey(key string) string {
	return strings.ToLower(strings.NewReplacer("_", "", "-", "", " ", "").Replace(key))
}

// resembles returns the one of our keys that a key is another name for, or misspells, or else "".
func resembles(key string, ours []string) string {
	key = plainKey(key)
	if slices.Contains(ours, otherNames[key]) {
		return otherNames[key]
	}
	for _, our := range ours {
		plain := plainKey(our)
		if key == plain || len(plain) > 4 && len(key) <= len(plain)+1 && edlib.OSADamerauLevenshteinDistance(key, plain) == 1 {
			return our
		}
	}
	return ""
}

// checkKey warns if a key that is not used looks like one of ours.
func (l *log) checkKey(line int, key string, ours []string) {
	our := resembles(key, ours)
	if our != "" {
		l.warnOnceOf("key "+key, line, "unused key", "the key %q is not used; did you mean %q?", key, our)
	}
}

func (l *log) checkHeaderKeys(line int, object []byte) {
	var ours []string
	for _, field := range reflect.VisibleFields(reflect.TypeFor[header]()) {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if name != "" {
			ours = append(ours, name)
		}
	}
	for _, key := range jsonKeys(object, nil) {
		if !slices.Contains(ours, strings.ToLower(key)) {
			l.checkKey(line, key, ours)
		}
	}
}

// checkUnmapped warns of a user's field that --map leaves out although it would change the result.
func (f fields) checkUnmapped(l *log, names []string) {
	for _, name := range names {
		our := resembles(name, []string{"engine", "decoding", "decode_tokens"})
		mapped := slices.ContainsFunc(f, func(f field) bool { return plainKey(f.name) == plainKey(name) })
		if our != "" && !mapped && f.find(meanings[our].role) == nil && (our == "engine" || (our == "decode_tokens") == f.hasTotals()) {
			l.warn(0, "unused key", "the field %q is not used; add %s=%s to --map if that is what it holds", name, our, name)
		}
	}
}
