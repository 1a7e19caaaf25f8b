package scenario

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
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
	var keys, values []string
	for i, part := range strings.Split(text, ",") {
		key, value := split(part, i == 0)
		switch {
		case normal(lo.LastOrEmpty(keys)) == "speculative" && slices.Contains(model.SpeculationKeys(), key): // such as acceptance=P
			values[len(values)-1] += "," + part
		case slices.ContainsFunc(keys, func(other string) bool { return normal(other) == normal(key) }):
			return Target{}, t.blame(fmt.Errorf("%s is given twice", key))
		case key == "" || value == "":
			return Target{}, t.blame(errors.New("write DEVICE[,key=value]..., as in h200,tp=2, and a --to for each target"))
		default:
			keys, values = append(keys, key), append(values, value)
		}
	}
	for i, key := range keys {
		err := t.set(key, values[i])
		if err != nil {
			return Target{}, t.blame(fmt.Errorf("%s: %w", key, err))
		}
	}
	return t, nil
}

// UnmarshalText lets a Target be a flag's value.
func (t *Target) UnmarshalText(text []byte) (err error) {
	*t, err = ParseTarget(string(text))
	return err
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
	_, isSetting := model.LookupSetting(normal(key))
	switch {
	case normal(key) == "price":
		return t.Price.UnmarshalText([]byte(value))
	case normal(key) == "load":
		t.Load, err = perfmodel.Factor(value)
		if err != nil {
			return errors.New("expected a factor on the traffic, such as 1.5x")
		}
	case isSetting:
		return t.Set(normal(key), value)
	default:
		t.Extra[key] = value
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
	if job.Stretch != nil { // it has the job's kind of load, as the readings do
		stretch, _ := t.Apply(*job.Stretch)
		job.Stretch = &stretch
	}
	for i := range job.readings { // which are made for one target
		job.readings[i].job, _ = t.Apply(job.readings[i].job)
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

// A Change is a key of a target, with the source's own value of it. That is empty if nothing shows it.
type Change struct {
	Key    string `json:"key"`
	Source string `json:"source"`
	Target string `json:"target"`
}

// Changes returns the keys in which a target differs from the source.
func (s *Source) Changes(t Target) (all []Change) {
	own := s.Spec.WithDefaults()
	d := s.deployment
	if d != nil {
		own = own.Over(d.Spec()).Over(model.Spec{MemoryShare: d.MemoryShare, MaxModelLen: d.Model.MaxLength()})
		own.BlocksOverride = cmp.Or(own.BlocksOverride, own.NumGPUBlocks, d.KVCache(own.BlockSize).Blocks)
	}
	from, to := lo.Assign(unstated, own.Stated()), t.Stated()
	for _, name := range changes(own, t.Over(own)) {
		all = append(all, Change{name, from[name], to[name]})
	}
	for _, key := range slices.Sorted(maps.Keys(t.Extra)) {
		change := Change{key, s.flags.Set[key], t.Extra[key]}
		if perfmodel.Scales(key, change.Target) {
			change.Source = "1x"
		}
		all = append(all, change)
	}
	if cmp.Or(t.Load, 1) != 1 {
		all = append(all, Change{"load", "1x", fmt.Sprint(t.Load, "x")})
	}
	return all
}

// FlagsFor tells an external model the source's own value of each figure of the datasheet that some target scales.
func FlagsFor(flags perfmodel.Flags, targets []Target) perfmodel.Flags {
	for _, t := range targets {
		for key, value := range t.Extra {
			if flags.External() && perfmodel.Scales(key, value) {
				flags.Set = lo.Assign(map[string]string{key: "1x"}, flags.Set)
			}
		}
	}
	return flags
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

// maxTargets bounds one list, far above what a heat map can show.
const maxTargets = 400

// A TargetList is one value of --to in which a key may have several values, as in tp=1,2,4, or a
// range, as in bandwidth=1x..4x. Give a slice of them the tag sep:"none".
type TargetList struct {
	Targets []Target // every combination, with the last axis changing fastest
	Axes    []Axis   // the keys that have several values
}

// An Axis is a key of a TargetList, and its values.
type Axis struct {
	Key    string
	Values []string
}

// AllTargets returns the targets of every list.
func AllTargets(lists []TargetList) []Target {
	return lo.FlatMap(lists, func(l TargetList, _ int) []Target { return l.Targets })
}

// UnmarshalText lets a TargetList be a flag's value.
func (l *TargetList) UnmarshalText(text []byte) (err error) {
	texts := []string{""}
	for _, part := range parts(string(text)) {
		values, err := part.expand()
		key := strings.TrimSpace(part.Key)
		switch {
		case err != nil:
			return fmt.Errorf("target %q: %s: %w", text, key, err)
		case len(texts)*len(values) > maxTargets:
			return fmt.Errorf("target %q: it stands for more than %d targets", text, maxTargets)
		case len(values) > 1:
			l.Axes = append(l.Axes, Axis{key, values})
		}
		texts = lo.CrossJoinBy2(texts, values, func(text, value string) string { return text + "," + strings.TrimPrefix(part.Key+"="+value, "=") })
	}
	l.Targets, err = lo.MapErr(texts, func(text string, _ int) (Target, error) { return ParseTarget(text[1:]) })
	return err
}

// parts cuts text at its commas. A bare word after KEY=VALUE is a further value of that key,
// unless it is a switch. A part that has no key has one value, which is the part.
func parts(text string) (all []Axis) {
	for part := range strings.SplitSeq(text, ",") {
		key, value, hasKey := strings.Cut(part, "=")
		last := len(all) - 1
		switch {
		case hasKey:
			all = append(all, Axis{key, []string{value}})
		case last >= 0 && all[last].Key != "" && kindOf(part) != model.Switch:
			all[last].Values = append(all[last].Values, part)
		default:
			all = append(all, Axis{"", []string{part}})
		}
	}
	return all
}

// thousands matches a list, such as 8,192 tokens, that may be one number.
var thousands = regexp.MustCompile(`(tokens|len|override)=\d{1,2},\d{3}$|=\d+,0\d\d$`)

func (a Axis) expand() (values []string, err error) {
	name := normal(a.Key)
	isNumber := kindOf(name) == model.Count || kindOf(name) == model.Share
	if thousands.MatchString(name + "=" + strings.Join(a.Values, ",")) {
		return nil, errors.New("a comma parts two values, so write 2048 without one; for two values, give the larger first")
	}
	for _, value := range a.Values {
		low, high, isRange := strings.Cut(strings.ToLower(strings.TrimSpace(value)), "..")
		steps := []string{value}
		switch {
		case isRange && strings.HasSuffix(low, "x") && strings.HasSuffix(high, "x"):
			steps, err = evenSteps(strings.TrimSuffix(low, "x"), strings.TrimSuffix(high, "x"), "x")
		case isRange && isNumber && strings.Contains(low+high, "."):
			steps, err = evenSteps(low, high, "")
		case isRange && strings.HasSuffix(name, "replicas"):
			steps, err = wholeSteps(low, high, 1, 1)
		case isRange && isNumber:
			steps, err = wholeSteps(low, high, 2, 0)
		}
		if err != nil {
			return nil, err
		}
		values = append(values, steps...)
	}
	return values, nil
}

var errRange = errors.New("a range goes from a positive number to a larger one, as in 1x..4x or 512..8192")

// evenSteps returns both ends, and the round numbers between them: at most nine values. Over a wide range they double.
func evenSteps(lowText, highText, unit string) ([]string, error) {
	low, _ := strconv.ParseFloat(lowText, 64)
	high, _ := strconv.ParseFloat(highText, 64)
	if !(low > 0 && high > low*1.001 && high < 1e9) {
		return nil, errRange
	}
	least := (high - low) / 7
	decade := math.Pow(10, math.Floor(math.Log10(least)))
	sizes := []float64{decade, 2 * decade, 2.5 * decade, 5 * decade, 10 * decade}
	step := sizes[slices.IndexFunc(sizes, func(size float64) bool { return size >= least })]
	round, place := func(n float64) float64 { return n * step }, func(v float64) float64 { return v / step }
	if high/low > 8 || low < 1 && high > 1 && math.Mod(1/step+1e-6, 1) > 1e-3 {
		power := math.Ceil(math.Log2(high/low) / 7)
		round, place = func(n float64) float64 { return math.Exp2(n * power) }, func(v float64) float64 { return math.Log2(v) / power }
	}
	values := []string{lowText + unit}
	for n := math.Floor(place(low)+1e-6) + 1; n < place(high)-1e-6; n++ {
		values = append(values, strconv.FormatFloat(round(n), 'g', 6, 64)+unit)
	}
	return append(values, highText+unit), nil
}

// wholeSteps goes from one end to the other, each value so many times the last and so many more.
func wholeSteps(lowText, highText string, times, plus int) (values []string, err error) {
	low, _ := strconv.Atoi(lowText)
	high, _ := strconv.Atoi(highText)
	if low < 1 || high <= low || high > math.MaxInt32 {
		return nil, errRange
	}
	for n := low; n < high && len(values) <= maxTargets; n = times*n + plus {
		values = append(values, strconv.Itoa(n))
	}
	return append(values, highText), nil
}
