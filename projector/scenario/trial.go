package scenario

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"gonum.org/v1/gonum/stat"

	"stepcheck/model"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/projector/serving"
)

// An Effort says how long a trial of a steady state is. Such a trial measures the requests after a
// warm-up, and keeps up the load until they have ended, so that its figures are those of a long run.
// The zero Effort stands for the workload's own length, from an idle server to an idle one.
type Effort struct {
	Requests int     // the fewest that are measured
	Turnover float64 // it measures so many times those that are in flight at once, with all their turns; past four times Requests, only once
	Caution  float64 // standard errors by which the attainment must pass
}

// The efforts. Each is right to about 5%, 2% and 1% of a rate.
var (
	Quick = Effort{Requests: 500, Turnover: 1}
	Fine  = Effort{Requests: 2000, Turnover: 3, Caution: 1}
	Full  = Effort{Requests: 8000, Turnover: 8, Caution: 1}
)

// on lengthens the shorter efforts for a workload with a long tail, of which a few requests would show too little.
func (e Effort) on(traffic load.Profile) Effort {
	needed := int(2 * traffic.WorkSpread * traffic.WorkSpread * float64(e.Requests))
	e.Requests = max(e.Requests, min(needed, 4*e.Requests, Full.Requests/2))
	return e
}

// A Trial is one simulated run of a search. One that cannot meet the SLO ends as soon as that is certain.
type Trial struct {
	Rate       float64 `json:"rate"`
	Attainment float64 `json:"attainment_pct"`

	Met      bool    `json:"-"`
	Whole    bool    `json:"-"` // it did not end early
	Requests int     `json:"-"` // that were measured
	Error    float64 `json:"-"` // the standard error of Attainment
	Limit    string  `json:"-"` // what fails, or would first: "TTFT", "TPOT", "E2EL" or one of the constants
	Excess   float64 `json:"-"` // the factor on the SLO's limits at which the attainment would be just right

	Latencies  `json:"-"`
	InFlight   float64 `json:"-"` // mean requests, with the conversations that are between turns
	OutputRate float64 `json:"-"` // tokens a second, if the load is kept up
	TokenRate  float64 `json:"-"` // the same, in and out
	UserRate   float64 `json:"-"` // output tokens a second of each request, or 0
	Overloaded bool    `json:"-"` // requests come faster than they end
	CacheFull  bool    `json:"-"`

	sent    int
	queues  bool    // it is so close to the throughput that requests wait for long stretches
	buildUp float64 // the share of the rate that may only have been piling up in the batch
	luck    float64 // the load that chance brought, as a share of the rate's; 1 unless it is a whole trial of a steady state
}

const (
	throughputLimit = "throughput"
	refusalLimit    = "refused requests"
)

// Latencies are in milliseconds, at the percentile that the SLO is about.
type Latencies struct {
	TTFT model.Optional[float64] `json:"ttft_ms"`
	TPOT model.Optional[float64] `json:"tpot_ms"`
	E2EL model.Optional[float64] `json:"e2el_ms"`
}

// try serves a job from [Prepare] at a rate.
func try(ctx context.Context, server Server, job Job, rate float64) (Trial, error) {
	err := job.Workload.SetRate(rate)
	if err != nil {
		return Trial{}, err
	}
	w := newWatch(server, job, rate)
	if w.steady() {
		job.Workload.Requests, job.Workload.Duration, job.Setup.Endless = 0, 0, true
	}
	workload, err := job.draw(ctx, server)
	if err != nil {
		return Trial{}, err
	}
	w.cluster, err = serving.NewCluster(server.layout(job))
	if err != nil {
		return Trial{}, err
	}
	p := &player{cluster: w.cluster, server: server, job: &job, watch: w}
	_, err = p.playAll(ctx, workload)
	if err != nil {
		return Trial{}, err
	}
	if w.sent == 0 {
		return Trial{}, fmt.Errorf("at %g req/s no whole request arrives; raise --duration", rate)
	}
	return w.trial(), nil
}

