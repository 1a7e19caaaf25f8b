package drive

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// A slowBackend takes its time to prepare a request, and then to give one token.
type slowBackend struct {
	preparing, answering time.Duration
	failure              error
}

func (b slowBackend) fields(*backend.Config, *backend.Call) backend.Fields {
	time.Sleep(b.preparing)
	return nil
}

func (b slowBackend) send(ctx context.Context, _ *backend.Config, reply *backend.Exchange) error {
	select {
	case <-time.After(b.answering):
	case <-ctx.Done():
		return ctx.Err()
	}
	reply.Arrived()
	if b.failure != nil {
		return b.failure
	}
	return reply.Output("", 1)
}

// playVirtually returns "scheduled/sent" in milliseconds for each measured request.
func playVirtually(t *testing.T, o load.Options, b slowBackend, interruptAfter time.Duration) (times string, s *metrics.Summary) {
	synctest.Test(t, func(t *testing.T) {
		w, err := load.New(t.Context(), o, load.Setup{})
		if err != nil {
			t.Fatal(err)
		}
		server := &replica{Config: &backend.Config{Options: backend.Options{Timeout: time.Hour}, Kind: backend.Kind{Fields: b.fields, Send: b.send}}}
		client := &Client{server: server, replicas: []*replica{server}, workload: w, Header: record.Header{Start: time.Now()}}
		recorder, _ := results.NewRecorder("", client.Header, metrics.Options{})
		ctx, cancel := context.WithCancel(t.Context())
		defer time.AfterFunc(interruptAfter, cancel).Stop()
		end, err := client.play(ctx, recorder)
		if err != nil {
			t.Fatal(err)
		}
		s, _ = recorder.Finish(end, nil)
	})
	var all []string
	for _, r := range s.Requests {
		all = append(all, fmt.Sprintf("%d/%d", (r.Scheduled-s.From).Milliseconds(), (r.Sent-s.From).Milliseconds()))
	}
	return strings.Join(all, " "), s
}

func TestSchedules(t *testing.T) {
	const ms = time.Millisecond
	quarter := slowBackend{preparing: 150 * ms, answering: 250 * ms}
	prompt := slowBackend{answering: 250 * ms}
	talk := func(o load.Options) load.Options {
		if err := errors.Join(o.Turns.UnmarshalText([]byte("3")), o.Think.UnmarshalText([]byte("100ms"))); err != nil {
			t.Fatal(err)
		}
		return o
	}
	for _, c := range []struct {
		name    string
		options load.Options
		backend slowBackend
		want    string
		unsent  int
	}{
		{"burst", load.Options{Requests: 3}, quarter, "0/0 0/0 0/0", 0},
		{"open loop", load.Options{Requests: 4, Rate: 10, Arrival: "uniform"}, quarter, "0/0 100/100 200/200 300/300", 0},
		{"closed loop", load.Options{Requests: 5, Concurrency: 2}, quarter, "0/0 0/0 250/250 250/250 500/500", 0},
		{"closed loop for a time", load.Options{Duration: 500 * ms, Concurrency: 1}, slowBackend{answering: 250 * ms}, "0/0 250/250", 0},
		{"rate with a cap", load.Options{Requests: 4, Rate: 10, Arrival: "uniform", Concurrency: 2}, quarter, "0/0 100/100 200/250 300/350", 0},
		{"time up behind a cap", load.Options{Duration: 600 * ms, Rate: 10, Arrival: "uniform", Concurrency: 1}, quarter, "0/0 100/250 200/500", 3},
		{"time up far behind", load.Options{Duration: 10 * time.Second, Rate: 100, Arrival: "uniform", Concurrency: 1}, slowBackend{answering: time.Minute}, "0/0", 999},
		{"turns and their pauses", talk(load.Options{Requests: 5, Rate: 10, Arrival: "uniform"}), prompt, "0/0 100/100 350/350 450/450 700/700", 0},
		{"a conversation keeps its place", talk(load.Options{Requests: 4, Concurrency: 1}), prompt, "0/0 350/350 700/700 950/950", 0},
		{"no turn after the time is up", talk(load.Options{Duration: 600 * ms, Concurrency: 1}), prompt, "0/0 350/350", 0},
		{"no spinning on failures", load.Options{Duration: 250 * ms, Concurrency: 1}, slowBackend{failure: backend.Failf(record.Refused, "no")}, "0/0 100/100 200/200", 0},
	} {
		got, s := playVirtually(t, c.options, c.backend, time.Hour)
		if got != c.want || s.Ending.Unsent != c.unsent || s.Lag.Percentile(100) != 0 {
			t.Errorf("%s: got %s, %d unsent, a lag of %g ms; want %s, %d unsent", c.name, got, s.Ending.Unsent, s.Lag.Percentile(100), c.want, c.unsent)
		}
	}
}

func TestWarmupEndsBeforeTheFiguresBegin(t *testing.T) {
	got, s := playVirtually(t, load.Options{Requests: 2, Warmup: 3, Concurrency: 2}, slowBackend{answering: time.Second}, time.Hour)
	if got != "0/0 0/0" || s.Warmups != 3 || s.From != 2*time.Second || s.Duration != time.Second || s.OutputTokens.Value != 2 {
		t.Errorf("got %s from %v for %v, after %d", got, s.From, s.Duration, s.Warmups)
	}
}

func TestInterruptedRequestsAreNotFailures(t *testing.T) {
	_, s := playVirtually(t, load.Options{Rate: 1, Arrival: "uniform"}, slowBackend{answering: 2 * time.Second}, 4500*time.Millisecond)
	if got := []int{s.Completed, s.Interrupted, s.Failed}; !slices.Equal(got, []int{3, 2, 0}) || !s.Ending.Interrupted {
		t.Errorf("completed, interrupted, failed = %v", got)
	}
}
