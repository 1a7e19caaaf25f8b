package scenario

// A log's requests as a job, what the log leaves open, and when that is too much for an answer.

import (
	"cmp"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/requests"
)

// A reading is other traffic that would have left the same log. A range covers each, and an answer
// is withheld if one would change it much.
type reading struct {
	job   Job
	end   int    // of the range
	lacks string // what the log does not show, and what would
}

const (
	// leastHitRate is the share of prompt tokens from which cache hits count.
	leastHitRate = 0.01
	muchCached   = 0.2
	// mostDoubt is the factor by which a reading may change the mean latency of an answer that is given.
	mostDoubt = 1.5

	recordIt = "the recorder's log has that ('stepload recorder')"
)

// readings returns those of a stretch of the log's requests, for a server.
func (s *Source) readings(server *Server, logged []requests.Logged, job Job) (all []reading) {
	add := func(other []requests.Logged, end int, lacks string) {
		requests.SortByArrival(other)
		all = append(all, reading{s.jobOf(other, job.Figures), end, lacks})
	}
	if w := s.windows; w != nil && s.copies == 0 {
		const lacks = "windows show too little of how the requests' lengths and arrivals vary; " + recordIt
		add(w.Draw(-1, s.maxLength()), faster, lacks)
		add(w.Draw(1, s.maxLength()), slower, lacks)
	}
	if s.Traffic.ArrivalFrom != requests.Recorded && s.concurrency == 0 {
		lacks := "the server was full, and the log does not show how long requests waited; " + recordIt
		if s.mayBeClosed > 0 && s.Spec.MaxRequests == 0 {
			lacks += ", or, if the client set the concurrency, give the server's --max-num-seqs"
		}
		add(s.earliest(logged), slower, lacks)
		if s.mayBeClosed > 0 {
			add(slices.Clone(logged), faster, lacks)
			w := &all[len(all)-1].job.Workload
			w.Arrival, w.Concurrency = "burst", s.mayBeClosed
		}
	}
	if !s.Traffic.Timed && lo.CountBy(logged, func(r requests.Logged) bool { return r.Alone }) > 1 {
		add(withIdleTime(logged), faster, "the log has no wall time, so it does not show how long the server stood idle; "+recordIt)
	}
	if s.hasUnknownHits() && server.Limits.PrefixCaching && s.resizes(server) < 1 {
		add(uncached(logged), slower, "the KV cache is smaller, and "+unknownPrefixes)
	}
	return all
}

func uncached(logged []requests.Logged) []requests.Logged {
	return lo.Map(logged, func(r requests.Logged, _ int) requests.Logged {
		if !r.CutAtStart {
			r.Cached, r.Prefix = 0, model.Sharing{}
		}
		return r
	})
}

// earliest returns the requests of a log without arrival times, each with the earliest time that it may have arrived,
// and so in bunches. If the log shows no queue either, one that met a full engine may have waited as long as the one before it.
func (s *Source) earliest(logged []requests.Logged) []requests.Logged {
	early := slices.Clone(logged)
	for i, r := range logged {
		early[i].At = r.Earliest
		if i > 0 && s.Traffic.ArrivalFrom == requests.FirstStep && s.metFullEngine(r) {
			early[i].At = min(early[i].At, early[i-1].At)
		}
	}
	return early
}

// metFullEngine reports whether the token budget, the sequence limit or the KV cache may have kept a request waiting.
func (s *Source) metFullEngine(r requests.Logged) bool {
	const full = 0.97
	peak, met := s.Traffic.Scheduler.Peak(), r.Before
	cacheBinds := s.Traffic.Preemptions > 0 || s.deployment == nil || float64(peak.KVTokens) > 0.6*s.kvTokens
	cacheFull := cacheBinds && float64(met.KVTokens+r.Prompt) > full*float64(peak.KVTokens)
	if met.KVUsage > 0 {
		cacheFull = met.KVUsage+float64(r.Prompt)/s.kvTokens > full
	}
	seats := cmp.Or(s.Spec.MaxRequests, peak.Requests)
	if s.Spec.Scheduling != "sync" { // which refills a seat one step after it was left
		seats -= 1 + seats/20
	}
	return met.Requests > 0 && (cacheFull || met.Tokens >= s.Spec.TokenBudget || met.Requests >= seats)
}

