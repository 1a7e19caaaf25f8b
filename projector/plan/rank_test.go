package plan

import (
	"slices"
	"testing"

	"github.com/samber/lo"

	"stepcheck/projector/scenario"
)

// Each has 8 GPUs and is asked for 3 req/s, so its score is the rate, up to 3, over 8 times its price.
func TestRank(t *testing.T) {
	eight := func(name string, price scenario.Price, rate, low float64, because ...string) candidate {
		o := &offer{Target: scenario.Target{Text: name, Price: price}, gpus: 8, lot: 1}
		return candidate{layout: layout{family: family{offer: o, serving: &replica{}}}, rate: rate, low: low, because: because}
	}
	for name, want := range map[string][]candidate{
		"the cheap one that surely carries the rate wins, though a less doubted one as cheap does not": {
			eight("sure", 1, 9, 0.4, "device", "prefill"), eight("dear", 2.5, 90, 0.5), eight("unsure", 1, 4, 0, "device"),
		},
		"more doubts must be outweighed, whatever they are": {
			eight("one", 2.5, 4, 0.7, "long on hopper"), eight("two", 2.2, 4, 0.25, "long on cdna", "KV on cdna"),
		},
		"at one cost the surer rate wins": {eight("narrow", 2, 3.5, 0.95), eight("wide", 2, 3.6, 0.6)},
	} {
		p := &planner{Question: Question{Rate: 3}, priced: true}
		names := func(all []candidate) []string {
			return lo.Map(all, func(c candidate, _ int) string { return c.offer.Text })
		}
		for first := range want {
			got := p.rank(slices.Concat(want[first:], want[:first]))
			if !slices.Equal(names(got), names(want)) {
				t.Errorf("%s: got %v, want %v", name, names(got), names(want))
			}
		}
	}
}
