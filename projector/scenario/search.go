package scenario

// The search for the highest rate that meets an SLO.

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/samber/lo"

	"stepcheck/model/human"
)

// A Search tries rates on one server, and remembers its trials.
type Search struct {
	server Server
	job    Job
	trials []Trial // by rate
	sent   int
	shares *Shares

	// highest is the server's throughput, once known, if the trials have the workload's own length. Beyond
	// it the queue grows without end, even if such a trial, or an SLO that ignores the queue, does not show it.
	highest float64
}

// NewSearch takes a job from [Prepare]. The effort counts only if that has one.
func NewSearch(server Server, job Job, e Effort) *Search {
	if job.Effort != (Effort{}) {
		job.Effort = e.on(job.Profile)
	}
	return &Search{server: server, job: job}
}

// Trials returns those so far, by rate.
func (s *Search) Trials() []Trial { return s.trials }

// Sent is the number of requests that have been simulated.
func (s *Search) Sent() int { return s.sent }

// Chance says how uneven the work that arrives is: about 1 for Poisson arrivals of equal requests, and 0 if nothing is drawn.
func (s *Search) Chance() float64 { return s.job.chance() }

// Luck is the factor by which the load of the trials has been above their rate, by chance. They all draw the same requests.
func (s *Search) Luck() float64 {
	met, _ := s.bracket(math.Inf(1))
	if met == nil {
		return 1
	}
	return met.luck
}

// Try serves the job at a rate.
func (s *Search) Try(ctx context.Context, rate float64) (Trial, error) {
	i, tried := slices.BinarySearchFunc(s.trials, rate, func(t Trial, rate float64) int { return cmp.Compare(t.Rate, rate) })
	if tried {
		return s.trials[i], nil
	}
	t, err := try(ctx, s.server, s.job, rate)
	if err == nil {
		s.trials, s.sent = slices.Insert(s.trials, i, t), s.sent+t.sent
	}
	return t, err
}

// Found is the trial at the highest rate that meets the SLO or, if none does, at the lowest that was
// tried. Its Limit is what gives way above that rate, and its Rate is that of the load which chance brought it.
type Found struct {
	Trial
	Estimate float64 // of where the SLO is just met, between this trial and the next; 0 if it never is
	atCliff  bool    // the attainment falls steeply above it, as where a queue or a batch runs away
}

// lowestShare of its guess is as far down as a search looks.
const lowestShare = 100

// Find returns the highest rate. Close to a server's throughput a trial is at the mercy of a few long
// queues, so there a full search goes on with longer trials, if those are cheap.
func (s *Search) Find(ctx context.Context, guess, off, within float64) (Found, error) {
	const longer, cheapOutput = 4, 2000
	found, err := s.find(ctx, guess, off, within)
	cheap := found.sent < 3*Full.Requests && s.job.Profile.Output < cheapOutput
	if err != nil || s.job.Effort != Full || !found.Met || !found.atCliff || !cheap {
		return found, err
	}
	s.job.Effort.Requests, s.trials = longer*Full.Requests, nil
	return s.find(ctx, found.Rate, 0.015, 0.01)
}

// find strides out from a guess, which may be off by about that share, twice as far each time. It then
// narrows down until the answer is known within a share of it, or to the next rate of the grid.
func (s *Search) find(ctx context.Context, guess, off, within float64) (Found, error) {
	highest, err := s.ceiling(ctx)
	if err != nil {
		return Found{}, err
	}
	guess = min(guess/s.Luck(), highest)
	lowest := OnGrid(guess/lowestShare, 0)
	for stride := 1 + off; err == nil; {
		met, missed := s.bracket(highest)
		var rate float64
		switch {
		case met == nil && missed == nil:
			rate = OnGrid(guess, 0)
		case missed == nil && met.Rate < highest:
			rate, stride = min(max(OnGrid(max(met.Rate*stride, guess), 0), OnGrid(met.Rate, 1)), highest), stride*stride
		case met == nil && missed.Rate > lowest:
			rate, stride = max(OnGrid(min(missed.Rate/stride, guess), 0), lowest), stride*stride
		case met != nil && missed != nil && missed.Rate > max(met.Rate*(1+within), OnGrid(met.Rate, 1)):
			rate = max(OnGrid(between(met, missed, 0.25), 0), OnGrid(met.Rate, 1))
		default:
			return s.conclude(met, missed), nil
		}
		_, err = s.Try(ctx, rate)
	}
	return Found{}, err
}

