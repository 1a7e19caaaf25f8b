package scenario

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"slices"
	"sort"
	"time"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load"
	"stepcheck/projector/load/record"
	"stepcheck/projector/serving"
)

const never = time.Duration(math.MaxInt64)

// A player is the client of a simulated run. It takes no time, and neither does the network.
type player struct {
	cluster  *serving.Cluster
	server   Server
	job      *Job
	run      string // its id
	recorder recorder
	watch    *watch // in place of the recorder, in a trial

	serial   int
	inFlight int // requests
	spare    []*flight
}

// A pass is the warm-up, or the run proper.
type pass struct {
	*load.Workload
	warmup bool
	start  time.Duration

	next   load.Request
	over   bool   // next is no request
	turns  []turn // later turns of open conversations, the soonest first
	places int    // taken under the concurrency cap

	unsent, abandoned int
	refused           int // in a row

	watch *watch // nil unless it is the run proper of a trial
}

type turn struct {
	due     time.Duration
	request *load.Request
}

// A flight is a request that the cluster has.
type flight struct {
	request   serving.Request
	asked     load.Request
	serial    int // in a trial
	due, sent time.Duration
	events    []record.Event // only for a job that stores its records
}

// playAll plays any warm-up and then the workload, and returns the pass of that.
func (p *player) playAll(ctx context.Context, w *load.Workload) (*pass, error) {
	warmup := w.Warmup()
	if warmup != nil {
		err := p.play(ctx, &pass{Workload: warmup, warmup: true})
		if err != nil {
			return nil, err
		}
		p.cluster.TakeCounts()
	}
	measured := &pass{Workload: w, watch: p.watch}
	return measured, p.play(ctx, measured)
}

// play returns once the pass is over and its requests have ended.
func (p *player) play(ctx context.Context, s *pass) error {
	s.start = p.cluster.Now()
	err := s.advance()
	for err == nil && (s.due() < never || p.inFlight > 0) {
		if s.watch != nil && s.watch.done {
			return nil
		}
		var finished []*serving.Request
		finished, err = p.cluster.Advance(ctx, s.due())
		if err == nil && len(finished) == 0 {
			err = cmp.Or(ctx.Err(), p.sendNext(s))
		}
		for _, r := range finished {
			err = cmp.Or(err, p.finish(s, r))
		}
	}
	if err == nil && !s.over { // conversations that ran out of time hold every place
		return s.giveUp()
	}
	return err
}

// due is when the next request may be sent, which may have passed.
func (s *pass) due() time.Duration {
	due := never
	if !s.over && (s.Concurrency() == 0 || s.places < s.Concurrency()) {
		due = s.start + s.next.At
	}
	if len(s.turns) > 0 {
		due = min(due, s.turns[0].due)
	}
	return due
}

func (s *pass) late(at time.Duration) bool { return s.Duration() > 0 && at-s.start >= s.Duration() }

func (p *player) sendNext(s *pass) error {
	due, now := s.due(), p.cluster.Now()
	if len(s.turns) > 0 && s.turns[0].due == due {
		next := s.turns[0].request
		s.turns = s.turns[1:]
		return p.send(s, next, due)
	}
	if s.late(now) {
		return s.giveUp()
	}
	if s.Closed() {
		due = now
	}
	s.places++
	return cmp.Or(p.send(s, &s.next, due), s.advance())
}

// mostRefused ends a closed loop that would otherwise go on for ever at one instant.
const mostRefused = 10_000

