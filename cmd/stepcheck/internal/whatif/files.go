package whatif

import (
	"encoding/csv"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/target"
	"stepcheck/report/chart"
	"stepcheck/report/page"
	"stepcheck/report/table"
)

// WriteFiles writes whatif.json, whatif.csv, the plots and report.html, each to what create
// returns for its name. The page quotes command.
func (a *Answer) WriteFiles(create func(name string) (io.Writer, error), command string) error {
	return a.page(command).WriteFiles(create, page.Files{"whatif.json": page.JSON(a), "whatif.csv": a.writeCSV})
}

func (a *Answer) writeCSV(w io.Writer) error {
	header := []string{"target", "gpus", "error", "simulated_log"}
	for _, c := range columns {
		header = append(header, c.key, c.key+"_low", c.key+"_high")
	}
	records := [][]string{header}
	cell := func(v float64, known bool) string { return human.Cell(model.Optional[float64]{Value: v, Known: known}) }
	for _, o := range a.outcomes() {
		record := []string{human.CSVText(o.Label), cell(float64(o.GPUs), o.GPUs > 0), human.CSVText(o.Error), strconv.FormatBool(a.Simulated)}
		for _, c := range columns {
			r, hasRange := o.Ranges[c.key]
			record = append(record, cell(o.value(c.key), !math.IsNaN(o.value(c.key))), cell(r[0], hasRange), cell(r[1], hasRange))
		}
		records = append(records, record)
	}
	return csv.NewWriter(w).WriteAll(records)
}

// onlyInFiles are the columns that the page leaves out, so that the cost is in view.
var onlyInFiles = []string{"mean_itl_ms", "p99_e2el_ms"}

func (a *Answer) page(command string) *page.Page {
	shown := lo.Reject(a.shown(), func(c column, _ int) bool { return slices.Contains(onlyInFiles, c.key) })
	ranges := table.Table{Header: row("target", shown, func(c column) string { return c.name })}
	for _, o := range a.usable() {
		ranges.Add(row(o.Label, shown, func(c column) string { return c.rangeOf(o) })...)
	}
	p := &page.Page{
		Title: "The same requests under other settings", Subtitle: a.Log, Simulated: a.Simulated,
		Verdict: a.verdict(), Notes: append([]string{a.trust()}, a.Notes...), Deployment: a.facts(), Command: command,
		Lead: []page.Table{{Title: "Targets", Table: a.table(shown, false),
			Note: "The source is the log's own deployment, simulated. Compare the targets with it, and it with the measurement."}},
		Plots: a.heatMaps(),
	}
	if len(ranges.Rows) > 0 {
		p.Tables = []page.Table{{Title: "Ranges", Table: ranges,
			Note: "Each target is served again with every step faster, and slower, by the model's error."}}
	}
	tradeOff := a.tradeOff()
	if !math.IsNaN(a.Source.value("p99_itl_ms")) {
		p.Plots = append(p.Plots, page.Plot{Name: "tradeoff", Chart: tradeOff, Caption: "Lower and further left is better. Whiskers are the range."})
	}
	return p
}

// mostLabels is the most targets that the plot names.
const mostLabels = 12

func (a *Answer) tradeOff() chart.Chart {
	series := func(name string, color chart.Color, outcomes []*Outcome, labelled bool) chart.Series {
		s := chart.Series{Name: name, Kind: chart.Dots, Color: color}
		for _, o := range outcomes {
			s.Points = append(s.Points, chart.Point{X: o.value("mean_ttft_ms"), Y: o.value("p99_itl_ms")})
			r, has := o.Ranges["p99_itl_ms"]
			if has && labelled {
				s.Spans, s.Labels = append(s.Spans, chart.Span{Low: r[0], High: r[1]}), append(s.Labels, o.Label)
			}
		}
		return s
	}
	return chart.Chart{
		Title: "Time to the first token against pauses between tokens",
		X:     chart.Axis{Label: "mean TTFT (ms)", Log: true}, Y: chart.Axis{Label: "p99 ITL (ms)", Log: true},
		Series: []chart.Series{
			series("measured", chart.Black, []*Outcome{a.Measured}, false),
			series("source, simulated", chart.Orange, []*Outcome{a.Source}, false),
			series("targets", chart.Blue, a.usable(), len(a.Targets) <= mostLabels),
		},
	}
}

// heatMaps draws, for each list of targets with two axes, the change in each latency from the source.
func (a *Answer) heatMaps() (plots []page.Plot) {
	for i, grid := range target.Grids(a.lists) {
		for _, key := range latencies {
			c := columnOf(key)
			changes := lo.Map(a.Targets[grid.First:grid.First+grid.Size()], func(o *Outcome, _ int) float64 {
				return 100 * (o.value(key)/a.Source.value(key) - 1)
			})
			plots = append(plots, page.Plot{
				Name:    fmt.Sprintf("map%d_%s", i+1, key),
				Caption: "Blue is better than the source, and red worse. An empty cell does not fit.",
				Chart: chart.HeatMap{
					Title: "Change in " + c.name + " from the source's " + c.of(a.Source) + " (%)", Full: 100,
					X: chart.Axis{Label: grid.Columns.Key, Names: grid.Columns.Values}, Y: chart.Axis{Label: grid.Rows.Key, Names: grid.Rows.Values},
					Values: lo.Chunk(changes, len(grid.Columns.Values)),
				},
			})
		}
	}
	return plots
}
