package whatif

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
)

const (
	noticeable = 0.05 // the least change in a figure that the verdict mentions
	largeMiss  = 0.15 // a simulated source that is further off than this deserves a warning
)

var latencies = []string{"mean_ttft_ms", "mean_tpot_ms", "p99_itl_ms", "mean_e2el_ms"}

func (a *Answer) usable() []*Outcome {
	return lo.Filter(a.Targets, func(o *Outcome, _ int) bool { return o.Error == "" })
}

func (a *Answer) verdict() string {
	usable := a.usable()
	switch {
	case len(usable) == 0:
		return "No target can serve these requests."
	case !a.objective.IsZero():
		return a.verdictOnSLO(usable)
	}
	best := slices.MinFunc(usable, func(x, y *Outcome) int { return cmp.Compare(a.meanChange(x), a.meanChange(y)) })
	better, worse := a.changes(best)
	name := best.Label
	if best.GPUs != a.Source.GPUs {
		name += fmt.Sprintf(" (on %s, against %d)", human.Plural(best.GPUs, "GPU"), a.Source.GPUs)
	}
	lead := lo.Ternary(len(usable) > 1, "The best balance of latencies is "+name+": ", "With "+name+", ")
	switch {
	case better == "" && worse == "":
		return lead + "no latency changes by more than 5%."
	case len(usable) > 1 && a.meanChange(best) > 0:
		return "No target has a better balance of latencies than the source. With " + best.Label + ", " + strings.Join(lo.Compact([]string{better, worse}), ", but ") + "."
	}
	return lead + strings.Join(lo.Compact([]string{better, worse}), ", but ") + "."
}

// meanChange is the sum of the logarithms of the latencies' ratios to the source's.
func (a *Answer) meanChange(o *Outcome) (sum float64) {
	for _, key := range latencies {
		change := math.Log(o.value(key) / a.Source.value(key))
		if !math.IsNaN(change) {
			sum += change
		}
	}
	return sum
}

func (a *Answer) changes(o *Outcome) (better, worse string) {
	var falls, rises []string
	for _, key := range latencies {
		c := columnOf(key)
		switch change := o.value(key)/a.Source.value(key) - 1; {
		case change < -noticeable:
			falls = append(falls, fmt.Sprintf("%s falls from %s to %s", c.name, c.of(a.Source), c.of(o)))
		case change > noticeable:
			rises = append(rises, fmt.Sprintf("%s rises from %s to %s", c.name, c.of(a.Source), c.of(o)))
		}
	}
	return strings.Join(falls, ", "), strings.Join(rises, ", ")
}

func (a *Answer) verdictOnSLO(usable []*Outcome) string {
	const key = "attainment_pct"
	c := columnOf(key)
	best := slices.MaxFunc(usable, func(x, y *Outcome) int { return cmp.Compare(x.value(key), y.value(key)) })
	text := fmt.Sprintf("With %s, %s of the requests (%s) meet the SLO %s, against %s on the source.", best.Label, c.of(best), c.rangeOf(best), a.objective, c.of(a.Source))
	near := lo.Filter(usable, func(o *Outcome, _ int) bool { return o != best && o.value(key) >= best.Ranges[key][0] })
	switch {
	case best.value(key) <= a.Source.value(key):
		return "No target beats the source. " + text
	case len(near) > 0:
		return text + " Too close to call: " + labels(near) + "."
	}
	return text
}

func labels(outcomes []*Outcome) string {
	return strings.Join(lo.Map(outcomes, func(o *Outcome, _ int) string { return o.Label }), "; ")
}

// trust says how near the simulated source comes to the measurement.
func (a *Answer) trust() string {
	var misses []string
	worst := 0.0
	for _, key := range latencies {
		miss := a.miss(key)
		if miss.Known {
			misses = append(misses, columnOf(key).name+" "+human.Signed(100*miss.Value))
			worst = max(worst, math.Abs(miss.Value))
		}
	}
	text := "Simulated as it ran, the source is off by: " + strings.Join(misses, ", ") + "."
	if worst > largeMiss {
		text += " Trust the targets no further; check the deployment and the scheduler's flags, and what 'stepcheck replay' finds."
	}
	return text
}

func (a *Answer) addNotes() {
	if a.Source.clipped > 0 {
		a.Notes = append(a.Notes, "The simulation shortens "+human.Plural(a.Source.clipped, "request")+" to the model's limit; give the server's --max-model-len.")
	}
	for _, o := range a.Targets {
		if o.Error != "" {
			a.Notes = append(a.Notes, o.Label+" does not fit: "+o.Error+".")
		}
	}
	a.noteEach(func(o *Outcome) string { return o.caveat })
	a.noteEach(func(o *Outcome) string {
		extrapolated := slices.ContainsFunc(o.warnings, func(w model.Warning) bool { return w.Kind == "extrapolated" })
		return lo.Ternary(extrapolated, "Some steps lie outside the batches that the model was fitted on", "")
	})
}

// noteEach adds a note for each text that some targets have.
func (a *Answer) noteEach(textOf func(*Outcome) string) {
	for _, alike := range lo.PartitionBy(a.usable(), textOf) {
		text := textOf(alike[0])
		if text != "" {
			a.Notes = append(a.Notes, text+": "+lo.Ternary(len(alike) > 4, human.Plural(len(alike), "target"), labels(alike))+".")
		}
	}
}
