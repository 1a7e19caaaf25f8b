package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/cmd/internal/suite"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/parse"
	"stepcheck/projector"
	"stepcheck/report"
	"stepcheck/report/replay"
)

// follow replays a growing log, or every log in a folder, until ctx ends.
func (j *replayJob) follow(ctx context.Context, run suite.Run) ([]*replay.Summary, error) {
	j.monitor = &monitor{logs: map[string]*watchedLog{}}
	if j.Prometheus != "" {
		registry := prometheus.NewRegistry()
		registry.MustRegister(j.monitor)
		server, err := cli.ServeMetrics(j.Prometheus, registry)
		if err != nil {
			return nil, err
		}
		defer server.Close()
		j.env.Sayf("Metrics are at http://%s/metrics", server.Addr)
	}
	j.env.Sayf("Following %s. Ctrl-C ends it and gives the report.", run.Name)
	ctx, stop := context.WithCancel(ctx)
	var shower sync.WaitGroup
	shower.Go(func() { j.monitor.Show(ctx, j.env) })
	defer shower.Wait()
	defer stop()
	if input.IsFolder(run.Log[0]) {
		return j.followFolder(ctx, run)
	}
	summary, err := j.replay(ctx, run, j.output.creator(""))
	return []*replay.Summary{summary}, err
}

const (
	scanEvery   = time.Second
	missesToEnd = 30  // a rotation may leave no file for a moment
	quietToRest = 600 // scans without growth, after which a log is let go
)

// A folderLog is one of a folder's logs. It is followed only while it grows. One at rest keeps just its
// last figures, and is read again from its start if it grows again.
type folderLog struct {
	suite.Run
	size, read    int64 // its bytes at the last scan, and when it was last read; -1 before that
	quiet, missed int   // scans in a row in which it did not grow, or was not there

	stop    context.CancelFunc // nil unless it is followed
	done    chan struct{}      // closed once the rest is set
	summary *replay.Summary
	err     error
}

// followFolder watches each log from when it appears until its last file is deleted. One that
// cannot be replayed is a warning, so long as another can.
func (j *replayJob) followFolder(ctx context.Context, run suite.Run) (runs []*replay.Summary, err error) {
	logs := map[string]*folderLog{}
	for last := false; !last && err == nil; {
		last = ctx.Err() != nil
		next := time.Now().Add(scanEvery)
		err = j.scan(ctx, run, logs)
		for _, l := range logs { // one at a time, so that many take no more memory than one
			if l.stop == nil && l.read != l.size && l.quiet > 0 && time.Now().Before(next) && !last {
				j.start(ctx, l, nil)
				l.rest()
			}
		}
		if len(logs) > 0 && lo.EveryBy(lo.Values(logs), (*folderLog).refused) {
			break
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Until(next)):
		}
	}
	for _, name := range slices.Sorted(maps.Keys(logs)) {
		l := logs[name]
		if l.stop == nil && !l.refused() && (l.read != l.size || j.output.dir != nil) {
			j.start(ctx, l, j.output.creator(name))
		}
		l.rest()
		if l.err == nil {
			runs = append(runs, l.summary)
		}
	}
	if len(runs) == 0 {
		return nil, errors.Join(err, fmt.Errorf("no log in %s could be replayed", run.Log[0]))
	}
	return runs, err
}

// scan follows the logs that have grown, and lets go of those that have stopped or gone.
func (j *replayJob) scan(ctx context.Context, run suite.Run, logs map[string]*folderLog) error {
	found, err := parse.LogsIn(run.Log[0], true)
	for name, parts := range found {
		if logs[name] == nil {
			logs[name] = &folderLog{Run: run, size: -1, read: -1}
		}
		l, size := logs[name], sizeOf(parts)
		l.Name, l.Log, l.missed, l.quiet = name, suite.Paths{parts[0]}, -1, l.quiet+1
		if size < l.size && len(parts) == 1 && l.stop == nil {
			j.monitor.Forget(name) // the file has been replaced
		}
		if size != l.size {
			l.quiet = 0
		}
		if l.stop != nil && l.ended() && harmless(l.err) {
			l.rest()
		}
		if size != l.size && l.size >= 0 && l.stop == nil && !l.refused() {
			j.start(ctx, l, j.output.creator(name))
		}
		l.size = size
	}
	for name, l := range logs {
		l.missed++
		if j.output.dir == nil && (l.missed == missesToEnd || l.quiet == quietToRest) { // a log's files can be written only once
			l.rest()
		}
		if l.missed == missesToEnd && l.stop == nil {
			j.monitor.Forget(name)
			delete(logs, name)
		}
	}
	return err
}

func sizeOf(paths []string) (bytes int64) {
	for _, path := range paths {
		info, err := os.Stat(path)
		if err == nil { // else it has just been rotated away
			bytes += info.Size()
		}
	}
	return bytes
}

func (j *replayJob) start(ctx context.Context, l *folderLog, create report.CreateFunc) {
	ctx, l.stop = context.WithCancel(ctx)
	l.done = make(chan struct{})
	run := l.Run
	go func() {
		defer close(l.done)
		l.summary, l.err = j.replay(ctx, run, create)
		if l.err == nil {
			l.summary.Name = run.Name
			j.monitor.Keep(l.summary)
		} else if !harmless(l.err) {
			j.monitor.Forget(run.Name)
			j.env.Warnf("%s is not followed: %v", run.Name, l.err)
		}
	}()
}

// rest reads the log to its present end, if it is followed, and stops there.
func (l *folderLog) rest() {
	if l.stop != nil {
		l.stop()
		<-l.done
		l.stop, l.read = nil, l.size
	}
}

func (l *folderLog) ended() bool {
	select {
	case <-l.done:
		return true
	default:
		return false
	}
}

func (l *folderLog) refused() bool { return l.ended() && l.err != nil && !harmless(l.err) }

// harmless reports whether a log may yet be read: its oldest part may go at any time.
func harmless(err error) bool {
	return errors.Is(err, parse.ErrNoSteps) || errors.Is(err, fs.ErrNotExist)
}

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
