package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/benchmarks"
	"stepcheck/report"
	"stepcheck/report/chart"
)

// fitDefaults writes the file that the model is built with, and says how well it does on each data source.
func (c *calibrateCmd) fitDefaults(ctx context.Context, env *cli.Env, fitter *model.Fitter) error {
	_, err := publish(ctx, env, outputFlags{Out: c.Report, NoFiles: c.Report == ""}, func(context.Context, *cli.Env) (scored, error) {
		defaults, scores, err := fitter.FitDefaults()
		if err != nil {
			return nil, err
		}
		return scores, outdir.WriteFile(env.Command, c.Out, func(w io.Writer) error {
			encoder := json.NewEncoder(w)
			encoder.SetIndent("", " ")
			return encoder.Encode(defaults)
		})
	}, defaultsDocument)
	return err
}

// scored is the benchmarks of one data source.
type scored []model.Score

func scoredResult(s model.Score) *benchmarks.Result { return s.Label.(*benchmarks.Result) }

// errors returns a figure's absolute errors in percent, in order of size.
func (all scored) errors(of func(model.Score) (projected, measured float64)) (errs []float64) {
	for _, s := range all {
		projected, measured := of(s)
		if measured > 0 {
			errs = append(errs, 100*math.Abs(projected/measured-1))
		}
	}
	slices.Sort(errs)
	return errs
}

func (all scored) fitted() float64 {
	return lo.Mean(all.errors(func(s model.Score) (_, _ float64) { return s.Fitted.TPOT, s.Measured.TPOT }))
}

func (all scored) leftOut() float64 {
	return lo.Mean(all.errors(func(s model.Score) (_, _ float64) { return s.LeftOut.TPOT, s.Measured.TPOT }))
}

func (all scored) ttft() float64 {
	errs := all.errors(func(s model.Score) (_, _ float64) { return s.LeftOut.TTFT, s.Measured.TTFT })
	return lo.NthOr(errs, len(errs)/2, math.NaN())
}

func (all scored) held() float64 {
	return 100 * float64(lo.CountBy(all, func(s model.Score) bool {
		return max(s.LeftOut.TPOT/s.Measured.TPOT, s.Measured.TPOT/s.LeftOut.TPOT) <= s.Margin
	})) / float64(len(all))
}

// halfWidth is that of the median range, in percent of its figure.
func (all scored) halfWidth() float64 {
	factor := slices.Sorted(slices.Values(lo.Map(all, func(s model.Score, _ int) float64 { return s.Margin })))[len(all)/2]
	return 50 * (factor - 1/factor)
}

func defaultsDocument(all scored) *report.Document {
	sources := lo.PartitionBy(all, func(s model.Score) string { return scoredResult(s).DataSource() })
	plot := chart.Chart{
		Title: "TPOT, with each data source left out of the fit", Tall: true, Series: []chart.Series{chart.Diagonal("")},
		X: chart.Axis{Label: "measured TPOT (ms)", Log: true}, Y: chart.Axis{Label: "projected TPOT (ms)", Log: true},
	}
	for _, source := range sources {
		plot.Series = append(plot.Series, chart.Series{
			Name: scoredResult(source[0]).DataSource(), Kind: chart.Dots,
			Points: lo.Map(source, func(s model.Score, _ int) chart.Point {
				return chart.Point{X: 1e3 * s.Measured.TPOT, Y: 1e3 * s.LeftOut.TPOT}
			}),
			Tips: lo.Map(source, func(s model.Score, _ int) string { return scoredResult(s).Source.String() }),
		})
	}
	number := func(key string, value func(model.Score) float64) report.Column[model.Score] {
		return report.Number(key, "", nil, value)
	}
	return &report.Document{
		Title: "Defaults of the built-in model",
		Verdict: fmt.Sprintf("With each data source left out, the mean of their TPOT MAPEs is %s (%s in the fit), and the median error in TTFT %s. "+
			"The range holds %s of the results, with a median half width of %s.", human.Percent(lo.MeanBy(sources, scored.leftOut)),
			human.Percent(lo.MeanBy(sources, scored.fitted)), human.Percent(all.ttft()), human.Percent(all.held()), human.Percent(all.halfWidth())),
		Sections: []report.Section{{Title: "By data source", Plots: []chart.Plot{{Name: "left-out", Chart: plot}}, Table: report.NewTable(sources,
			report.Text("", "source", func(s scored) string { return scoredResult(s[0]).DataSource() }),
			report.Number("", "results", human.Whole, func(s scored) int { return len(s) }),
			report.Number("", "TPOT, fitted", human.Percent, scored.fitted), report.Number("", "left out", human.Percent, scored.leftOut),
			report.Number("", "TTFT, left out", human.Percent, scored.ttft), report.Number("", "range held", human.Percent, scored.held),
		)}, {Reach: report.InFile, File: "results.csv", Table: report.NewTable(all,
			report.Text("file", "", func(s model.Score) string { return scoredResult(s).Source.File }),
			number("line", func(s model.Score) float64 { return float64(scoredResult(s).Source.Line) }),
			number("grade", func(s model.Score) float64 { return float64(s.Grade) }),
			number("fitted_tpot_ms", func(s model.Score) float64 { return 1e3 * s.Fitted.TPOT }),
			number("fitted_ttft_ms", func(s model.Score) float64 { return 1e3 * s.Fitted.TTFT }),
			number("left_out_tpot_ms", func(s model.Score) float64 { return 1e3 * s.LeftOut.TPOT }),
			number("left_out_ttft_ms", func(s model.Score) float64 { return 1e3 * s.LeftOut.TTFT }),
		)}},
	}
}
