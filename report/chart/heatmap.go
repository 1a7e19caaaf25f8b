package chart

import (
	"fmt"
	"image/color"
	"math"
	"slices"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

// A HeatMap shows signed values on a grid of categories: blue below zero, red above,
// and each with its number.
type HeatMap struct {
	Title, Note string
	X, Y        Axis        // their Names are the columns, and the rows from the bottom
	Values      [][]float64 // by row, then column; NaN leaves a cell empty
	Full        float64     // the size of value that gets the deepest colour
}

func (HeatMap) height() vg.Length { return sheetHeight }

func (h HeatMap) draw(sheet sheet) {
	h.drawShaded(sheet, func(v float64) (float64, string) {
		if math.Abs(v) <= 0.5 {
			return 0, "0"
		}
		return v / max(h.Full, 1e-9), fmt.Sprintf("%+.0f", v)
	})
}

// A RatioMap is a heat map of factors, such as speed-ups: blue above 1, and red below.
type RatioMap struct {
	Title, Note string
	X, Y        Axis
	Values      [][]float64
}

func (RatioMap) height() vg.Length { return sheetHeight }

// draw gives the factor furthest from 1 the deepest colour.
func (r RatioMap) draw(sheet sheet) {
	full := math.Log(1.1)
	for _, v := range slices.Concat(r.Values...) {
		if v > 0 {
			full = max(full, math.Abs(math.Log(v)))
		}
	}
	h := HeatMap{Title: r.Title, Note: r.Note, X: r.X, Y: r.Y, Values: r.Values}
	h.drawShaded(sheet, func(v float64) (float64, string) { return -math.Log(v) / full, fmt.Sprintf("%.2fx", v) })
}

// A shading gives a value its colour, from -1 (blue) to 1 (red), and its text.
type shading func(v float64) (shade float64, label string)

func (h HeatMap) drawShaded(sheet sheet, shade shading) {
	area := sheet.legend(sheet.frame(h.Title, h.Note), h.Y.Label, nil)
	p := newPlot(h.X.fit(nil), h.Y.fit(nil))
	p.Add(cells{h, sheet, shade})
	p.Draw(area)
}

type cells struct {
	HeatMap
	sheet sheet
	shade shading
}

func (m cells) Plot(c draw.Canvas, p *plot.Plot) {
	f := field{c, p, m.sheet}
	for y, row := range m.Values {
		for x, v := range row {
			if math.IsNaN(v) {
				continue
			}
			from, _ := f.place(Point{float64(x) - 0.5, float64(y) - 0.5})
			to, _ := f.place(Point{float64(x) + 0.5, float64(y) + 0.5})
			m.cell(c, vg.Rectangle{Min: from.Add(vg.Point{X: 1, Y: 1}), Max: to}, v, Point{float64(x), float64(y)})
		}
	}
}

func (m cells) cell(c draw.Canvas, r vg.Rectangle, v float64, at Point) {
	shade, label := m.shade(v)
	tells := func() string { return m.X.tell(at.X) + ", " + m.Y.tell(at.Y) + ": " + label }
	depth := min(math.Abs(shade), 1)
	deep, pale, alpha := Red.rgba(), rgb(0xf1f3f5), int(256*depth)
	if shade < 0 {
		deep = Blue.rgba()
	}
	m.sheet.box(r.Min, r.Max, color.RGBA{R: blend(pale.R, deep.R, alpha), G: blend(pale.G, deep.G, alpha), B: blend(pale.B, deep.B, alpha), A: 0xff}, tells)
	style := textStyle(smallSize, ink)
	style.XAlign, style.YAlign = draw.XCenter, draw.YCenter
	if depth > 0.7 {
		style.Color = rgb(paper)
	}
	size := r.Size()
	if style.Width(label) < size.X && smallSize < size.Y {
		c.FillText(style, r.Min.Add(vg.Point{X: size.X / 2, Y: size.Y/2 + 1}), label)
	}
}
