package load

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"strings"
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
func ParseLength(text string) (Length, error) {
	var l Length
	var ok bool
	switch kind, args, named := strings.Cut(strings.ToLower(strings.ReplaceAll(text, " ", "")), ":"); {
	case !named:
		l, ok = parseRange(kind)
	case kind == "uniform":
		l, ok = parseRange(args)
	case kind == "exp":
		l, ok = parseExponential(args)
	case kind == "capped-exp" && strings.Contains(args, ","):
		l, ok = parseExponential(args)
		l.redraw = true
	}
	if !ok || l.low < 1 || l.high < l.low || l.high > maxLength {
		return Length{}, fmt.Errorf("%q is not a length; write 512, 100-900, exp:200 or capped-exp:200,1000, with counts from 1 to %d", text, maxLength)
	}
	return l, nil
}

func parseRange(text string) (Length, bool) {
	first, second, isRange := strings.Cut(text, "-")
	if !isRange {
		second = first
	}
	low, lowErr := strconv.Atoi(first)
	high, highErr := strconv.Atoi(second)
	return Length{low: low, high: high}, lowErr == nil && highErr == nil
}

func parseExponential(text string) (Length, bool) {
	first, second, limited := strings.Cut(text, ",")
	if !limited {
		second = strconv.Itoa(maxLength)
	}
	mean, meanErr := strconv.ParseFloat(first, 64)
	high, highErr := strconv.Atoi(second)
	return Length{low: 1, high: high, mean: mean}, meanErr == nil && highErr == nil && mean >= 1 && mean <= maxLength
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
