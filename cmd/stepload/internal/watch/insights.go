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

	"github.com/samber/lo"

	"stepcheck/cmd/stepload/internal/backend"
)

const (
	connectionVariable = "APPLICATIONINSIGHTS_CONNECTION_STRING"

	lastWait    = 3 * time.Second // for the sending of what is left at the end
	batchSize   = 100
	mostWaiting = 10_000
)

// insights aggregates measurements, and sends the aggregates to Application Insights.
type insights struct {
	host   string
	outbox outbox // the sending goroutine's alone
	close  func() // sends what is left, and says how much never arrived

	mu     sync.Mutex
	totals map[lo.Tuple2[string, properties]]dataPoint // by name, since the last sending
}

type properties struct {
	Host    string `json:"host"`
	Point   string `json:"point,omitempty"`
	GPU     string `json:"gpu,omitempty"`
	Outcome string `json:"outcome,omitempty"`
}

type dataPoint struct{ sum, count, least, most float64 }

func startInsights(connectionString, host string, every time.Duration, warn func(string, ...any)) (*insights, error) {
	to, err := parseConnection(connectionString)
	if err != nil {
		return nil, err
	}
	x := &insights{host: host, outbox: outbox{to: to}, totals: map[lo.Tuple2[string, properties]]dataPoint{}}
	sending, abort := context.WithCancel(context.Background())
	open, closing := context.WithCancel(sending)
	done := lo.Async0(func() {
		for more, warned := true, false; more; {
			more = backend.Pause(open, every)
			if !more {
				backend.Pause(sending, time.Until(x.outbox.notBefore))
			}
			x.outbox.put(x.collect())
			err := x.outbox.flush(sending)
			if err != nil && !warned {
				warn("cannot send to Application Insights: %v", err)
				warned = true
			}
		}
	})
	x.close = func() {
		closing()
		time.AfterFunc(lastWait, abort)
		<-done
		lost := x.outbox.dropped + len(x.outbox.waiting)
		if lost > 0 {
			warn("Application Insights did not take %d data points; the run's own files are whole", lost)
		}
	}
	return x, nil
}

// add ignores a series that has no name here. It may be called on nil.
func (x *insights) add(name string, of properties, v number) {
	if x == nil || name == "" || !v.Known {
		return
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	of.Host = x.host
	key := lo.T2(name+"_"+x.host, of)
	p := lo.ValueOr(x.totals, key, dataPoint{least: v.Value, most: v.Value})
	x.totals[key] = dataPoint{p.sum + v.Value, p.count + 1, min(p.least, v.Value), max(p.most, v.Value)}
}

// An object is JSON as the ingestion service takes it.
type object = map[string]any

// collect turns each total into an envelope, and starts them anew.
func (x *insights) collect() (envelopes []object) {
	const aggregation = 1 // the kind of data point whose value is a sum
	x.mu.Lock()
	defer x.mu.Unlock()
	for key, p := range x.totals {
		metric := object{"ns": key.A, "name": key.A, "kind": aggregation, "value": p.sum, "count": p.count, "min": p.least, "max": p.most}
		envelopes = append(envelopes, object{
			"ver": 1, "name": "Microsoft.ApplicationInsights.Metric", "time": time.Now().UTC().Format("2006-01-02T15:04:05.000Z"),
			"iKey": x.outbox.to.key, "tags": object{"ai.cloud.role": "stepload", "ai.cloud.roleInstance": x.host},
			"data": object{"baseType": "MetricData", "baseData": object{"ver": 2, "metrics": []object{metric}, "properties": key.B}},
		})
	}
	clear(x.totals)
	return envelopes
}

// A connection is where to send to, and the key to send with.
type connection struct{ url, key string }

// parseConnection reads an Application Insights connection string. Its errors quote
// none of it, since it holds the key.
func parseConnection(text string) (connection, error) {
	field := map[string]string{}
	for pair := range strings.SplitSeq(text, ";") {
		name, value, _ := strings.Cut(pair, "=")
		field[strings.ToLower(strings.TrimSpace(name))] = strings.TrimSpace(value)
	}
	base := "https://dc.services.visualstudio.com"
	if field["endpointsuffix"] != "" {
		base = "https://" + strings.TrimPrefix(field["location"]+".dc.", ".") + strings.Trim(field["endpointsuffix"], "./")
	}
	c := connection{url: strings.TrimRight(cmp.Or(field["ingestionendpoint"], base), "/") + "/v2.1/track", key: field["instrumentationkey"]}
	switch u, err := url.Parse(c.url); {
	case strings.TrimSpace(text) == "":
		return c, errors.New("app-insights needs the resource's connection string in " + connectionVariable)
	case c.key == "":
		return c, errors.New(connectionVariable + " has no InstrumentationKey; copy the whole connection string")
	case err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https":
		return c, errors.New(connectionVariable + " has an endpoint that is not an http or https URL")
	}
	return c, nil
}

// An outbox holds envelopes until the service has taken or refused them. When it is
// full, the oldest are dropped.
type outbox struct {
	to        connection
	waiting   []object
	dropped   int
	notBefore time.Time // as the service asked, with Retry-After
}

func (o *outbox) put(envelopes []object) {
	over := max(len(o.waiting)+len(envelopes)-mostWaiting, 0)
	o.waiting, o.dropped = slices.Delete(append(o.waiting, envelopes...), 0, over), o.dropped+over
}

// flush sends until nothing waits, a batch is not taken whole, or the service asks for a pause.
func (o *outbox) flush(ctx context.Context) error {
	for len(o.waiting) > 0 && !time.Now().Before(o.notBefore) {
		batch := o.waiting[:min(batchSize, len(o.waiting))]
		statuses, err := o.post(ctx, batch)
		if err != nil {
			return err
		}
		refusals := lo.Without(statuses, http.StatusOK)
		again := lo.Filter(batch, func(_ object, i int) bool {
			return slices.Contains([]int{401, 403, 408, 429, 500, 502, 503, 504}, statuses[i])
		})
		o.waiting, o.dropped = slices.Replace(o.waiting, 0, len(batch), again...), o.dropped+len(refusals)-len(again)
		if len(refusals) > 0 {
			return fmt.Errorf("it answers with status %d", refusals[0])
		}
	}
	return nil
}

// post returns the status of each envelope.
func (o *outbox) post(ctx context.Context, batch []object) ([]int, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	body, _ := json.Marshal(batch)                                                                  // its numbers are finite
	request, _ := http.NewRequestWithContext(ctx, http.MethodPost, o.to.url, bytes.NewReader(body)) // the URL has been parsed
	request.Header.Set("Content-Type", "application/json; charset=utf-8")
	response, err := http.DefaultClient.Do(request)
	if ctx.Err() != nil && err != nil {
		return nil, errors.New("no answer in time")
	} else if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	o.notBefore, _ = http.ParseTime(response.Header.Get("Retry-After")) // it is a date, or seconds
	seconds, err := strconv.ParseUint(response.Header.Get("Retry-After"), 10, 31)
	if err == nil {
		o.notBefore = time.Now().Add(time.Duration(seconds) * time.Second)
	}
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
