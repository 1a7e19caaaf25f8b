package plots

import (
	"fmt"
	"math"
	"slices"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/stats"
	"stepcheck/report/chart"
	"stepcheck/report/internal/tally"
	"stepcheck/report/page"
)

const errorLabel = "error (%)"

func (p plotter) projectedVsActual() page.Plot {
	return page.Plot{
		Name:    "projected-vs-actual",
		Caption: "Each dot is a step. Below the dashed line, the step took longer than projected.",
		Chart: chart.Chart{
			Title: "Projected against actual time", Note: p.dotsNote(),
			X: chart.Axis{Label: "actual (ms)", Log: true}, Y: chart.Axis{Label: "projected (ms)", Log: true},
			Series: append(p.dots(func(s *tally.Step) chart.Point { return chart.Point{X: 1e3 * s.Actual, Y: 1e3 * s.Projected} }),
				chart.Diagonal("projected = actual")),
		},
	}
}

func (p plotter) errorBy(name, label string, count func(*tally.Step) int) page.Plot {
	percent := func(s *tally.Step) float64 { return 100 * s.Error() }
	y, note := p.zoomed(errorLabel, 0, percent)
	y.Min = max(y.Min, -100)
	x := chart.Axis{Label: label, Log: name == "tokens"}
	return page.Plot{
		Name:    "error-by-" + name,
		Caption: "Error is (projected - actual) / actual. A slope or a bend shows a cost of " + name + " that the model gets wrong.",
		Chart: chart.Chart{
			Title: "Error against " + name, Note: note, X: x, Y: y,
			Series: append(p.dots(func(s *tally.Step) chart.Point { return chart.Point{X: float64(count(s)), Y: percent(s)} }), chart.Level("", 0)),
		},
	}
}

func (p plotter) errorDistribution() page.Plot {
	from, to, width := p.errorBins()
	c := chart.Chart{
		Title: "Distribution of the error",
		Note:  p.note(fmt.Sprintf("Every scored step, in bins of %g%%; the outermost bins hold all beyond them.", float64(width)/tally.BinsPerPercent)),
		X:     chart.Axis{Label: errorLabel}, Y: chart.Axis{Label: "share of the phase's steps (%)", Zero: true},
	}
	for phase := range model.Phase(model.NumPhases) {
		counts, steps := make([]int, (to-from)/width), 0
		for bin, n := range p.Errors[phase] {
			counts[(min(max(bin, from), to-1)-from)/width] += n
			steps += n
		}
		// A handful of steps would tower over the rest, each being a large share of its phase.
		if steps == 0 || steps < min(50, p.Scored/20) {
			if steps > 0 {
				c.Note += fmt.Sprintf(" Too few to show: %s.", phase)
			}
			continue
		}
		s := chart.Series{Name: fmt.Sprintf("%s (%s)", phase, human.Count(steps)), Kind: chart.Bars, Color: phaseColor(phase)}
		for i, n := range counts {
			middle := (float64(from)+(float64(i)+0.5)*float64(width))/tally.BinsPerPercent - 100
			s.Points = append(s.Points, chart.Point{X: middle, Y: 100 * float64(n) / float64(steps)})
		}
		c.Series = append(c.Series, s)
	}
	c.Series = append(c.Series, chart.Series{Kind: chart.Guide, Points: []chart.Point{{Y: math.Inf(-1)}, {Y: math.Inf(1)}}})
	return page.Plot{Name: "error-distribution", Chart: c, Caption: "A narrow peak away from zero is a bias that calibration removes. A wide one is variation that the model does not explain."}
}

// errorBins returns a range of the histograms that holds zero and nearly all steps, and how
// many of their bins make one bar.
func (p plotter) errorBins() (from, to, width int) {
	const zero, mostBars = 100 * tally.BinsPerPercent, 50
	from, to = zero-1, zero+1
	seen, tail := 0, p.Scored/200
	for bin := range p.Errors[0] {
		before := seen
		for phase := range p.Errors {
			seen += p.Errors[phase][bin]
		}
		if seen > tail && before < p.Scored-tail {
			from, to = min(from, bin), max(to, bin+1)
		}
	}
	for _, width = range []int{1, 2, 5, 10, 20, 50, 100} {
		if (to-from)/width <= mostBars {
			break
		}
	}
	return max(from/width-1, 0) * width, (to/width + 1) * width, width
}

