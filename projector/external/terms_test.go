package external

import (
	"encoding/json"
	"maps"
	"reflect"
	"testing"

	"stepcheck/model"
)

func TestPrintedTerms(t *testing.T) {
	for output, want := range map[string]map[string]float64{
		"kv_read time: 0.25\r\ngemm time: 500 ms\r\ntotal time: 0.75\r\n":     {"kv_read": 0.25, "gemm": 0.5},
		"INFO:root:all-reduce time: 0\n  MLP up_time: 1e0 s\ntotal time: 1\n": {"all-reduce": 0, "MLP up": 1},
		"layer time: 1\nlayer time: 2\nsubtotal time: 3\ntotal time: 3\n":     {"layer": 3},
		"a time: 9\ntotal time: 9\nb time: 1\ntotal time: 1\nc time: 5\n":     {"b": 1},
		"start time: 12:00:01\nx time: 7 cycles\ny time: nan\ntotal time: 1":  {},
	} {
		found, err := resultReader{}.read(output)
		if got := maps.Collect(found.Terms()); err != nil || !maps.Equal(got, want) {
			t.Errorf("%q: got %v, error %v", output, got, err)
		}
	}
}

func TestRepliedTermsSurviveTheCache(t *testing.T) {
	three := model.Estimate{Seconds: 3}
	for breakdown, want := range map[string]model.Estimate{
		`{"linear":2,"head":1,"gemm":1.5,"why":"text"}`: {Seconds: 3, Breakdown: model.Breakdown{Linear: 2, Head: 1}},
		`{"kv_read":1,"attention":2}`:                   three.WithTerms(model.Term{Name: "attention", Seconds: 2}, model.Term{Name: "kv_read", Seconds: 1}),
		`{"linear":1000}`:                               three.WithTerms(model.Term{Name: "linear", Seconds: 1000}),
		`{}`:                                            three,
	} {
		var reply estimateJSON
		if err := json.Unmarshal([]byte(`{"seconds":3,"breakdown":`+breakdown+`}`), &reply); err != nil {
			t.Fatal(err)
		}
		got, err := reply.estimate()
		stored, _ := toJSON(got).estimate()
		if err != nil || !reflect.DeepEqual(got, want) || !reflect.DeepEqual(stored, want) {
			t.Errorf("%s: got %+v, stored %+v, error %v", breakdown, got, stored, err)
		}
	}
}
