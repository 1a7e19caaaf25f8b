package parse

import (
	"bytes"
	"math"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

const (
	nativeName   = "jsonl"
	nativeSchema = "stepcheck.steps/1"
	nativeClock  = "step"

	// textHeaderMark precedes the header in the text that Writer writes.
	textHeaderMark = "# "
)

func nativeFormat() format {
	return format{
		Format: Format{
			Name:        nativeName,
			Description: "the native step log, which the recorder and convert write",
			Detail:      model.DetailRequests,
			Clocks:      []string{nativeClock},
		},
		starts:  isNativeStep,
		message: braceAt,
		sure:    true,
		open: func(l *log) (decoder, error) {
			if !l.startup.header.Known {
				l.warn(0, "no header", "the log has no header, so it does not say its deployment, nor whether it is simulated")
			}
			l.scanner.JSON = true
			l.scanner.Prepare(func() stream.Preparer { return &plainObjects{} })
			n := &native{log: l, keys: map[string]bool{}}
			return decoder{record: n.record, prepared: n.prepared}, nil
		},
	}
}

func isNativeStep(line []byte) bool {
	object := fromBrace(line)
	return stream.Has(object, `"time_ms"`) && (stream.Has(object, `"context"`) && stream.Has(object, `"tokens"`) || stream.Has(object, `"window"`))
}

func isNative(line []byte) bool {
	_, isHeader := headerIn(line)
	return isHeader || isNativeStep(line)
}

type native struct {
	log *log
	nativeStep
	keys map[string]bool // that are not ours, and have been looked at
}

func (n *native) record(r *stream.Record) {
	if n.log.eachObject(r.Text, isNative, func(object []byte) []byte { return n.object(r, object) }) {
		return
	}
	// Other lines are to be expected only where the log went through a container or a terminal.
	if !r.Stamp.Known() && *r.Origin == (stream.Origin{}) && !stream.Has(r.Text, "%|") || bytes.HasSuffix(r.Text, []byte("}")) {
		n.log.skip(r.Line, damagedStep, "%s is not a JSON object", quote(r.Text))
		n.log.lose()
	}
}

// object reads the step or header that data starts with, and returns what is glued to it.
func (n *native) object(r *stream.Record, data []byte) (rest []byte) {
	l, line := n.log, r.Line
	rest, err := n.read(data, line)
	switch {
	case err != nil:
		l.skipJSON(line, err)
	case n.schema && !n.timed:
		l.header(r, data[:len(data)-len(rest)])
	default:
		n.checkExtras(line)
		n.step.Engine = l.engineNumber(line, r.Origin.Container, n.engine.Or(l.startup.engine))
		if n.step.Window == nil {
			n.lists.emit(l, &n.step, n.number, n.timed)
			break
		}
		isNew, _ := l.admit(markOf(&n.step, n.number))
		if isNew {
			l.emitWindow(&n.step)
		}
	}
	return rest
}

func (n *native) checkExtras(line int) {
	for _, key := range n.otherKeys {
		if !n.keys[string(key)] && len(n.keys) < maxKeys {
			n.keys[string(key)] = true
			n.log.checkKey(line, string(key), stepKeys())
		}
	}
	if n.badUsage {
		n.log.warnOnce(line, "impossible KV usage", "kv_usage is not a share from 0 to 1, so it is not used")
	}
}

// A nativeStep reads a step's object, without regard to the rest of the log.
type nativeStep struct {
	step    queued
	lists   lists
	segment string // the last one, to be shared

	number                  int
	engine                  model.Optional[int]
	timed, schema, badUsage bool
	otherKeys               [][]byte
}

func (n *nativeStep) read(data []byte, line int) (rest []byte, err error) {
	step := &n.step
	n.lists.begin(step, line)
	n.number, n.engine, n.timed, n.schema, n.badUsage, n.otherKeys = -1, model.Optional[int]{}, false, false, false, n.otherKeys[:0]
	j := stream.NewJSON(data)
	for key := range j.Object() {
		if j.Null() {
			continue
		}
		switch string(key) {
		case "ids":
			n.lists.readIDs(&j, step)
		case "context":
			n.lists.context.read(&j)
		case "tokens":
			n.lists.tokens.read(&j)
		case "decoding":
			n.lists.readDecoding(&j)
		case "time_ms":
			step.Seconds, n.timed = j.Float()/1e3, true
		case "step":
			n.number = j.Count()
		default:
			n.optional(key, &j)
		}
	}
	return j.Rest()
}

func (n *nativeStep) optional(key []byte, j *stream.JSON) {
	step := &n.step
	switch string(key) {
	case "queue":
		step.Queue = model.Some(j.Count())
	case "engine":
		n.engine = model.Some(j.Count())
	case "start_s":
		step.Start = model.Some(j.Float())
	case "server_step":
		step.Number = model.Some(j.Count())
	case "kv_usage":
		usage := j.Float()
		if usage >= 0 && usage <= 1 {
			step.KVUsage = model.Some(usage)
		}
		n.badUsage = !step.KVUsage.Known
	case "arrivals":
		step.Arrivals = appendArrivals(step.Arrivals, j)
	case "prefixes":
		step.Prefixes = appendPrefixes(step.Prefixes, j)
	case "preempted":
		for i := range j.List() {
			id := j.Text()
			if i < maxRequests {
				step.Preempted = append(step.Preempted, string(id))
			}
		}
	case "window":
		step.Window = readWindow(j)
	case "segment":
		label := j.Text()
		if string(label) != n.segment {
			n.segment = string(label)
		}
		step.Segment = n.segment
	default:
		j.Skip()
		n.schema = n.schema || string(key) == "schema"
		if len(n.otherKeys) < maxKeys {
			n.otherKeys = append(n.otherKeys, key)
		}
	}
}

// appendPrefixes takes the first four numbers of each list, so that a later release may add more.
func appendPrefixes(prefixes []model.Sharing, j *stream.JSON) []model.Sharing {
	for id := range j.Object() {
		if j.Null() {
			continue
		}
		p, room := model.Sharing{ID: string(id)}, [4]int{}
		if n := j.Counts(room[:0], len(room)); len(n) == len(room) && len(prefixes) < maxRequests {
			p.Number, p.From, p.Tokens, p.Continues = n[0], n[1], n[2], n[3]
			prefixes = append(prefixes, p)
		}
	}
	return prefixes
}

func appendArrivals(arrivals []model.Arrival, j *stream.JSON) []model.Arrival {
	for id := range j.Object() {
		if j.Null() {
			continue
		}
		at := j.Float()
		if math.Abs(at) < maxStart && len(arrivals) < maxRequests {
			arrivals = append(arrivals, model.Arrival{ID: string(id), At: at})
		}
	}
	return arrivals
}
