package input

import (
	"cmp"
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
	terms  []*term // sorted by their keys
	warmup int
	seen   map[int]int // steps, by engine
}

// A term is one value of a key. Its test takes a step that came so many seconds into the run.
type term struct {
	key, value string
	test       func(step *model.Step, elapsed float64) bool
	matched    bool
}

func (f Flags) selection() (*selection, error) {
	if f.Warmup < 0 {
		return nil, errors.New("--warmup cannot be negative")
	}
	s, key := &selection{warmup: f.Warmup, seen: map[int]int{}}, ""
	for text := range strings.SplitSeq(f.Where, ",") {
		t := &term{key: key, value: strings.TrimSpace(text)} // "phase=mixed,prefill" goes on with the last key
		if t.value == "" {
			continue
		}
		if k, v, ok := strings.Cut(text, "="); ok {
			t.key, t.value = strings.ToLower(strings.TrimSpace(k)), strings.TrimSpace(v)
		}
		err := t.compile()
		if err != nil {
			return nil, fmt.Errorf("--where %s: %w", strings.TrimSpace(text), err)
		}
		s.terms, key = append(s.terms, t), t.key
	}
	slices.SortStableFunc(s.terms, func(a, b *term) int { return cmp.Compare(a.key, b.key) })
	return s, nil
}

func (t *term) compile() error {
	switch t.key {
	case "step", "steps", "iteration":
		t.key = "step"
		return t.inRange(parseCount, func(step *model.Step, _ float64) float64 { return float64(step.Iteration) })
	case "engine":
		return t.inRange(parseCount, func(step *model.Step, _ float64) float64 { return float64(step.Engine) })
	case "time":
		if !strings.Contains(t.value, "..") {
			return errors.New("expected a range, such as 30s..2m, 1m.. or ..90s")
		}
		return t.inRange(parseSeconds, func(_ *model.Step, elapsed float64) float64 { return elapsed })
	case "phase":
		phases := []string{model.Decode.String(), model.Mixed.String(), model.Prefill.String()}
		if !slices.Contains(phases, strings.ToLower(t.value)) {
			return document.Unknown("phase", t.value, phases)
		}
		t.test = func(step *model.Step, _ float64) bool {
			return strings.EqualFold(t.value, step.Batch.Totals().Phase().String())
		}
	case "segment":
		t.test = func(step *model.Step, _ float64) bool { return strings.EqualFold(t.value, step.Segment) }
	case "":
		return errors.New("expected KEY=VALUE, such as phase=decode or step=100..500")
	default:
		return document.Unknown("key", t.key, []string{"step", "time", "engine", "phase", "segment"})
	}
	return nil
}

// inRange reads "A..B", "A..", "..B" or "A". A range includes both of its ends.
func (t *term) inRange(parse func(string) (float64, error), of func(*model.Step, float64) float64) (err error) {
	texts, ends := strings.SplitN(t.value, "..", 2), [2]float64{math.Inf(-1), math.Inf(1)}
	for i, text := range [2]string{texts[0], texts[len(texts)-1]} {
		if err == nil && (text != "" || len(texts) == 1) {
			ends[i], err = parse(strings.TrimSpace(text))
		}
	}
	t.test = func(step *model.Step, elapsed float64) bool {
		return ends[0] <= of(step, elapsed) && of(step, elapsed) <= ends[1]
	}
	if err == nil && ends[0] > ends[1] {
		return errors.New("the range ends before it starts")
	}
	return err
}

func parseCount(text string) (float64, error) {
	n, err := strconv.ParseUint(text, 10, 63)
	if err != nil {
		return 0, errors.New("expected a whole number or a range, such as 100..500, 100.. or ..500")
	}
	return float64(n), nil
}

func parseSeconds(text string) (float64, error) {
	scale, number := 1.0, text
	if days, isDays := strings.CutSuffix(text, "d"); isDays {
		scale, number = 24, days+"h"
	}
	d, err := time.ParseDuration(number)
	if err != nil {
		d, err = time.ParseDuration(number + "s")
	}
	switch {
	case err != nil:
		return 0, fmt.Errorf("%q is not a time, such as 90s or 2m", text)
	case d < 0:
		return 0, errors.New("a time counts from the log's first step, so it cannot be negative")
	}
	return scale * d.Seconds(), nil
}

func (s *selection) has(keys ...string) bool {
	return slices.ContainsFunc(s.terms, func(t *term) bool { return slices.Contains(keys, t.key) })
}

func (s *selection) admit(step *model.Step, elapsed float64) bool {
	if s.warmup > 0 {
		s.seen[step.Engine]++
		if s.seen[step.Engine] <= s.warmup {
			return false
		}
	}
	all, some := true, false
	for i, t := range s.terms {
		if t.test(step, elapsed) {
			t.matched, some = true, true
		}
		if i+1 == len(s.terms) || s.terms[i+1].key != t.key {
			all, some = all && some, false
		}
	}
	return all
}
