package chart

import (
	"image/color"
	"io"

	"github.com/samber/lo"
	xfont "golang.org/x/image/font"
	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/text"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"

	"stepcheck/model/human"
)

// Lengths, in points.
const (
	sheetWidth  vg.Length = 540
	sheetHeight vg.Length = 330
	panelHeight vg.Length = 110 // of each further chart in a stack
	border      vg.Length = 14
	lineHeight  vg.Length = 16

	titleSize vg.Length = 14
	labelSize vg.Length = 11.5
	smallSize vg.Length = 10.5
)

// The colours of all that is not data.
const (
	ink   = 0x1f2933
	muted = 0x52606d
	rule  = 0x9aa5b1
	faint = 0xe4e7eb
	paper = 0xffffff
)

func sans(size vg.Length) font.Font {
	return font.Font{Typeface: "Liberation", Variant: "Sans", Size: size}
}

func textStyle(size vg.Length, color uint32) text.Style {
	return text.Style{Font: sans(size), Color: rgb(color), Handler: plot.DefaultTextHandler, YAlign: draw.YTop}
}

// frame draws the title, the note and the source, and returns the area between them.
func (s sheet) frame(title, note string) draw.Canvas {
	area := draw.Crop(draw.New(s), border, -border, border/2, -border)
	if title != "" {
		style := textStyle(titleSize, ink)
		style.Font.Weight = xfont.WeightBold
		area.FillText(style, vg.Point{X: area.Min.X, Y: area.Max.Y}, fitted(style, title, area.Size().X))
		area.Max.Y -= titleSize + 8
	}
	for _, line := range lo.Compact([]string{s.source, note}) {
		style := textStyle(smallSize-1, muted)
		area.Min.Y += lineHeight
		area.FillText(style, vg.Point{X: area.Min.X, Y: area.Min.Y - 4}, fitted(style, line, area.Size().X))
	}
	return area
}

// legend draws the Y axis's label and the named series in rows at the top of area,
// and returns what is left of it.
func (s sheet) legend(area draw.Canvas, label string, series []Series) draw.Canvas {
	const swatch, gap, mostRows = 16, 14, 5
	style := textStyle(labelSize, ink)
	label = fitted(style, label, area.Size().X)
	at := vg.Point{X: area.Min.X, Y: area.Max.Y}
	area.FillText(style, at, label)
	if label != "" {
		at.X += style.Width(label) + 2*gap
	}
	style.Color = rgb(muted)
	for _, one := range series {
		if one.Name == "" {
			continue
		}
		name := fitted(style, one.Name, area.Size().X-2*swatch)
		width := swatch + 4 + style.Width(name)
		if at.X+width > area.Max.X {
			at = vg.Point{X: area.Min.X, Y: at.Y - lineHeight}
		}
		if area.Max.Y-at.Y >= mostRows*lineHeight {
			area.FillText(style, at, "and more")
			break
		}
		s.swatch(area, one, vg.Point{X: at.X, Y: at.Y - labelSize/2 - 2}, swatch)
		area.FillText(style, vg.Point{X: at.X + swatch + 4, Y: at.Y}, name)
		at.X += width + gap
	}
	area.Max.Y = at.Y - lineHeight - 6
	return area
}

func (s sheet) swatch(area draw.Canvas, one Series, at vg.Point, width vg.Length) {
	color := one.Color.rgba()
	switch one.Kind {
	case Line:
		area.StrokeLine2(draw.LineStyle{Color: color, Width: 2}, at.X, at.Y, at.X+width, at.Y)
	case Guide:
		area.StrokeLine2(guideStyle(one.Color), at.X, at.Y, at.X+width, at.Y)
	case Dots:
		s.dot(dot{at: vg.Point{X: at.X + width - 4, Y: at.Y}, radius: 3.5, color: color, opacity: 1})
	case Bars:
		s.box(vg.Point{X: at.X + width - 9, Y: at.Y - 4}, vg.Point{X: at.X + width - 1, Y: at.Y + 4}, color, nil)
	}
}

// fitted shortens s until it is no wider than width.
func fitted(style text.Style, s string, width vg.Length) string {
	short := shorten(s, 200)
	for n := len([]rune(short)); n > 1 && style.Width(short) > width; n-- {
		short = shorten(s, n-1)
	}
	return short
}

// shorten cuts s to n characters, on one line. It keeps the end, in which names mostly differ.
func shorten(s string, n int) string {
	runes := []rune(s)
	if len(runes) > n {
		tail := (n - 1) / 2
		s = string(runes[:n-1-tail]) + "…" + string(runes[len(runes)-tail:])
	}
	return human.TerminalText(s)
}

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
