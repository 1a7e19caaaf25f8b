package monitor

import (
	"net/http"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/model"
	"stepcheck/report"
)

// Serve gives the logs' figures to Prometheus at [HOST:]PORT. Their reports must have a window.
func (m *Monitor) Serve(address string) (*http.Server, error) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{m})
	return cli.ServeMetrics(address, registry)
}

type collector struct{ *Monitor }

// Describe sends nothing: which series there are depends on the logs.
func (collector) Describe(chan<- *prometheus.Desc) {}

// Collect works the windows' figures out when they are asked for.
func (c collector) Collect(out chan<- prometheus.Metric) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var runs []report.OverviewRun
	onlyEngine := map[string]int{}
	for _, l := range c.logs {
		l.mu.Lock()
		for engine, t := range l.engines {
			series{out, l.name, strconv.Itoa(engine)}.counters(t)
			onlyEngine[l.name] = engine
		}
		summary := l.builder.Window()
		if summary != nil {
			runs = append(runs, report.OverviewRun{Name: l.name, Summary: summary})
		}
		l.mu.Unlock()
	}
	for _, run := range report.NewOverview(runs).Runs {
		engines, whole := run.Engines, ""
		if len(engines) == 0 {
			engines = []report.EngineFigures{{Engine: onlyEngine[run.Name], Figures: &run.Figures, Serving: run.Serving}}
			whole = strconv.Itoa(onlyEngine[run.Name])
		}
		for _, e := range engines {
			series{out, run.Name, strconv.Itoa(e.Engine)}.gauges(e)
		}
		byEngine := lo.GroupBy(run.Findings, func(f report.Finding) string { return lo.Ternary(f.Engine.Known, strconv.Itoa(f.Engine.Value), whole) })
		for engine, findings := range byEngine {
			series{out, run.Name, engine}.findings(findings)
		}
	}
}

// A series sends the metrics of one engine.
type series struct {
	out         chan<- prometheus.Metric
	log, engine string
}

func (s series) send(name, help string, value float64, more prometheus.Labels) {
	kind := lo.Ternary(strings.HasSuffix(name, "_total"), prometheus.CounterValue, prometheus.GaugeValue)
	labels := lo.Assign(more, prometheus.Labels{"log": strings.ToValidUTF8(s.log, "?"), "engine": s.engine})
	s.out <- prometheus.MustNewConstMetric(prometheus.NewDesc("stepcheck_"+name, help, nil, labels), kind, value)
}

func (s series) counters(t *totals) {
	s.send("steps_total", "Steps read.", float64(t.steps), nil)
	s.send("failed_projections_total", "Steps whose projection failed.", float64(t.failed), nil)
	s.send("actual_seconds_total", "Measured time of the scored steps.", t.actual, nil)
	s.send("projected_seconds_total", "Projected time of the scored steps.", t.projected, nil)
}

func (s series) gauges(e report.EngineFigures) {
	if e.Figures != nil {
		s.send("efficiency", "Projected over actual time of the steps in the window.", e.Efficiency, nil)
		s.send("mape_ratio", "Mean size of a step's error in the window.", e.MAPEPct/100, nil)
	}
	latency := func(name string, ms model.Optional[report.Distribution]) {
		if ms.Known {
			s.send(strings.ToLower(name)+"_p50_seconds", "Median "+name+" in the window.", ms.Value.P50/1e3, nil)
			s.send(strings.ToLower(name)+"_p99_seconds", "99th percentile of "+name+" in the window.", ms.Value.P99/1e3, nil)
		}
	}
	latency("ITL", e.Serving.TokenGapMS)
	latency("TTFT", e.Serving.TTFTMS)
}

func (s series) findings(all []report.Finding) {
	for kind, findings := range lo.GroupBy(all, func(f report.Finding) string { return f.Kind }) {
		seconds := lo.SumBy(findings, func(f report.Finding) float64 { return f.Seconds })
		s.send("finding_seconds", "Time in the window that a kind of finding accounts for.", seconds, prometheus.Labels{"kind": kind})
	}
}
