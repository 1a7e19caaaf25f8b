package external_test

import (
	"strings"
	"testing"

	"stepcheck/projector/external"
)

// FuzzKnobs checks that a knob, from a flag or from a file, has a value within its range.
func FuzzKnobs(f *testing.F) {
	f.Add("memory=0.3..1")
	f.Add("schema: stepcheck.knobs/1\nknobs: [{name: a, value: 010, low: '1', High: 2e1, tied-to: &x [b]}]\ncaveats: *x\n")
	f.Fuzz(func(t *testing.T, text string) {
		var all []external.Knob
		if k, err := external.ParseKnob(text); err == nil {
			all = append(all, k)
		}
		if c, err := external.ReadKnobs(strings.NewReader(text)); err == nil {
			all = append(all, c.Knobs...)
		}
		for _, k := range all {
			if !(k.Value >= k.Low && k.Value <= k.High) {
				t.Errorf("%q gives %+v", text, k)
			}
		}
	})
}
