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

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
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
	if json.Unmarshal(j.Skip(), k) != nil || min(slices.Min(k.Seconds[:]), k.Wait, k.Idle) < 0 || max(slices.Max(k.Seconds[:]), k.Wait, k.Idle) > maxSeconds {
		j.Fail(errors.New("its kernels' times cannot be read, or are impossible"))
	}
	e.Kernels = k
}

// jsonFields returns the index of each field of a struct, by its key in JSON.
func jsonFields[T any]() map[string][]int {
	fields := map[string][]int{}
	for _, field := range reflect.VisibleFields(reflect.TypeFor[T]()) {
		key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if key != "" && key != "-" {
			fields[key] = field.Index
		}
	}
	return fields
}

var windowFields = jsonFields[model.Window]()

// readWindow reads what encoding/json wrote. That would take most of a replay's time to read it.
func readWindow(e *entry, j *stream.JSON) {
	e.Window = &model.Window{}
	for key := range j.Object() {
		index := windowFields[string(key)]
		if index == nil || j.Peek() == 'n' {
			j.Skip()
			continue
		}
		switch to := reflect.ValueOf(e.Window).Elem().FieldByIndex(index).Addr().Interface().(type) {
		case *float64:
			*to = j.Float()
		case *model.Optional[float64]:
			*to = model.Some(j.Float())
		case *model.Histogram:
			histogramKeys.read(to, j)
		}
	}
}

var histogramKeys = objectKeys[model.Histogram]{
	"count": func(h *model.Histogram, j *stream.JSON) { h.Count = j.Float() },
	"sum":   func(h *model.Histogram, j *stream.JSON) { h.Sum = j.Float() },
	"buckets": func(h *model.Histogram, j *stream.JSON) {
		for range j.List() {
			h.Buckets = append(h.Buckets, model.Bucket{})
			bucketKeys.read(&h.Buckets[len(h.Buckets)-1], j)
		}
	},
}

var bucketKeys = objectKeys[model.Bucket]{
	"from":  func(b *model.Bucket, j *stream.JSON) { b.From = j.Float() },
	"le":    func(b *model.Bucket, j *stream.JSON) { b.UpTo = j.Float() },
	"count": func(b *model.Bucket, j *stream.JSON) { b.Count = j.Float() },
}
