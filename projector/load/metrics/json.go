package metrics

import (
	"encoding/json"
	"maps"
	"slices"

	"stepcheck/model"
	"stepcheck/projector/load/record"
)

// Schema names the format of a summary.
const Schema = "stepload.summary/1"

// An object is a JSON object that keeps its order. The first member with a name wins.
type object []member

type member struct {
	name  string
	value any
}

func (o *object) add(name string, value any) {
	if !slices.ContainsFunc(*o, func(m member) bool { return m.name == name }) {
		*o = append(*o, member{name, value})
	}
}

func (o *object) addFigures(figures []record.Figure) {
	for _, f := range figures {
		o.add(f.Key, f.Value)
	}
}

func (o *object) addGroups(name, key string, groups []Group) {
	var list []object
	for _, g := range groups {
		members := object{{key, g.Number}}
		members.addFigures(g.Figures())
		list = append(list, members)
	}
	if len(list) > 0 {
		o.add(name, list)
	}
}

func (o object) MarshalJSON() ([]byte, error) {
	data := []byte{'{'}
	for i, m := range o {
		pair, err := json.Marshal(map[string]any{m.name: m.value})
		if err != nil {
			return nil, err
		}
		if i > 0 {
			data = append(data, ',')
		}
		data = append(data, pair[1:len(pair)-1]...)
	}
	return append(data, '}'), nil
}

// MarshalJSON writes the flat object of "vllm bench serve --save-result", with further keys.
// A figure that is not known is left out, or null where vllm bench has null.
func (s *Summary) MarshalJSON() ([]byte, error) {
	o := s.setupJSON()
	o.addFigures(s.Totals())
	o.add("request_goodput", nil)
	for _, l := range s.Latencies() {
		o.addFigures(s.Statistics(l))
	}
	o.addFigures(s.Means())
	o.addFigures(s.Counts())
	o.add("interrupted", s.Ending.Interrupted)
	if s.Ending.ClientCPU > 0 {
		o.add("client_cpu_pct", s.Ending.ClientCPU)
	}
	var evalscope object
	evalscope.addFigures(s.Evalscope())
	o.addGroups("by_turn", "turn", s.ByTurn)
	o.addGroups("by_replica", "replica", s.ByReplica)
	o.add("failures", append([]Failure{}, s.Failures...))
	o.add("warnings", append([]model.Warning{}, s.Warnings...))
	o.add("evalscope", evalscope)
	o.add("traffic", s.Header.Traffic)
	for _, name := range slices.Sorted(maps.Keys(s.Header.Metadata)) {
		o.add(name, s.Header.Metadata[name])
	}
	return o.MarshalJSON()
}

func (s *Summary) setupJSON() object {
	h, t := s.Header, s.Header.Traffic
	o := object{
		{"schema", Schema}, {"simulated", h.Simulated}, {"runs", s.Runs},
		{"date", h.Start.Format("20060102-150405")},
		{"endpoint_type", h.Backend}, {"backend", h.Backend},
		{"label", unlessZero(h.Label, nil)}, {"model_id", h.Model}, {"tokenizer_id", unlessZero(h.Tokenizer, nil)},
		{"num_prompts", len(s.Requests)},
		{"request_rate", unlessZero(t.Rate, "inf")},
		{"burstiness", unlessZero(t.Burstiness, 1)},
		{"max_concurrency", unlessZero(t.Concurrency, nil)},
	}
	if t.Arrival == "uniform" {
		o[len(o)-2].value = "inf"
	}
	if t.RampTo > 0 {
		o = append(o, object{{"ramp_up_strategy", t.Ramp}, {"ramp_up_start_rps", t.Rate}, {"ramp_up_end_rps", t.RampTo}}...)
	}
	if len(h.Replicas) > 0 {
		o = append(o, object{{"urls", h.Replicas}, {"route", h.Route}}...)
	}
	if !h.Objectives.IsZero() {
		o.add("objectives", h.Objectives)
	}
	return o
}

func unlessZero[T comparable](value T, otherwise any) any {
	if value == *new(T) {
		return otherwise
	}
	return value
}