// A watch takes the place of a recorder in a trial. It keeps only what the verdict needs.
type watch struct {
	Effort
	cluster *serving.Cluster
	profile load.Profile
	rate    float64
	limits  [3]float64 // on TTFT, TPOT and E2EL, in milliseconds; 0 for none
	share   float64    // of the requests that must keep them

	chance       float64
	engines      int
	longestPause time.Duration

	sent, first, end int           // the requests from first to end are measured, in order of sending
	from, to         time.Duration // when the first and the last of those were due
	inFlight         float64       // at the end of the warm-up, with all their turns
	warmed           int           // requests, or conversations, that ended in the warm-up
	outcomes         []outcome     // of the measured requests, and until then of the warm-up
	misses, refused  int
	waiting, open    []float64 // samples
	overloaded       bool
	done             bool
}

// An outcome is what became of a request.
type outcome struct {
	serial         int
	latencies      [3]float64 // as the limits; a TPOT is 0 if there is none
	excess         float64    // the largest ratio of one to its limit
	prompt, output int
}

var limitNames = [3]string{"TTFT", "TPOT", "E2EL"}

func newWatch(server Server, job Job, rate float64) *watch {
	profile := job.Profile
	w := &watch{
		Effort: job.Effort, profile: profile, rate: rate, share: job.Figures.Attainment / 100, end: math.MaxInt, longestPause: never,
		limits: limitsOf(job.Figures.Objective), engines: server.engines(),
	}
	if !w.steady() {
		return w
	}
	w.first = math.MaxInt
	w.chance = max(job.chance(), 0.5)
	// Where nearly every history has left the cache before its next turn, a pause in which the cache is
	// overwritten twice is as good as any longer one, and far fewer conversations are then open at once.
	overwritten := 2 * float64(server.KVTokens*w.engines) / (rate * profile.Turns * profile.Tokens())
	if profile.Conversations && profile.Think.Seconds()/(profile.Turns-1) > 2*overwritten {
		w.longestPause = seconds(overwritten)
	}
	return w
}

func (job Job) chance() float64 {
	if job.Workload.Arrival == "uniform" {
		return job.Profile.WorkSpread
	}
	return math.Sqrt(1/cmp.Or(job.Workload.Burstiness, 1) + job.Profile.WorkSpread*job.Profile.WorkSpread)
}

func (w *watch) steady() bool { return w.Effort != Effort{} }

const sampleEvery = 8 // requests

// send counts a request and returns its serial number. So many requests, or conversations, are open.
func (w *watch) send(due time.Duration, open int) int {
	switch w.sent {
	case w.first:
		w.from = due
	case w.end - 1:
		w.to = due
	}
	w.sent++
	if !w.steady() || w.sent%sampleEvery != 0 {
		return w.sent - 1
	}
	waiting := float64(w.cluster.Waiting())
	if waiting > max(200, 4*w.longestQueue()) {
		w.overloaded, w.done = true, true
	}
	switch {
	case w.first < w.sent && w.sent <= w.end:
		w.waiting, w.open = append(w.waiting, waiting), append(w.open, float64(open))
	// The fuller the server, the slower its steps, so it fills for longer than a request takes; the
	// more so, the longer the tail of the lengths.
	case w.warming() && w.sent > w.Requests/10 && float64(w.warmed) > float64(open)*min(1+w.Turnover/4+w.profile.OutputSpread, 4):
		turns := float64(open) * w.profile.Turns
		w.inFlight = turns
		w.first, w.end = w.sent, w.sent+max(w.Requests, int(min(w.Turnover*turns, max(turns, 4*float64(w.Requests)))))
		w.outcomes, w.misses = slices.Grow(w.outcomes[:0], w.end-w.first), 0
	}
	return w.sent - 1
}

// measured is the number of requests that a steady trial measures, as far as that is known yet.
func (w *watch) measured() int { return max(w.Requests, w.end-w.first) }

// longestQueue is the mean number of waiting requests above which a trial cannot vouch for its rate. Close
// to its throughput, a server's queue wanders like a random walk, and takes about the square of
// its length to settle. A longer one may just as well be growing for ever.
func (w *watch) longestQueue() float64 {
	return float64(w.engines) + w.chance*math.Sqrt(float64(w.measured()))/(2.5+1.5*w.Caution)
}

