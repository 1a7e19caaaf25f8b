package perfmodel

import (
	"cmp"
	"fmt"
	"os"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/external"
)

// readKnobs reads the calibration of an external model.
func readKnobs(path string) (*external.Knobs, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot read the calibration: %w", err)
	}
	defer f.Close()
	calibration, err := external.ReadKnobs(f)
	if err != nil {
		return nil, fmt.Errorf("calibration %s: %w; with --command or --worker it must come from 'stepcheck calibrate --fit'", path, err)
	}
	return calibration, nil
}

// holdsKnobs reports whether the flags name the calibration of an external model.
func (f Flags) holdsKnobs() bool {
	info, err := os.Stat(f.Calibration)
	if err != nil || !info.Mode().IsRegular() { // a pipe can be read only once
		return false
	}
	_, err = readKnobs(f.Calibration)
	return err == nil
}

// withKnobs returns the flags with their calibration's values as settings. --set beats them.
func (f Flags) withKnobs(spec model.Spec, warn Warn) (Flags, *external.Knobs, error) {
	if f.Calibration == "" {
		return f, nil, nil
	}
	c, err := readKnobs(f.Calibration)
	if err != nil {
		return f, nil, err
	}
	var warnings []model.Warning
	add := func(applies bool, kind, format string, args ...any) {
		if applies {
			warnings = append(warnings, model.Warning{Kind: kind, Message: f.Calibration + fmt.Sprintf(format, args...)})
		}
	}
	add(slices.ContainsFunc(c.Runs, func(r external.FittedRun) bool { return r.Simulated }),
		"simulated calibration", " was fitted on a simulated run, so it says nothing of real hardware")
	onDevice := lo.Filter(c.Runs, func(r external.FittedRun, _ int) bool { return r.Device == spec.Device })
	add(len(onDevice) == 0, "calibration carried over", " was not fitted on the device %q", spec.Device)
	seen := slices.ContainsFunc(onDevice, func(r external.FittedRun) bool { return r.Model == spec.Model && r.TP == cmp.Or(spec.TP, 1) })
	for _, k := range c.Knobs {
		add(!seen && !k.Informed && f.Set[k.Name] == "", "uninformed knob", ": the fit did not inform %s, which may matter here; give it with --set %[1]s=VALUE", k.Name)
	}
	f.Set = lo.Assign(external.Settings(c.Knobs), f.Set)
	return f, c, warn.All(warnings)
}
