package scenario

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/perfmodel"
)

// A Target names a deployment as changes to a source: [DEVICE][,KEY=VALUE]... A zero field keeps what the source has.
type Target struct {
	Text string // as typed; it labels the target in reports
	model.Spec
	Price Price
	Load  float64 // the factor on the traffic's rate; 0 if it is not stated

	// Extra has the keys that are no setting: factors on the device's datasheet, and any text for an external model.
	Extra map[string]string
}

// ParseTarget reads a target.
func ParseTarget(text string) (Target, error) {
	t := Target{Text: strings.TrimSpace(text), Extra: map[string]string{}}
	seen := map[string]bool{}
	for i, part := range pairs(text) {
		key, value := split(part, i == 0)
		err := t.set(key, value)
		if seen[normal(key)] {
			err = fmt.Errorf("%s is given twice", key)
		}
		if err != nil {
			return Target{}, t.blame(err)
		}
		seen[normal(key)] = true
	}
	return t, nil
}

// UnmarshalText lets a Target be a flag's value.
func (t *Target) UnmarshalText(text []byte) (err error) {
	*t, err = ParseTarget(string(text))
	return err
}

// pairs splits a target at its commas, but keeps acceptance=P and the like with the speculative=K before them.
func pairs(text string) (all []string) {
	for part := range strings.SplitSeq(text, ",") {
		key, _ := split(part, false)
		last, _ := split(lo.LastOrEmpty(all), false)
		if normal(last) == "speculative" && slices.Contains(model.SpeculationKeys(), key) {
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

// normal returns a key as the table of settings spells it.
func normal(key string) string {
	return strings.ReplaceAll(strings.ToLower(strings.TrimSpace(key)), "_", "-")
}

func kindOf(key string) model.Kind {
	setting, _ := model.LookupSetting(normal(key))
	return setting.Kind
}

func (t *Target) set(key, value string) (err error) {
	name := normal(key)
	_, isSetting := model.LookupSetting(name)
	switch {
	case key == "" || value == "":
		return errors.New("write DEVICE[,key=value]..., as in h200,tp=2, and a --to for each target")
	case name == "price":
		err = t.Price.UnmarshalText([]byte(value))
	case name == "load":
		t.Load, err = perfmodel.Factor(value)
		if err != nil {
			err = errors.New("expected a factor on the traffic, such as 1.5x")
		}
	case isSetting:
		err = t.Set(name, value)
	default:
		t.Extra[key] = value
	}
	if err != nil {
		return fmt.Errorf("%s: %w", key, err)
	}
	return nil
}

// blame names the target in an error, if there is one.
func (t Target) blame(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("target %q: %w", t.Text, err)
}

// Apply returns the job under the target's name and load.
func (t Target) Apply(job Job) (_ Job, err error) {
	job.Label = strings.TrimSpace(job.Label + " " + t.Text)
	if t.Load > 0 {
		err = job.Workload.Scale(t.Load)
	}
	return job, err
}

// KeepsBatches reports whether the target leaves alone all that decides which batches the source has.
func (t Target) KeepsBatches(source model.Spec) bool {
	return len(changes(source, t.Over(source), model.SchedulerGroup, model.ClusterGroup)) == 0 && cmp.Or(t.Load, 1) == 1
}

// unstated has the values that settings take when nothing states them, where those are the same everywhere.
var unstated = map[string]string{
	"tp": "1", "dp": "1", "pp": "1", "expert-parallel": "false", "eager": "false", "scheduling": "async", "speculative": "0",
	"block-size": "16", "enable-prefix-caching": "true", "replicas": "1", "route": "round-robin", "prefill-replicas": "0",
}

// changes returns the names of the settings, of some groups, in which two deployments differ.
func changes(a, b model.Spec, groups ...model.Group) []string {
	inA, inB := lo.Assign(unstated, a.Stated()), lo.Assign(unstated, b.Stated())
	return slices.DeleteFunc(model.SettingNames(groups...), func(name string) bool {
		return inA[name] == inB[name] || name == "device" && model.NameOneDevice(a.Device, b.Device)
	})
}

// A Price is that of one device for an hour. It is 0 if there is none.
type Price float64

// UnmarshalText reads --price, and a target's key.
func (p *Price) UnmarshalText(text []byte) error {
	price, err := strconv.ParseFloat(string(text), 64)
	if err != nil || !(price > 0) || math.IsInf(price, 0) {
		return fmt.Errorf("expected the price of one device for an hour, such as 2.50, not %q", text)
	}
	*p = Price(price)
	return nil
}

// perMillion returns the money for a million tokens, if one device makes so many a second.
func (p Price) perMillion(tokensPerSecond float64) model.Optional[float64] {
	if p == 0 || tokensPerSecond == 0 {
		return model.Optional[float64]{}
	}
	return model.Some(float64(p) / 3600 / tokensPerSecond * 1e6)
}