// finish takes a request that has ended, or was refused if it has no tokens.
func (w *watch) finish(f *flight, now time.Duration) {
	if !w.warming() && (f.serial < w.first || f.serial >= w.end) {
		return
	}
	o := w.judge(f, now)
	w.outcomes = append(w.outcomes, o)
	if o.excess > 1 {
		w.misses++
	}
	allowed := (1 - w.share) * float64(w.measured())
	if w.warming() {
		// A warm-up is easier than what follows but for its cold caches, so its misses end a trial too.
		const cold = 100 // requests
		allowed = cold + max(allowed, (1-w.share)*float64(w.sent))
		if f.asked.TurnsLeft() == 0 || o.output == 0 {
			w.warmed++
		}
	}
	w.done = w.done || w.steady() && (w.complete() || float64(w.misses) > allowed)
}

func (w *watch) warming() bool  { return w.first == math.MaxInt }
func (w *watch) complete() bool { return !w.warming() && len(w.outcomes) == w.end-w.first }

func (w *watch) judge(f *flight, now time.Duration) outcome {
	r := &f.request
	o := outcome{serial: f.serial, prompt: r.Prompt, output: r.Generated()}
	if o.output == 0 {
		w.refused++
		o.excess = math.Inf(1)
		return o
	}
	_, first := r.Outputs()
	o.latencies = [3]float64{metrics.Milliseconds(first - f.due), metrics.Milliseconds(now-first) / float64(max(o.output-1, 1)), metrics.Milliseconds(now - f.due)}
	for i, limit := range w.limits {
		if limit > 0 {
			o.excess = max(o.excess, o.latencies[i]/limit)
		}
	}
	return o
}

func (w *watch) trial() Trial {
	const fullShare = 0.95 // the rest may be too little for a waiting prompt
	t := Trial{Rate: w.rate, Requests: len(w.outcomes), Excess: math.Inf(1), Limit: throughputLimit, Whole: !w.steady() || w.complete(), sent: w.sent, luck: 1}
	t.CacheFull = w.cluster.TakeCounts().PeakKVUsage > fullShare
	if len(w.waiting) > 0 {
		queue := max(stat.Mean(w.waiting, nil), stat.Mean(w.waiting[2*len(w.waiting)/3:], nil)) / w.longestQueue()
		t.Overloaded, t.queues = queue > 1, queue > 0.25
	}
	t.Overloaded = t.Overloaded || w.overloaded || !w.steady() && w.conversationsPileUp()
	if t.Requests == 0 {
		return t
	}
	t.Attainment, t.Error = 100*(1-float64(w.misses)/float64(t.Requests)), w.standardError()
	w.addFigures(&t)
	t.Met = t.Attainment-w.Caution*t.Error >= 100*w.share-1e-9
	switch {
	case float64(w.refused) > (1-w.share)*float64(w.sent):
		t.Limit = refusalLimit
	case t.Met && (t.Overloaded || !t.Whole):
		t.Met, t.Limit = false, throughputLimit
	}
	return t
}

// conversationsPileUp tests a trial of the workload's own length. The burst that bounds its rate says
// little of conversations, since it defeats the prefix cache.
func (w *watch) conversationsPileUp() bool {
	n := len(w.outcomes) / 4
	if !w.profile.Conversations || n < leastQuarter {
		return false
	}
	slices.SortFunc(w.outcomes, func(a, b outcome) int { return a.serial - b.serial })
	ttft := func(o outcome) float64 { return o.latencies[0] / 1e3 }
	between := 3 * float64(n) / (w.rate * w.profile.Turns)
	return grew(quantile(w.outcomes[:n], 0.5, ttft), quantile(w.outcomes[len(w.outcomes)-n:], 0.5, ttft), between)
}

