package load

import (
	"math"
	"math/rand/v2"
	"time"

	"gonum.org/v1/gonum/stat/distuv"
)

// farthest bounds a schedule, so that a tiny rate cannot overflow a Duration.
const farthest = 10 * 365 * 24 * time.Hour

// A pacer gives the times of arrivals at a rate. It draws them for a rate of 1 and
// then stretches time, so every rate and ramp sees the same pattern for one seed.
type pacer struct {
	gap  func() float64 // with a mean of 1
	ramp ramp
	sum  float64
}

func newPacer(o Options, arrival string, rng *rand.Rand) *pacer {
	p := &pacer{gap: rng.ExpFloat64, ramp: newRamp(o)}
	switch arrival {
	case uniform:
		p.gap = func() float64 { return 1 }
	case gamma:
		p.gap = distuv.Gamma{Alpha: o.Burstiness, Beta: o.Burstiness, Src: rng}.Rand
	}
	return p
}

// next returns the time of the next arrival; the first is at 0.
func (p *pacer) next() time.Duration {
	at := p.ramp.timeOf(p.sum)
	p.sum += p.gap()
	return seconds(at)
}

func seconds(s float64) time.Duration {
	return time.Duration(math.Round(min(s, farthest.Seconds()) * float64(time.Second)))
}

// A ramp is a rate that moves from one value to another, and then stays there.
type ramp struct {
	from, to    float64 // requests a second
	exponential bool
	span        float64 // seconds
	requests    float64 // expected within the span
}

// newRamp spans the run's duration or, without one, the time that its requests take.
func newRamp(o Options) ramp {
	if o.RampTo == 0 || o.RampTo == o.Rate {
		return ramp{to: o.Rate}
	}
	r := ramp{from: o.Rate, to: o.RampTo, exponential: o.Ramp == "exponential"}
	meanRate := (r.from + r.to) / 2
	if r.exponential {
		meanRate = (r.to - r.from) / math.Log(r.to/r.from)
	}
	r.span = o.Duration.Seconds()
	if r.span == 0 {
		r.span = float64(o.Requests) / max(o.Turns.average(), 1) / meanRate
	}
	r.requests = meanRate * r.span
	return r
}

// timeOf returns the time by which n requests are expected: the inverse of the rate's integral.
func (r ramp) timeOf(n float64) float64 {
	switch {
	case n >= r.requests:
		return r.span + (n-r.requests)/r.to
	case r.exponential:
		growth := math.Log(r.to/r.from) / r.span
		return math.Log1p(n*growth/r.from) / growth
	}
	slope := (r.to - r.from) / r.span
	return 2 * n / (r.from + math.Sqrt(max(0, r.from*r.from+2*slope*n)))
}
