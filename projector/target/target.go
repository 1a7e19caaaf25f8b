// Package target reads --to, which names a deployment as changes to a source: DEVICE[,key=value]...
package target

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
)

// A Target is one value of --to. A zero field keeps what the source has.
type Target struct {
	Text string // as typed; it labels the target in reports
	model.Spec
	Price model.Optional[float64] // of one device for an hour
	Load  float64                 // the factor on the traffic's rate; 0 if it is not stated

	// Extra has the keys that are no setting: factors for the built-in model's device, and any text for an external model.
	Extra map[string]string
	// Typed has the settings under their keys as typed, which is how an external model may know them.
	Typed map[string]string
}

// Parse reads a target. The device may be left out, as in "tp=4".
func Parse(text string) (Target, error) {
	t := Target{Text: strings.TrimSpace(text), Extra: map[string]string{}, Typed: map[string]string{}}
	seen := map[string]bool{}
	for i, part := range settings(text) {
		key, value := split(part, i == 0)
		err := t.set(key, value)
		if seen[Normal(key)] {
			err = fmt.Errorf("%s is given twice", key)
		}
		if err != nil {
			return Target{}, fmt.Errorf("target %q: %w", text, err)
		}
		seen[Normal(key)] = true
	}
	return t, nil
}

// UnmarshalText lets a Target be a flag's value. Give a list of them the tag sep:"none".
func (t *Target) UnmarshalText(text []byte) (err error) {
	*t, err = Parse(string(text))
	return err
}

// settings splits a target at its commas, but keeps acceptance=P and the like with the speculative=K before them.
func settings(text string) (all []string) {
	for part := range strings.SplitSeq(text, ",") {
		key, _ := split(part, false)
		last, _ := split(lo.LastOrEmpty(all), false)
		if Normal(last) == "speculative" && slices.Contains(model.SpeculationKeys(), key) {
			all[len(all)-1] += "," + part
		} else {
			all = append(all, part)
		}
	}
	return all
}

func split(part string, first bool) (key, value string) {
	key, value, hasValue := strings.Cut(part, "=")
	key = strings.TrimSpace(key)
	switch {
	case hasValue:
		return key, strings.TrimSpace(value)
	case kindOf(key) == model.Switch:
		return key, "true"
	case first:
		return "device", key
	}
	return key, ""
}

func kindOf(key string) model.Kind {
	setting, _ := model.LookupSetting(Normal(key))
	return setting.Kind
}

// Normal returns a key as the table of settings spells it.
func Normal(key string) string { return strings.ReplaceAll(strings.ToLower(key), "_", "-") }

func (t *Target) set(key, value string) error {
	name := Normal(key)
	switch {
	case key == "" || value == "":
		return errors.New("write DEVICE[,key=value]..., as in h200,tp=2, and a --to for each target")
	case name == "price":
		return t.setPrice(value)
	case name == "load":
		t.Typed[key] = value
		return t.setLoad(value)
	case !slices.Contains(model.SettingNames(), name):
		t.Extra[key] = value
		return nil
	}
	err := t.Set(name, value)
	if err != nil {
		return fmt.Errorf("%s: %w", key, err)
	}
	t.Typed[key] = value
	return nil
}

func (t *Target) setLoad(value string) (err error) {
	t.Load, err = factor(value)
	if err != nil {
		return fmt.Errorf("load=%s: expected a factor on the traffic, such as 1.5x", value)
	}
	return nil
}

func (t *Target) setPrice(value string) error {
	price, err := strconv.ParseFloat(value, 64)
	if err != nil || !(price > 0) || math.IsInf(price, 0) {
		return fmt.Errorf("price=%s: expected the price of one device for an hour, such as 2.50", value)
	}
	t.Price = model.Some(price)
	return nil
}
