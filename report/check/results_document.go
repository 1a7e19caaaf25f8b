package check

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/benchmarks"
	"stepcheck/report"
	"stepcheck/report/chart"
)

// Document returns the report for people, with check.json, results.csv and a plot of each figure.
func (r *ResultsReport) Document() *report.Document {
	d := r.Report.Document()
	d.Title, d.Subtitle, d.Verdict, d.Data = "A model against benchmark results", r.subtitle(), r.verdict()+" "+d.Verdict, r
	devices := errorsBy(r.Results, "device", func(r benchmarks.Played) string { return r.Device })
	if len(devices) > 1 {
		devices = append(devices, errorsBy(r.Results, "device", func(benchmarks.Played) string { return whole })...)
	}
	decisive, others := r.findings()
	d.Sections = append(decisive, errorSection(devices, report.Everywhere), r.outlierSection(), r.speedupSection(), report.Section{Plots: r.plots()})
	for _, rows := range lo.PartitionBy(r.Errors, func(e LabelError) string { return e.Label }) {
		reach := report.OnPage
		if slices.Contains(r.by, rows[0].Label) {
			reach = report.Everywhere
		}
		d.Sections = append(d.Sections, errorSection(rows, reach))
	}
	d.Sections = append(append(d.Sections, others...), r.resultsFile())
	return d
}

func (r *ResultsReport) subtitle() string {
	files := lo.Uniq(lo.Map(r.Results, func(p benchmarks.Played, _ int) string { return filepath.Base(p.Source.File) }))
	if len(files) > 2 {
		files = []string{human.Plural(len(files), "file")}
	}
	return strings.Join(files, " and ") + "; projector: " + r.Runs[0].Projector
}

func (r *ResultsReport) verdict() string {
	parts := lo.FilterMap(r.Runs, func(v Verdict, _ int) (string, bool) {
		return human.Percent(v.whole().MAPEPct) + " for " + v.Name, v.whole().Count > 0
	})
	if len(parts) == 0 {
		return "No result could be projected."
	}
	text := fmt.Sprintf("On %s, the MAPE is %s.", human.Plural(len(r.Results), "result"), strings.Join(parts, ", "))
	sources := lo.Filter(r.Errors, func(e LabelError, _ int) bool { return e.Label == sourceLabel && e.Figures[r.lead().key].Count > 0 })
	if len(sources) > 1 {
		mean := lo.MeanBy(sources, func(e LabelError) float64 { return e.Figures[r.lead().key].MAPEPct })
		text += fmt.Sprintf(" With each of %d data sources counting alike, it is %s for %s.", len(sources), human.Percent(mean), r.Worst.Figure)
	}
	if w := r.Worst; w.Results > 0 && w.Results < r.Runs[0].whole().Count {
		text += fmt.Sprintf(" %s is worst for %s on %s: a MAPE of %s and a bias of %s, in %s.",
			w.Figure, w.Model, w.Device, human.Percent(w.MAPEPct), human.Signed(w.BiasPct), human.Plural(w.Results, "result"))
	}
	if r.Winners.Clear > 0 {
		text += fmt.Sprintf(" The model picks the slower device in %d of %s with a clear winner.", r.Winners.Wrong, human.Plural(r.Winners.Clear, "pair"))
	}
	return text
}

// errorSection has rows of one label.
func errorSection(rows []LabelError, reach report.Reach) report.Section {
	columns := []report.Column[LabelError]{
		report.Text("", rows[0].Label, func(e LabelError) string { return e.Value }),
		report.Number("", "results", human.Whole, func(e LabelError) int { return e.Results }),
	}
	for _, f := range figures {
		columns = append(columns,
			report.Number("", f.name+" MAPE", human.Percent, func(e LabelError) float64 { return e.Figures[f.key].mape() }),
			report.Number("", "bias", human.Signed, func(e LabelError) float64 { return e.Figures[f.key].bias() }))
	}
	return report.Section{Title: "By " + rows[0].Label, Reach: reach, Table: report.NewTable(rows, columns...)}
}

func (r *ResultsReport) outlierSection() report.Section {
	f := r.lead()
	return report.Section{Title: "Outliers in " + f.name, Most: 5, Table: report.NewTable(r.Outliers,
		report.Text("", "result", func(o Outlier) string {
			return model.Position{File: filepath.Base(o.Source.File), Line: o.Source.Line}.String()
		}),
		report.Number("", "measured ("+f.unit+")", human.Number, func(o Outlier) float64 { return o.Measured }).Only(report.OnPage),
		report.Number("", "projected", human.Number, func(o Outlier) float64 { return o.Projected }).Only(report.OnPage),
		report.Number("", "error", human.Signed, func(o Outlier) float64 { return o.ErrorPct }),
		report.Text("", "setting", func(o Outlier) string { return o.Setting }))}
}