func (s *Search) ceiling(ctx context.Context) (_ float64, err error) {
	if s.job.Effort != (Effort{}) {
		return math.Inf(1), nil
	}
	if s.highest == 0 {
		s.highest, _, err = throughput(ctx, s.server, s.job)
	}
	return cmp.Or(s.highest, math.Inf(1)), err
}

// bracket returns the trial at the lowest rate that misses the SLO, and the one before it. Either may be nil.
func (s *Search) bracket(highest float64) (met, missed *Trial) {
	for i := range s.trials {
		t := &s.trials[i]
		if t.Rate > highest {
			break
		}
		if !t.Met {
			return met, t
		}
		met = t
	}
	return met, nil
}

// between guesses where the SLO is just met, at least a share of the way from either trial. Latencies
// follow a power of the rate until the queue takes over.
func between(met, missed *Trial, least float64) float64 {
	share := 0.5
	below, above := -math.Log(met.Excess), math.Log(missed.Excess)
	if !missed.Overloaded && below >= 0 && above > 0 && below+above < 1 {
		share = min(max(below/(below+above), least), 1-least)
	}
	return met.Rate * math.Pow(missed.Rate/met.Rate, share)
}

func (s *Search) conclude(met, missed *Trial) (f Found) {
	switch {
	case met == nil:
		return Found{Trial: *missed}
	case missed == nil:
		f = Found{Trial: *met, Estimate: met.Rate}
		f.Limit = throughputLimit
	default:
		f = Found{Trial: *met, Estimate: between(met, missed, 0)}
		spare := met.Attainment > (100+s.job.Figures.Attainment)/2
		f.atCliff = s.Chance() > 0 && (missed.Overloaded || met.queues || spare)
		f.Limit, f.CacheFull = missed.Limit, met.CacheFull || missed.CacheFull
		if missed.Overloaded && met.Excess < 0.5 { // the SLO had room to spare, up to a queue with no end
			f.Limit = throughputLimit
		}
	}
	if s.job.Effort != (Effort{}) {
		f.Rate, f.Estimate = OnGrid(f.Rate*f.luck*(1-s.reserve(f.Trial)), 0), f.Estimate*f.luck
		f.OutputRate, f.TokenRate = f.Rate*s.job.Profile.Turns*s.job.Profile.Output, f.Rate*s.job.Profile.Turns*s.job.Profile.Tokens()
	}
	if f.CacheFull {
		f.Limit += ", KV cache full"
	}
	return f
}

// reserve is the share of a trial's rate that is held back. Where the attainment is well above what is asked, it falls
// steeply just beyond, and the trial's few misses say little about how close that is. What counts then is the luck that
// mean lengths do not tell, a batch that may still have been building up, and the luck of the run that relies on the rate.
func (s *Search) reserve(met Trial) float64 {
	const otherRun = 0.01
	if s.Chance() == 0 {
		return 0
	}
	asked, chance := s.job.Figures.Attainment, s.Chance()
	if s.job.Workload.Trace != "" { // whose lengths come round again
		chance = min(chance, 1)
	}
	steep := min((met.Attainment-asked+0.1)/(0.4*(100-asked)+0.1), 1)
	return s.job.Effort.Caution * steep * (otherRun + chance/math.Sqrt(float64(met.Requests)) + met.buildUp)
}

// OnGrid returns the rate of a search that is so many places above the highest one within a rate. They are
// round numbers about 1% apart, and since they are fixed, the answer does not depend on where a search starts.
func OnGrid(rate float64, places int) float64 {
	unit := math.Pow(10, math.Floor(math.Log10(rate)+1e-9)-2)
	digits := int(rate/unit + 1e-6) // from 100 to 999
	step := 5
	if digits < 400 {
		step = digits/200 + 1
	}
	return RoundDown((float64((digits/step+places)*step) + 0.01) * unit)
}

// Shares are the two ends of a range, as factors on a rate.
type Shares [2]float64

// Of returns the range of a rate, or nil if there are no shares.
func (s *Shares) Of(rate float64) *[2]float64 {
	if s == nil {
		return nil
	}
	return &[2]float64{RoundDown(rate * s[0]), RoundDown(rate * s[1])}
}

