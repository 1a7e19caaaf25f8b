package chart

import (
	"cmp"
	"image/color"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"
	"gonum.org/v1/plot"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

// fewPoints is the most that a series can have and still be drawn with large dots.
const fewPoints = 40

const largeDot vg.Length = 2.6

// grid draws a faint line at each tick.
func (f field) grid(vertical bool) {
	style, x, y := draw.LineStyle{Color: rgb(faint), Width: 0.6}, &f.plot.X, &f.plot.Y
	for _, t := range y.Tick.Marker.Ticks(y.Min, y.Max) {
		f.StrokeLine2(style, f.Min.X, f.Y(y.Norm(t.Value)), f.Max.X, f.Y(y.Norm(t.Value)))
	}
	if vertical {
		for _, t := range x.Tick.Marker.Ticks(x.Min, x.Max) {
			f.StrokeLine2(style, f.X(x.Norm(t.Value)), f.Min.Y, f.X(x.Norm(t.Value)), f.Max.Y)
		}
	}
}

// marks draws a chart's series.
func (f field) marks(c Chart) {
	slot, bars := 0, lo.CountBy(c.Series, func(s Series) bool { return s.Kind == Bars })
	for _, s := range c.Series {
		shift := 0.0
		switch s.Kind {
		case Line:
			f.line(s, c.tips(s))
		case Dots:
			f.dots(s, c.tips(s))
		case Guide:
			f.guide(s)
		case Bars:
			width := 0.84 * barPitch(c.Series) / float64(bars)
			shift = (float64(slot) - float64(bars-1)/2) * width
			f.bars(s, c.tips(s), shift, width)
			slot++
		}
		f.whiskers(s, shift)
	}
	f.labels(c.Series)
}

// tips returns what each point of s says of itself.
func (c Chart) tips(s Series) func(int) tip {
	return func(i int) tip {
		return func() string {
			if i < len(s.Tips) {
				return s.Tips[i]
			}
			name := cmp.Or(lo.NthOrEmpty(s.Labels, i), s.Name)
			return strings.Join(lo.Compact([]string{name, c.X.tell(s.Points[i].X), c.Y.tell(s.Points[i].Y)}), ", ")
		}
	}
}

// barPitch returns the least distance between neighbouring bars of a series.
func barPitch(series []Series) float64 {
	pitch := math.Inf(1)
	for _, s := range series {
		for i := 1; s.Kind == Bars && i < len(s.Points); i++ {
			d := math.Abs(s.Points[i].X - s.Points[i-1].X)
			if d > 0 {
				pitch = min(pitch, d)
			}
		}
	}
	if math.IsInf(pitch, 0) {
		return 1
	}
	return pitch
}

// A field is the part of a sheet inside a chart's axes.
type field struct {
	draw.Canvas
	plot  *plot.Plot
	sheet sheet
}

// axes draws those of p in area, and returns the field inside them.
func (s sheet) axes(p *plot.Plot, area draw.Canvas) field {
	p.Draw(area)
	return field{p.DataCanvas(area), p, s}
}

// place returns where p is drawn, and whether it can be.
func (f field) place(p Point) (vg.Point, bool) {
	x, okX := norm(&f.plot.X, p.X)
	y, okY := norm(&f.plot.Y, p.Y)
	return vg.Point{X: f.X(x), Y: f.Y(y)}, okX && okY
}

func norm(a *plot.Axis, v float64) (float64, bool) {
	_, log := a.Scale.(plot.LogScale)
	if !(Axis{Log: log}).shows(v) {
		return 0, false
	}
	return a.Norm(clamp(v, a.Min, a.Max)), true
}

func clamp(v, low, high float64) float64 { return min(max(v, low), high) }

func (f field) line(s Series, tips func(int) tip) {
	style := draw.LineStyle{Color: s.Color.rgba(), Width: 1.5}
	var run []vg.Point
	flush := func() {
		if len(run) == 1 {
			f.sheet.dot(dot{at: run[0], radius: 1.5, color: s.Color.rgba(), opacity: 1})
		} else {
			f.StrokeLines(style, run)
		}
		run = run[:0]
	}
	for _, p := range s.Points {
		at, ok := f.place(p)
		if ok {
			run = append(run, at)
		} else {
			flush()
		}
	}
	flush()
	f.dots(s, tips)
}

func (f field) dots(s Series, tips func(int) tip) {
	d := dot{color: s.Color.rgba()}
	switch {
	case len(s.Points) <= fewPoints:
		d.radius, d.opacity = largeDot, 0.9
	case s.Kind == Dots:
		d.radius, d.opacity = 1.6, 0.5
	}
	for i, p := range s.Points {
		at, ok := f.place(p)
		if ok {
			d.at, d.tip = at, tips(i)
			f.sheet.dot(d)
		}
	}
}

func guideStyle(c Color) draw.LineStyle {
	return draw.LineStyle{Color: c.rgba(), Width: 1, Dashes: []vg.Length{4, 3}}
}

// guide draws a line cut to the axes. An infinite coordinate stands for "all the way".
func (f field) guide(s Series) {
	x, y := &f.plot.X, &f.plot.Y
	var path []vg.Point
	for _, p := range s.Points {
		if math.IsInf(p.X, 0) {
			p.X = clamp(p.X, x.Min, x.Max)
			if math.IsInf(p.Y, 0) {
				p.Y = p.X
			}
		} else if math.IsInf(p.Y, 0) {
			p.Y = clamp(p.Y, y.Min, y.Max)
		}
		_, ok := f.place(p)
		if ok {
			path = append(path, vg.Point{X: f.X(x.Norm(p.X)), Y: f.Y(y.Norm(p.Y))})
		}
	}
	f.StrokeLines(guideStyle(s.Color), f.ClipLinesXY(path)...)
}

func (f field) bars(s Series, tips func(int) tip, shift, width float64) {
	base := clamp(0, f.plot.Y.Min, f.plot.Y.Max)
	for i, p := range s.Points {
		from, okFrom := f.place(Point{p.X + shift - width/2, base})
		to, okTo := f.place(Point{p.X + shift + width/2, p.Y})
		if okFrom && okTo {
			f.sheet.box(from, to, s.Color.rgba(), tips(i))
		}
	}
}

func (f field) whiskers(s Series, shift float64) {
	color := s.Color.rgba()
	if s.Kind == Bars {
		color = rgb(ink)
	}
	for i := range min(len(s.Spans), len(s.Points)) {
		x := s.Points[i].X + shift
		f.whisker(Point{x, s.Spans[i].Low}, Point{x, s.Spans[i].High}, color, vg.Point{X: 3})
	}
}

// whisker joins two points, and draws a serif across each.
func (f field) whisker(from, to Point, c color.RGBA, serif vg.Point) {
	low, okLow := f.place(from)
	high, okHigh := f.place(to)
	if okLow && okHigh && low != high {
		f.StrokeLines(draw.LineStyle{Color: c, Width: 1}, []vg.Point{low, high}, []vg.Point{low.Sub(serif), low.Add(serif)}, []vg.Point{high.Sub(serif), high.Add(serif)})
	}
}

// labels writes the points' labels where they cover no other label and no large dot. One that
// finds no such place, or repeats another, is left to its point's tip.
func (f field) labels(series []Series) {
	const longest = 48
	taken, written := f.largeDots(series), map[string]bool{"": true}
	style := textStyle(smallSize, ink)
	for _, s := range series {
		for i := range min(len(s.Labels), len(s.Points)) {
			at, shown := f.place(s.Points[i])
			text := shorten(s.Labels[i], longest)
			if !shown || written[text] {
				continue
			}
			box, found := f.roomFor(vg.Point{X: style.Width(text), Y: smallSize + 2}, at, taken)
			if found {
				f.FillText(style, vg.Point{X: box.Min.X, Y: box.Max.Y}, text)
				f.leader(at, box)
				taken, written[text] = append(taken, box), true
			}
		}
	}
}

func (f field) largeDots(series []Series) (boxes []vg.Rectangle) {
	reach := vg.Point{X: largeDot + 1, Y: largeDot + 1}
	for _, s := range series {
		if s.Kind == Guide || len(s.Points) > fewPoints && len(s.Labels) == 0 {
			continue
		}
		for _, p := range s.Points {
			at, shown := f.place(p)
			if shown {
				boxes = append(boxes, vg.Rectangle{Min: at.Sub(reach), Max: at.Add(reach)})
			}
		}
	}
	return boxes
}

// roomFor returns the nearest free box of the given size beside a point, inside the axes.
func (f field) roomFor(size, at vg.Point, taken []vg.Rectangle) (vg.Rectangle, bool) {
	const gap, furthest = 6, 12
	for step := range furthest {
		for _, rise := range []vg.Length{1, -1} {
			for _, left := range []vg.Length{at.X + gap, at.X - gap - size.X} {
				box := vg.Rectangle{Max: size}.Add(vg.Point{X: left, Y: at.Y + (rise*vg.Length(step)-1)*size.Y/2})
				inside := box.Min.X >= f.Min.X && box.Max.X <= f.Max.X && box.Min.Y >= f.Min.Y && box.Max.Y <= f.Max.Y
				if inside && !slices.ContainsFunc(taken, func(other vg.Rectangle) bool { return overlap(box, other) }) {
					return box, true
				}
			}
		}
	}
	return vg.Rectangle{}, false
}

// leader joins a point to a label that is not level with it.
func (f field) leader(at vg.Point, box vg.Rectangle) {
	if at.Y < box.Min.Y || at.Y > box.Max.Y {
		edge := min(max(at.X, box.Min.X-1), box.Max.X+1)
		f.StrokeLine2(draw.LineStyle{Color: rgb(rule), Width: 0.6}, at.X, at.Y, edge, (box.Min.Y+box.Max.Y)/2)
	}
}

func overlap(a, b vg.Rectangle) bool {
	return a.Min.X < b.Max.X && b.Min.X < a.Max.X && a.Min.Y < b.Max.Y && b.Min.Y < a.Max.Y
}
