package stream

// This file reads numbers and JSON out of bytes without allocating.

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
	for len(b) >= 4 && string(b[:4]) == "    " { // indents
		b = b[4:]
	}
	i := 0
	for i < len(b) && (b[i] == ' ' || b[i] == '\t') {
		i++
	}
	return b[i:]
}

// Cut drops prefix from b, and reports whether it was there.
func Cut(b []byte, prefix string) (rest []byte, ok bool) {
	if len(b) >= len(prefix) && string(b[:len(prefix)]) == prefix {
		return b[len(prefix):], true
	}
	return b, false
}

// After returns what follows the first key in b.
func After(b []byte, key string) (rest []byte, ok bool) {
	_, rest, ok = bytes.Cut(b, []byte(key))
	return rest, ok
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
	rest, _ := After(b, key)
	n, _, ok = Count(rest)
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
	const exactDigits = 15
	mantissa, digits, decimals, i := 0.0, 0, -1, 0
	for ; i < len(b) && (IsDigit(b[i]) || b[i] == '.' && decimals < 0); i++ {
		if decimals >= 0 || b[i] == '.' {
			decimals++
		}
		if b[i] != '.' {
			mantissa = mantissa*10 + float64(b[i]-'0')
			digits++
		}
	}
	if digits == 0 || digits > exactDigits || i < len(b) && b[i]|0x20 == 'e' {
		return anyFloat(b)
	}
	return mantissa / math.Pow10(max(decimals, 0)), b[i:], true
}

func anyFloat(b []byte) (x float64, rest []byte, ok bool) {
	n := 0
	for n < len(b) && (IsDigit(b[n]) || bytes.IndexByte([]byte("+-.eE"), b[n]) >= 0) {
		n++
	}
	for _, word := range []string{"infinity", "inf", "nan"} {
		if n <= 1 && len(b) >= n+len(word) && bytes.EqualFold(b[n:n+len(word)], []byte(word)) {
			n += len(word)
		}
	}
	x, err := strconv.ParseFloat(string(b[:n]), 64)
	return x, b[n:], err == nil || math.IsInf(x, 0)
}

// Duration reads a number and its unit, and returns seconds. The unit is required:
// it is what shows that the number was not cut short.
func Duration(b []byte) (seconds float64, rest []byte, ok bool) {
	x, rest, ok := Float(b)
	if !ok {
		return 0, b, false
	}
	rest = Space(rest)
	for _, unit := range units {
		// A number that was cut short may run into a word such as "started".
		after, found := Cut(rest, unit.name)
		if found && (unit.name != "s" || len(after) == 0 || !IsWord(after[0])) {
			return x / unit.perSecond, after, true
		}
	}
	return 0, b, false
}

// A name comes before any that it starts with.
var units = []struct {
	name      string
	perSecond float64
}{
	{"msec", 1e3}, {"ms", 1e3}, {"milliseconds", 1e3}, {"seconds", 1}, {"secs", 1}, {"sec", 1}, {"s", 1},
	{"us", 1e6}, {"µs", 1e6}, {"μs", 1e6}, {"ns", 1e9},
}
