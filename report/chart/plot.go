package chart

import (
	"image/color"
	"io"

	"gonum.org/v1/plot/vg"
)

// A Plot is a picture with its caption.
type Plot struct {
	Name    string // of its file, less ".png"
	Caption string // how to read it; also the text for those who cannot see it
	Chart   Picture
}

// A Picture is a [Chart], [Stack], [HeatMap] or [Ranking].
type Picture interface {
	height() vg.Length
	draw(sheet)
}

// WritePNG writes the picture with its source in small print, so that it can stand alone.
func (p Plot) WritePNG(w io.Writer, source string) error {
	height := p.Chart.height()
	if source != "" {
		height += lineHeight
	}
	image := newRaster(height)
	p.Chart.draw(sheet{image, source})
	return image.finish(w)
}

// SVG returns the picture as an element of a page. Its size follows tips, the most points
// that say what they are. Where points crowd, one stands for its neighbours; a lone one stays.
func (p Plot) SVG(tips int) string {
	drawing := &vector{height: p.Chart.height()}
	p.Chart.draw(sheet{surface: drawing})
	return drawing.finish(p.Caption, tips)
}

// A surface is a canvas with direct ways to draw what a chart has much of. It is never
// rotated or moved.
type surface interface {
	vg.CanvasSizer
	box(from, to vg.Point, c color.RGBA, t tip) // fills the rectangle between two corners
	dot(dot)
}

// A sheet is what a picture is drawn on.
type sheet struct {
	surface
	source string
}

// A dot is a disc. One without a radius only marks the place of its tip.
type dot struct {
	at      vg.Point
	radius  vg.Length
	color   color.RGBA
	opacity float64
	tip     tip
}

// A tip says what a mark is. It may be nil. Few are ever called.
type tip func() string
