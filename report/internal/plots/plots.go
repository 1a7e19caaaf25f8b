// Package plots chooses what a replay's plots show.
package plots

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report/chart"
	"stepcheck/report/internal/gpu"
	"stepcheck/report/internal/tally"
	"stepcheck/report/page"
)

// mostDots is how many steps a scatter shows, beside the outliers.
const mostDots = 4000

// A Run is what is plotted.
type Run struct {
	*tally.Tally
	Simulated     bool
	WallClock     bool         // the run's clock is wall time
	Named         []int        // the engines that findings are about
	PeakFLOPs     float64      // a second, of one device; 0 if unknown
	PeakBandwidth float64      // bytes a second, likewise
	Telemetry     *gpu.History // may be nil
}

// Names lists every plot that Of may return.
func Names() []string {
	return []string{
		"projected-vs-actual", "efficiency", "error-distribution", "load", "error-by-tokens", "error-by-context",
		"error-heat-map", "roofline", "telemetry", "latency",
	}
}

// Of returns a run's plots but those of [Latency] and [Load], not yet drawn.
func Of(r Run) []page.Plot {
	p := plotter{Run: r, steps: thin(r.Tally)}
	plots := []page.Plot{
		p.projectedVsActual(), p.efficiency(), p.errorDistribution(),
		p.errorBy("tokens", "tokens in the step", func(s *tally.Step) int { return s.Tokens }),
		p.errorBy("context", "context: tokens cached before the step, over all its requests", func(s *tally.Step) int { return s.Context }),
		p.heatMap(),
	}
	if slices.ContainsFunc(p.steps, func(s tally.Step) bool { return s.FLOPs > 0 && s.Bytes > 0 }) {
		plots = append(plots, p.roofline())
	}
	if r.Telemetry != nil {
		plots = append(plots, p.telemetry())
	}
	return plots
}

type plotter struct {
	Run
	steps []tally.Step // those that scatters show
}

// thin returns evenly spaced steps of the sample, and the outliers.
func thin(t *tally.Tally) []tally.Step {
	if t.Scored <= mostDots {
		return t.Sample
	}
	steps := slices.Grow(t.Worst.Steps(tally.TopSize), mostDots)
	for i := range mostDots {
		steps = append(steps, t.Sample[i*len(t.Sample)/mostDots])
	}
	slices.SortFunc(steps, func(a, b tally.Step) int { return cmp.Compare(a.Iteration, b.Iteration) })
	return slices.Compact(steps)
}

// note returns a plot's small print.
func (r Run) note(text string) string {
	if r.Simulated {
		return "SIMULATED, not measured. " + text
	}
	return text
}

// dotsNote returns the small print of a scatter.
func (p plotter) dotsNote() string {
	if len(p.steps) == p.Scored {
		return p.note("Every scored step.")
	}
	return p.note(fmt.Sprintf("%s of %s steps, with the outliers.", human.Count(len(p.steps)), human.Count(p.Scored)))
}

func phaseColor(phase model.Phase) chart.Color {
	return [model.NumPhases]chart.Color{chart.Blue, chart.Orange, chart.Green}[phase]
}

// dots returns a scatter of the steps, a series for each phase.
func (p plotter) dots(place func(*tally.Step) chart.Point) []chart.Series {
	var series []chart.Series
	for phase := range model.Phase(model.NumPhases) {
		s := chart.Series{Name: phase.String(), Kind: chart.Dots, Color: phaseColor(phase)}
		for i := range p.steps {
			if p.steps[i].Phase == phase {
				s.Points = append(s.Points, place(&p.steps[i]))
			}
		}
		if len(s.Points) > 0 {
			series = append(series, s)
		}
	}
	return series
}

// zoomed returns an axis that holds mark and the bulk of the steps' values, so that a few
// outliers do not flatten the rest, and a note if that puts any at the edge.
func (p plotter) zoomed(label string, mark float64, value func(*tally.Step) float64) (chart.Axis, string) {
	values := make([]float64, min(len(p.Sample), mostDots))
	for i := range values {
		values[i] = value(&p.Sample[i*len(p.Sample)/len(values)])
	}
	slices.Sort(values)
	at := func(q float64) float64 { return values[int(math.Round(q*float64(len(values)-1)))] }
	reach := 4 * (at(0.95) - at(0.05))
	low, high := min(max(at(0.005), at(0.05)-reach), mark), max(min(at(0.995), at(0.95)+reach), mark)
	pad := max((high-low)/4, math.Abs(mark)/100, 0.01)
	axis := chart.Axis{Label: label, Min: low - pad, Max: high + pad}
	if slices.ContainsFunc(p.steps, func(s tally.Step) bool { return value(&s) < axis.Min || value(&s) > axis.Max }) {
		return axis, p.dotsNote() + " Those off the scale are drawn at its edge."
	}
	return axis, p.dotsNote()
}
