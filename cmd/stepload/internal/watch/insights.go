package watch

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"stepcheck/cmd/stepload/internal/backend"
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
			backend.Pause(ctx, time.Until(x.outbox.notBefore)) // for lastWait at most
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

const connectionVariable = "APPLICATIONINSIGHTS_CONNECTION_STRING"

// A connection is where to send to, and the key to send with.
type connection struct{ url, key string }

// parseConnection reads an Application Insights connection string. Its errors quote
// none of it, since it holds the key.
func parseConnection(text string) (connection, error) {
	if strings.TrimSpace(text) == "" {
		return connection{}, errors.New("app-insights needs the resource's connection string in " + connectionVariable)
	}
	field := map[string]string{}
	for pair := range strings.SplitSeq(text, ";") {
		name, value, _ := strings.Cut(pair, "=")
		field[strings.ToLower(strings.TrimSpace(name))] = strings.TrimSpace(value)
	}
	key := field["instrumentationkey"]
	if key == "" {
		return connection{}, errors.New(connectionVariable + " has no InstrumentationKey; copy the whole connection string")
	}
	base := "https://dc.services.visualstudio.com"
	suffix := field["endpointsuffix"]
	if suffix != "" {
		base = "https://" + strings.TrimPrefix(field["location"]+".dc.", ".") + strings.Trim(suffix, "./")
	}
	base = cmp.Or(field["ingestionendpoint"], base)
	u, err := url.Parse(base)
	if err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return connection{}, errors.New(connectionVariable + " has an endpoint that is not an http or https URL")
	}
	return connection{url: strings.TrimRight(base, "/") + "/v2.1/track", key: key}, nil
}

// An envelope is one data point as the ingestion service takes it.
type envelope struct {
	Version int               `json:"ver"`
	Name    string            `json:"name"`
	Time    string            `json:"time"`
	Key     string            `json:"iKey"`
	Tags    map[string]string `json:"tags"`
	Data    struct {
		BaseType string     `json:"baseType"`
		BaseData metricData `json:"baseData"`
	} `json:"data"`
}

type metricData struct {
	Version    int         `json:"ver"`
	Metrics    []dataPoint `json:"metrics"` // the service reads only the first
	Properties properties  `json:"properties"`
}

type properties struct {
	Host    string `json:"host"`
	Point   string `json:"point,omitempty"`
	GPU     string `json:"gpu,omitempty"`
	Outcome string `json:"outcome,omitempty"`
}

const aggregation = 1 // the kind of data point whose value is a sum

type dataPoint struct {
	Namespace string  `json:"ns"`
	Name      string  `json:"name"`
	Kind      int     `json:"kind"`
	Sum       float64 `json:"value"`
	Count     int     `json:"count"`
	Min       float64 `json:"min"`
	Max       float64 `json:"max"`
}

const (
	batchSize   = 100
	mostWaiting = 10_000
	sendTimeout = 10 * time.Second
)

// An outbox holds envelopes until the service has taken or refused them. When it is
// full, the oldest are dropped.
type outbox struct {
	to        connection
	waiting   []envelope
	dropped   int
	notBefore time.Time // as the service asked, with Retry-After
}

func (o *outbox) put(envelopes []envelope) {
	o.waiting = append(o.waiting, envelopes...)
	over := len(o.waiting) - mostWaiting
	if over > 0 {
		o.waiting, o.dropped = slices.Delete(o.waiting, 0, over), o.dropped+over
	}
}

// flush sends until nothing waits, a batch is not taken whole, or the service asks for a pause.
func (o *outbox) flush(ctx context.Context) error {
	for len(o.waiting) > 0 && !time.Now().Before(o.notBefore) {
		batch := o.waiting[:min(batchSize, len(o.waiting))]
		statuses, err := o.post(ctx, batch)
		if err != nil {
			return err
		}
		var again []envelope
		for i, status := range statuses {
			if status == http.StatusOK {
				continue
			}
			err = fmt.Errorf("it answers with status %d", status)
			if isTransient(status) {
				again = append(again, batch[i])
			} else {
				o.dropped++
			}
		}
		o.waiting = slices.Replace(o.waiting, 0, len(batch), again...)
		if err != nil {
			return err
		}
	}
	return nil
}

// retryTime reads seconds or a date. Anything else is in the past.
func retryTime(header string) time.Time {
	seconds, err := strconv.ParseUint(header, 10, 31)
	if err == nil {
		return time.Now().Add(time.Duration(seconds) * time.Second)
	}
	date, _ := http.ParseTime(header)
	return date
}

func isTransient(status int) bool {
	return slices.Contains([]int{401, 403, 408, 429, 500, 502, 503, 504}, status)
}

// post returns the status of each envelope.
func (o *outbox) post(ctx context.Context, batch []envelope) ([]int, error) {
	ctx, cancel := context.WithTimeout(ctx, sendTimeout)
	defer cancel()
	body, err := json.Marshal(batch)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, o.to.url, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json; charset=utf-8")
	response, err := http.DefaultClient.Do(request)
	if ctx.Err() != nil && err != nil {
		return nil, errors.New("no answer in time")
	} else if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	o.notBefore = retryTime(response.Header.Get("Retry-After"))
	var partial struct {
		Errors []struct{ Index, StatusCode int }
	}
	err = json.NewDecoder(io.LimitReader(response.Body, 1<<20)).Decode(&partial)
	if response.StatusCode != http.StatusPartialContent || err != nil {
		return slices.Repeat([]int{response.StatusCode}, len(batch)), nil
	}
	statuses := slices.Repeat([]int{http.StatusOK}, len(batch))
	for _, e := range partial.Errors {
		if 0 <= e.Index && e.Index < len(batch) {
			statuses[e.Index] = e.StatusCode
		}
	}
	return statuses, nil
}
