package project

import (
	"encoding/csv"
	"fmt"
	"io"
	"math"
	"strconv"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report/chart"
	"stepcheck/report/page"
	"stepcheck/report/table"
)

// WriteFiles writes projection.json, projection.csv, the plots and report.html, each to what
// create returns for its name. The page quotes command.
func (p *Projection) WriteFiles(create func(name string) (io.Writer, error), command string) error {
	return p.page(command).WriteFiles(create, page.Files{"projection.json": page.JSON(p), "projection.csv": p.writeCSV})
}

func (p *Projection) writeCSV(w io.Writer) error {
	records := [][]string{{
		"target", "device", "tp", "fits", "total_s", "speedup", "speedup_low", "speedup_high",
		"tokens_per_s_per_gpu", "decode_tokens_per_s_per_gpu", "cost_per_million_tokens", "cost_per_million_decode_tokens", "bound",
		"decode_step_s", "mixed_step_s", "prefill_step_s", "sensitivity_flops", "sensitivity_bandwidth", "sensitivity_link", "detail", "simulated",
	}}
	for _, o := range p.outcomes() {
		records = append(records, append(o.record(), string(p.Detail), strconv.FormatBool(p.Simulated)))
	}
	return csv.NewWriter(w).WriteAll(records)
}

func (o Outcome) record() []string {
	record := []string{human.CSVText(o.Label), human.CSVText(o.Device), strconv.Itoa(o.TP), ""}
	if o.Fits.Known {
		record[3] = strconv.FormatBool(o.Fits.Value)
	}
	add := func(known bool, values ...float64) {
		for _, v := range values {
			record = append(record, human.Cell(model.Optional[float64]{Value: v, Known: known}))
		}
	}
	add(true, o.TotalS, o.Speedup, o.SpeedupLow, o.SpeedupHigh, o.TokensPerSPerGPU, o.DecodeTokensPerSPerGPU)
	record = append(record, human.Cell(o.CostPerMillionTokens), human.Cell(o.CostPerMillionDecodeTokens), string(o.Bound.Value))
	for phase := range model.Phase(model.NumPhases) {
		steps, known := o.Phases[phase.String()]
		add(known, steps.StepS)
	}
	s := o.Sensitivity
	if s != nil {
		add(true, s.FLOPs, s.Bandwidth, s.Link)
	} else {
		add(false, 0, 0, 0)
	}
	return record
}

func (p *Projection) page(command string) *page.Page {
	return &page.Page{
		Title: "Projection onto other hardware", Subtitle: p.Log, Simulated: p.Simulated, Verdict: p.verdict(), Notes: p.Notes,
		Lead: []page.Table{{Title: "Targets", Note: "Tokens are prefill and decode together.", Table: p.mainTable()}},
		Plots: append(p.heatMaps(), page.Plot{
			Name: "speedup", Chart: p.chart(), Caption: "Speed-up over the source on the same batches. Whiskers are the range.",
		}),
		Tables: []page.Table{
			{Title: "Steps and sensitivity", Note: "The mean step of each phase, and the further speed-up from doubling one resource.", Table: p.stepTable()},
			{Title: "Memory of one device", Note: "The run's largest batch holds " + human.Plural(p.PeakKVTokens, "token") + ".", Table: p.memoryTable()},
		},
		Deployment: p.facts(), Command: command,
	}
}

func (p *Projection) memoryTable() table.Table {
	t := table.Table{Header: []string{"target", "deployment", "weights", "peak KV", "room for KV", "fits"}, Left: []int{1, 5}}
	for _, o := range p.outcomes() {
		m := o.Memory
		if m != nil {
			t.Add(o.Label, o.Deployment, gibibytes(m.WeightBytes), gibibytes(m.PeakKVBytes), gibibytes(m.KVSpaceBytes), o.fits())
		}
	}
	return t
}

func (p *Projection) heatMaps() (plots []page.Plot) {
	for i, g := range p.Grids {
		speedups := lo.Map(p.Targets[g.First:][:len(g.Rows)*len(g.Columns)], func(o Outcome, _ int) float64 {
			return lo.Ternary(o.Fits.Or(true), o.Speedup, math.NaN())
		})
		plots = append(plots, page.Plot{
			Name:    fmt.Sprintf("map%d_speedup", i+1),
			Caption: "Where a row or a column stops changing, more of that resource no longer pays. An empty cell does not fit.",
			Chart: chart.RatioMap{
				Title: "Speed-up on the same batches", Note: lo.Ternary(p.Simulated, page.SimulatedNote, ""), Values: lo.Chunk(speedups, len(g.Columns)),
				X: chart.Axis{Label: g.ColumnKey, Names: g.Columns}, Y: chart.Axis{Label: g.RowKey, Names: g.Rows},
			},
		})
	}
	return plots
}

func (p *Projection) chart() chart.Ranking {
	c := chart.Ranking{Title: "Speed-up on the same batches", Label: "speed-up (source = 1)", Guide: 1, Note: "The batches are held fixed."}
	if p.Simulated {
		c.Note = page.SimulatedNote
	}
	for _, o := range p.outcomes() {
		bar := chart.Rank{Name: o.Label, Value: o.Speedup, Span: chart.Span{Low: o.SpeedupLow, High: o.SpeedupHigh}, Color: chart.Blue}
		if !o.Fits.Or(true) {
			bar.Name, bar.Color = o.Label+" (does not fit)", chart.Grey
		}
		c.Bars = append(c.Bars, bar)
	}
	return c
}
