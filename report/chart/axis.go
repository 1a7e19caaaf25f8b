package chart

import (
	"math"
	"slices"
	"strconv"
	"strings"

	"stepcheck/model/human"

	"github.com/samber/lo"
	"gonum.org/v1/plot"
	"gonum.org/v1/plot/vg/draw"
)

// An Axis describes one direction of a chart. The zero Axis is linear and fits the data.
type Axis struct {
	Label    string // with the unit, as in "actual time (ms)"
	Log      bool
	Zero     bool     // a linear axis includes 0
	Min, Max float64  // if Min < Max, the range; points beyond it are drawn at its edge
	Names    []string // categories, at 0, 1, 2 and so on

	short bool // there is room for few ticks
}

func (a Axis) shows(v float64) bool {
	return !math.IsNaN(v) && !math.IsInf(v, 0) && (!a.Log || v > 0)
}

// tell returns a value as a tip has it.
func (a Axis) tell(v float64) string {
	i := round(v)
	if i >= 0 && i < len(a.Names) {
		return strings.TrimSpace(a.Label + " " + a.Names[i])
	}
	return strings.TrimSpace(a.Label + " " + human.Whole(v))
}

func (a Axis) fitX(series []Series) Axis {
	var values []float64
	half := barPitch(series) / 2
	for _, s := range series {
		for _, p := range s.Points {
			switch s.Kind {
			case Guide:
			case Bars:
				values = append(values, p.X-half, p.X+half)
			default:
				values = append(values, p.X)
			}
		}
	}
	return a.fit(values)
}

func (a Axis) fitY(series []Series) Axis {
	var values []float64
	for _, s := range series {
		if s.Kind == Guide {
			continue
		}
		a.Zero = a.Zero || s.Kind == Bars
		for _, p := range s.Points {
			values = append(values, p.Y)
		}
		for _, span := range s.Spans {
			values = append(values, span.Low, span.High)
		}
	}
	return a.fit(values)
}

// fit gives the axis a range that holds the values, with a margin.
func (a Axis) fit(values []float64) Axis {
	const margin, extreme = 0.04, 1e100
	if len(a.Names) > 0 {
		a.Min, a.Max, a.Log = -0.5, float64(len(a.Names))-0.5, false
	}
	if a.Min < a.Max && a.shows(a.Min) && a.shows(a.Max) {
		return a
	}
	values = slices.DeleteFunc(values, func(v float64) bool {
		return !a.shows(v) || math.Abs(v) > extreme || a.Log && v < 1/extreme
	})
	if len(values) == 0 {
		values = []float64{1}
	}
	low, high := slices.Min(values), slices.Max(values)
	if a.Log {
		pad := max(math.Pow(high/low, margin), 1.05)
		a.Min, a.Max = low/pad, high*pad
		return a
	}
	if a.Zero {
		low, high = min(low, 0), max(high, 0)
	}
	pad := (high - low) * margin
	if pad <= math.Abs(high)*1e-9 {
		pad = max(math.Abs(high)/10, 1e-3)
	}
	a.Min, a.Max = low-pad, high+pad
	if low >= 0 && a.Min < 0 {
		a.Min = 0
	}
	return a
}

// ticks returns round values inside the axis's range.
func (a Axis) ticks() []plot.Tick {
	switch {
	case len(a.Names) > 0:
		return nameTicks(a.Names)
	case a.Log && a.Max/a.Min >= 4:
		return logTicks(a.Min, a.Max)
	case a.short:
		return linearTicks(a.Min, a.Max, 4)
	}
	return linearTicks(a.Min, a.Max, 8)
}

// nameTicks labels every category, or as many as there is room for.
func nameTicks(names []string) []plot.Tick {
	const room = 100 // characters across a chart
	longest := lo.Max(lo.Map(names, func(name string, _ int) int { return lo.RuneLength(name) }))
	var ticks []plot.Tick
	for i := 0; i < len(names); i += 1 + min(longest+1, room/4)*len(names)/(room+1) {
		ticks = append(ticks, plot.Tick{Value: float64(i), Label: shorten(names[i], room/4-1)})
	}
	return ticks
}

func linearTicks(low, high, most float64) []plot.Tick {
	decade := math.Pow(10, math.Floor(math.Log10((high-low)/most)))
	step := decade
	for _, factor := range []float64{2, 5, 10} {
		if (high-low)/step > most {
			step = decade * factor
		}
	}
	var ticks []plot.Tick
	for i := range int(most) + 1 {
		v := (math.Ceil(low/step) + float64(i)) * step
		if v <= high+step*1e-9 {
			ticks = append(ticks, tick(v, max(-low, high)))
		}
	}
	return ticks
}

func logTicks(low, high float64) []plot.Tick {
	decades := math.Log10(high) - math.Log10(low)
	factors := []float64{1}
	switch {
	case decades < 1.2:
		factors = []float64{1, 1.5, 2, 3, 5, 7}
	case decades < 3.5:
		factors = []float64{1, 2, 5}
	}
	var ticks []plot.Tick
	for e := math.Floor(math.Log10(low)); e <= math.Log10(high); e += math.Ceil(decades / 8) {
		for _, factor := range factors {
			v := factor * math.Pow(10, e)
			if v >= low && v <= high {
				ticks = append(ticks, tick(v, v))
			}
		}
	}
	return ticks
}

// tick labels v in the unit that suits values as large as scale.
func tick(v, scale float64) plot.Tick {
	unit, suffix := 1.0, ""
	switch {
	case v == 0:
		return plot.Tick{Label: "0"}
	case scale >= 1e9:
		unit, suffix = 1e9, "G"
	case scale >= 1e6:
		unit, suffix = 1e6, "M"
	case scale >= 1e4:
		unit, suffix = 1e3, "k"
	}
	return plot.Tick{Value: v, Label: strconv.FormatFloat(v/unit, 'g', 10, 64) + suffix}
}

// newPlot returns empty axes. The Y axis's label is the legend's to draw, level.
func newPlot(x, y Axis) *plot.Plot {
	p := plot.New()
	p.BackgroundColor = nil
	x.apply(&p.X)
	y.apply(&p.Y)
	p.X.Label.Text = shorten(x.Label, 200)
	p.X.Tick.Length, p.Y.Tick.Length = 4, 3
	p.Y.Color, p.Y.Tick.Color = rgb(paper), rgb(paper)
	return p
}

func (a Axis) apply(to *plot.Axis) {
	to.Min, to.Max, to.Padding = a.Min, a.Max, 0
	if a.Log {
		to.Scale = plot.LogScale{}
	}
	to.Tick.Marker = plot.ConstantTicks(a.ticks())
	to.LineStyle = draw.LineStyle{Color: rgb(rule), Width: 0.75}
	to.Tick.LineStyle = to.LineStyle
	to.Label.Padding = 5
	to.Label.TextStyle.Font, to.Label.TextStyle.Color = sans(labelSize), rgb(ink)
	to.Tick.Label.Font, to.Tick.Label.Color = sans(smallSize), rgb(muted)
}
