package replay

import (
	"fmt"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/stats"
	"stepcheck/report/chart"
)

const errorLabel = "error (%)"

func errorPct(s *step) float64 { return 100 * s.Error() }

func (p plotter) projectedVsActual() chart.Plot {
	return chart.Plot{
		Name:    "projected-vs-actual",
		Caption: "Each dot is a step. Below the dashed line, the step took longer than projected.",
		Chart: chart.Chart{
			Title: "Projected against actual time", Note: p.dotsNote(),
			X: chart.Axis{Label: "actual (ms)", Log: true}, Y: chart.Axis{Label: "projected (ms)", Log: true},
			Series: append(p.dots(func(s *step) chart.Point { return chart.Point{X: 1e3 * s.Actual, Y: 1e3 * s.Projected} }),
				chart.Diagonal("projected = actual")),
		},
	}
}

func (p plotter) errorBy(name, label string, count func(*step) int) chart.Plot {
	y, note := p.zoomed(errorLabel, 0, errorPct)
	y.Min = max(y.Min, -100)
	x := chart.Axis{Label: label, Log: name == "tokens"}
	return chart.Plot{
		Name:    "error-by-" + name,
		Caption: "Error is (projected - actual) / actual. A slope or a bend shows a cost of " + name + " that the model gets wrong.",
		Chart: chart.Chart{
			Title: "Error against " + name, Note: note, X: x, Y: y,
			Series: append(p.dots(func(s *step) chart.Point { return chart.Point{X: float64(count(s)), Y: errorPct(s)} }), chart.Level("", 0)),
		},
	}
}

func (p plotter) errorDistribution() chart.Plot {
	const bars = 40
	x, _ := p.zoomed(errorLabel, 0, errorPct)
	width := (x.Max - x.Min) / bars
	c := chart.Chart{
		Title: "Distribution of the error", Note: p.note(fmt.Sprintf("Of %s; the outermost bars hold all beyond them.", human.Plural(len(p.Sample), "step"))),
		X: chart.Axis{Label: errorLabel}, Y: chart.Axis{Label: "share of the phase's steps (%)", Zero: true},
	}
	var counts [model.NumPhases][bars]int
	for i := range p.Sample {
		s := &p.Sample[i]
		counts[s.Phase][int(min(max((errorPct(s)-x.Min)/width, 0), bars-1))]++
	}
	for phase := range model.Phase(model.NumPhases) {
		steps := lo.Sum(counts[phase][:])
		// A handful of steps would tower over the rest, each being a large share of its phase.
		if steps == 0 || steps < min(50, len(p.Sample)/20) {
			continue
		}
		s := chart.Series{Name: phase.String(), Kind: chart.Bars, Color: phaseColor(phase)}
		for i, n := range counts[phase] {
			s.Points = append(s.Points, chart.Point{X: x.Min + (float64(i)+0.5)*width, Y: 100 * float64(n) / float64(steps)})
		}
		c.Series = append(c.Series, s)
	}
	c.Series = append(c.Series, chart.Series{Kind: chart.Guide, Points: []chart.Point{{Y: math.Inf(-1)}, {Y: math.Inf(1)}}})
	return chart.Plot{Name: "error-distribution", Chart: c, Caption: "A narrow peak away from zero is a bias that calibration removes. A wide one is variation that the model does not explain."}
}

func (p plotter) heatMap() chart.Plot {
	const mostColumns, mostRows = 14, 12
	x, column := p.octaves("tokens in the step (for a decode step, requests)", mostColumns, (*step).Size)
	y, row := p.octaves("context (tokens)", mostRows, func(s *step) int { return s.Context })
	var cells [mostRows][mostColumns]cell
	for i := range p.Sample {
		s := &p.Sample[i]
		cells[row(s)][column(s)].add(s)
	}
	m := chart.HeatMap{Title: "Error by size and context", Note: p.note("Error (%) of the summed times. Each class starts at its label."), Full: 10, X: x, Y: y}
	for _, row := range cells[:len(y.Names)] {
		values := make([]float64, len(x.Names))
		for i := range values {
			values[i] = 100 * (row[i].Efficiency() - 1)
			if row[i].Steps*100 >= len(p.Sample) {
				m.Full = max(m.Full, 1.5*math.Abs(values[i]))
			}
		}
		m.Values = append(m.Values, values)
	}
	return chart.Plot{Name: "error-heat-map", Chart: m, Caption: "Blue: the steps took longer than projected. Red: they took less."}
}

// octaves returns one side of a heat map, and the place of a step along it. The first place holds all that are lower.
func (p plotter) octaves(label string, most int, count func(*step) int) (chart.Axis, func(*step) int) {
	used := lo.Times(len(p.Sample), func(i int) int { return stats.Octave(count(&p.Sample[i])) })
	last := slices.Max(used)
	first, axis := max(slices.Min(used), last-most+1), chart.Axis{Label: label}
	for octave := first; octave <= last; octave++ {
		switch low := stats.OctaveRange(octave).Low; {
		case octave == first && first > slices.Min(used):
			axis.Names = append(axis.Names, "0")
		case low >= 1<<20:
			axis.Names = append(axis.Names, fmt.Sprintf("%dM", low>>20))
		case low >= 1<<10:
			axis.Names = append(axis.Names, fmt.Sprintf("%dk", low>>10))
		default:
			axis.Names = append(axis.Names, fmt.Sprint(low))
		}
	}
	return axis, func(s *step) int { return max(stats.Octave(count(s))-first, 0) }
}

func (p plotter) roofline(peakFLOPs, peakBandwidth float64) chart.Plot {
	const tera = 1e12
	c := chart.Chart{
		Title: "Roofline", Note: p.dotsNote() + " FLOPs and bytes are the model's; times are the log's.",
		X: chart.Axis{Label: "arithmetic intensity (FLOPs a byte)", Log: true}, Y: chart.Axis{Label: "TFLOP/s a device", Log: true},
		Series: p.dots(func(s *step) chart.Point {
			return chart.Point{X: s.FLOPs / s.Bytes, Y: s.FLOPs / s.Actual / tera}
		}),
	}
	if peakFLOPs > 0 && peakBandwidth > 0 {
		ridge := chart.Point{X: peakFLOPs / peakBandwidth, Y: peakFLOPs / tera}
		const far = 1e6
		c.Series = append(c.Series,
			chart.Series{Name: "datasheet limit", Kind: chart.Guide, Color: chart.Black, Points: []chart.Point{{X: ridge.X / far, Y: ridge.Y / far}, ridge, {X: ridge.X * far, Y: ridge.Y}}},
			chart.Series{Kind: chart.Dots, Color: chart.Black, Points: []chart.Point{ridge}})
	}
	return chart.Plot{Name: "roofline", Chart: c, Caption: "Under the slope, memory bandwidth limits a step; under the flat, compute does. The distance to the line is headroom."}
}
