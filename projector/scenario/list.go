package scenario

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"stepcheck/model"
)

// maxTargets bounds one list, far above what a heat map can show.
const maxTargets = 400

// A TargetList is one value of --to in which a key may have several values, as in tp=1,2,4, or a
// range, as in bandwidth=1x..4x. Give a slice of them the tag sep:"none".
type TargetList struct {
	Targets []Target // every combination, with the last axis changing fastest
	Axes    []Axis   // the keys that have several values
}

// An Axis is a key of a TargetList, and its values.
type Axis struct {
	Key    string
	Values []string
}

// AllTargets returns the targets of every list.
func AllTargets(lists []TargetList) (targets []Target) {
	for _, l := range lists {
		targets = append(targets, l.Targets...)
	}
	return targets
}

// UnmarshalText lets a TargetList be a flag's value.
func (l *TargetList) UnmarshalText(text []byte) error {
	texts, err := l.combine(parts(string(text)))
	if err != nil {
		return fmt.Errorf("target %q: %w", text, err)
	}
	for _, text := range texts {
		t, err := ParseTarget(text)
		if err != nil {
			return err
		}
		l.Targets = append(l.Targets, t)
	}
	return nil
}

// parts cuts text at its commas. A bare word after KEY=VALUE is a further value of that key,
// unless it is a switch. A part that has no key has one value, which is the part.
func parts(text string) (all []Axis) {
	for part := range strings.SplitSeq(text, ",") {
		key, value, hasKey := strings.Cut(part, "=")
		last := len(all) - 1
		switch {
		case hasKey:
			all = append(all, Axis{key, []string{value}})
		case last >= 0 && all[last].Key != "" && kindOf(part) != model.Switch:
			all[last].Values = append(all[last].Values, part)
		default:
			all = append(all, Axis{"", []string{part}})
		}
	}
	return all
}

// combine returns the text of each target, and notes the axes.
func (l *TargetList) combine(parts []Axis) ([]string, error) {
	texts := []string{""}
	for _, part := range parts {
		values, err := part.expand()
		if err != nil {
			return nil, fmt.Errorf("%s: %w", strings.TrimSpace(part.Key), err)
		}
		if len(texts)*len(values) > maxTargets {
			return nil, fmt.Errorf("it stands for more than %d targets", maxTargets)
		}
		if len(values) > 1 {
			l.Axes = append(l.Axes, Axis{strings.TrimSpace(part.Key), values})
		}
		texts = part.appendTo(texts, values)
	}
	for i := range texts {
		texts[i] = texts[i][1:]
	}
	return texts, nil
}

func (a Axis) appendTo(texts, values []string) (longer []string) {
	for _, text := range texts {
		for _, value := range values {
			longer = append(longer, text+","+strings.TrimPrefix(a.Key+"="+value, "="))
		}
	}
	return longer
}

// thousands matches a list, such as 8,192 tokens, that may be one number.
var thousands = regexp.MustCompile(`(tokens|len|override)=\d{1,2},\d{3}$|=\d+,0\d\d$`)

func (a Axis) expand() (values []string, err error) {
	name := normal(a.Key)
	isNumber := kindOf(name) == model.Count || kindOf(name) == model.Share
	if thousands.MatchString(name + "=" + strings.Join(a.Values, ",")) {
		return nil, errors.New("a comma parts two values, so write 2048 without one; for two values, give the larger first")
	}
	for _, value := range a.Values {
		low, high, isRange := strings.Cut(strings.ToLower(strings.TrimSpace(value)), "..")
		steps := []string{value}
		switch {
		case isRange && strings.HasSuffix(low, "x") && strings.HasSuffix(high, "x"):
			steps, err = evenSteps(strings.TrimSuffix(low, "x"), strings.TrimSuffix(high, "x"), "x")
		case isRange && isNumber && strings.Contains(low+high, "."):
			steps, err = evenSteps(low, high, "")
		case isRange && isNumber:
			steps, err = wholeSteps(low, high, strings.HasSuffix(name, "replicas"))
		}
		if err != nil {
			return nil, err
		}
		values = append(values, steps...)
	}
	return values, nil
}

var errRange = errors.New("a range goes from a positive number to a larger one, as in 1x..4x or 512..8192")

// evenSteps returns both ends, and the round numbers between them: at most nine values.
func evenSteps(lowText, highText, unit string) ([]string, error) {
	low, _ := strconv.ParseFloat(lowText, 64)
	high, _ := strconv.ParseFloat(highText, 64)
	if !(low > 0 && high > low*1.001 && high < 1e9) {
		return nil, errRange
	}
	least := (high - low) / 7
	decade := math.Pow(10, math.Floor(math.Log10(least)))
	sizes := []float64{decade, 2 * decade, 2.5 * decade, 5 * decade, 10 * decade}
	step := sizes[slices.IndexFunc(sizes, func(size float64) bool { return size >= least })]
	values := []string{lowText + unit}
	for n := math.Floor(low/step+1e-6) + 1; n < high/step-1e-6; n++ {
		values = append(values, strconv.FormatFloat(n*step, 'g', 6, 64)+unit)
	}
	return append(values, highText+unit), nil
}

// wholeSteps doubles from one end to the other, or counts.
func wholeSteps(lowText, highText string, count bool) (values []string, err error) {
	low, _ := strconv.Atoi(lowText)
	high, _ := strconv.Atoi(highText)
	if low < 1 || high <= low || high > math.MaxInt32 {
		return nil, errRange
	}
	for n := low; n < high && len(values) <= maxTargets; {
		values = append(values, strconv.Itoa(n))
		if count {
			n++
		} else {
			n *= 2
		}
	}
	return append(values, highText), nil
}
