// Package human writes numbers and prose for people to read. NaN is written as Missing.
package human

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// Missing stands in a table for a value that is not known.
const Missing = "-"

// Width is the most characters in a line of text.
const Width = 100

// Count returns "7,828".
func Count(n int) string { return grouped(strconv.Itoa(n)) }

// Plural returns "1 step" or "7,828 steps".
func Plural(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return Count(n) + " " + noun
}

func grouped(digits string) string {
	for i := len(digits) - 3; i > 0 && digits[i-1] != '-'; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return digits
}

// Number returns three significant digits, or all of a larger number's whole ones:
// "0.0123", "12.3", "12,345".
func Number(v float64) string {
	size := math.Abs(v)
	switch {
	case math.IsNaN(v):
		return Missing
	case v == 0:
		return "0"
	case size >= 1e15 || size < 1e-6:
		return strconv.FormatFloat(v, 'g', 3, 64)
	case size >= 99.95:
		return grouped(strconv.FormatFloat(v, 'f', 0, 64))
	default:
		return strconv.FormatFloat(v, 'f', 2-int(math.Floor(math.Log10(size*1.0005))), 64)
	}
}

// Round returns v with so many significant digits, so that a file reads and diffs well.
func Round(v float64, digits int) float64 {
	short, _ := strconv.ParseFloat(strconv.FormatFloat(v, 'g', digits, 64), 64)
	return short
}

// Seconds returns "85.0 us", "12.3 ms" or "293 s".
func Seconds(s float64) string {
	size := math.Abs(s)
	switch {
	case math.IsNaN(s):
		return Missing
	case s == 0 || size >= 0.9995:
		return Number(s) + " s"
	case size >= 0.9995e-3:
		return Number(s*1e3) + " ms"
	}
	return Number(s*1e6) + " us"
}

// Millis returns "12.3 ms" or "1.20 s" for a time in milliseconds.
func Millis(ms float64) string { return Seconds(ms / 1e3) }

// Whole returns "7,828" for a count, and is Number for a value that is not whole.
func Whole(v float64) string {
	if v == math.Trunc(v) && math.Abs(v) < 1e15 {
		return Count(int(v))
	}
	return Number(v)
}

// Bytes returns "512 MiB" or "79.6 GiB".
func Bytes(n int64) string {
	if n < 1<<30 {
		return Number(float64(n)/(1<<20)) + " MiB"
	}
	return Number(float64(n)/(1<<30)) + " GiB"
}

// Percent returns "7.1%" for 7.1.
func Percent(pct float64) string {
	switch {
	case math.IsNaN(pct):
		return Missing
	case math.Abs(pct) >= 999.95:
		return Number(pct) + "%"
	case math.Abs(pct) < 0.05:
		return "0.0%"
	}
	return fmt.Sprintf("%.1f%%", pct)
}

// Signed returns "+7.1%" for 7.1.
func Signed(pct float64) string {
	if pct >= 0.05 {
		return "+" + Percent(pct)
	}
	return Percent(pct)
}

// Ratio returns "0.924".
func Ratio(v float64) string {
	if v >= 0.01 && v < 10 {
		return strconv.FormatFloat(v, 'f', 3, 64)
	}
	return Number(v)
}

// Wrap breaks text at spaces into lines of at most Width characters, each ended by a
// newline. The first begins with lead, and the others with as many spaces.
func Wrap(lead, text string) string {
	lines, indent := []string{lead}, utf8.RuneCountInString(lead)
	for i, word := range strings.Fields(text) {
		switch last := &lines[len(lines)-1]; {
		case i == 0:
			*last += word
		case utf8.RuneCountInString(*last+word) < Width:
			*last += " " + word
		default:
			lines = append(lines, strings.Repeat(" ", indent)+word)
		}
	}
	return strings.Join(lines, "\n") + "\n"
}

// Causes returns "cut short (2), no time (1)".
func Causes(counts map[string]int) string {
	var causes []string
	for _, cause := range slices.Sorted(maps.Keys(counts)) {
		causes = append(causes, fmt.Sprintf("%s (%s)", cause, Count(counts[cause])))
	}
	return strings.Join(causes, ", ")
}
