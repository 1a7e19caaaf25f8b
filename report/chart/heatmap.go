package chart

import (
	"fmt"
	"image/color"
	"math"
	"slices"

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

	// Factors says that the values are such as speed-ups: blue above 1, red below, and deepest furthest from 1.
	Factors bool
}

func (HeatMap) height() vg.Length { return sheetHeight }

// shade gives a value its colour, from -1 (blue) to 1 (red), and its text.
func (h HeatMap) shade(v float64) (shade float64, label string) {
	switch {
	case h.Factors:
		full := math.Log(1.1)
		for _, other := range slices.Concat(h.Values...) {
			if other > 0 {
				full = max(full, math.Abs(math.Log(other)))
			}
		}
		return -math.Log(v) / full, fmt.Sprintf("%.2fx", v)
	case math.Abs(v) <= 0.5:
		return 0, "0"
	}
	return v / max(h.Full, 1e-9), fmt.Sprintf("%+.0f", v)
}

func (h HeatMap) draw(sheet sheet) {
	f := sheet.axes(newPlot(h.X.fit(nil), h.Y.fit(nil)), sheet.legend(sheet.frame(h.Title, h.Note), h.Y.Label, nil))
	for y, row := range h.Values {
		for x, v := range row {
			if !math.IsNaN(v) {
				h.cell(f, Point{float64(x), float64(y)}, v)
			}
		}
	}
}

func (h HeatMap) cell(f field, at Point, v float64) {
	from, _ := f.place(Point{at.X - 0.5, at.Y - 0.5})
	to, _ := f.place(Point{at.X + 0.5, at.Y + 0.5})
	r := vg.Rectangle{Min: from.Add(vg.Point{X: 1, Y: 1}), Max: to}
	shade, label := h.shade(v)
	tells := func() string { return h.X.tell(at.X) + ", " + h.Y.tell(at.Y) + ": " + label }
	depth := min(math.Abs(shade), 1)
	deep, pale, alpha := Red.rgba(), rgb(0xf1f3f5), int(256*depth)
	if shade < 0 {
		deep = Blue.rgba()
	}
	f.sheet.box(r.Min, r.Max, color.RGBA{R: blend(pale.R, deep.R, alpha), G: blend(pale.G, deep.G, alpha), B: blend(pale.B, deep.B, alpha), A: 0xff}, tells)
	style := textStyle(smallSize, ink)
	style.XAlign, style.YAlign = draw.XCenter, draw.YCenter
	if depth > 0.7 {
		style.Color = rgb(paper)
	}
	size := r.Size()
	if style.Width(label) < size.X && smallSize < size.Y {
		f.FillText(style, r.Min.Add(vg.Point{X: size.X / 2, Y: size.Y/2 + 1}), label)
	}
}
