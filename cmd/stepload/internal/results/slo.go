package results

import (
	"fmt"
	"time"

	"github.com/samber/lo"

	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/report/chart"
	"stepcheck/report/page"
)

// WithSLO draws a limit, unless it is 0, on a chart of times in ms. The axis reaches the limit
// if that leaves the data a fifth of its height.
func WithSLO(c chart.Chart, limit time.Duration) chart.Chart {
	if limit == 0 {
		return c
	}
	highest := 0.0
	for _, s := range c.Series {
		highest = max(highest, lo.Max(lo.Map(s.Points, func(p chart.Point, _ int) float64 { return p.Y })))
	}
	name, level := "SLO, "+limit.String(), metrics.Milliseconds(limit)
	switch {
	case level <= highest:
	case level <= 5*highest && !c.Y.Log:
		c.Y.Max = 1.05 * level
	default:
		name += " (off the chart)"
	}
	c.Series = append(c.Series, chart.Level(name, level))
	return c
}

// RateUnit returns what a workload's rate counts.
func RateUnit(conversations bool) string {
	return lo.Ternary(conversations, "conversations", "requests")
}

// A Search is the rates that were tried for one deployment.
type Search struct {
	Name   string
	Trials []chart.Point // the attainment in percent at each rate, by rate
	Winner float64       // the highest rate that met the SLO, or 0
}

// SearchPlot shows the attainment at each rate, the share that the SLO asks for, and the winning rates.
func SearchPlot(name string, searches []Search, slo record.Objectives, attainment float64, unit, note string) page.Plot {
	c := chart.Chart{
		Title: "Requests within " + slo.String(), Note: note,
		X: chart.Axis{Label: unit + " a second", Zero: true}, Y: chart.Axis{Label: "SLO attainment (%)", Zero: true},
		Series: []chart.Series{chart.Level(fmt.Sprintf("SLO, %g%%", attainment), attainment)},
	}
	for i, s := range searches {
		line := chart.Series{Name: s.Name, Color: chart.Blue + chart.Color(i), Points: s.Trials}
		if s.Winner > 0 {
			line.Name += fmt.Sprintf(": %g", s.Winner)
			c.Series = append(c.Series, chart.Series{Kind: chart.Guide, Color: line.Color, Points: []chart.Point{{X: s.Winner}, {X: s.Winner, Y: 100}}})
		}
		c.Series = append(c.Series, line)
	}
	return page.Plot{Name: name, Chart: c, Caption: "Each dot is a rate that was tried. An upright line marks the highest that meets the SLO and can be kept up."}
}
