package stream

import (
	"bytes"
	"math"
	"strconv"
)

// IsDigit reports whether c is an ASCII digit.
func IsDigit(c byte) bool { return c-'0' <= 9 }

// IsWord reports whether c is an ASCII letter, a digit or an underscore.
func IsWord(c byte) bool { return c|0x20-'a' < 26 || IsDigit(c) || c == '_' }

// Space drops the blanks at the start of b.
func Space(b []byte) []byte {
	for len(b) > 0 && (b[0] == ' ' || b[0] == '\t') {
		b = b[1:]
	}
	return b
}

// Cut drops prefix from b, and reports whether it was there.
func Cut(b []byte, prefix string) (rest []byte, ok bool) { return bytes.CutPrefix(b, []byte(prefix)) }

// After returns what follows the first key in b, or nil if there is none.
func After(b []byte, key string) []byte {
	_, rest, _ := bytes.Cut(b, []byte(key))
	return rest
}

// Has reports whether b holds key.
func Has(b []byte, key string) bool { return bytes.Contains(b, []byte(key)) }

// Count reads the digits at the start of b. A number too large for an int reads as
// math.MaxInt, which is over every limit.
func Count(b []byte) (n int, rest []byte, ok bool) {
	const mostDigits = 18
	i := 0
	for ; i < len(b) && IsDigit(b[i]); i++ {
		n = n*10 + int(b[i]-'0')
	}
	if i > mostDigits {
		n = math.MaxInt
	}
	return n, b[i:], i > 0
}

// CountAfter reads the digits that follow the first key in b.
func CountAfter(b []byte, key string) (n int, ok bool) {
	n, _, ok = Count(After(b, key))
	return n, ok
}

// Whole turns a number that is a count, such as 512.0, into an int.
func Whole(x float64) (n int, ok bool) {
	if x >= math.MaxInt {
		return math.MaxInt, true
	}
	return int(x), x >= 0 && x == math.Trunc(x)
}

// Float reads the decimal number at the start of b, or "nan" or "inf" in any case.
func Float(b []byte) (x float64, rest []byte, ok bool) {
	// Up to 15 digits and their power of ten are exact, so one division rounds correctly.
	whole, rest, ok := Count(b)
	decimals, _ := Cut(rest, ".")
	fraction, rest, _ := Count(decimals)
	if ok && len(b)-len(rest) <= 15 && (len(rest) == 0 || rest[0]|0x20 != 'e') {
		scale := math.Pow10(len(decimals) - len(rest))
		return (float64(whole)*scale + float64(fraction)) / scale, rest, true
	}
	n := 0
	for n < len(b) && (IsDigit(b[n]) || b[n] == '.' || b[n] == '-' || b[n] == '+' || b[n]|0x20 == 'e') {
		n++
	}
	for _, word := range [...]string{"infinity", "inf", "nan"} {
		if n <= 1 && len(b) >= n+len(word) && bytes.EqualFold(b[n:n+len(word)], []byte(word)) {
			n += len(word)
		}
	}
	x, err := strconv.ParseFloat(string(b[:n]), 64)
	return x, b[n:], err == nil || math.IsInf(x, 0)
}

// Duration reads a number and its unit, and returns seconds. The unit is required:
// it is what shows that the number was not cut short.
func Duration(b []byte) (seconds float64, ok bool) {
	x, rest, ok := Float(b)
	for _, unit := range units {
		// A number that was cut short may run into a word such as "started".
		after, found := Cut(Space(rest), unit.name)
		if ok && found && (unit.name != "s" || len(after) == 0 || !IsWord(after[0])) {
			return x / unit.perSecond, true
		}
	}
	return 0, false
}

var units = []struct {
	name      string
	perSecond float64
}{
	{"ms", 1e3}, {"millisec", 1e3}, {"sec", 1}, {"s", 1}, {"us", 1e6}, {"µs", 1e6}, {"μs", 1e6}, {"ns", 1e9},
}
