package chart

import (
	"fmt"
	"html"
	"image"
	"image/color"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"
	xfont "golang.org/x/image/font"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/vg"

	"stepcheck/model/human"
)

// units are an SVG's units in a point. Whole ones keep it short.
const units = 2

// A vector is a surface that becomes SVG. Its dots and text lie over all else.
type vector struct {
	height       vg.Length
	shapes, text strings.Builder
	dots         []dot

	color  string
	width  vg.Length
	dashes []vg.Length
	open   string // the attributes of the path that is being written, which like strokes go on
}

func (v *vector) Size() (width, height vg.Length)             { return sheetWidth, v.height }
func (v *vector) SetLineWidth(width vg.Length)                { v.width = width }
func (v *vector) SetLineDash(dashes []vg.Length, _ vg.Length) { v.dashes = dashes }
func (v *vector) SetColor(c color.Color)                      { v.color = hex(c) }
func (v *vector) dot(d dot)                                   { v.dots = append(v.dots, d) }

// What no chart uses.
func (*vector) Rotate(float64)                      {}
func (*vector) Translate(vg.Point)                  {}
func (*vector) Scale(_, _ float64)                  {}
func (*vector) Push()                               {}
func (*vector) Pop()                                {}
func (*vector) Fill(vg.Path)                        {}
func (*vector) DrawImage(vg.Rectangle, image.Image) {}

func hex(c color.Color) string {
	r, g, b, _ := c.RGBA()
	return fmt.Sprintf("#%02x%02x%02x", r>>8, g>>8, b>>8)
}

func (v *vector) place(p vg.Point) image.Point {
	return image.Pt(round(float64(p.X)*units), round(float64(v.height-p.Y)*units))
}

// path goes on with the open path if it has these attributes, and else starts one. With none, it ends it.
func (v *vector) path(attributes string) {
	if attributes == v.open {
		return
	}
	if v.open != "" {
		v.shapes.WriteString(`"/>`)
	}
	if attributes != "" {
		fmt.Fprintf(&v.shapes, `<path %s d="`, attributes)
	}
	v.open = attributes
}

// Stroke takes straight lines only.
func (v *vector) Stroke(path vg.Path) {
	attributes := fmt.Sprintf(`stroke="%s" stroke-width="%g"`, v.color, v.width*units)
	if len(v.dashes) == 2 {
		attributes += fmt.Sprintf(` stroke-dasharray="%g %g"`, v.dashes[0]*units, v.dashes[1]*units)
	}
	v.path(attributes)
	var last image.Point
	for _, part := range path {
		at := v.place(part.Pos)
		if part.Type == vg.MoveComp {
			fmt.Fprintf(&v.shapes, "M%d %d", at.X, at.Y)
		} else if at != last {
			fmt.Fprintf(&v.shapes, "l%d %d", at.X-last.X, at.Y-last.Y)
		}
		last = at
	}
}

func (v *vector) FillString(f font.Face, at vg.Point, text string) {
	p, attributes := v.place(at), ""
	if f.Font.Size != smallSize {
		attributes += fmt.Sprintf(` font-size="%g"`, f.Font.Size*units)
	}
	if f.Font.Weight == xfont.WeightBold {
		attributes += ` font-weight="bold"`
	}
	if v.color != hex(rgb(muted)) {
		attributes += ` fill="` + v.color + `"`
	}
	if len(text) > len("-0.25") { // the reader's font may be wider than the one that the layout measured
		attributes += fmt.Sprintf(` textLength="%.0f" lengthAdjust="spacingAndGlyphs"`, f.Width(text)*units)
	}
	fmt.Fprintf(&v.text, `<text x="%d" y="%d"%s>%s</text>`, p.X, p.Y, attributes, escaped(text))
}

func escaped(text string) string { return html.EscapeString(human.TerminalText(text)) }

func title(t tip) string {
	if t == nil {
		return ""
	}
	return "<title>" + escaped(t()) + "</title>"
}

func (v *vector) box(from, to vg.Point, c color.RGBA, t tip) {
	v.path("")
	r := image.Rectangle{Min: v.place(from), Max: v.place(to)}.Canon()
	fmt.Fprintf(&v.shapes, `<rect x="%d" y="%d" width="%d" height="%d" fill="%s">%s</rect>`, r.Min.X, r.Min.Y, r.Dx(), r.Dy(), hex(c), title(t))
}

// finish returns the element. A dot is a round stroke of no length, and its tip an unseen circle.
func (v *vector) finish(caption string, tips int) string {
	const dotsPerTip = 8
	var last dot
	for i, d := range spread(v.dots, func(d *dot) bool { return d.radius > 0 }, dotsPerTip*tips) {
		if i%256 == 0 || d.color != last.color || d.radius != last.radius { // dots of one path do not darken each other
			v.path("")
			v.path(fmt.Sprintf(`stroke="%s" stroke-width="%g" opacity="%g" stroke-linecap="round"`, hex(d.color), 2*d.radius*units, d.opacity))
		}
		p := v.place(d.at)
		fmt.Fprintf(&v.shapes, "M%d %dh0", p.X, p.Y)
		last = *d
	}
	v.path("")
	for _, d := range spread(v.dots, func(d *dot) bool { return d.tip != nil }, tips) {
		p := v.place(d.at)
		fmt.Fprintf(&v.shapes, `<circle cx="%d" cy="%d" r="7">%s</circle>`, p.X, p.Y, title(d.tip))
	}
	return fmt.Sprintf(`<svg viewBox="0 0 %g %g" role="img" aria-label="%s" font-size="%g" font-family="Liberation Sans,Arial,sans-serif">`+
		`<g fill="none" stroke-linejoin="bevel" pointer-events="visible">%s</g><g fill="%s" pointer-events="none">%s</g></svg>`,
		sheetWidth*units, v.height*units, escaped(caption), smallSize*units, v.shapes.String(), hex(rgb(muted)), v.text.String())
}

// spread returns about most of the dots that are wanted: one of each colour in each cell of the finest grid that leaves no more.
func spread(all []dot, wanted func(*dot) bool, most int) []*dot {
	dots := slices.DeleteFunc(lo.ToSlicePtr(all), func(d *dot) bool { return !wanted(d) })
	occupied := map[uint64]bool{}
	for side := sheetWidth / 10 / vg.Length(math.Sqrt(float64(most+1))); len(dots) > most && side < sheetWidth; side *= 1.4 {
		clear(occupied)
		dots = slices.DeleteFunc(dots, func(d *dot) bool {
			cell := uint64(d.at.X/side)<<40 | uint64(d.at.Y/side)<<24 | uint64(d.color.R)<<8 | uint64(d.color.B)
			crowded := occupied[cell]
			occupied[cell] = true
			return crowded
		})
	}
	return dots
}
