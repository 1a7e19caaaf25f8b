package perfmodel

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/projector"
	"stepcheck/projector/external"
)

const (
	defaultTimeout = time.Minute
	defaultMaxJobs = 16 // each job may be an interpreter with large libraries loaded
)

// A program is an external.Command or an external.Worker.
type program interface {
	projector.Projector
	Uses(setting string) bool
}

func (f Flags) openExternal(spec model.Spec, extra map[string]string, warn Warn) (*Projector, error) {
	f, fitted, err := f.withKnobs(spec, warn)
	if err == nil {
		f.Set, err = withFigures(f.Set, extra, spec.Device)
	}
	if err != nil {
		return nil, err
	}
	kind, line := "command", f.Command
	if f.Worker != "" {
		kind, line = "worker", f.Worker
	}
	settings, err := f.settings(spec)
	if err != nil {
		return nil, err
	}
	p := &Projector{Name: kind + " (" + line + ")", Parallel: cmp.Or(f.Jobs, min(runtime.GOMAXPROCS(0), defaultMaxJobs)), warn: warn, knobs: fitted}
	p.program, err = f.newProgram(line, settings)
	if err != nil {
		return nil, fmt.Errorf("--%s: %w", kind, err)
	}
	p.Subject = strings.Join(p.told(settings), ", ")
	identity := fmt.Sprintf("%q %q %q %q %q", f.ModelVersion, kind, line, f.ResultPattern, p.told(settings))
	identity += f.digest(spec.Model) + f.digest(spec.Device)
	p.cache, err = external.NewCache(p.program, f.Cache, identity)
	if err != nil {
		return nil, err
	}
	p.Projector = p.cache
	// The names may be any text. Known ones only add to a report.
	architecture, device, err := spec.Lookup()
	if err != nil { // the model's name for a device of its own, with a device file beside it
		spec.Device = filepath.Join(f.dir, spec.Device+".yaml")
		architecture, device, err = spec.Lookup()
	}
	device, _ = Edit(device, lo.PickBy(extra, Scales))
	deployment, _, refusal := model.NewDeployment(architecture, device, spec)
	if err == nil && refusal == nil {
		p.Deployment = &deployment
	}
	return p, nil
}

// withFigures lays a target's keys over --set. In place of a factor such as bandwidth=2x, the model gets so
// many times the figure that --set gives, or else that of the device's datasheet.
func withFigures(set, extra map[string]string, deviceName string) (map[string]string, error) {
	all := lo.Assign(set, extra)
	device, _ := model.FindDevice(deviceName) // one that is not known has no figures
	for key, value := range lo.PickBy(all, Scales) {
		figure, err := strconv.ParseFloat(set[key], 64)
		if err != nil {
			figure = *datasheet(&device)[strings.ToLower(key)][0]
		}
		if figure == 0 {
			return nil, fmt.Errorf("no datasheet of %q has a figure for %s to be a multiple of; give it with --set %[2]s=NUMBER", deviceName, key)
		}
		by, _ := Factor(value)
		all[key] = strconv.FormatFloat(figure*by, 'g', 12, 64)
	}
	return all, nil
}

// digest stands for a file's content, or is empty if path is no file. A config or a device file
// is not part of the model's version, yet an edit of one changes the answers.
func (f Flags) digest(path string) string {
	const limit = 16 << 20 // a checkpoint's start identifies it
	if f.Cache == "" || path == "" {
		return ""
	}
	if !filepath.IsAbs(path) {
		path = filepath.Join(f.dir, path)
	}
	info, err := os.Stat(path)
	if err == nil && info.IsDir() {
		path = filepath.Join(path, "config.json")
	}
	file, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer file.Close()
	data, _ := io.ReadAll(io.LimitReader(file, limit)) // a part only misses the cache
	return fmt.Sprintf(" %x", sha256.Sum256(data))
}

// told returns the settings that reach the model, as sorted KEY=VALUE, but for parallelism that is not used.
func (p *Projector) told(settings map[string]string) (pairs []string) {
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		unused := (key == "dp" || key == "pp") && settings[key] == "1" || key == "speculative" && settings[key] == "0"
		if settings[key] != "" && !unused && p.program.Uses(key) {
			pairs = append(pairs, key+"="+settings[key])
		}
	}
	return pairs
}

