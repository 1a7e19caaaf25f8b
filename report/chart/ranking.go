package chart

import (
	"gonum.org/v1/plot"
	"gonum.org/v1/plot/vg"
)

// A Ranking has a level bar for each of some things with long names, listed from the top.
type Ranking struct {
	Title, Note string
	Label       string  // of the values
	Guide       float64 // if not 0, the value at which a dashed line is drawn
	Bars        []Rank
}

// A Rank is one bar of a Ranking.
type Rank struct {
	Name  string
	Value float64
	Span  Span // a whisker, unless it is empty
	Color Color
}

func (r Ranking) height() vg.Length {
	const rowHeight, frameHeight = 20, 110
	return frameHeight + rowHeight*vg.Length(len(r.Bars))
}

func (r Ranking) draw(sheet sheet) {
	const longestName, halfBar = 44, 0.33
	values, names := []float64{r.Guide}, plot.ConstantTicks{}
	for i, bar := range r.Bars {
		values = append(values, bar.Value, bar.Span.Low, bar.Span.High)
		names = append(names, plot.Tick{Value: float64(-i), Label: shorten(bar.Name, longestName)})
	}
	p := newPlot(Axis{Label: r.Label, Zero: true}.fit(values), Axis{Min: 0.4 - float64(max(1, len(r.Bars))), Max: 0.6})
	p.Y.Tick.Marker = names
	f := sheet.axes(p, sheet.frame(r.Title, r.Note))
	at := func(x, y float64) vg.Point {
		point, _ := f.place(Point{x, y})
		return point
	}
	for i, bar := range r.Bars {
		y := float64(-i)
		tells := func() string { return bar.Name + ": " + Axis{Label: r.Label}.tell(bar.Value) }
		sheet.box(at(0, y-halfBar), at(bar.Value, y+halfBar), max(bar.Color, Blue).rgba(), tells)
		f.whisker(Point{bar.Span.Low, y}, Point{bar.Span.High, y}, rgb(ink), vg.Point{Y: 3})
	}
	if r.Guide != 0 {
		f.guide(Series{Color: Black, Points: []Point{{r.Guide, p.Y.Min}, {r.Guide, p.Y.Max}}})
	}
}
