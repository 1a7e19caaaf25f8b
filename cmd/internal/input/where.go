package input

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"stepcheck/model"
	"stepcheck/model/document"
)

// A selection picks steps. A step must match every key that is named, and any one of a key's values.
type selection struct {
	steps, times, engines spans
	phases, segments      []string
	unseen                []string // of the segments

	warmup int
	seen   map[int]int // steps, by engine
}

// A span includes both of its ends.
type span struct {
	from, to float64
	text     string
	matched  bool
}

type spans []span

func (s spans) admit(x float64) bool {
	admitted := len(s) == 0
	for i := range s {
		if s[i].from <= x && x <= s[i].to {
			s[i].matched, admitted = true, true
		}
	}
	return admitted
}

func (f Flags) selection() (*selection, error) {
	if f.Warmup < 0 {
		return nil, errors.New("--warmup cannot be negative")
	}
	s := &selection{warmup: f.Warmup, seen: map[int]int{}}
	key := ""
	for term := range strings.SplitSeq(f.Where, ",") {
		term = strings.TrimSpace(term)
		if term == "" {
			continue
		}
		value := term // "phase=mixed,prefill" goes on with the last key
		k, v, ok := strings.Cut(term, "=")
		if ok {
			key, value = strings.ToLower(strings.TrimSpace(k)), strings.TrimSpace(v)
		}
		err := s.add(key, value)
		if err != nil {
			return nil, fmt.Errorf("--where %s: %w", term, err)
		}
	}
	return s, nil
}

func (s *selection) add(key, value string) error {
	switch key {
	case "step", "steps", "iteration":
		return s.steps.add(value, parseCount)
	case "engine":
		return s.engines.add(value, parseCount)
	case "time":
		if !strings.Contains(value, "..") {
			return errors.New("expected a range, such as 30s..2m, 1m.. or ..90s")
		}
		return s.times.add(value, parseSeconds)
	case "phase":
		phases := []string{model.Decode.String(), model.Mixed.String(), model.Prefill.String()}
		value = strings.ToLower(value)
		if !slices.Contains(phases, value) {
			return document.Unknown("phase", value, phases)
		}
		s.phases = append(s.phases, value)
	case "segment":
		s.segments, s.unseen = append(s.segments, value), append(s.unseen, value)
	case "":
		return errors.New("expected KEY=VALUE, such as phase=decode or step=100..500")
	default:
		return document.Unknown("key", key, []string{"step", "time", "engine", "phase", "segment"})
	}
	return nil
}

// add reads "A..B", "A..", "..B" or "A".
func (s *spans) add(value string, parse func(string) (float64, error)) (err error) {
	from, to, isRange := strings.Cut(value, "..")
	if !isRange {
		to = from
	}
	next := span{from: math.Inf(-1), to: math.Inf(1), text: value}
	if from != "" || !isRange {
		next.from, err = parse(from)
		if err != nil {
			return err
		}
	}
	if to != "" {
		next.to, err = parse(to)
		if err != nil {
			return err
		}
	}
	if next.from > next.to {
		return errors.New("the range ends before it starts")
	}
	*s = append(*s, next)
	return nil
}

func parseCount(text string) (float64, error) {
	n, err := strconv.ParseUint(strings.TrimSpace(text), 10, 63)
	if err != nil {
		return 0, errors.New("expected a whole number or a range, such as 100..500, 100.. or ..500")
	}
	return float64(n), nil
}

func parseSeconds(text string) (float64, error) {
	days, isDays := strings.CutSuffix(strings.TrimSpace(text), "d")
	if isDays {
		seconds, err := parseSeconds(days + "h")
		if err == nil {
			return 24 * seconds, nil
		}
	}
	for _, unit := range []string{"", "s"} {
		d, err := time.ParseDuration(strings.TrimSpace(text) + unit)
		if err == nil && d < 0 {
			return 0, errors.New("a time counts from the log's first step, so it cannot be negative")
		} else if err == nil {
			return d.Seconds(), nil
		}
	}
	return 0, fmt.Errorf("%q is not a time, such as 90s or 2m", text)
}

// admit reports whether the step, which came so many seconds into the run, is selected.
func (s *selection) admit(step *model.Step, elapsed float64) bool {
	if s.warmup > 0 {
		s.seen[step.Engine]++
		if s.seen[step.Engine] <= s.warmup {
			return false
		}
	}
	isSegment := func(label string) bool { return strings.EqualFold(label, step.Segment) }
	s.unseen = slices.DeleteFunc(s.unseen, isSegment)
	inSteps, inTimes, inEngines := s.steps.admit(float64(step.Iteration)), s.times.admit(elapsed), s.engines.admit(float64(step.Engine))
	return inSteps && inTimes && inEngines && (len(s.segments) == 0 || slices.ContainsFunc(s.segments, isSegment)) &&
		(len(s.phases) == 0 || slices.Contains(s.phases, step.Batch.Totals().Phase().String()))
}

// takeUnmatched returns, once, the terms that no step has matched.
func (s *selection) takeUnmatched() (terms []string) {
	for _, label := range s.unseen {
		terms = append(terms, "segment="+label)
	}
	for key, spans := range map[string]spans{"step": s.steps, "time": s.times, "engine": s.engines} {
		for i := range spans {
			if !spans[i].matched {
				terms = append(terms, key+"="+spans[i].text)
			}
			spans[i].matched = true
		}
	}
	s.unseen = nil
	slices.Sort(terms)
	return terms
}