// withIdleTime returns the requests with a long pause wherever the engine had none of the earlier ones left.
func withIdleTime(logged []requests.Logged) []requests.Logged {
	const pauseS = 600
	shift := 0.0
	return lo.Map(logged, func(r requests.Logged, i int) requests.Logged {
		if i > 0 && r.Alone && r.Start > logged[i-1].Start {
			shift += pauseS
		}
		r.At, r.Start, r.End = r.At+shift, r.Start+shift, r.End+shift
		return r
	})
}

// unqueued takes out of a conversation's pauses what they spent in the queue of the source's front end, which other replicas
// would not share. A turn that arrived right behind another request gets the usual pause, as far as that queue allows.
func (s *Source) unqueued(logged []requests.Logged) []requests.Logged {
	if s.cost == nil {
		return logged
	}
	ends, queuedSince := lo.SliceToMap(logged, func(r requests.Logged) (int, float64) { return r.Prefix.Number, r.End }), make([]float64, len(logged))
	var pauses []float64
	for i, r := range logged {
		busy, _ := s.cost.FrontEnd(r.Prompt)
		queuedSince[i] = r.At
		if i > 0 && r.At-logged[i-1].At < 1.5*busy {
			queuedSince[i] = queuedSince[i-1]
		} else if r.Prefix.Continues > 0 {
			pauses = append(pauses, r.At-ends[r.Prefix.Continues])
		}
	}
	slices.Sort(pauses)
	return lo.Map(logged, func(r requests.Logged, i int) requests.Logged {
		if r.Prefix.Continues > 0 && len(pauses) > 0 {
			r.At = lo.Clamp(ends[r.Prefix.Continues]+pauses[len(pauses)/2], queuedSince[i], r.At)
		}
		return r
	})
}

func (s *Source) hasUnknownHits() bool {
	return !s.knowsPrefixes() && s.Traffic.HitRate() >= leastHitRate
}

func (s *Source) knowsPrefixes() bool {
	return s.windows == nil && requests.KnowPrefixes(s.Traffic.Requests)
}

const unknownPrefixes = "the log does not show which prompts share a prefix; " + recordIt

func (s *Source) unknownHits() string {
	return human.Percent(100*s.Traffic.HitRate()) + " of the prompt tokens were cached, which this would change, and " + unknownPrefixes
}

// resizes returns a server's KV cache over the source's, or 1 if that makes no difference to what they keep.
func (s *Source) resizes(server *Server) float64 {
	const alike = 0.05
	stored := float64(lo.SumBy(s.Traffic.Requests, func(r requests.Logged) int { return r.Prompt - r.Cached + r.Output }))
	ratio := min(float64(server.KVTokens), stored) / min(s.kvTokens, stored)
	if math.Abs(ratio-1) < alike {
		return 1
	}
	return ratio
}

// fitTraffic gives a target's job its readings, and withholds the answer if the log lacks what the target acts on.
func (s *Source) fitTraffic(t Target, server *Server, job *Job) (g Grade) {
	logged, rows, changed := s.Traffic.Requests, job.Workload.Rows, changes(s.Spec, t.Over(s.Spec))
	among := func(names ...string) bool { return lo.Some(changed, names) }
	spreads := among("replicas", "route", "dp", "prefill-replicas", "prefill-dp")
	scatters := s.Spec.Route != model.Sticky && s.Spec.Route != model.Prefix && s.Traffic.HitRate() > muchCached
	sessions := len(lo.UniqBy(rows, func(r load.Row) int { return r.Group })) > 1 || slices.ContainsFunc(rows, func(r load.Row) bool { return len(r.Later) > 0 })
	switch {
	case among("route") && t.Route == model.Sticky && !sessions:
		g.withhold("the log shows neither conversations nor several prefixes for sticky to keep on their replicas; try route=prefix")
	case s.copies > 1 && scatters && (among("route") || server.Replicas < s.Spec.Replicas):
		g.withhold("this would bring prompts that share a prefix together, and the log has only one replica's share of them")
	case s.copies > 1 && spreads:
		g.doubt("the log has only %s of the engines' requests", human.Percent(100/float64(s.copies)))
		byChance := 1 / math.Sqrt(float64(len(rows)/s.copies+1)) // their load may differ from this one's
		server.Margin.Time, server.Margin.TTFT = server.Margin.Time+byChance, server.Margin.TTFT+byChance
		logged = requests.Staggered(logged)
	}
	if spreads {
		logged = s.unqueued(logged)
		*job = s.jobOf(logged, job.Figures)
	}
	job.readings = s.readings(server, s.stretch(logged), *job)
	g.doubtIf(t.Load > 1 && s.conversationsLast(), "load= only brings conversations closer together, and most of these last through the log")
	if s.knowsPrefixes() || !server.Limits.PrefixCaching {
		return g
	}
	hits := s.hasUnknownHits()
	_, scalesMemory := t.Extra["memory"]
	resized := s.resizes(server) != 1 && (scalesMemory || among("num-gpu-blocks-override", "gpu-memory-utilization", "kv-bits"))
	switch {
	case hits && (spreads || resized || among("block-size")):
		g.withhold("%s", s.unknownHits())
	case !hits && t.EnablePrefixCaching.Value && !s.Spec.EnablePrefixCaching.Value, among("route") && t.Route != model.LeastLoaded && t.Route != model.RoundRobin:
		g.withhold(unknownPrefixes)
	case hits && s.Traffic.HitRate() > muchCached && s.resizes(server) > 1:
		g.doubt("its larger KV cache may keep more prefixes than the log shows")
	}
	return g
}

