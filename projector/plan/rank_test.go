package plan

import (
	"fmt"
	"slices"
	"testing"

	"github.com/samber/lo"

	"stepcheck/projector/scenario"
)

// Each has 8 GPUs and is asked for 3 req/s, so its score is the rate, up to 3, over 8 times its price.
func TestRank(t *testing.T) {
	offerOf := func(price scenario.Price) *offer {
		return &offer{Target: scenario.Target{Price: price}, gpus: 8, lot: 1}
	}
	on := func(o *offer, rate, low float64, because ...string) candidate {
		return candidate{layout: layout{family: family{offer: o, serving: &replica{}}}, rate: rate, low: low, margin: 1.3, because: because}
	}
	eight := func(price scenario.Price, rate, low float64, because ...string) candidate {
		return on(offerOf(price), rate, low, because...)
	}
	shared := offerOf(1)
	for name, want := range map[string][]candidate{
		"the cheap one that surely carries the rate wins, though a less doubted one as cheap does not": {
			eight(1, 9, 0.4, "device", "prefill"), eight(2.5, 90, 0.5), eight(1, 4, 0, "device"),
		},
		"more doubts must be outweighed, whatever they are": {
			eight(2.5, 4, 0.7, "long on hopper"), eight(2.2, 4, 0.25, "long on cdna", "KV on cdna"),
		},
		"on one target, rough plans share their error": {on(shared, 2.9, 0.3, "device", "prefill"), on(shared, 1.2, 0.6, "device")},
		"but a supported one has none to share":        {on(shared, 1.2, 0.6), on(shared, 2.9, 0.3, "prefill")},
		"at one cost the surer rate wins":              {eight(2, 3.5, 0.95), eight(2, 3.6, 0.6)},
	} {
		p := &planner{Question: Question{Rate: 3}, priced: true}
		names := func(all []candidate) []string {
			return lo.Map(all, func(c candidate, _ int) string { return fmt.Sprint(c.rate, c.because) })
		}
		for first := range want {
			got := p.rank(slices.Concat(want[first:], want[:first]))
			if !slices.Equal(names(got), names(want)) {
				t.Errorf("%s: got %v, want %v", name, names(got), names(want))
			}
		}
	}
}
