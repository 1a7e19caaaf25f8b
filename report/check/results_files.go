package check

import (
	"encoding/csv"
	"io"
	"strconv"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/report/chart"
	"stepcheck/report/page"
)

// WriteFiles writes check.json, results.csv, the plots and report.html, each to what create
// returns for its name. The page quotes command.
func (r *ResultsReport) WriteFiles(create func(name string) (io.Writer, error), command string) error {
	return r.page(command).WriteFiles(create, page.Files{"check.json": page.JSON(r), "results.csv": r.writeCSV})
}

func (r *ResultsReport) writeCSV(w io.Writer) error {
	records := [][]string{{
		"file", "line", "model", "device", "measured_tpot_ms", "projected_tpot_ms", "measured_ttft_ms", "projected_ttft_ms",
		"measured_output_tok_s", "projected_output_tok_s", "error",
	}}
	for _, result := range r.Results {
		record := []string{human.CSVText(result.Source.File), strconv.Itoa(result.Source.Line), human.CSVText(result.Model), human.CSVText(result.Device)}
		for _, f := range figures {
			record = append(record, human.Cell(f.of(result.Measured)), human.Cell(f.of(result.Projected)))
		}
		cause := ""
		if result.Err != nil {
			cause = result.Err.Error()
		}
		records = append(records, append(record, human.CSVText(cause)))
	}
	return csv.NewWriter(w).WriteAll(records)
}

func (r *ResultsReport) page(command string) *page.Page {
	p := &page.Page{
		Title: "A model against benchmark results", Subtitle: r.Runs[0].Projector, Verdict: r.verdict() + " " + r.summary(),
		Tone:  map[Outcome]page.Tone{Passed: page.Good, Failed: page.Bad, Errored: page.Bad}[r.Outcome],
		Notes: r.Notes, Command: command,
		Lead: []page.Table{{Title: "By device", Note: "An error is (projected - measured) / measured. Bias is its mean, and MAPE the mean of its size.", Table: r.deviceTable()}},
	}
	for _, v := range r.Runs {
		for _, f := range v.Failures {
			p.Findings = append(p.Findings, page.Finding{Kind: f.Kind, Message: v.Name + ", " + f.String()})
		}
	}
	for _, f := range figures {
		p.Plots = appendPlot(p.Plots, f, f.samples(r.Results), func(s sample) string { return s.device })
	}
	speedup := figure{key: speedupKey, name: "speed-up in TPOT", unit: "between two devices"}
	p.Plots = appendPlot(p.Plots, speedup, r.pairs, func(s sample) string { return s.model })
	if len(r.Speedups) > 0 {
		p.Tables = append(p.Tables, page.Table{Title: "Speed-ups between devices", Table: r.speedupTable(),
			Note: "A pair is two results that differ only in their device. It has a winner if one is measured over 5% faster."})
	}
	for _, label := range lo.Uniq(lo.Map(r.Errors, func(e LabelError, _ int) string { return e.Label })) {
		p.Tables = append(p.Tables, page.Table{Title: "By " + label, Table: r.labelTable(label)})
	}
	return p
}

// appendPlot adds the plot of projected against measured, unless it would be empty.
func appendPlot(plots []page.Plot, f figure, samples []sample, colourBy func(sample) string) []page.Plot {
	samples = projectedOnly(samples)
	if len(samples) == 0 {
		return plots
	}
	c := chart.Chart{
		Title: "Projected against measured " + f.name, Tall: true, Series: tenPercentOff(samples),
		X: chart.Axis{Label: "measured (" + f.unit + ")", Log: true}, Y: chart.Axis{Label: "projected (" + f.unit + ")", Log: true},
		Note: human.Count(len(samples)) + " points; MAPE " + human.Percent(groupOf(samples, whole, "").MAPEPct),
	}
	for name, alike := range sorted(lo.GroupBy(samples, colourBy)) {
		points := lo.Map(alike, func(s sample, _ int) chart.Point { return chart.Point{X: s.measured, Y: s.projected} })
		c.Series = append(c.Series, chart.Series{Name: name, Kind: chart.Dots, Points: points})
	}
	return append(plots, page.Plot{Name: f.key, Chart: c, Caption: "Above the dashed lines, the model's " + f.name + " is over 10% too high."})
}

// tenPercentOff returns the two guides between which a projection is within 10% of its measurement.
func tenPercentOff(samples []sample) []chart.Series {
	measured := lo.Map(samples, func(s sample, _ int) float64 { return s.measured })
	least, most := lo.Min(measured)/1.05, lo.Max(measured)*1.05
	guide := func(name string, factor float64) chart.Series {
		return chart.Series{Name: name, Kind: chart.Guide, Points: []chart.Point{{X: least, Y: least * factor}, {X: most, Y: most * factor}}}
	}
	return []chart.Series{guide("10% off", 1.1), guide("", 0.9)}
}
