package scenario

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/stat"

	"stepcheck/model"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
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

// MostOpen is as many conversations as a trial keeps between their turns for each engine.
const MostOpen = 500

// haste is the factor by which a trial of a steady state at that rate shortens the pauses of conversations, and with them the time
// for which the prefix cache remembers. Turns then come as often and find as much, and far fewer have to be served before
// that settles. Prefixes that conversations share come no sooner, so they must keep their room.
func (job Job) haste(server *Server, rate float64) float64 {
	if job.Effort == (Effort{}) {
		return 1
	}
	open := rate * job.Profile.Think.Seconds() / float64(server.engines())
	shared := job.Workload.PrefixTokens * max(job.Workload.Prefixes, 1)
	return max(min(open/MostOpen, float64(server.KVTokens)/float64(4*shared)), 1)
}

// try serves a job from [Prepare] at a rate.
func try(ctx context.Context, server Server, job Job, rate float64) (Trial, error) {
	err := job.Workload.SetRate(rate)
	if err != nil {
		return Trial{}, err
	}
	w := &watch{
		Effort: job.Effort, profile: job.Profile, rate: rate, share: job.Figures.Attainment / 100, end: math.MaxInt,
		limits: limitsOf(job.Figures.Objective), engines: server.engines(), chance: max(job.chance(), 0.5),
	}
	if w.steady() {
		job.Workload.Requests, job.Workload.Duration, w.first = 0, 0, math.MaxInt
	}
	server.Limits.Haste = job.haste(&server, rate)
	w.player, err = server.newPlayer(ctx, job, w.steady())
	if err == nil {
		err = w.player.playAll(ctx, w)
	}
	switch {
	case err != nil && !errors.Is(err, errDecided):
		return Trial{}, err
	case w.sent == 0:
		return Trial{}, fmt.Errorf("at %g req/s no whole request arrives; raise --duration", rate)
	}
	return w.trial(), nil
}

// errDecided ends a trial.
var errDecided = errors.New("the verdict is certain")

// A watch is the witness of a trial. It keeps only what the verdict needs.
type watch struct {
	Effort
	player  *player
	profile load.Profile
	rate    float64
	limits  latencies // 0 for none
	share   float64   // of the requests that must keep them
	chance  float64
	engines int

	sent, first, end int           // the requests from first to end are measured, in order of sending
	from, to         time.Duration // when the first and the last of those were due
	inFlight         float64       // at the end of the warm-up, with all their turns
	warmed           int           // requests, or conversations, that have ended
	outcomes         []outcome     // of the measured requests, and until then of the warm-up
	misses, refused  int
	waiting, open    []float64 // samples
	overloaded       bool
}

// An outcome is what became of a request.
type outcome struct {
	serial         int
	latencies      latencies // a TPOT is 0 if there is none
	excess         float64   // the largest ratio of one to its limit
	prompt, output int
}

// latencies are TTFT, TPOT and E2EL, in milliseconds.
type latencies [3]float64

func limitsOf(slo record.Objectives) latencies {
	return latencies{metrics.Milliseconds(slo.TTFT), metrics.Milliseconds(slo.TPOT), metrics.Milliseconds(slo.E2EL)}
}

// over returns the largest ratio of a latency to its limit, which is never 0, and the name of that latency.
func (l latencies) over(limits latencies) (most float64, name string) {
	most, name = math.SmallestNonzeroFloat64, "TTFT"
	for i, own := range [...]string{"TTFT", "TPOT", "E2EL"} {
		if limits[i] > 0 && l[i]/limits[i] > most {
			most, name = l[i]/limits[i], own
		}
	}
	return most, name
}

// Tightest returns the largest ratio of a latency to its limit, and the name of that latency.
func (l Latencies) Tightest(slo record.Objectives) (float64, string) {
	return latencies{l.TTFT.Value, l.TPOT.Value, l.E2EL.Value}.over(limitsOf(slo))
}

func (job Job) chance() float64 {
	if job.Workload.Arrival == "uniform" {
		return job.Profile.WorkSpread
	}
	return math.Sqrt(1/cmp.Or(job.Workload.Burstiness, 1) + job.Profile.WorkSpread*job.Profile.WorkSpread)
}

func (w *watch) steady() bool { return w.Effort != Effort{} }

const sampleEvery = 8 // requests

func (w *watch) sends(f *flight, open int) error {
	switch {
	case f.warmup:
		return nil
	case w.sent == w.first:
		w.from = f.due
	case w.sent == w.end-1:
		w.to = f.due
	}
	f.serial, w.sent = w.sent, w.sent+1
	if !w.steady() || w.sent%sampleEvery != 0 {
		return nil
	}
	waiting := float64(w.player.cluster.Waiting())
	switch {
	case waiting > max(200, 4*w.longestQueue()):
		w.overloaded = true
		return errDecided
	case w.first < w.sent && w.sent <= w.end:
		w.waiting, w.open = append(w.waiting, waiting), append(w.open, float64(open))
	// The fuller the server, the slower its steps, so it fills for longer than a request takes; the
	// more so, the longer the tail of the lengths.
	case w.warming() && w.sent > w.Requests/10 && float64(w.warmed) > float64(open)*min(1+w.Turnover/4+w.profile.OutputSpread, 4):
		w.inFlight = float64(open) * w.profile.Turns
		w.first, w.end = w.sent, w.sent+max(w.Requests, int(min(w.Turnover*w.inFlight, max(w.inFlight, 4*float64(w.Requests)))))
		w.outcomes, w.misses = slices.Grow(w.outcomes[:0], w.end-w.first), 0
	}
	return nil
}

// measured is the number of requests that a steady trial measures, as far as that is known yet.
func (w *watch) measured() int { return max(w.Requests, w.end-w.first) }