func (p plotter) heatMap() page.Plot {
	const mostColumns, mostRows = 14, 12
	var cells [stats.Octaves][stats.Octaves]tally.Cell // by context, then tokens
	var columns, rows []int
	for phase := range p.Grid {
		for column := range stats.Octaves {
			for row := range stats.Octaves {
				cell := p.Grid[phase][column][row]
				if cell.Steps > 0 {
					cells[row][column].Merge(cell)
					columns, rows = append(columns, column), append(rows, row)
				}
			}
		}
	}
	x, y := newClasses(columns, mostColumns), newClasses(rows, mostRows)
	m := chart.HeatMap{
		Title: "Error by size and context", Note: p.note("Error (%) of the summed times of every scored step. Each class starts at its label."), Full: 10,
		X: chart.Axis{Label: "tokens in the step (for a decode step, requests)", Names: x.names()},
		Y: chart.Axis{Label: "context (tokens)", Names: y.names()},
	}
	merged := make([][mostColumns]tally.Cell, y.count())
	for row := range cells {
		for column, cell := range cells[row] {
			merged[y.place(row)][x.place(column)].Merge(cell)
		}
	}
	for _, row := range merged {
		values := make([]float64, x.count())
		for i := range values {
			values[i] = 100 * (row[i].Efficiency() - 1)
			if row[i].Steps*100 >= p.Scored && row[i].Steps > 0 {
				m.Full = max(m.Full, 1.5*math.Abs(values[i]))
			}
		}
		m.Values = append(m.Values, values)
	}
	return page.Plot{Name: "error-heat-map", Chart: m, Caption: "Blue: the steps took longer than projected. Red: they took less."}
}

// classes are the octaves along one side of a heat map. The first holds all that are lower.
type classes struct {
	first, last int
	pooled      bool
}

func newClasses(used []int, most int) classes {
	low, high := slices.Min(used), slices.Max(used)
	return classes{first: max(low, high-most+1), last: high, pooled: low < high-most+1}
}

func (c classes) count() int { return c.last - c.first + 1 }

func (c classes) place(octave int) int { return min(max(octave, c.first), c.last) - c.first }

func (c classes) names() []string {
	names := make([]string, c.count())
	for i := range names {
		low := stats.OctaveRange(c.first + i).Low
		switch {
		case i == 0 && c.pooled:
			names[i] = "0"
		case low >= 1<<20:
			names[i] = fmt.Sprintf("%dM", low>>20)
		case low >= 1<<10:
			names[i] = fmt.Sprintf("%dk", low>>10)
		default:
			names[i] = fmt.Sprint(low)
		}
	}
	return names
}

func (p plotter) roofline() page.Plot {
	const tera = 1e12
	c := chart.Chart{
		Title: "Roofline", Note: p.dotsNote() + " FLOPs and bytes are the model's; times are the log's.",
		X: chart.Axis{Label: "arithmetic intensity (FLOPs a byte)", Log: true}, Y: chart.Axis{Label: "TFLOP/s a device", Log: true},
		Series: p.dots(func(s *tally.Step) chart.Point {
			return chart.Point{X: s.FLOPs / s.Bytes, Y: s.FLOPs / s.Actual / tera}
		}),
	}
	if p.PeakFLOPs > 0 && p.PeakBandwidth > 0 {
		ridge := chart.Point{X: p.PeakFLOPs / p.PeakBandwidth, Y: p.PeakFLOPs / tera}
		const far = 1e6
		c.Series = append(c.Series,
			chart.Series{Name: "datasheet limit", Kind: chart.Guide, Color: chart.Black, Points: []chart.Point{{X: ridge.X / far, Y: ridge.Y / far}, ridge, {X: ridge.X * far, Y: ridge.Y}}},
			chart.Series{Kind: chart.Dots, Color: chart.Black, Points: []chart.Point{ridge}})
	}
	return page.Plot{Name: "roofline", Chart: c, Caption: "Under the slope, memory bandwidth limits a step; under the flat, compute does. The distance to the line is headroom."}
}
