package describe

import (
	"fmt"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report/table"
)

// Held-out MAPEs, in percent.
const (
	poorFit = 15 // above it, a fit is not to be relied on
	// Above this the deployment is more likely wrong than the defaults are. The fit would hide that.
	poorDefaults = 30
)

const checkDeployment = "check the device, tp, precision, scheduling and clock"

// Calibration returns each fit's parameters and held-out errors, for a terminal.
func Calibration(c *model.Calibration) string {
	var b strings.Builder
	var methods []string
	for _, fit := range c.Fits {
		fmt.Fprintf(&b, "%s, %s scheduling\n\n%s\n", human.TerminalText(fit.Device.ID), fit.Scheduling, parameters(fit))
		results, logs := lo.FilterReject(fit.Runs, func(run model.FittedRun, _ int) bool { return run.Benchmarks > 0 })
		for _, run := range logs {
			b.WriteString(fittedRun(run) + "\n")
			methods = append(methods, "Held out: of ten blocks of time, the odd ones are projected by a fit to the even ones, and the reverse.\n")
		}
		if len(results) > 0 {
			b.WriteString(fittedResults(results).String() + "\n")
			methods = append(methods, "Held out: every second deployment of a device's results, or load if it has one deployment, "+
				"is played with a fit to the rest.\n")
		}
	}
	return b.String() + strings.Join(lo.Uniq(methods), "")
}

func fittedResults(runs []model.FittedRun) table.Table {
	t := table.Table{Header: []string{"held-out MAPE, before and after", "results", "TPOT", "TTFT", "throughput"}, Indent: 2}
	for _, run := range runs {
		cells := []string{run.Deployment, human.Count(run.Benchmarks)}
		for _, figure := range []string{"tpot", "ttft", "throughput"} {
			e, found := lo.Find(run.HeldOut, func(e model.HeldOutError) bool { return e.Phase == figure })
			cells = append(cells, lo.Ternary(found, human.Percent(e.BeforePct)+" to "+human.Percent(e.AfterPct), "-"))
		}
		t.Add(cells...)
	}
	return t
}

func parameters(fit model.DeviceFit) table.Table {
	t := table.Table{Header: []string{"parameter", "fitted", "default", ""}, Left: []int{3}, Indent: 2}
	for _, p := range fit.Parameters {
		var notes []string
		if p.AtBound {
			notes = append(notes, "at its bound")
		}
		if !p.Informed {
			notes = append(notes, "the measurements say little about it")
		}
		if len(p.TiedTo) > 0 {
			notes = append(notes, "cannot be separated from "+strings.Join(p.TiedTo, ", "))
		}
		t.Add(p.Name, value(p.Name, p.Value), value(p.Name, p.Default), strings.Join(notes, "; "))
	}
	return t
}

func value(name string, x float64) string {
	if strings.HasSuffix(name, "_s") {
		return human.Seconds(x)
	}
	return human.Ratio(x)
}

func fittedRun(run model.FittedRun) string {
	var b strings.Builder
	fmt.Fprintf(&b, "  %s: %s\n    %s steps", human.TerminalText(run.Name), human.TerminalText(run.Deployment), human.Count(run.Steps))
	if run.Simulated {
		b.WriteString(" (simulated)")
	}
	fmt.Fprintf(&b, ", detail %s", run.Detail)
	if run.Outliers > 0 {
		fmt.Fprintf(&b, "; about %s over twice or under half their projected time", human.Count(run.Outliers))
	}
	fmt.Fprintf(&b, "\n    decode: %s\n    with prefill: %s\n", extent(run.Decode), extent(run.WithPrefill))
	if len(run.HeldOut) == 0 {
		return b.String() + "    too short to hold any of it out\n"
	}
	t := table.Table{Header: []string{"held-out MAPE", "steps", "before", "after"}, Indent: 4}
	for _, e := range run.HeldOut {
		t.Add(e.Phase, human.Count(e.Steps), human.Percent(e.BeforePct), human.Percent(e.AfterPct))
	}
	return b.String() + t.String()
}

func extent(r model.Range) string {
	if r.MaxTokens == 0 {
		return "none, so such steps will be extrapolated"
	}
	return fmt.Sprintf("%s to %s tokens, up to %s requests and %s of context",
		human.Count(r.MinTokens), human.Count(r.MaxTokens), human.Count(r.MaxRequests), human.Count(r.MaxContext))
}

// Caveats returns the reasons not to rely on a calibration.
func Caveats(c *model.Calibration) []string {
	var caveats []string
	for _, fit := range c.Fits {
		for _, p := range fit.Parameters {
			if p.AtBound {
				caveats = append(caveats, fmt.Sprintf("%s on %s stopped at its bound; %s", p.Name, fit.Device.ID, checkDeployment))
			}
		}
		for _, run := range fit.Runs {
			if run.Benchmarks > 0 {
				run.Name += " on " + run.Deployment
			}
			switch {
			case run.Simulated:
				caveats = append(caveats, run.Name+" is simulated, so the fit says nothing about real hardware")
			case len(run.HeldOut) == 0:
				caveats = append(caveats, run.Name+" is too short to measure the fit's error on")
			case run.HeldOut[0].AfterPct > poorFit:
				caveats = append(caveats, fmt.Sprintf("the fit still misses %s by %.0f%%; 'stepcheck %s' may say why",
					run.Name, run.HeldOut[0].AfterPct, lo.Ternary(run.Benchmarks > 0, "check --results", "replay")))
			case run.HeldOut[0].BeforePct > poorDefaults:
				caveats = append(caveats, fmt.Sprintf("the defaults miss %s by %.0f%%, which a fit can hide but not explain; %s",
					run.Name, run.HeldOut[0].BeforePct, checkDeployment))
			}
		}
	}
	return lo.Uniq(caveats)
}
