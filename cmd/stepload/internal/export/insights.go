package export

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"time"

	"stepcheck/parse"
	"stepcheck/projector/load/record"
)

// lastWait bounds the sending of what is left at the end of a run.
const lastWait = 3 * time.Second

// insights aggregates measurements, and sends the aggregates to Application Insights.
type insights struct {
	host    string
	outbox  outbox // the sending goroutine's alone
	warn    func(string)
	closing chan struct{}
	abort   context.CancelFunc
	done    sync.WaitGroup

	mu     sync.Mutex
	point  string
	totals map[dimensions]*dataPoint // since the last sending
}

type dimensions struct{ name, point, gpu, outcome string }

func startInsights(to connection, host string, every time.Duration, warn func(string)) *insights {
	ctx, abort := context.WithCancel(context.Background())
	x := &insights{
		host: host, outbox: outbox{to: to}, warn: warn,
		closing: make(chan struct{}), abort: abort, totals: map[dimensions]*dataPoint{},
	}
	x.done.Go(func() { x.keepSending(ctx, every) })
	return x
}

func (x *insights) Point(name string) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.point = name
}

func (x *insights) Sample(sample parse.Sample) {
	for s, v := range readings(sample) {
		x.add(dimensions{name: s.insights, gpu: strconv.Itoa(sample.GPU)}, v)
	}
}

func (x *insights) Request(r *record.Record) {
	x.add(dimensions{name: requests.insights, outcome: outcome(r)}, 1)
	if r.Cause != "" {
		return
	}
	for s, d := range latencies(r) {
		x.add(dimensions{name: s.insights}, d.Seconds()*1000)
	}
	for s, n := range tokens(r) {
		x.add(dimensions{name: s.insights}, float64(n))
	}
}

func (x *insights) add(d dimensions, v float64) {
	x.mu.Lock()
	defer x.mu.Unlock()
	d.point = x.point
	p := x.totals[d]
	if p == nil {
		name := d.name + "_" + x.host
		p = &dataPoint{Namespace: name, Name: name, Kind: aggregation, Min: v, Max: v}
		x.totals[d] = p
	}
	p.Sum, p.Count, p.Min, p.Max = p.Sum+v, p.Count+1, min(p.Min, v), max(p.Max, v)
}

// Close sends what is left, and says how much never arrived.
func (x *insights) Close() {
	close(x.closing)
	timer := time.AfterFunc(lastWait, x.abort)
	x.done.Wait()
	timer.Stop()
	x.abort()
	lost := x.outbox.dropped + len(x.outbox.waiting)
	if lost > 0 {
		x.warn(fmt.Sprintf("Application Insights did not take %d data points; the run's own files are whole", lost))
	}
}

func (x *insights) keepSending(ctx context.Context, every time.Duration) {
	tick := time.NewTicker(every)
	defer tick.Stop()
	for open, warned := true, false; open; {
		select {
		case <-tick.C:
		case <-x.closing:
			open = false
		}
		x.outbox.put(x.collect())
		err := x.outbox.flush(ctx)
		if err != nil && !warned {
			x.warn(fmt.Sprintf("cannot send to Application Insights: %v", err))
			warned = true
		}
	}
}

// collect turns the totals into envelopes, and starts them anew.
func (x *insights) collect() []envelope {
	x.mu.Lock()
	totals := x.totals
	x.totals = map[dimensions]*dataPoint{}
	x.mu.Unlock()
	var envelopes []envelope
	for d, p := range totals {
		e := envelope{
			Version: 1, Name: "Microsoft.ApplicationInsights.Metric", Time: time.Now().UTC().Format("2006-01-02T15:04:05.000Z"),
			Key: x.outbox.to.key, Tags: map[string]string{"ai.cloud.role": "stepload", "ai.cloud.roleInstance": x.host},
		}
		e.Data.BaseType = "MetricData"
		e.Data.BaseData = metricData{Version: 2, Metrics: []dataPoint{*p}, Properties: properties{x.host, d.point, d.gpu, d.outcome}}
		envelopes = append(envelopes, e)
	}
	return envelopes
}