// longestQueue is the mean number of waiting requests above which a trial cannot vouch for its rate. Close
// to its throughput, a server's queue wanders like a random walk, and takes about the square of
// its length to settle. A longer one may just as well be growing for ever.
func (w *watch) longestQueue() float64 {
	return float64(w.engines) + w.chance*math.Sqrt(float64(w.measured()))/(2.5+1.5*w.Caution)
}

func (w *watch) ended(f *flight, now time.Duration, refusal error) error {
	if !f.warmup && (w.warming() || w.first <= f.serial && f.serial < w.end) {
		w.judge(f, now, refusal != nil)
	}
	allowed := (1 - w.share) * float64(w.measured())
	if w.warming() { // which is easier than what follows but for its cold caches, so its misses end a trial too
		const cold = 100 // requests
		allowed = cold + max(allowed, (1-w.share)*float64(w.sent))
	}
	if w.steady() && (w.complete() || float64(w.misses) > allowed) {
		return errDecided
	}
	return nil
}

func (w *watch) warming() bool  { return w.first == math.MaxInt }
func (w *watch) complete() bool { return !w.warming() && len(w.outcomes) == w.end-w.first }

func (w *watch) judge(f *flight, now time.Duration, refused bool) {
	o := outcome{serial: f.serial, prompt: f.Prompt, output: f.Generated, excess: math.Inf(1)}
	if refused {
		w.refused++
	} else {
		o.latencies = latencies{metrics.Milliseconds(f.First - f.due), metrics.Milliseconds(now-f.First) / float64(max(o.output-1, 1)), metrics.Milliseconds(now - f.due)}
		o.excess, _ = o.latencies.over(w.limits)
	}
	if o.excess > 1 {
		w.misses++
	}
	if refused || f.asked.TurnsLeft() == 0 {
		w.warmed++
	}
	w.outcomes = append(w.outcomes, o)
}

func (w *watch) trial() Trial {
	const fullShare = 0.95 // the rest may be too little for a waiting prompt
	t := Trial{Rate: w.rate, Requests: len(w.outcomes), Excess: math.Inf(1), Limit: throughputLimit, Whole: !w.steady() || w.complete(), sent: w.sent, luck: 1}
	t.CacheFull = w.player.cluster.TakeCounts().PeakKVUsage > fullShare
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
	ttfts := make([]float64, w.sent)
	for _, o := range w.outcomes {
		ttfts[o.serial] = o.latencies[0] / 1e3
	}
	return w.profile.Conversations && grows(ttfts, func(i int) float64 { return float64(i) / (w.rate * w.profile.Turns) })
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
	t.Excess = w.quantile(func(o outcome) float64 { return o.excess })
	for i, figure := range []*model.Optional[float64]{&t.TTFT, &t.TPOT, &t.E2EL} {
		ms := w.quantile(func(o outcome) float64 { return o.latencies[i] })
		*figure = model.Optional[float64]{Value: ms, Known: ms > 0}
	}
	_, t.Limit = t.Tightest(w.player.job.Figures.Objective)
}

// buildUp is the share of the arrivals by which the open requests grew. A batch that creeps up may also pause
// for a while, the longer the larger it is, so a share of that is added.
func (w *watch) buildUp() float64 {
	const creep = 0.06
	third, requests := len(w.open)/3, float64(len(w.outcomes))
	grown := stat.Mean(w.open[len(w.open)-third:], nil) - stat.Mean(w.open[:third], nil)
	return max(0, grown*w.profile.Turns/(requests*2/3)) + creep*w.inFlight/requests
}

// quantile is that of the SLO. It leaves out zeros, which are missing values, and is 0 if all are.
func (w *watch) quantile(value func(outcome) float64) float64 {
	values := lo.FilterMap(w.outcomes, func(o outcome, _ int) (float64, bool) { return value(o), value(o) > 0 })
	if len(values) == 0 {
		return 0
	}
	slices.Sort(values)
	return stat.Quantile(w.share, stat.Empirical, values, nil)
}

// Unsteady warns of a run that is too short for its figures to be those of its rate, kept up.
func Unsteady(s *metrics.Summary) []model.Warning {
	const leastLatencies = 5
	latency := s.E2EL.Mean() / 1e3
	if s.Duration.Seconds() < leastLatencies*latency {
		return []model.Warning{{Kind: "unsteady", Message: fmt.Sprintf(
			"a request takes %.3g s of a run of %.3g s, which is too short to settle; raise --requests or --duration", latency, s.Duration.Seconds())}}
	}
	return nil
}

// Overloaded reports whether the latency grew through a run as it does behind a queue that has no end. It counts
// the wait behind a concurrency cap. The requests are in order of schedule.
func Overloaded(requests []metrics.Request) bool {
	latencies := lo.Map(requests, func(r metrics.Request, _ int) float64 { return (r.End - r.Scheduled).Seconds() })
	return grows(latencies, func(i int) float64 { return requests[i].Scheduled.Seconds() })
}

// grows compares the medians of the first and the last quarter of some latencies, whose requests came at those times.
// A server that is offered k times its throughput adds k-1 seconds each second. The ratio keeps chance
// differences among long requests from passing for that.
func grows(latencies []float64, at func(int) float64) bool {
	const leastQuarter, perSecond, ratio = 5, 0.1, 1.5
	n := len(latencies) / 4
	if n < leastQuarter {
		return false
	}
	median := func(from int) float64 { return slices.Sorted(slices.Values(latencies[from : from+n]))[n/2] }
	last := len(latencies) - n
	early, late := median(0), median(last)
	return late > ratio*early && late-early > perSecond*(at(last+n/2)-at(n/2))
}
