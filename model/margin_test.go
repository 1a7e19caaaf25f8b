package model_test

import (
	"strings"
	"testing"

	"stepcheck/model"
)

func TestAMarginNamesTheCombinationThatNoMeasurementIsBehind(t *testing.T) {
	measured := deploy(t, llama("h200", 2))
	edited := measured
	edited.Device.BandwidthGBs *= 2
	fp8 := func(name, device string) model.Deployment {
		return deploy(t, model.Spec{Model: name, Device: device, TP: 2, WeightBits: "fp8", KVBits: "fp8"})
	}
	for _, c := range []struct {
		d    model.Deployment
		size model.Size
		want string
	}{
		{measured, model.Size{Tokens: 30_000, Requests: 500}, ""},
		{fp8("llama3-70b", "mi300x"), model.Size{}, ""},
		{fp8("qwen3-30b-a3b", "h200"), model.Size{}, ""},
		{fp8("qwen3-30b-a3b", "mi300x"), model.Size{}, "block fp8 experts on cdna"},
		{measured, model.Size{Tokens: 100_000}, "requests of 100000 tokens on hopper"},
		{edited, model.Size{}, "an edited h200"},
		{deploy(t, model.Spec{Model: "llama-3.1-8b", Device: "h200", Eager: model.Some(true)}), model.Size{}, "eager mode on hopper"},
		{deploy(t, llama("gaudi3", 1)), model.Size{}, "gaudi3"},
	} {
		m := c.d.Margin(c.size)
		if !strings.Contains(strings.Join(m.Unmeasured, ", "), c.want) || (c.want == "") != (len(m.Unmeasured) == 0) ||
			m.Time < measured.Margin(model.Size{}).Time || m.Time <= 1 || m.TTFT <= m.Time {
			t.Errorf("%s: got %+v, want %q unmeasured and no narrower a margin than a measured deployment's", c.d, m, c.want)
		}
		there, back := model.SpeedupMargin(measured, c.d, c.size), model.SpeedupMargin(c.d, measured, c.size)
		if there.Time != back.Time || len(there.Unmeasured) != len(m.Unmeasured) {
			t.Errorf("%s: as a target %+v, and as the source %+v", c.d, there, back)
		}
	}
}

func TestOnlyASpeedupToTheSameTimesHasNoMargin(t *testing.T) {
	d := deploy(t, llama("h200", 2))
	roomier, alone := d, d.Margin(model.Size{}).Time
	roomier.Device.MemoryGB *= 1.1
	within(t, "with more memory", model.SpeedupMargin(d, roomier, model.Size{}).Time, 1, 0)
	for _, other := range []model.Spec{llama("h200", 4), llama("b200", 2), llama("b200", 4)} {
		if factor := model.SpeedupMargin(d, deploy(t, other), model.Size{}).Time; factor <= 1.05 || factor >= alone*alone {
			t.Errorf("to %+v: a factor of %g", other, factor)
		}
	}
}
