// Package chart draws the project's plots as PNG and SVG, all in one style: a title,
// a legend above the data, readable ticks and colours that the colour-blind can tell apart.
//
// Axes and lines are gonum's. Dots, text and the encodings take shorter paths: gonum's PNG
// would cost more than the rest of a replay, and its SVG takes 80 bytes a dot.
package chart

import (
	"image/color"
	"math"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

// A Chart is one set of axes and what is drawn on them.
type Chart struct {
	Title  string
	Note   string // small print under the plot: how it was thinned, or that it is simulated
	X, Y   Axis
	Tall   bool     // nearly square, for two axes of the same quantity
	Series []Series // drawn in order, so the last lies on top
}

// A Series is a set of points drawn alike. A point that its axes cannot show (NaN, or
// not positive on a log axis) is left out, and breaks a line.
type Series struct {
	Name   string // its entry in the legend; it has none if empty
	Kind   Kind
	Color  Color
	Points []Point
	Spans  []Span   // if not empty, a vertical whisker for each point
	Labels []string // if not empty, a few words beside each point
	Tips   []string // if not empty, what each point is, for a reader who hovers over it or taps it; else its coordinates
}

// A Point is a place in the data's own units.
type Point struct{ X, Y float64 }

// A Span is a range of Y, such as a confidence interval.
type Span struct{ Low, High float64 }

// Kind says how a series is drawn.
type Kind int

// The kinds of series.
const (
	Line  Kind = iota // joined in order, and marked if the points are few
	Dots              // a scatter; thin it to a few thousand points first
	Bars              // from zero; several series stand side by side
	Guide             // a dashed reference line that does not widen the axes; see Level and Diagonal
)

// Level returns a guide across the whole chart at height y.
func Level(name string, y float64) Series {
	return Series{Name: name, Kind: Guide, Points: []Point{{math.Inf(-1), y}, {math.Inf(1), y}}}
}

// Diagonal returns the guide y = x, for a chart whose axes are both linear or both logarithmic.
func Diagonal(name string) Series {
	return Series{Name: name, Kind: Guide, Points: []Point{{math.Inf(-1), math.Inf(-1)}, {math.Inf(1), math.Inf(1)}}}
}

// A Color is one of the palette of Okabe and Ito. Past Grey, they repeat.
type Color int

// The colours. Auto takes them in turn, and is grey for a guide.
const (
	Auto Color = iota
	Blue
	Orange
	Green
	Red
	Purple
	Sky
	Black
	Grey
)

func (c Color) rgba() color.RGBA {
	palette := [...]uint32{0x0072b2, 0xe69f00, 0x009e73, 0xd55e00, 0xcc79a7, 0x56b4e9, 0x1f2933, 0x7b8794}
	return rgb(palette[uint(c-1)%uint(len(palette))])
}

func rgb(hex uint32) color.RGBA {
	return color.RGBA{R: uint8(hex >> 16), G: uint8(hex >> 8), B: uint8(hex), A: 0xff}
}

func (c Chart) height() vg.Length { return Stack{c}.height() }

func (c Chart) draw(sheet sheet) { Stack{c}.draw(sheet) }

// A Stack is charts drawn one above the other over the first one's X axis, for
// quantities with different units. The title and the note are the first chart's.
type Stack []Chart

func (s Stack) height() vg.Length {
	panels := max(len(s)-1, 0)
	if len(s) > 0 && s[0].Tall {
		panels++
	}
	return sheetHeight + panelHeight*vg.Length(panels)
}

func (s Stack) draw(sheet sheet) {
	if len(s) == 0 {
		s = Stack{{}}
	}
	height := panelHeight // of each chart but the first
	if len(s) == 2 {
		height = (sheetHeight + panelHeight) * 0.42
	}
	area := sheet.frame(s[0].Title, s[0].Note)
	var all []Series
	for _, c := range s {
		all = append(all, c.Series...)
	}
	x := s[0].X.fitX(all)
	plots, gutter := make([]*plot.Plot, len(s)), vg.Length(0)
	for i, c := range s {
		c.Y.short = i > 0 || len(s) == 2
		plots[i] = newPlot(x, c.Y.fitY(c.Series))
		gutter = max(gutter, gutterOf(plots[i], area))
	}
	for i, c := range s {
		panel := area
		if i < len(s)-1 {
			plots[i].X.Label.Text = ""
			panel.Min.Y = area.Min.Y + height*vg.Length(len(s)-1-i) + lineHeight
			area.Max.Y = panel.Min.Y - lineHeight/2
		}
		c.X = s[0].X
		c.drawPanel(sheet, plots[i], panel, gutter)
	}
}

// gutterOf returns the width that p's Y axis takes.
func gutterOf(p *plot.Plot, area draw.Canvas) vg.Length { return p.DataCanvas(area).Min.X - area.Min.X }

func (c Chart) drawPanel(sheet sheet, p *plot.Plot, area draw.Canvas, gutter vg.Length) {
	c.Series = colored(c.Series)
	area = sheet.legend(area, c.Y.Label, c.Series)
	area.Min.X += gutter - gutterOf(p, area)
	f := sheet.axes(p, area)
	f.grid(len(c.X.Names) == 0)
	f.marks(c)
}

// colored returns a copy of series in which none is Auto.
func colored(series []Series) []Series {
	out, next := make([]Series, len(series)), Blue
	for i, s := range series {
		switch {
		case s.Color != Auto:
		case s.Kind == Guide:
			s.Color = Grey
		default:
			s.Color = next
			next++
		}
		out[i] = s
	}
	return out
}
