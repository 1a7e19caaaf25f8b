package requests

// The traffic of a step log, rebuilt so that it can be served or sent again.

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// ErrNoIDs is the error of a log that does not tell its requests apart.
var ErrNoIDs = errors.New("its steps have no request ids, so its requests cannot be rebuilt; the recorder writes a log that has them ('stepload recorder')")

// Traffic is the requests of a log, and what its steps show of the scheduler.
type Traffic struct {
	Requests []Logged // by arrival
	Waiting  int      // still queued at the end, so their lengths are not known

	ArrivalFrom Evidence // the worst of any request
	Timed       bool     // the log has wall time; without it, idle time is lost
	Preemptions int
	Scheduler   Scheduler
}

// A Logged is as much of a request as it takes to send it again.
type Logged struct {
	At                     float64 // seconds
	Prompt, Cached, Output int
	// A request that an end of the log cuts off is served as far as it shows, and is in no figure.
	CutAtStart, CutAtEnd bool
}

// Whole reports whether the log has all of the request.
func (r Logged) Whole() bool { return !r.CutAtStart && !r.CutAtEnd }

// Read rebuilds the requests of a log. Its memory grows with their number, and not with the steps.
// If measured is not nil, it gets a record of each whole request.
func Read(log projector.Source, measured *metrics.Accumulator) (*Traffic, error) {
	t := &Traffic{ArrivalFrom: Recorded}
	var scratch record.Record
	tracker := Tracker{KeepTokens: measured != nil, Done: func(r *Request) error {
		t.add(r)
		if measured != nil && r.E2EL().Known {
			measured.Add(fillRecord(&scratch, r))
		}
		return nil
	}}
	err := t.follow(log, &tracker)
	if err != nil {
		return nil, err
	}
	t.Waiting, t.Timed = tracker.Waiting(), tracker.Origin().Known
	err = tracker.Close()
	if err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(t.Requests, Logged.Whole) {
		return nil, errors.New("no request both starts and ends within it; give a longer log")
	}
	slices.SortStableFunc(t.Requests, func(a, b Logged) int { return cmp.Compare(a.At, b.At) })
	return t, nil
}

// follow uses the replay loop for its reading ahead, which parses on another core. The log itself ends a cancelled read.
func (t *Traffic) follow(log projector.Source, tracker *Tracker) error {
	return projector.Replay(context.Background(), log, unprojected{}, projector.Options{}, func(r *projector.Result) error {
		if len(r.Step.IDs) == 0 {
			return ErrNoIDs
		}
		tracked, err := tracker.Add(&r.Step, 0)
		if err == nil {
			t.Scheduler.add(&r.Step, tracked)
		}
		return err
	})
}

// unprojected gives every batch a time that nothing reads.
type unprojected struct{}

func (unprojected) Project(context.Context, model.Batch) (model.Estimate, error) {
	return model.Estimate{Seconds: 1}, nil
}

func (t *Traffic) add(r *Request) {
	request := Logged{At: r.Arrival, Prompt: r.Prompt, Cached: r.Cached, Output: r.Output, CutAtStart: r.CutAtStart, CutAtEnd: r.CutAtEnd}
	if r.ArrivalFrom == Queue {
		request.At = (r.ArrivedAfter + r.Arrival) / 2
	}
	if r.Cached >= r.Prompt { // it was already decoding, and its first step here yields a token
		request.Prompt, request.Output = r.Cached+1, max(r.Output-1, 1)
	}
	// Requests that the log cannot tell apart in time keep the order in which they started.
	request.At += 1e-9 * min(r.Start-r.Arrival, 1e3)
	t.Requests = append(t.Requests, request)
	t.Preemptions += r.Preemptions
	t.Scheduler.ended(r)
	if request.Whole() && (r.ArrivalFrom == FirstStep || t.ArrivalFrom == Recorded) {
		t.ArrivalFrom = r.ArrivalFrom
	}
}

func fillRecord(to *record.Record, r *Request) *record.Record {
	events := to.Events[:0]
	for _, token := range r.Tokens {
		events = append(events, record.Event{At: duration(token.At), Tokens: token.Count})
	}
	*to = record.Record{
		ID: r.ID, Scheduled: duration(r.Arrival), Sent: duration(r.Arrival), End: duration(r.End), Events: events,
		AskedPrompt: r.Prompt, AskedOutput: r.Output,
		PromptTokens: model.Some(r.Prompt), OutputTokens: model.Some(r.Output), CachedTokens: model.Some(r.Cached),
	}
	return to
}

func duration(seconds float64) time.Duration {
	return time.Duration(seconds * float64(time.Second)).Round(time.Microsecond)
}
