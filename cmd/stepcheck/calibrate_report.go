package main

import (
	"fmt"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report"
)

// A heldOutRow is a fit's error on one phase of a log, or one figure of a deployment's results.
type heldOutRow struct {
	run *model.FittedRun
	model.HeldOutError
	first bool // of its run
}

// calibrationDocument says what a calibration found, which was written to a file.
func calibrationDocument(c *model.Calibration, file string) *report.Document {
	d := &report.Document{
		Title: "Calibration", Simulated: c.Simulated(), Verdict: calibrationVerdict(c),
		Next: []report.Action{{Text: "Add it to any command", Command: human.Quote([]string{"--calibration", file})}},
	}
	for _, fit := range c.Fits {
		d.Sections = append(d.Sections, parameterSection(fit), heldOutSection(fit), extentSection(fit), kernelSection(fit))
	}
	return d
}

func calibrationVerdict(c *model.Calibration) string {
	var before, after, runs float64
	for _, fit := range c.Fits {
		for _, run := range fit.Runs {
			if len(run.HeldOut) > 0 {
				before, after, runs = before+run.HeldOut[0].BeforePct, after+run.HeldOut[0].AfterPct, runs+1
			}
		}
		for _, k := range fit.Kernels {
			before, after, runs = before+k.BeforePct, after+k.AfterPct, runs+1
		}
	}
	first := lo.FirstOrEmpty(c.Fits[0].Parameters)
	if runs == 0 && first.Name == "level" {
		return fmt.Sprintf("Windows tell only the model's level: its times are multiplied by %s.", human.Ratio(first.Value))
	}
	if runs == 0 {
		return "Fitted, but there is too little to measure the error on."
	}
	return fmt.Sprintf("On what the fit did not see, the error goes from %s to %s.", human.Percent(before/runs), human.Percent(after/runs))
}

func parameterSection(fit model.DeviceFit) report.Section {
	unit := func(p model.Parameter) report.Unit {
		if strings.HasSuffix(p.Name, "_s") {
			return human.Seconds
		}
		return human.Ratio
	}
	return report.Section{Title: fit.Device.ID + ", " + fit.Scheduling + " scheduling", Table: report.NewTable(fit.Parameters,
		report.Text("", "parameter", func(p model.Parameter) string { return p.Name }),
		report.Text("", "of", func(p model.Parameter) string { return p.Kernel }),
		report.Mixed("", "fitted", unit, func(p model.Parameter) float64 { return p.Value }).Caveat(parameterNote),
		report.Mixed("", "default", unit, func(p model.Parameter) float64 { return p.Default }),
	)}
}

func parameterNote(p model.Parameter) string {
	var notes []string
	if p.AtBound {
		notes = append(notes, "at its bound")
	}
	if !p.Informed {
		notes = append(notes, "hardly measured")
	}
	if len(p.TiedTo) > 0 {
		notes = append(notes, "tied to "+strings.Join(p.TiedTo, ", "))
	}
	return strings.Join(notes, "; ")
}

func heldOutSection(fit model.DeviceFit) report.Section {
	var rows []heldOutRow
	var methods []string
	for _, run := range fit.Runs {
		for i, e := range run.HeldOut {
			rows = append(rows, heldOutRow{&run, e, i == 0})
		}
		method := "Of a log's ten blocks of time, the odd ones are projected by a fit to the even ones, and the reverse."
		if run.Benchmarks > 0 {
			method = "Every second deployment of the results, or load if there is one deployment, is played with a fit to the rest."
		}
		methods = append(methods, method)
	}
	return report.Section{Title: "Held-out MAPE", Note: strings.Join(lo.Uniq(methods), " "), Table: report.NewTable(rows,
		report.Text("", "run", heldOutRow.name).Caveat(heldOutRow.outliers),
		report.Text("", "of", func(r heldOutRow) string { return r.Phase }),
		report.Number("", "count", func(n float64) string { return human.Count(int(n)) }, func(r heldOutRow) int { return r.Steps }),
		report.Number("", "before", human.Percent, func(r heldOutRow) float64 { return r.BeforePct }),
		report.Number("", "after", human.Percent, func(r heldOutRow) float64 { return r.AfterPct }),
	)}
}

func (r heldOutRow) name() string {
	switch {
	case !r.first:
		return ""
	case r.run.Benchmarks > 0:
		return r.run.Deployment
	}
	return r.run.Name
}

func (r heldOutRow) outliers() string {
	if !r.first || r.run.Outliers == 0 {
		return ""
	}
	return "About " + human.Plural(r.run.Outliers, "step") + " took over twice or under half the projected time."
}

func kernelSection(fit model.DeviceFit) report.Section {
	return report.Section{Title: "Held-out median error", Note: "Every second timing is projected by a fit to the rest.", Table: report.NewTable(fit.Kernels,
		report.Text("", "kernel", func(k model.KernelError) string { return k.Kernel }),
		report.Number("", "before", human.Percent, func(k model.KernelError) float64 { return k.BeforePct }),
		report.Number("", "after", human.Percent, func(k model.KernelError) float64 { return k.AfterPct }),
	)}
}

func extentSection(fit model.DeviceFit) report.Section {
	s := report.Section{Title: "Steps fitted"}
	for _, run := range fit.Runs {
		if run.Steps > 0 {
			s.Items = append(s.Items, report.Item{Label: run.Name, Aside: human.Plural(run.Steps, "step"), Details: []string{
				fmt.Sprintf("%s; detail %s", run.Deployment, run.Detail), "decode: " + extent(run.Decode), "with prefill: " + extent(run.WithPrefill),
			}})
		}
	}
	return s
}

func extent(r model.Range) string {
	if r.MaxTokens == 0 {
		return "none, so such steps will be extrapolated"
	}
	return fmt.Sprintf("%s to %s tokens, up to %s requests and %s of context",
		human.Count(r.MinTokens), human.Count(r.MaxTokens), human.Count(r.MaxRequests), human.Count(r.MaxContext))
}
