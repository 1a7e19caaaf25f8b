package watch

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"

	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector/load/record"
)

// streamed is a request of three tokens, 10 ms apart.
func streamed(firstToken time.Duration) *record.Record {
	const gap = 10 * time.Millisecond
	return &record.Record{
		End: firstToken + 2*gap, PromptTokens: model.Some(7), OutputTokens: model.Some(3),
		Events: []record.Event{{At: firstToken}, {At: firstToken + gap}, {At: firstToken + 2*gap}},
	}
}

// These strings are only parsed: nothing is sent to their hosts.
func TestConnectionStrings(t *testing.T) {
	for text, want := range map[string]string{
		"InstrumentationKey=secret": "https://dc.services.visualstudio.com/v2.1/track",
		"instrumentationkey=secret; INGESTIONENDPOINT=https://in.example/;EndpointSuffix=x;": "https://in.example/v2.1/track",
		"InstrumentationKey=secret;EndpointSuffix=ai.example":                                "https://dc.ai.example/v2.1/track",
		"InstrumentationKey=secret;EndpointSuffix=ai.example;Location=west":                  "https://west.dc.ai.example/v2.1/track",
		" ":      "needs the resource's connection string",
		"secret": "has no InstrumentationKey",
		"InstrumentationKey=secret;IngestionEndpoint=secret": "not an http or https URL",
	} {
		c, err := parseConnection(text)
		if err == nil && c != (connection{want, "secret"}) || err != nil && (!strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret")) {
			t.Errorf("%q: got %v, %v; want %s", text, c, err, want)
		}
	}
}

func TestPrometheusPage(t *testing.T) {
	e := newMonitor(Options{Interval: time.Minute}, `a"b`)
	e.server = &http.Server{}
	now := float64(time.Now().Unix())
	e.sample(parse.Sample{Time: now, Power: model.Some(300.0), Temperature: model.Some(60.0)})
	e.sample(parse.Sample{Time: now, Power: model.Some(310.0)})
	e.sample(parse.Sample{Time: now - 3600, GPU: 1, Power: model.Some(50.0)})
	e.Observe(streamed(250 * time.Millisecond))
	e.Observe(&record.Record{Cause: record.Timeout, End: time.Hour})
	reply := httptest.NewRecorder()
	promhttp.HandlerFor(e.registry, promhttp.HandlerOpts{}).ServeHTTP(reply, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	page := strings.ReplaceAll(reply.Body.String(), `host="a\"b"`, "H")
	for line, want := range map[string]bool{
		`gpu_power_watts{gpu="0",H} 310`: true, `time_to_first_token_seconds_sum{H} 0.25`: true, `time_per_output_token_seconds_sum{H} 0.01`: true,
		`request_duration_seconds_count{H} 1`: true, `requests_total{H,outcome="timeout"} 1`: true, `output_tokens_total{H} 3`: true,
		`gpu_temperature_celsius`: false, `gpu_power_watts{gpu="1"`: false, // missing now, and stale
	} {
		if strings.Contains(page, "\nstepload_"+line) != want {
			t.Errorf("%s should be there: %v\n%s", line, want, page)
		}
	}
}

func TestInsightsEnvelopes(t *testing.T) {
	bodies := make(chan []byte, 1)
	collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		bodies <- body
	}))
	defer collector.Close()
	t.Setenv(connectionVariable, "InstrumentationKey=key;IngestionEndpoint="+collector.URL)
	x, err := Start(t.Context(), Options{AppInsights: true, HostLabel: "vm", Every: time.Hour}, t.Errorf)
	if err != nil {
		t.Fatal(err)
	}
	x.sample(parse.Sample{GPU: 2, Temperature: model.Some(60.0), MemoryTemp: model.Some(50.0)})
	x.Observe(streamed(250 * time.Millisecond))
	x.Observe(streamed(500 * time.Millisecond))
	x.Close()
	body := string(<-bodies)
	for part, want := range map[string]bool{
		`"iKey":"key","name":"Microsoft.ApplicationInsights.Metric",`: true, `"time":"2`: true, `"ver":1}`: true, `"ver":2},"baseType":"MetricData"}`: true,
		`"metrics":[{"count":2,"kind":1,"max":500,"min":250,"name":"latency_vm","ns":"latency_vm","value":750}]`: true,
		`"ns":"latency1_vm","value":20}`: true,
		`{"count":1,"kind":1,"max":60,"min":60,"name":"temp_vm","ns":"temp_vm","value":60}],"properties":{"host":"vm","gpu":"2"}`: true,
		`"ns":"memp_vm","value":50}`: true,
		`power_vm`:                   false,
	} {
		if strings.Contains(body, part) != want {
			t.Errorf("%s should be there: %v\n%s", part, want, body)
		}
	}
}

func TestOutboxRetriesOnlyWhatMayPass(t *testing.T) {
	var got []string
	collector := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var batch []object
		_ = json.NewDecoder(r.Body).Decode(&batch)
		if r.URL.Path != "/moved" {
			http.Redirect(w, r, "/moved", http.StatusTemporaryRedirect)
			return
		}
		switch got = append(got, fmt.Sprint(len(batch), " from ", batch[0]["time"])); len(got) {
		case 1:
			w.WriteHeader(http.StatusServiceUnavailable)
		case 2:
			w.WriteHeader(http.StatusPartialContent)
			fmt.Fprint(w, `{"errors":[{"index":3,"statusCode":400},{"index":7,"statusCode":429},{"index":500,"statusCode":500}]}`)
		case 4:
			w.WriteHeader(439) // over quota
		}
	}))
	o := outbox{to: connection{url: collector.URL}}
	for i := range 210 {
		o.put([]object{{"time": fmt.Sprint(i)}})
	}
	for range 3 {
		if o.flush(t.Context()) == nil {
			t.Error("a refusal passed unnoticed")
		}
	}
	collector.Close()
	if want := "[100 from 0 100 from 0 100 from 7 11 from 199]"; fmt.Sprint(got) != want || o.dropped != 1+11 || len(o.waiting) != 0 {
		t.Errorf("got %v, with %d dropped and %d waiting", got, o.dropped, len(o.waiting))
	}
	if o.put(make([]object, mostWaiting+5)); len(o.waiting) != mostWaiting || o.dropped != 12+5 {
		t.Errorf("%d waiting, %d dropped", len(o.waiting), o.dropped)
	}
}

func TestOutboxWaitsAsLongAsTheServiceAsks(t *testing.T) {
	for _, header := range []string{"3600", time.Now().Add(time.Hour).UTC().Format(http.TimeFormat)} {
		posts := 0
		collector := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			if posts++; posts == 1 {
				w.Header().Set("Retry-After", header)
				w.WriteHeader(http.StatusTooManyRequests)
			}
		}))
		defer collector.Close()
		o := outbox{to: connection{url: collector.URL}, waiting: make([]object, 3)}
		if o.flush(t.Context()) == nil || o.flush(t.Context()) != nil || len(o.waiting) != 3 || time.Until(o.notBefore).Round(time.Minute) != time.Hour {
			t.Errorf("%s: %d wait until %v", header, len(o.waiting), o.notBefore)
		}
		o.notBefore = o.notBefore.Add(-time.Hour)
		if o.flush(t.Context()) != nil || len(o.waiting)+o.dropped != 0 {
			t.Errorf("%s: after the hour, %d wait and %d are dropped", header, len(o.waiting), o.dropped)
		}
	}
}