func (p *player) send(s *pass, q *load.Request, due time.Duration) error {
	if p.inFlight > load.MostInFlight {
		return fmt.Errorf("over %s requests are waiting, so the load is far beyond what the server carries; lower --rate, or give --concurrency", human.Count(load.MostInFlight))
	}
	f := p.newFlight()
	f.asked, f.due, f.sent = *q, due.Truncate(time.Microsecond), p.cluster.Now().Truncate(time.Microsecond)
	f.request = serving.Request{Prompt: q.PromptTokens, Output: q.OutputTokens,
		Shared: p.shared(q), Session: q.Session(), Owner: f,
		Untallied: s.warmup || p.job.LeaveOut != nil && p.job.LeaveOut(q.Index)}
	if p.watch == nil {
		f.request.ID = record.ID(p.run, p.serial)
	} else if s.watch != nil {
		f.serial = s.watch.send(f.due, s.places)
	}
	p.serial++
	refusal := p.cluster.Add(&f.request)
	if refusal == nil {
		p.inFlight++
		s.refused = 0
		return nil
	}
	s.places--
	s.refused++
	s.abandoned += q.TurnsLeft()
	if s.refused > mostRefused && s.Closed() && s.Requests() == 0 {
		return fmt.Errorf("every request is refused: %w", refusal)
	}
	if p.watch != nil {
		s.tell(f, f.sent)
		return nil
	}
	r := f.record()
	r.End, r.Cause, r.Error = f.sent, record.HTTPStatus(http.StatusBadRequest), refusal.Error()
	return p.recorder.add(&r, &f.request)
}

// shared returns what a request may share with others.
func (p *player) shared(q *load.Request) []serving.Part {
	if p.job.Texts == nil {
		return q.Shared()
	}
	return q.SharedWith(serving.TokenParts(p.server.Limits.BlockSize, "", p.job.Texts.Tokens[q.Text]))
}

func (f *flight) record() record.Record {
	r := record.Record{ID: f.request.ID, Warmup: f.request.Untallied, Scheduled: f.due, Held: f.sent - f.due, Sent: f.sent,
		AskedPrompt: f.request.Prompt, AskedOutput: f.request.Output}
	f.asked.Label(&r)
	return r
}

func (p *player) finish(s *pass, done *serving.Request) error {
	f, _ := done.Owner.(*flight)
	now := p.cluster.Now()
	p.inFlight--
	s.follow(&f.asked, now)
	p.spare = append(p.spare, f)
	if p.watch != nil {
		s.tell(f, now)
		return nil
	}
	r := f.record()
	r.Events, r.End, r.Finish = f.events, now.Truncate(time.Microsecond), "length"
	r.PromptTokens, r.OutputTokens, r.CachedTokens = model.Some(done.Prompt), model.Some(done.Output), model.Some(done.Cached())
	if p.server.Replicas > 1 && !p.job.NoITL {
		r.Replica = done.Replica() + 1
	}
	return p.recorder.add(&r, done)
}

func (s *pass) tell(ended *flight, now time.Duration) {
	if s.watch != nil {
		s.watch.finish(ended, now)
	}
}

// newFlight reuses one that has ended, with its room for events.
func (p *player) newFlight() *flight {
	last := len(p.spare) - 1
	if last < 0 {
		return new(flight)
	}
	f := p.spare[last]
	p.spare, f.events = p.spare[:last], f.events[:0]
	return f
}

// follow queues the turn after one that ended now, or frees the conversation's place.
func (s *pass) follow(ended *load.Request, now time.Duration) {
	if ended.TurnsLeft() == 0 {
		s.places--
		return
	}
	next, _ := ended.Follow(ended.OutputTokens)
	due := now + next.Think
	if s.watch != nil {
		due = now + min(next.Think, s.watch.longestPause)
	}
	if !s.late(due) {
		i := sort.Search(len(s.turns), func(i int) bool { return s.turns[i].due > due })
		s.turns = slices.Insert(s.turns, i, turn{due, &next})
	}
}

func (s *pass) advance() (err error) {
	s.next, err = s.Next()
	if errors.Is(err, io.EOF) {
		s.over, err = true, nil
	}
	return err
}

// giveUp ends the pass when its time is up, and counts the requests that were due.
func (s *pass) giveUp() error {
	s.over = s.Closed()
	for !s.over {
		s.unsent++
		err := s.advance()
		if err != nil {
			return err
		}
	}
	return nil
}