func (f Flags) newProgram(line string, settings map[string]string) (p program, err error) {
	args, err := external.Split(line)
	if err != nil {
		return nil, err
	}
	options := external.Options{Settings: settings, ResultPattern: f.ResultPattern, Timeout: cmp.Or(f.Timeout, defaultTimeout), Dir: f.dir}
	if f.Worker != "" {
		p, err = external.NewWorker(args, options)
	} else {
		p, err = external.NewCommand(args, options)
	}
	missing, isMissing := errors.AsType[*external.MissingError](err)
	switch {
	case isMissing && lo.HasKey(model.Spec{}.Placeholders(), missing.Name):
		return nil, fmt.Errorf("%w\nGive it with %s", err, flagOf(missing.Name))
	case isMissing:
		return nil, fmt.Errorf("%w\nGive it with --set %s=VALUE, or write {{%[2]s}} for the text itself", err, missing.Name)
	case err != nil:
		return nil, err
	}
	for _, key := range slices.Sorted(maps.Keys(f.Set)) {
		if !p.Uses(key) {
			return nil, fmt.Errorf("the setting %s would never reach the model, since the template has no {%[1]s}", key)
		}
	}
	return p, nil
}

func flagOf(setting string) string { return "--" + strings.ReplaceAll(setting, "_", "-") }

var settingName = regexp.MustCompile(`^[A-Za-z][\w-]*(\.[\w-]+)*$`)

// settings returns all that an external model may be told besides the batch.
func (f Flags) settings(spec model.Spec) (map[string]string, error) {
	settings := spec.Placeholders()
	for _, key := range slices.Sorted(maps.Keys(f.Set)) {
		ours, _ := model.LookupSetting(strings.ReplaceAll(key, "_", "-"))
		switch {
		case lo.HasKey(settings, key) && ours.Group == model.DeploymentGroup: // every command has a flag for it
			return nil, fmt.Errorf("--set %s: give that with %s", key, flagOf(key))
		case slices.Contains([]string{"context", "tokens", "decoding", "requests"}, key):
			return nil, fmt.Errorf("--set %s: that name stands for the batch; choose another", key)
		case !settingName.MatchString(key):
			return nil, fmt.Errorf("--set %q: a setting's name starts with a letter, and has only letters, digits, '_', '-' and '.'", key)
		case f.Set[key] == "":
			return nil, fmt.Errorf("--set %s has no value; write --set %[1]s=VALUE", key)
		}
		settings[key] = f.Set[key]
	}
	return settings, nil
}

// Untold returns the placeholder of a setting that decides a batch's time, in which two
// deployments differ, and that does not reach the model. It returns "" if there is none.
func (p *Projector) Untold(a, b model.Spec) string {
	stated := a.Over(b).Only(model.DeploymentGroup).Stated()
	inA, inB := a.Placeholders(), b.Placeholders()
	for _, key := range slices.Sorted(maps.Keys(stated)) {
		name := model.Placeholder(key)
		if cmp.Or(inA[name], "false") != cmp.Or(inB[name], "false") && !p.Uses(key) {
			return name
		}
	}
	return ""
}

// readKnobs reads the calibration of an external model.
func readKnobs(path string) (*external.Knobs, error) {
	return document.ReadFile("calibration", path, func(r io.Reader) (*external.Knobs, error) {
		knobs, err := external.ReadKnobs(r)
		if err != nil {
			return nil, fmt.Errorf("%w; with --command or --worker it must come from 'stepcheck calibrate --fit'", err)
		}
		return knobs, nil
	})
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
	var warnings model.Warnings
	warnings.AddIf(slices.ContainsFunc(c.Runs, func(r external.FittedRun) bool { return r.Simulated }),
		"simulated calibration", simulatedFit, f.Calibration)
	onDevice := lo.Filter(c.Runs, func(r external.FittedRun, _ int) bool { return r.Device == spec.Device })
	warnings.AddIf(len(onDevice) == 0, "calibration carried over", "%s was not fitted on the device %q", f.Calibration, spec.Device)
	seen := slices.ContainsFunc(onDevice, func(r external.FittedRun) bool { return r.Model == spec.Model && r.TP == cmp.Or(spec.TP, 1) })
	for _, k := range c.Knobs {
		warnings.AddIf(!seen && !k.Informed && f.Set[k.Name] == "", "uninformed knob", "%s: the fit did not inform %s, which may matter here; give it with --set %[2]s=VALUE", f.Calibration, k.Name)
	}
	f.Set = lo.Assign(external.Settings(c.Knobs), f.Set)
	return f, c, warn.All(warnings)
}
