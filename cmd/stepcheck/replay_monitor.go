package main

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector"
	"stepcheck/report/replay"
)

// A monitor shows the figures of logs that may still grow, on a terminal and to Prometheus.
// It is safe for concurrent use.
type monitor struct {
	mu   sync.Mutex
	logs map[string]*watchedLog
}

// A watchedLog is one log's figures.
type watchedLog struct {
	mu      sync.Mutex
	builder *replay.Builder // nil while it is at rest
	summary *replay.Summary // of its window; nil once that has moved
	engines map[int]*engineTotals

	last      model.Position // of the latest step that was counted
	rereading bool           // the steps up to that one
}

// engineTotals count an engine's steps from the start of its log.
type engineTotals struct {
	steps, failed     int
	actual, projected float64 // seconds, of the scored steps
}

// Watch starts a reading of a log. Until Release, its builder may be used only through the result.
func (m *monitor) Watch(name string, builder *replay.Builder) *watchedLog {
	m.mu.Lock()
	defer m.mu.Unlock()
	l := cmp.Or(m.logs[name], &watchedLog{engines: map[int]*engineTotals{}})
	m.logs[name], l.builder, l.rereading = l, builder, true
	return l
}

// Release ends a reading. Its last window stays on show, since a gap in a series would reset an alert.
func (l *watchedLog) Release() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.refresh()
	l.builder = nil
}

// refresh works out the window's summary, if the window has moved.
func (l *watchedLog) refresh() {
	if l.summary == nil && l.builder != nil {
		l.summary = l.builder.Window()
	}
}

// Keep shows a log's last figures while it is at rest.
func (m *monitor) Keep(s *replay.Summary) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.logs[s.Name].summary = s
}

// Forget removes a log.
func (m *monitor) Forget(name string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.logs, name)
}

// Add is [replay.Builder.Add].
func (l *watchedLog) Add(r *projector.Result) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	at := r.Step.Source
	l.rereading = l.rereading && cmp.Or(cmp.Compare(at.File, l.last.File), cmp.Compare(at.Line, l.last.Line)) <= 0 // parts sort by name
	if !l.rereading {
		l.last, l.summary = at, nil
		l.count(r)
	}
	return l.builder.Add(r)
}

func (l *watchedLog) count(r *projector.Result) {
	t := l.engines[r.Step.Engine]
	if t == nil {
		t = &engineTotals{}
		l.engines[r.Step.Engine] = t
	}
	t.steps++
	projected, actual := r.Estimate.Seconds, r.Step.Seconds
	if r.Step.Window != nil {
		projected, actual = r.Decoding()
	}
	if r.Scored() {
		t.projected, t.actual = t.projected+projected, t.actual+actual
	} else if r.Err != nil {
		t.failed++
	}
}

// status returns the figures so far on one line.
func (m *monitor) status() string {
	m.mu.Lock()
	defer m.mu.Unlock()
	var all engineTotals
	for _, l := range m.logs {
		l.mu.Lock()
		for _, t := range l.engines {
			all.steps, all.actual, all.projected = all.steps+t.steps, all.actual+t.actual, all.projected+t.projected
		}
		l.mu.Unlock()
	}
	switch {
	case all.steps == 0:
		return "waiting for steps"
	case len(m.logs) > 1 || all.actual == 0:
		return human.Plural(len(m.logs), "log") + ", " + human.Plural(all.steps, "step")
	}
	return fmt.Sprintf("%s, %s: efficiency %s", human.Plural(all.steps, "step"), human.Seconds(all.actual), human.Ratio(all.projected/all.actual))
}

// Describe sends nothing: which series there are depends on the logs.
func (*monitor) Describe(chan<- *prometheus.Desc) {}

