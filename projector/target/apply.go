package target

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"stepcheck/model"
	"stepcheck/model/document"
)

// OnlyDeployment reports whether the target leaves alone all that decides which batches there are.
func (t Target) OnlyDeployment() bool {
	return len(t.Only(model.SchedulerGroup, model.ClusterGroup).Stated()) == 0 && t.Load == 0
}

// Resolve is model.Resolve for the target, on the device that its factors make.
func (t Target) Resolve(source model.Spec) (model.Deployment, []model.Warning, error) {
	spec := t.Over(source)
	architecture, device, err := spec.Lookup()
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
			return device, document.Unknown("key", key, slices.Concat(slices.Sorted(maps.Keys(figures)), model.SettingNames(), []string{"load", "price"}))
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

// factor insists on the "x", so that bandwidth=4800 is not taken for 4,800 times.
func factor(value string) (float64, error) {
	number, marked := strings.CutSuffix(strings.ToLower(value), "x")
	f, err := strconv.ParseFloat(number, 64)
	if !marked || err != nil || !(f >= 1e-3 && f <= 1e3) {
		return 0, errors.New("expected a factor from 0.001x to 1000x, such as 2x; give absolute figures in a device file")
	}
	return f, nil
}
