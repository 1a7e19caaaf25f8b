package target

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"stepcheck/model"
	"stepcheck/model/deploy"
	"stepcheck/model/document"
)

// Spec returns the source deployment with the target's settings.
func (t Target) Spec(source model.Spec) model.Spec { return t.Apply(source) }

// OnlyDeployment reports whether the target leaves alone all that decides which batches there are.
func (t Target) OnlyDeployment() bool {
	return t.Settings == deploy.Settings{Flags: t.Flags} && t.Load == 0
}

// Resolve is deploy.Resolve for the target, on the device that its factors make.
func (t Target) Resolve(source model.Spec) (model.Deployment, []model.Warning, error) {
	spec := t.Spec(source)
	architecture, device, err := deploy.Find(spec)
	if err == nil {
		device, err = t.Edit(device)
	}
	if err != nil {
		return model.Deployment{}, nil, err
	}
	return model.NewDeployment(architecture, device, spec)
}

// Edit returns the device as the target's Extra keys scale it for the built-in model,
// which knows flops, bandwidth, link and memory, and refuses any other.
func (t Target) Edit(device model.Device) (model.Device, error) {
	d := &device
	figures := map[string][]*float64{
		"flops":     {&d.BF16TFLOPS, &d.FP8TFLOPS, &d.INT8TOPS, &d.FP4TFLOPS},
		"bandwidth": {&d.BandwidthGBs},
		"link":      {&d.LinkGBs},
		"memory":    {&d.MemoryGB},
	}
	for _, key := range slices.Sorted(maps.Keys(t.Extra)) {
		if figures[Normal(key)] == nil {
			return device, t.refuse(key, slices.Sorted(maps.Keys(figures)))
		}
		by, err := factor(t.Extra[key])
		if err != nil {
			return device, fmt.Errorf("%s: %w", key, err)
		}
		for _, figure := range figures[Normal(key)] {
			*figure *= by
		}
	}
	return device, nil
}

// refuse says what is wrong with an Extra key that is none of the factors.
func (t Target) refuse(key string, factors []string) error {
	if slices.Contains(deploy.Keys(), Normal(key)) {
		return fmt.Errorf("%s=%s: %w", key, t.Extra[key], t.Set(Normal(key), t.Extra[key]))
	}
	if Normal(key) == "load" {
		return fmt.Errorf("%s=%s: expected a factor on the traffic, such as 1.5x", key, t.Extra[key])
	}
	return document.Unknown("key", key, slices.Concat(factors, deploy.Keys(), []string{"load", "price"}))
}

// factor insists on the "x", so that bandwidth=4800 is not taken for 4,800 times.
func factor(value string) (float64, error) {
	number, marked := strings.CutSuffix(strings.ToLower(value), "x")
	f, err := strconv.ParseFloat(number, 64)
	if !marked || err != nil || !(f >= 1e-3 && f <= 1e3) {
		return 0, errors.New("expected a factor from 0.001x to 1000x, such as 2x; give absolute figures in a device file")
	}
	return f, nil
}
