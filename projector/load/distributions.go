package load

// What a workload draws: lengths, turns, pauses and the times of arrivals.

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	"gonum.org/v1/gonum/stat/distuv"
)

// maxLength bounds every length, far above any model's, so that a slip of the
// keyboard cannot ask for gigabytes.
const maxLength = 1 << 24

// A Length is a distribution of token counts, none below 1. As text it is one of
//
//	N                    always N
//	MIN-MAX              uniform, both ends included
//	exp:MEAN[,MAX]       exponential; a draw over MAX becomes MAX
//	capped-exp:MEAN,MAX  exponential; a draw over MAX is made again
type Length struct {
	low, high int
	mean      float64 // of the exponential, before any limit
	redraw    bool
}

// Fixed returns the length that is always n.
func Fixed(n int) Length { return Length{low: n, high: n} }

// ParseLength reads a length's text.
func ParseLength(text string) (l Length, _ error) {
	kind, first, second := cutDistribution(text)
	l.high, _ = strconv.Atoi(cmp.Or(second, strconv.Itoa(maxLength))) // what is no number is out of range
	mean, _ := strconv.ParseFloat(first, 64)
	switch {
	case kind == uniform && second != "":
		l.low, _ = strconv.Atoi(first)
	case (kind == "exp" || kind == "capped-exp" && second != "") && mean >= 1 && mean <= maxLength:
		l.low, l.mean, l.redraw = 1, mean, kind != "exp"
	}
	if l.low < 1 || l.high < l.low || l.high > maxLength {
		return Length{}, fmt.Errorf("%q is not a length; write 512, 100-900, exp:200 or capped-exp:200,1000, with counts from 1 to %d", text, maxLength)
	}
	return l, nil
}

// cutDistribution returns the kind of a distribution, and its two ends, or else its mean and any limit.
func cutDistribution(text string) (kind, first, second string) {
	text = strings.ToLower(strings.ReplaceAll(text, " ", ""))
	kind, args, named := strings.Cut(text, ":")
	if named && kind != uniform {
		first, second, _ = strings.Cut(args, ",")
		return kind, first, second
	}
	first, second, isRange := strings.Cut(strings.TrimPrefix(text, uniform+":"), "-")
	if !isRange {
		second = first
	}
	return uniform, first, second
}

// UnmarshalText is [ParseLength] for flags and plans.
func (l *Length) UnmarshalText(text []byte) (err error) {
	*l, err = ParseLength(string(text))
	return err
}

// MarshalText writes what UnmarshalText reads.
func (l Length) MarshalText() ([]byte, error) { return []byte(l.String()), nil }

// IsZero reports whether no length was given.
func (l Length) IsZero() bool { return l == Length{} }

func (l Length) String() string {
	switch {
	case l.IsZero():
		return ""
	case l.redraw:
		return fmt.Sprintf("capped-exp:%g,%d", l.mean, l.high)
	case l.mean > 0 && l.high == maxLength:
		return fmt.Sprintf("exp:%g", l.mean)
	case l.mean > 0:
		return fmt.Sprintf("exp:%g,%d", l.mean, l.high)
	case l.low < l.high:
		return fmt.Sprintf("%d-%d", l.low, l.high)
	}
	return strconv.Itoa(l.low)
}

// average ignores the limit of an exponential.
func (l Length) average() float64 { return cmp.Or(l.mean, float64(l.low+l.high)/2) }

func (l Length) draw(rng *rand.Rand) int {
	if l.mean == 0 {
		return l.low + rng.IntN(l.high-l.low+1)
	}
	// Inverting only the part of the distribution below the cap equals drawing again.
	below := 1.0
	if l.redraw {
		below = -math.Expm1(-(float64(l.high) + 0.5) / l.mean)
	}
	n := math.Round(-l.mean * math.Log1p(-below*rng.Float64()))
	return int(min(max(n, 1), float64(l.high)))
}

const maxTurns = 10_000

// Turns is a distribution of the turns in a conversation, in the forms of a [Length].
type Turns struct{ Length }

