// Package monitor holds the reports of logs that are still growing, and shows their figures
// on a terminal and to Prometheus.
package monitor

import (
	"fmt"
	"slices"
	"sync"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/projector"
	"stepcheck/report"
)

// A Monitor is a set of logs. The zero Monitor is ready, and is safe for concurrent use.
type Monitor struct {
	mu   sync.Mutex
	logs []*Log
}

// A Log is one growing log's report.
type Log struct {
	name string

	mu      sync.Mutex
	builder *report.Builder
	engines map[int]*totals
}

// totals count an engine's steps from the start of its log.
type totals struct {
	steps, failed     int
	actual, projected float64 // seconds, of the scored steps
}

// Watch adds a log. Until Forget, its builder may be used only through the result.
func (m *Monitor) Watch(name string, builder *report.Builder) *Log {
	l := &Log{name: name, builder: builder, engines: map[int]*totals{}}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.logs = append(m.logs, l)
	return l
}

// Forget removes a log.
func (m *Monitor) Forget(l *Log) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.logs = slices.DeleteFunc(m.logs, func(other *Log) bool { return other == l })
}

// Add is [report.Builder.Add].
func (l *Log) Add(r *projector.Result) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	t := l.engines[r.Step.Engine]
	if t == nil {
		t = &totals{}
		l.engines[r.Step.Engine] = t
	}
	t.steps++
	if r.Scored() {
		t.actual += r.Step.Seconds
		t.projected += r.Estimate.Seconds
	} else {
		t.failed++
	}
	return l.builder.Add(r)
}

// Status returns the figures so far on one line.
func (m *Monitor) Status() string {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.logs) == 0 {
		return "waiting for steps"
	}
	steps := 0
	for _, l := range m.logs {
		l.mu.Lock()
		steps += lo.SumBy(lo.Values(l.engines), func(t *totals) int { return t.steps })
		l.mu.Unlock()
	}
	if len(m.logs) > 1 {
		return fmt.Sprintf("%s, %s", human.Plural(len(m.logs), "log"), human.Plural(steps, "step"))
	}
	only := m.logs[0]
	only.mu.Lock()
	defer only.mu.Unlock()
	return only.builder.Running()
}