// conversationsLast reports whether the log's conversations all begin in its first half.
func (s *Source) conversationsLast() bool {
	all := s.Traffic.Requests
	_, last, _ := lo.FindLastIndexOf(all, func(r requests.Logged) bool { return r.Prefix.Continues == 0 })
	return all[max(last, 0)].At-all[0].At < (all[len(all)-1].At-all[0].At)/2
}

// ForgetLayout keeps targets from taking over the source's replicas, and the sizes that were set on its KV cache.
// Call it before Job: it also settles what other layouts get of cache hits that the log does not explain.
func (s *Source) ForgetLayout() {
	spec := &s.Spec
	spec.Replicas, spec.PrefillReplicas, spec.PrefillTP, spec.PrefillDP = 0, model.Optional[int]{}, 0, 0
	if spec.BlocksOverride > 0 {
		spec.BlocksOverride, spec.NumGPUBlocks = 0, 0
	}
	if s.log != nil && s.deployment != nil && s.deployment.KVCache(0).Recurrent { // vLLM derives it from the layout
		spec.BlockSize = 0
	}
	switch {
	case s.Traffic == nil || !s.hasUnknownHits():
	case s.windows != nil:
		s.ifCaching.doubt("it keeps the log's hit rate of %s, which on several replicas takes a router that goes by prefixes; the range reaches to no hits",
			human.Percent(100*s.Traffic.HitRate()))
	case s.Traffic.HitRate() > muchCached:
		s.ifCaching.withhold("%s; or describe the requests with --prompt-tokens, --output-tokens, --prefix-tokens and --prefixes", s.unknownHits())
	default:
		s.ifCaching.doubt("it does without the log's cache hits (%s of the prompt tokens), since the log does not show which prompts share them", human.Percent(100*s.Traffic.HitRate()))
		s.Traffic.Requests = uncached(s.Traffic.Requests)
	}
}

// Job returns the log's requests for the simulator. Its figures are of the whole requests, as the measured ones are.
func (s *Source) Job(figures metrics.Options) Job { return s.jobOf(s.Traffic.Requests, figures) }

func (s *Source) jobOf(logged []requests.Logged, figures metrics.Options) Job {
	w := load.Options{}.WithRequests(s.log.Run().Name, logged)
	if s.concurrency > 0 {
		w.Arrival, w.Concurrency = "burst", s.concurrency
	}
	job := Job{Workload: w, Figures: figures, AtEngine: true, logged: true}
	stretch := s.stretch(logged)
	if len(stretch) < len(logged) {
		job.Stretch = new(s.jobOf(stretch, figures))
	}
	return job
}

// stretch returns the requests that give a range: all, or of a long log those in a row that arrived in the least
// time, where a slower step matters most.
func (s *Source) stretch(all []requests.Logged) []requests.Logged {
	first, n := 0, max(stretchRequests, 4*s.concurrency)
	if len(all) <= max(longRun, n) || s.windows != nil {
		return all
	}
	for i := range len(all) - n + 1 {
		if all[i+n-1].At-all[i].At < all[first+n-1].At-all[first].At {
			first = i
		}
	}
	return all[first : first+n]
}