// UnmarshalText reads a flag or a plan's value.
func (t *Turns) UnmarshalText(text []byte) error {
	if t.Length.UnmarshalText(text) != nil || t.average() > maxTurns {
		return fmt.Errorf("%q is not a number of turns; write 3, 2-6 or exp:4, with counts from 1 to %d", text, maxTurns)
	}
	return nil
}

// Think is a distribution of pauses. As text it is one of
//
//	D               always D, such as 5s
//	MIN-MAX         uniform
//	exp:MEAN[,MAX]  exponential; a draw over MAX becomes MAX
type Think struct {
	low, high, mean time.Duration
	text            string
}

// UnmarshalText reads a flag or a plan's value.
func (t *Think) UnmarshalText(text []byte) error {
	kind, first, second := cutDistribution(string(text))
	low, firstErr := time.ParseDuration(first)
	high, secondErr := time.ParseDuration(cmp.Or(second, farthest.String()))
	*t = Think{low: low, high: high, text: strings.ToLower(strings.ReplaceAll(string(text), " ", ""))}
	if kind == "exp" {
		t.low, t.mean = 0, low
	}
	known := kind == "exp" || kind == uniform && second != ""
	if !known || firstErr != nil || secondErr != nil || low < 0 || high < t.low || high > farthest {
		return fmt.Errorf("%q is not a think time; write 5s, 2s-10s or exp:5s, each time with its unit", text)
	}
	return nil
}

// MarshalText writes what UnmarshalText reads.
func (t Think) MarshalText() ([]byte, error) { return []byte(t.text), nil }

func (t Think) String() string { return t.text }

// IsZero reports whether no think time was given.
func (t Think) IsZero() bool { return t.text == "" }

func (t Think) average() time.Duration { return cmp.Or(min(t.mean, t.high), t.low/2+t.high/2) }

func (t Think) draw(rng *rand.Rand) time.Duration {
	if strings.HasPrefix(t.text, "exp:") {
		return min(seconds(t.mean.Seconds()*rng.ExpFloat64()), t.high)
	}
	return t.low + time.Duration(rng.Int64N(int64(t.high-t.low)+1))
}

// farthest bounds a schedule, so that a tiny rate cannot overflow a Duration.
const farthest = 10 * 365 * 24 * time.Hour

// A pacer gives the times of arrivals at a rate that may move from one value to another, and then stays there.
// It draws them for a rate of 1 and then stretches time, so every rate and ramp sees the same pattern for one seed.
type pacer struct {
	gap func() float64 // with a mean of 1
	sum float64

	from, to    float64 // requests a second
	exponential bool
	span        float64 // of the ramp, in seconds
	requests    float64 // expected within the span
}

// newPacer lets a ramp span the run's duration or, without one, the time that its requests take.
func newPacer(o Options, arrival string, rng *rand.Rand) *pacer {
	p := &pacer{gap: rng.ExpFloat64, from: o.Rate, to: cmp.Or(o.RampTo, o.Rate), exponential: o.Ramp == "exponential"}
	switch arrival {
	case uniform:
		p.gap = func() float64 { return 1 }
	case gamma:
		p.gap = distuv.Gamma{Alpha: o.Burstiness, Beta: o.Burstiness, Src: rng}.Rand
	}
	if p.to == p.from {
		return p
	}
	meanRate := (p.from + p.to) / 2
	if p.exponential {
		meanRate = (p.to - p.from) / math.Log(p.to/p.from)
	}
	p.span = cmp.Or(o.Duration.Seconds(), float64(o.Requests)/max(o.Turns.average(), 1)/meanRate)
	p.requests = meanRate * p.span
	return p
}

// next returns the time of the next arrival, from 0. It inverts the rate's integral.
func (p *pacer) next() time.Duration {
	n := p.sum
	p.sum += p.gap()
	switch {
	case n >= p.requests:
		return seconds(p.span + (n-p.requests)/p.to)
	case p.exponential:
		growth := math.Log(p.to/p.from) / p.span
		return seconds(math.Log1p(n*growth/p.from) / growth)
	}
	slope := (p.to - p.from) / p.span
	return seconds(2 * n / (p.from + math.Sqrt(max(0, p.from*p.from+2*slope*n))))
}

func seconds(s float64) time.Duration {
	return time.Duration(math.Round(min(s, farthest.Seconds()) * float64(time.Second)))
}
