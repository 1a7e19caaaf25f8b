package stream

import (
	"cmp"
	"math"
	"time"
)

// A Stamp is when a record was logged. The zero Stamp is unknown.
type Stamp struct {
	Seconds float64 // since 1970; a time without a zone is taken as UTC, and one without a year as in FirstYear
	Fine    bool    // it has fractions of a second

	yearless, leapDay bool
}

// FirstYear is that of a log whose timestamps have none, as vLLM's do not.
const FirstYear = 2001

// A calendar keeps such timestamps going on, into a new year and past a 29 February.
type calendar struct{ last, shift, leap float64 }

func (c *calendar) place(s Stamp) Stamp {
	const day, year, march = 24 * 60 * 60, 365 * 24 * 60 * 60, 983404800 // of FirstYear, which has no leap day
	if !s.yearless {
		return s
	}
	// Only a jump of ten months is one into a new year, or back for a late line.
	if years := math.Round(0.6 * (cmp.Or(c.last, s.Seconds) - s.Seconds) / year); years != 0 {
		c.shift, c.leap = c.shift+years*year+c.leap, 0
	}
	c.last = s.Seconds
	if s.leapDay {
		c.leap = day
	} else if s.Seconds >= march {
		s.Seconds += c.leap
	}
	return Stamp{Seconds: s.Seconds + c.shift, Fine: s.Fine}
}

// Known reports whether the record had a timestamp.
func (s Stamp) Known() bool { return s.Seconds != 0 }

// ParseStamp reads the timestamp that a text starts with, if there is one.
func ParseStamp(b []byte) Stamp {
	stamp, _, _ := cutStamp(b)
	return stamp
}

// cutStamp reads "[YYYY-]MM-DD(T| )HH:MM:SS[(.|,)FRACTION][Z|±HH:MM]".
func cutStamp(b []byte) (stamp Stamp, rest []byte, ok bool) {
	year, rest := FirstYear, b
	if fits(rest, "0000-") {
		year, rest = 100*twoDigits(rest)+twoDigits(rest[2:]), rest[5:]
	}
	if !fits(rest, "00-00?00:00:00") {
		return Stamp{}, b, false
	}
	at := time.Date(year, time.Month(twoDigits(rest)), twoDigits(rest[3:]),
		twoDigits(rest[6:]), twoDigits(rest[9:]), twoDigits(rest[12:]), 0, time.UTC)
	stamp.yearless, stamp.leapDay = len(rest) == len(b), string(rest[:5]) == "02-29"
	fraction, rest := 0.0, rest[14:]
	if fits(rest, ".0") || fits(rest, ",0") {
		n, after, _ := Count(rest[1:])
		fraction, stamp.Fine, rest = min(float64(n)/math.Pow10(len(rest)-1-len(after)), 1), true, after
	}
	stamp.Seconds = float64(at.Unix()) + fraction
	switch {
	case fits(rest, "Z"):
		rest = rest[1:]
	case fits(rest, "+00:00"), fits(rest, "-00:00"):
		offset := float64(3600*twoDigits(rest[1:]) + 60*twoDigits(rest[4:]))
		if rest[0] == '+' {
			offset = -offset
		}
		stamp.Seconds, rest = stamp.Seconds+offset, rest[6:]
	}
	return stamp, rest, true
}

// fits reports whether b starts with shape, in which 0 stands for any digit and ? for any byte.
func fits(b []byte, shape string) bool {
	if len(b) < len(shape) {
		return false
	}
	for i := range len(shape) {
		if b[i] != shape[i] && shape[i] != '?' && (shape[i] != '0' || !IsDigit(b[i])) {
			return false
		}
	}
	return true
}

func twoDigits(b []byte) int { return int(b[0]-'0')*10 + int(b[1]-'0') }
