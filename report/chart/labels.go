package chart

import (
	"slices"

	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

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
