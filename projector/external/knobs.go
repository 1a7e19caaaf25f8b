package external

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/document"
	"stepcheck/model/human"
)

// KnobsSchema is that of a file of [Knobs].
const KnobsSchema = "stepcheck.knobs/1"

// Knobs are the fitted settings of a model, such as its efficiencies.
type Knobs struct {
	Schema   string      `json:"schema" yaml:"schema"`
	Template string      `json:"template" yaml:"template"` // for people: it is never run from here
	Knobs    []Knob      `json:"knobs" yaml:"knobs"`
	Runs     []FittedRun `json:"runs" yaml:"runs"`

	// HeldOutMAPEPct is that of each half of the runs' blocks under a fit to the other half; nil for one step.
	HeldOutMAPEPct *float64 `json:"held_out_mape_pct" yaml:"held_out_mape_pct"`
	Calls          int      `json:"calls" yaml:"calls"`
	Caveats        []string `json:"caveats" yaml:"caveats"` // reasons not to rely on the values
}

// A Knob is a setting with the range in which it is sought, and what the fit found.
type Knob struct {
	Name  string  `json:"name" yaml:"name"`
	Value float64 `json:"value" yaml:"value"`
	Low   float64 `json:"low" yaml:"low"`
	High  float64 `json:"high" yaml:"high"`

	Informed bool     `json:"informed" yaml:"informed"`                     // the steps depend on it; if not, Value means nothing
	Noise    float64  `json:"noise,omitempty" yaml:"noise"`                 // Value is within this, at 95%, if the model's form is right
	TiedTo   []string `json:"tied_to,omitempty" yaml:"tied_to"`             // knobs that could make up for it
	AtBound  bool     `json:"at_bound,omitempty" yaml:"at_bound,omitempty"` // the steps ask for a value beyond the range
}

// A FittedRun records a run that the fit saw.
type FittedRun struct {
	Name           string   `json:"name" yaml:"name"`
	Model          string   `json:"model,omitempty" yaml:"model"`
	Device         string   `json:"device,omitempty" yaml:"device"`
	TP             int      `json:"tp" yaml:"tp"`
	Simulated      bool     `json:"simulated,omitempty" yaml:"simulated"`
	Steps          int      `json:"steps" yaml:"steps"`
	Seconds        float64  `json:"seconds" yaml:"seconds"`
	Sampled        int      `json:"sampled" yaml:"sampled"`
	HeldOutMAPEPct *float64 `json:"held_out_mape_pct" yaml:"held_out_mape_pct"`
}

// ParseKnob reads "NAME=LOW..HIGH". The knob's value is the middle of the range.
func ParseKnob(text string) (Knob, error) {
	name, span, _ := strings.Cut(text, "=")
	name = strings.Trim(name, " {}")
	from, to, _ := strings.Cut(span, "..")
	low, lowErr := strconv.ParseFloat(strings.TrimSpace(from), 64)
	high, highErr := strconv.ParseFloat(strings.TrimSpace(to), 64)
	switch {
	case name == "" || errors.Join(lowErr, highErr) != nil || strings.Contains(span, "..."):
		return Knob{}, fmt.Errorf("%q is not KNOB=LOW..HIGH, as in memory=0.3..1", text)
	case !(low < high) || math.IsInf(high-low, 0):
		return Knob{}, fmt.Errorf("%q: the range must be finite, and run from low to high", text)
	}
	k := Knob{Name: name, Low: low, High: high}
	k.Value = k.At(0.5)
	return k, nil
}

// At returns the value at a place in the range, from 0 to 1. A positive range is on a log scale,
// since most knobs are factors.
func (k Knob) At(place float64) float64 {
	if k.Low > 0 {
		return k.Within(k.Low * math.Pow(k.High/k.Low, place))
	}
	return k.Within(k.Low + place*(k.High-k.Low))
}

// Within returns the nearest value of five digits in the range. A low bound of 0 is never quite
// reached, since the model may divide by the value.
func (k Knob) Within(value float64) float64 {
	return min(max(human.Round(value, 5), cmp.Or(k.Low, k.High/1e4)), k.High)
}

// Settings returns each knob's value as the model is told it.
func Settings(knobs []Knob) map[string]string {
	return lo.SliceToMap(knobs, func(k Knob) (string, string) { return k.Name, strconv.FormatFloat(k.Value, 'f', -1, 64) })
}

// ReadKnobs reads the JSON of [Knobs].
func ReadKnobs(r io.Reader) (*Knobs, error) {
	c := &Knobs{}
	err := document.Decode(r, KnobsSchema, c)
	err = cmp.Or(err, document.CheckSchema(c.Schema, KnobsSchema))
	if err != nil {
		return nil, err
	}
	if len(c.Knobs) == 0 {
		return nil, errors.New("the calibration holds no knob")
	}
	for _, k := range c.Knobs {
		if !(k.Value >= k.Low && k.Value <= k.High) {
			return nil, fmt.Errorf("the knob %q is %g, outside its range of %g to %g", k.Name, k.Value, k.Low, k.High)
		}
	}
	return c, nil
}