// Range returns the range of the highest rate, which is near the guess, or nil if the server has no margin: the highest rates with every
// step slower, and faster, by that margin, and TTFT by its own. The lower end is 0 if the SLO is then never met.
//
// A slower server is the same one on a slower clock, so both ends are searches of this one under
// other limits. They start from its trials. Only the ratios of the three count, so they may be quick ones.
func (s *Search) Range(ctx context.Context, guess float64) (*Shares, error) {
	const off, within = 0.12, 0.13
	margin := s.server.Margin
	if margin.Time == 0 || s.shares != nil {
		return s.shares, nil
	}
	found, err := s.Find(ctx, guess, off, within)
	if err != nil {
		return nil, err
	}
	share := func(steps, ttft float64) float64 {
		other := s.underLimits(1/steps, 1/ttft)
		if s.server.GuessesHits && steps > 1 {
			other.server.Limits.PrefixCaching, other.trials, other.highest = false, nil, 0
		}
		end, failed := other.Find(ctx, found.Rate, off, within)
		err, s.sent = cmp.Or(err, failed), s.sent+other.sent
		return end.Estimate / steps / cmp.Or(found.Estimate, found.Rate)
	}
	ttft := max(margin.TTFT, margin.Time)
	s.shares = &Shares{min(share(margin.Time, ttft), 1/margin.Time), max(share(1/margin.Time, 1/ttft), margin.Time)}
	return s.shares, err
}

// underLimits returns a search with the SLO's limits times a factor, and TTFT's times another. It has
// the trials of this one that still tell something.
func (s *Search) underLimits(factor, ttftFactor float64) *Search {
	other := &Search{server: s.server, job: s.job, highest: s.highest}
	scale := func(limit time.Duration, by float64) time.Duration { return time.Duration(float64(limit) * by) }
	was, slo := s.job.Figures.Objective, &other.job.Figures.Objective
	slo.TTFT, slo.TPOT, slo.E2EL = scale(was.TTFT, ttftFactor), scale(was.TPOT, factor), scale(was.E2EL, factor)
	for _, t := range s.trials {
		now, _ := t.Tightest(*slo)
		before, _ := t.Tightest(was)
		t.Excess *= now / before
		t.Met = t.Excess <= 1 && !t.Overloaded
		if t.Whole || !t.Met {
			other.trials = append(other.trials, t)
		}
	}
	return other
}

// Bounds confine a search. Rates are in requests a second.
type Bounds struct {
	Lowest, Start, Highest float64
	Tolerance              float64 // the search ends when Missed is within this share of Met
}

// A Bracket holds the answer between two rates that were tried.
type Bracket struct {
	Met    float64 // the highest that met the objective; 0 if even Lowest did not
	Missed float64 // the lowest that did not; 0 if even Highest did
}

// Highest doubles or halves the rate until the answer changes, and then bisects. It takes
// it that a rate which misses the objective is not followed by one that meets it.
//
// The rates depend only on the bounds and on the answers so far, so a caller can resume a
// search by answering from what it has stored. After an error, the bracket is the one
// reached by then.
func Highest(bounds Bounds, meets func(rate float64) (bool, error)) (Bracket, error) {
	if !(0 < bounds.Lowest && bounds.Lowest <= bounds.Highest && bounds.Highest < math.Inf(1) && bounds.Tolerance > 0) {
		return Bracket{}, fmt.Errorf("cannot search from %g to %g requests a second with a tolerance of %g: "+
			"all three must be positive, and the lowest rate must come first", bounds.Lowest, bounds.Highest, bounds.Tolerance)
	}
	var b Bracket
	for rate := bounds.Start; ; {
		rate = lo.Clamp(human.Round(rate, 3), bounds.Lowest, bounds.Highest) // people read these rates, and type them again
		if rate <= b.Met || b.Missed > 0 && (rate >= b.Missed || b.Missed <= b.Met*(1+bounds.Tolerance)) {
			return b, nil
		}
		met, err := meets(rate)
		switch {
		case err != nil:
			return b, err
		case met:
			b.Met, rate = rate, 2*rate
		default:
			b.Missed, rate = rate, rate/2
		}
		rate = cmp.Or(math.Sqrt(b.Met*b.Missed), rate)
	}
}

// RoundDown cuts a positive rate to the three digits that a search's rates have.
func RoundDown(rate float64) float64 {
	text := strconv.FormatFloat(rate, 'e', 12, 64) // D.DDDDDDDDDDDDeXX
	cut, _ := strconv.ParseFloat(text[:4]+text[14:], 64)
	return cut
}
