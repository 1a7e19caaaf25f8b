package record

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"stepcheck/model/document"
)

// Objectives are the limits that a good request keeps. Zero means no limit.
// As text they are "ttft=500ms,tpot=50ms,e2el=10s"; a bare number is in milliseconds.
type Objectives struct {
	TTFT, TPOT, E2EL time.Duration
}

func objectiveNames() []string { return []string{"ttft", "tpot", "e2el"} }

func (o *Objectives) limits() []*time.Duration { return []*time.Duration{&o.TTFT, &o.TPOT, &o.E2EL} }

// IsZero reports whether there is no limit at all.
func (o Objectives) IsZero() bool { return o == Objectives{} }

func (o Objectives) String() string {
	var parts []string
	for i, limit := range o.limits() {
		if *limit > 0 {
			parts = append(parts, objectiveNames()[i]+"="+limit.String())
		}
	}
	return strings.Join(parts, ",")
}

// MarshalText writes what UnmarshalText reads.
func (o Objectives) MarshalText() ([]byte, error) { return []byte(o.String()), nil }

// Keys counts the limits, which tells the command line whether a second --objective replaced one.
func (o Objectives) Keys() int { return strings.Count(o.String(), "=") }

// UnmarshalText adds the limits of text to o, so that a flag may be given several times.
func (o *Objectives) UnmarshalText(text []byte) error {
	for part := range strings.FieldsFuncSeq(string(text), func(r rune) bool { return r == ',' || r == ' ' }) {
		name, value, ok := strings.Cut(strings.Replace(part, ":", "=", 1), "=")
		if !ok {
			return fmt.Errorf("objective %q: expected a name and a limit, such as ttft=500ms", part)
		}
		err := o.set(strings.ToLower(name), value)
		if err != nil {
			return err
		}
	}
	return nil
}

func (o *Objectives) set(name, value string) error {
	for i, known := range objectiveNames() {
		if name != known {
			continue
		}
		limit, err := time.ParseDuration(value)
		ms, notNumber := strconv.ParseFloat(value, 64)
		if notNumber == nil && math.Abs(ms) < 1e12 {
			limit, err = time.Duration(ms*float64(time.Millisecond)), nil
		}
		if err != nil || limit <= 0 {
			return fmt.Errorf("objective %s: expected a time above zero, such as 500ms, found %q", name, value)
		}
		*o.limits()[i] = limit
		return nil
	}
	return document.Unknown("objective", name, objectiveNames())
}