// standardError comes from the attainments of some stretches of the trial, since misses come in bunches.
func (w *watch) standardError() float64 {
	const stretches = 12
	if !w.complete() {
		return 0
	}
	missed := make([]float64, stretches)
	for _, o := range w.outcomes {
		if o.excess > 1 {
			missed[(o.serial-w.first)*stretches/len(w.outcomes)] += 100 * stretches / float64(len(w.outcomes))
		}
	}
	// Stretches that overlap in time are not independent.
	independent := min(max(float64(len(w.outcomes))/w.inFlight/2, 3), stretches)
	return stat.StdDev(missed, nil) / math.Sqrt(independent)
}

func (w *watch) addFigures(t *Trial) {
	var tokens, output, e2el, tpot, decoded float64
	for _, o := range w.outcomes {
		tokens, output, e2el, tpot = tokens+float64(o.prompt+o.output), output+float64(o.output), e2el+o.latencies[2], tpot+o.latencies[1]
		if o.output > 1 {
			decoded++
		}
	}
	perSecond := t.Rate * w.profile.Turns / float64(t.Requests)
	t.OutputRate, t.TokenRate, t.InFlight = perSecond*output, perSecond*tokens, perSecond*e2el/1e3+t.Rate*w.profile.Think.Seconds()
	if w.steady() && w.complete() { // either the prompts or the outputs may be what limits the rate
		t.buildUp = w.buildUp()
		arrived := float64(t.Requests-1) / (w.to - w.from).Seconds() / (t.Rate * w.profile.Turns)
		t.luck = arrived * min((tokens-output)/cmp.Or(w.profile.Cached+w.profile.Prompt, 1), output/w.profile.Output) / float64(t.Requests)
	}
	if tpot > 0 {
		t.UserRate = 1e3 * decoded / tpot
	}
	t.Excess = quantile(w.outcomes, w.share, func(o outcome) float64 { return o.excess })
	for i, figure := range []*model.Optional[float64]{&t.TTFT, &t.TPOT, &t.E2EL} {
		ms := quantile(w.outcomes, w.share, func(o outcome) float64 { return o.latencies[i] })
		*figure = model.Optional[float64]{Value: ms, Known: ms > 0}
	}
	ratios := t.over(w.limits)
	t.Limit = limitNames[slices.Index(ratios, slices.Max(ratios))]
}

// buildUp is the share of the arrivals by which the open requests grew. A batch that creeps up may also pause
// for a while, the longer the larger it is, so a share of that is added.
func (w *watch) buildUp() float64 {
	const creep = 0.06
	third, requests := len(w.open)/3, float64(len(w.outcomes))
	grown := stat.Mean(w.open[len(w.open)-third:], nil) - stat.Mean(w.open[:third], nil)
	return max(0, grown*w.profile.Turns/(requests*2/3)) + creep*w.inFlight/requests
}

// over returns the ratio of each latency to its limit, or 0 if it has none.
func (l Latencies) over(limits [3]float64) []float64 {
	ratios := make([]float64, len(limits))
	for i, ms := range []float64{l.TTFT.Value, l.TPOT.Value, l.E2EL.Value} {
		if limits[i] > 0 {
			ratios[i] = ms / limits[i]
		}
	}
	return ratios
}

// tightest returns the largest ratio of a latency to its limit. It is never 0.
func (l Latencies) tightest(slo record.Objectives) float64 {
	return max(slices.Max(l.over(limitsOf(slo))), math.SmallestNonzeroFloat64)
}

func limitsOf(slo record.Objectives) [3]float64 {
	return [3]float64{metrics.Milliseconds(slo.TTFT), metrics.Milliseconds(slo.TPOT), metrics.Milliseconds(slo.E2EL)}
}

// quantile leaves out zeros, which are missing values. It is 0 if all are.
func quantile(outcomes []outcome, share float64, value func(outcome) float64) float64 {
	values := make([]float64, 0, len(outcomes))
	for _, o := range outcomes {
		v := value(o)
		if v > 0 {
			values = append(values, v)
		}
	}
	if len(values) == 0 {
		return 0
	}
	slices.Sort(values)
	return stat.Quantile(share, stat.Empirical, values, nil)
}
