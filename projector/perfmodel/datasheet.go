package perfmodel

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

// datasheet returns the figures of a device that each key scales.
func datasheet(d *model.Device) map[string][]*float64 {
	return map[string][]*float64{
		"flops":     {&d.BF16TFLOPS, &d.FP8TFLOPS, &d.INT8TOPS, &d.FP4TFLOPS},
		"bandwidth": {&d.BandwidthGBs},
		"link":      {&d.LinkGBs},
		"memory":    {&d.MemoryGB},
	}
}

// Edit returns the device as factors such as bandwidth=2x scale it. It refuses any other key.
func Edit(device model.Device, factors map[string]string) (model.Device, error) {
	figures := datasheet(&device)
	for _, key := range slices.Sorted(maps.Keys(factors)) {
		scaled := figures[strings.ToLower(key)]
		if scaled == nil {
			return device, document.Unknown("key", key, slices.Concat(slices.Sorted(maps.Keys(figures)), model.SettingNames(), []string{"load", "price"}))
		}
		by, err := Factor(factors[key])
		if err != nil {
			return device, fmt.Errorf("%s: %w", key, err)
		}
		for _, figure := range scaled {
			*figure *= by
		}
	}
	return device, nil
}

// Factor reads a value such as 2x. It insists on the "x", so that bandwidth=4800 is not taken for 4,800 times.
func Factor(value string) (float64, error) {
	number, marked := strings.CutSuffix(strings.ToLower(value), "x")
	f, err := strconv.ParseFloat(number, 64)
	if !marked || err != nil || !(f >= 1e-3 && f <= 1e3) {
		return 0, errors.New("expected a factor from 0.001x to 1000x, such as 2x; give absolute figures in a device file")
	}
	return f, nil
}
