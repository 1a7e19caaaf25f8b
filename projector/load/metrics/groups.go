package metrics

import (
	"maps"
	"slices"

	"stepcheck/projector/load/record"
)

// A Group is the requests of one turn, or of one replica.
type Group struct {
	Number   int // from 1
	*Summary     // with their counts, tokens and latencies other than ITL, over the whole run's duration
}

// groups divides the requests by a number, and leaves out those for which it is 0.
func (s *Summary) groups(number func(*Request) int) (groups []Group) {
	members := map[int][]Request{}
	for i := range s.Requests {
		n := number(&s.Requests[i])
		if n > 0 {
			members[n] = append(members[n], s.Requests[i])
		}
	}
	for _, n := range slices.Sorted(maps.Keys(members)) {
		g := &Summary{Options: s.Options, Duration: s.Duration, Requests: members[n]}
		g.count()
		g.sumTokens()
		g.CachedTokens.Known = s.CachedTokens.Known // vLLM leaves it out where it is zero
		g.measureLatency()
		g.Requests = nil
		groups = append(groups, Group{n, g})
	}
	return groups
}

// Figures returns the group's figures, under the keys that they have for a whole run.
func (g Group) Figures() []record.Figure {
	var f figures
	completed := float64(g.Completed)
	f.addCount("completed", "completed", g.Completed)
	f.addCount("failed", "failed", g.Failed)
	f.add("mean_input_tokens", "input", orNaN(g.InputTokens)/completed)
	f.add("mean_cached_tokens", "cached", orNaN(g.CachedTokens)/completed)
	f.add("output_throughput", "out tok/s", orNaN(g.OutputRate()))
	f.add("mean_ttft_ms", "TTFT mean", g.TTFT.Mean())
	f.add("median_ttft_ms", "p50", g.TTFT.Percentile(50))
	f.add("p99_ttft_ms", "p99", g.TTFT.Percentile(99))
	f.add("median_tpot_ms", "TPOT p50", g.TPOT.Percentile(50))
	f.add("median_e2el_ms", "E2EL p50", g.E2EL.Percentile(50))
	f.add("attainment_pct", "in SLO %", orNaN(g.Attainment()))
	return f
}