func (r *ResultsReport) speedupSection() report.Section {
	times := func(v float64) string { return fmt.Sprintf("%.2fx", v) }
	return report.Section{
		Title: "Speed-ups in TPOT", Note: "A pair is two results that differ only in their device. It has a winner if one is measured over 5% faster.",
		Table: report.NewTable(r.Speedups,
			report.Text("", "devices", func(s Speedup) string { return s.Devices }),
			report.Number("", "pairs", human.Whole, func(s Speedup) int { return s.Pairs }),
			report.Number("", "measured", times, func(s Speedup) float64 { return s.Measured }),
			report.Number("", "projected", times, func(s Speedup) float64 { return s.Projected }),
			report.Number("", "MAPE", human.Percent, func(s Speedup) float64 { return s.errors.mape() }),
			report.Number("", "bias", human.Signed, func(s Speedup) float64 { return s.errors.bias() }),
			report.Text("", "wrong winner", func(s Speedup) string { return fmt.Sprintf("%d of %d", s.Wrong, s.Clear) })),
	}
}

func (r *ResultsReport) resultsFile() report.Section {
	type played = benchmarks.Played
	columns := []report.Column[played]{
		report.Text("file", "", func(p played) string { return p.Source.File }),
		report.Number("line", "", nil, func(p played) int { return p.Source.Line }),
		report.Text("model", "", func(p played) string { return p.Model }),
		report.Text("device", "", func(p played) string { return p.Device }),
	}
	for _, f := range figures {
		columns = append(columns,
			report.Number("measured_"+f.column, "", nil, func(p played) model.Optional[float64] { return f.of(p.Measured) }),
			report.Number("projected_"+f.column, "", nil, func(p played) model.Optional[float64] { return f.of(p.Projected) }))
	}
	columns = append(columns, report.Text("error", "", func(p played) string {
		if p.Err == nil {
			return ""
		}
		return p.Err.Error()
	}))
	return report.Section{Reach: report.InFile, File: "results.csv", Table: report.NewTable(r.Results, columns...)}
}

func (r *ResultsReport) plots() (plots []chart.Plot) {
	for _, f := range figures {
		plots = appendPlot(plots, f, f.points(r.Results), func(p point) string { return p.device })
	}
	speedup := figure{key: speedupKey, name: "speed-up in TPOT", unit: "between two devices"}
	return appendPlot(plots, speedup, r.pairs, func(p point) string { return p.model })
}

// appendPlot adds the plot of projected against measured, unless it would be empty.
func appendPlot(plots []chart.Plot, f figure, points []point, colourBy func(point) string) []chart.Plot {
	points = projectedOnly(points)
	if len(points) == 0 {
		return plots
	}
	measured := lo.Map(points, func(p point, _ int) float64 { return p.measured })
	least, most := lo.Min(measured)/1.05, lo.Max(measured)*1.05
	guide := func(name string, factor float64) chart.Series {
		return chart.Series{Name: name, Kind: chart.Guide, Points: []chart.Point{{X: least, Y: least * factor}, {X: most, Y: most * factor}}}
	}
	c := chart.Chart{
		Title: "Projected against measured " + f.name, Tall: true, Series: []chart.Series{guide("10% off", 1.1), guide("", 0.9)},
		X: chart.Axis{Label: "measured (" + f.unit + ")", Log: true}, Y: chart.Axis{Label: "projected (" + f.unit + ")", Log: true},
		Note: human.Count(len(points)) + " points; MAPE " + human.Percent(groupOf(points, whole, "").MAPEPct),
	}
	for name, alike := range sorted(lo.GroupBy(points, colourBy)) {
		s := chart.Series{Name: name, Kind: chart.Dots}
		for _, p := range alike {
			s.Points = append(s.Points, chart.Point{X: p.measured, Y: p.projected})
			tip := fmt.Sprintf("%s: measured %s, projected %s", p.setting(), human.Number(p.measured), human.Number(p.projected))
			if p.result != nil {
				tip += " (" + p.result.Source.String() + ")"
			}
			s.Tips = append(s.Tips, tip)
		}
		c.Series = append(c.Series, s)
	}
	return append(plots, chart.Plot{Name: f.key, Chart: c, Caption: "Above the dashed lines, the model's " + f.name + " is over 10% too high."})
}