// Collect works the windows' figures out when they are asked for.
func (m *monitor) Collect(out chan<- prometheus.Metric) {
	m.mu.Lock()
	defer m.mu.Unlock()
	var runs []*replay.Summary
	onlyEngine := map[string]int{}
	for name, l := range m.logs {
		l.mu.Lock()
		for engine, t := range l.engines {
			metricSeries{out, name, strconv.Itoa(engine)}.counters(t)
			onlyEngine[name] = engine
		}
		l.refresh()
		if l.summary != nil {
			copied := *l.summary // since the overview adds findings
			copied.Name, copied.Findings = name, slices.Clone(copied.Findings)
			runs = append(runs, &copied)
		}
		l.mu.Unlock()
	}
	for _, run := range replay.NewOverview(runs).Runs {
		engines, whole := run.Engines, ""
		if len(engines) == 0 {
			engines = []replay.EngineFigures{{Engine: onlyEngine[run.Name], Figures: &run.Figures, Serving: run.Serving}}
			whole = strconv.Itoa(onlyEngine[run.Name])
		}
		for _, e := range engines {
			metricSeries{out, run.Name, strconv.Itoa(e.Engine)}.gauges(e)
		}
		byEngineAndKind := lo.GroupBy(run.Findings, func(f replay.Finding) [2]string {
			if f.Engine.Known {
				return [2]string{strconv.Itoa(f.Engine.Value), f.Kind}
			}
			return [2]string{whole, f.Kind}
		})
		for key, findings := range byEngineAndKind {
			seconds := lo.SumBy(findings, func(f replay.Finding) float64 { return f.Seconds })
			metricSeries{out, run.Name, key[0]}.send("finding_seconds", "Time in the window that a kind of finding accounts for.", seconds, prometheus.Labels{"kind": key[1]})
		}
	}
}

// A metricSeries sends the metrics of one engine.
type metricSeries struct {
	out         chan<- prometheus.Metric
	log, engine string
}

func (s metricSeries) send(name, help string, value float64, more prometheus.Labels) {
	if math.IsNaN(value) { // windows do not tell it
		return
	}
	kind := prometheus.GaugeValue
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	labels := lo.Assign(more, prometheus.Labels{"log": strings.ToValidUTF8(s.log, "?"), "engine": s.engine})
	s.out <- prometheus.MustNewConstMetric(prometheus.NewDesc("stepcheck_"+name, help, nil, labels), kind, value)
}

func (s metricSeries) counters(t *engineTotals) {
	s.send("steps_total", "Steps read.", float64(t.steps), nil)
	s.send("failed_projections_total", "Steps whose projection failed.", float64(t.failed), nil)
	s.send("actual_seconds_total", "Measured time of the scored steps.", t.actual, nil)
	s.send("projected_seconds_total", "Projected time of the scored steps.", t.projected, nil)
}

func (s metricSeries) gauges(e replay.EngineFigures) {
	if e.Figures != nil {
		s.send("efficiency", "Projected over actual time of the steps in the window.", e.Efficiency, nil)
		s.send("mape_ratio", "Mean size of a step's error in the window.", e.MAPEPct/100, nil)
	}
	latency := func(name string, ms model.Optional[replay.Distribution]) {
		if ms.Known {
			s.send(strings.ToLower(name)+"_mean_seconds", "Mean "+name+" in the window.", ms.Value.Mean/1e3, nil)
			s.send(strings.ToLower(name)+"_p50_seconds", "Median "+name+" in the window.", ms.Value.P50/1e3, nil)
			s.send(strings.ToLower(name)+"_p99_seconds", "99th percentile of "+name+" in the window.", ms.Value.P99/1e3, nil)
		}
	}
	latency("ITL", e.Serving.TokenGapMS)
	latency("TTFT", e.Serving.TTFTMS)
}

// Show keeps the status up to date until ctx ends.
func (m *monitor) Show(ctx context.Context, env *cli.Env) {
	defer env.Status("")
	for redraw := time.Tick(time.Second / 4); ctx.Err() == nil; {
		env.Status(m.status())
		select {
		case <-ctx.Done():
		case <-redraw:
		}
	}
}
