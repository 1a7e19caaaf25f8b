package replay

import (
	"math"

	"stepcheck/model"
	"stepcheck/model/sample"
	"stepcheck/model/stats"
	"stepcheck/projector/load/requests"
)

// latencies are what an engine's requests saw, in seconds.
type latencies struct {
	ITL                      [requests.NumCauses]stats.Values
	TTFT, TPOT, E2EL, Queued stats.Values
}

// AllITL returns the ITLs of every cause.
func (l *latencies) AllITL() *stats.Values {
	var all stats.Values
	for cause := range l.ITL {
		all.Merge(&l.ITL[cause])
	}
	return &all
}

// mergedLatency returns the latencies of the engines together.
func mergedLatency(engines []*engine) *latencies {
	var all latencies
	for _, e := range engines {
		l := &e.Latency
		for cause := range l.ITL {
			all.ITL[cause].Merge(&l.ITL[cause])
		}
		all.TTFT.Merge(&l.TTFT)
		all.TPOT.Merge(&l.TPOT)
		all.E2EL.Merge(&l.E2EL)
		all.Queued.Merge(&l.Queued)
	}
	return &all
}

// addITLs counts those that a step ended.
func (t *tally) addITLs(l *latencies, s *entry) {
	longest := 0.0
	for _, itl := range s.Service.ITLs {
		l.ITL[itl.Cause].Add(itl.Seconds, itl.Count)
		if itl.Cause == requests.Prefill {
			longest = max(longest, itl.Seconds)
		}
	}
	if longest > 0 {
		t.HeldUpS += max(longest-s.Actual, 0) + s.Service.PrefillS
		t.HeldUp.add(&s.step, longest)
	}
}

func (l *latencies) addRequest(r *requests.Request) {
	add := func(to *stats.Values, v model.Optional[float64]) {
		if v.Known {
			to.Add(v.Value, 1)
		}
	}
	add(&l.TTFT, r.TTFT())
	add(&l.TPOT, r.TPOT())
	add(&l.E2EL, r.E2EL())
	add(&l.Queued, r.Queued())
}

const sampledRequests = 600

// requestTally is what a run keeps of its requests.
type requestTally struct {
	Count, CutAtStart, CutAtEnd int
	Arrivals                    map[string]int // of those with a TTFT

	Preempted, Preemptions, RecomputedTokens int
	RecomputeS                               float64

	// Of those that the log has from their arrival.
	Prompts, Outputs, Hits moments // the outputs of those that ended
	Arrived                extent[float64]

	ByTTFT, ByITL, ByE2EL, ByPreemption top[requests.Request]

	// The parts of the TTFTs, as weights on the TTFT that they belong to.
	OfTTFT struct{ Queued, Prefill, OthersPrefill, Preempted stats.Sketch }

	sampled sample.Sample[firstToken] // of those with a TTFT
}

// A firstToken is when a request arrived, its TTFT, and its first step.
type firstToken struct {
	Arrival, TTFT float64
	Step          int
}

func firstTokenOf(r *requests.Request) firstToken {
	return firstToken{r.Arrival, r.FirstToken - r.Arrival, r.FirstIteration}
}

func (all *requestTally) add(r *requests.Request) {
	all.Count++
	if r.CutAtStart {
		all.CutAtStart++
	} else {
		all.addLoad(r)
	}
	if r.CutAtEnd {
		all.CutAtEnd++
	}
	if r.Preemptions > 0 {
		all.Preempted++
		all.Preemptions += r.Preemptions
		all.RecomputedTokens += r.RecomputedTokens
		all.RecomputeS += r.RecomputeS
	}
	ttft := r.TTFT()
	if !ttft.Known {
		return
	}
	all.Arrivals[string(r.ArrivalFrom)]++
	all.OfTTFT.Queued.Add(ttft.Value, r.Queued().Or(0))
	all.OfTTFT.Prefill.Add(ttft.Value, r.PrefillS)
	all.OfTTFT.OthersPrefill.Add(ttft.Value, r.FirstToken-r.Start-r.PrefillS-r.PreemptedEarlyS)
	all.OfTTFT.Preempted.Add(ttft.Value, r.PreemptedEarlyS)
	kept := all.sampled.Add(sample.Stratum{})
	if kept != nil {
		*kept = firstTokenOf(r)
	}
}

func (all *requestTally) rank(r *requests.Request) {
	all.ByPreemption.add(r, r.PreemptedS)
	all.ByITL.add(r, r.LongestITL)
	all.ByE2EL.add(r, r.E2EL().Or(0))
	all.ByTTFT.add(r, r.TTFT().Or(0))
}

// moments sum values and their squares.
type moments struct{ n, sum, squares float64 }

func (m *moments) add(v int) {
	m.n, m.sum, m.squares = m.n+1, m.sum+float64(v), m.squares+float64(v)*float64(v)
}

func (m moments) mean() float64 { return m.sum / m.n }

// noise returns the standard error of the mean.
func (m moments) noise() float64 {
	return math.Sqrt(max(m.squares/m.n-m.mean()*m.mean(), 0) / (m.n - 1))
}

func (all *requestTally) addLoad(r *requests.Request) {
	all.Arrived.add(r.Arrival)
	if r.Output > 0 || !r.CutAtEnd {
		all.Prompts.add(r.Prompt)
		all.Hits.add(r.Cached)
	}
	if !r.CutAtEnd {
		all.Outputs.add(r.Output)
	}
}

// load has a rate only on a wall clock: step time leaves out the idle time.
func (all *requestTally) load(wallClock bool) Load {
	prompt, output := all.Prompts.mean(), all.Outputs.mean()
	l := Load{
		PromptTokens: known(prompt), OutputTokens: known(output), PrefixHitPct: known(100 * all.Hits.mean() / prompt),
		Noise: LoadNoise{1 / math.Sqrt(all.Prompts.n), all.Prompts.noise() / prompt, all.Outputs.noise() / output, 100 * all.Hits.noise() / prompt},
	}
	if wallClock && all.Prompts.n > 1 {
		l.RequestsPerS = known((all.Prompts.n - 1) / (all.Arrived.To - all.Arrived.From))
	}
	return l
}
