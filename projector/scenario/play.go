package scenario

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"sort"
	"time"

	"stepcheck/model/human"
	"stepcheck/projector/load"
	"stepcheck/projector/load/record"
	"stepcheck/projector/serving"
)

const never = time.Duration(math.MaxInt64)

// A player is the client of a simulated run. It takes no time, and neither does the network.
type player struct {
	*load.Workload
	server  Server
	job     *Job
	layout  serving.Layout
	cluster *serving.Cluster
	witness witness
	warmup  bool

	start time.Duration
	next  load.Request
	over  bool   // next is no request
	turns []turn // later turns of open conversations, the soonest first
	spare []*flight

	inFlight          int // requests
	places            int // taken under the concurrency cap
	refused           int // in a row
	unsent, abandoned int
}

type turn struct {
	due     time.Duration
	request *load.Request
}

// A flight is a request that the cluster has.
type flight struct {
	serving.Request
	asked     load.Request
	warmup    bool
	serial    int // in a trial
	due, sent time.Duration
	events    []record.Event // only for a job that stores its records
}

// playAll plays any warm-up and then the workload.
func (p *player) playAll(ctx context.Context, w witness) (err error) {
	p.witness = w
	p.cluster, err = serving.NewCluster(p.layout)
	first := *p
	first.Workload, first.warmup = p.Warmup(), true
	if err == nil && first.Workload != nil {
		err = first.play(ctx)
		p.cluster.TakeCounts()
	}
	if err != nil {
		return err
	}
	return p.play(ctx)
}

// play returns once the workload is over and its requests have ended.
func (p *player) play(ctx context.Context) error {
	p.start = p.cluster.Now()
	err := p.advance()
	for err == nil && (p.due() < never || p.inFlight > 0) {
		var finished []*serving.Request
		finished, err = p.cluster.Advance(ctx, p.due())
		if err == nil && len(finished) == 0 {
			err = cmp.Or(ctx.Err(), p.sendNext())
		}
		for _, r := range finished {
			f, _ := r.Owner.(*flight)
			err = cmp.Or(err, p.finish(f))
		}
	}
	if err != nil {
		return err
	}
	return p.giveUp() // conversations that ran out of time may hold every place
}

// due is when the next request may be sent, which may have passed.
func (p *player) due() time.Duration {
	due := never
	if !p.over && (p.Concurrency() == 0 || p.places < p.Concurrency()) {
		due = p.start + p.next.At
	}
	if len(p.turns) > 0 {
		due = min(due, p.turns[0].due)
	}
	return due
}

func (p *player) late(at time.Duration) bool { return p.Duration() > 0 && at-p.start >= p.Duration() }

func (p *player) sendNext() error {
	due, now := p.due(), p.cluster.Now()
	switch {
	case len(p.turns) > 0 && p.turns[0].due == due:
		next := p.turns[0].request
		p.turns = p.turns[1:]
		return p.send(next, due)
	case p.late(now):
		return p.giveUp()
	case p.Closed():
		due = now
	}
	p.places++
	return cmp.Or(p.send(&p.next, due), p.advance())
}

// mostRefused ends a closed loop that would otherwise go on for ever at one instant.
const mostRefused = 10_000

func (p *player) send(q *load.Request, due time.Duration) error {
	if p.inFlight > load.MostInFlight {
		return fmt.Errorf("over %s requests are waiting, so the load is far beyond what the server carries; lower --rate, or give --concurrency", human.Count(load.MostInFlight))
	}
	s := p.server.source
	if s.Status != nil && s.sent.Add(1)%10_000 == 0 {
		s.Status(human.Count(int(s.sent.Load())) + " requests simulated so far")
	}
	f := p.newFlight()
	f.asked, f.warmup, f.due, f.sent = *q, p.warmup, due.Truncate(time.Microsecond), p.cluster.Now().Truncate(time.Microsecond)
	f.Request = serving.Request{
		Prompt: q.PromptTokens, Output: q.OutputTokens, Shared: q.Shared(), Session: q.Session(), Owner: f,
		Untallied: p.warmup || p.job.logged && q.Cut,
	}
	if p.job.Texts != nil {
		f.Shared = q.SharedWith(serving.TokenParts(p.server.Limits.BlockSize, "", p.job.Texts.Tokens[q.Text]))
	}
	err := p.witness.sends(f, p.places)
	refusal := p.cluster.Add(&f.Request)
	if refusal == nil {
		p.inFlight, p.refused = p.inFlight+1, 0
		return err
	}
	p.places, p.refused, p.abandoned = p.places-1, p.refused+1, p.abandoned+q.TurnsLeft()
	if p.refused > mostRefused && p.Closed() && p.Requests() == 0 {
		return fmt.Errorf("every request is refused: %w", refusal)
	}
	return p.witness.ended(f, f.sent, refusal)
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

// finish queues the turn after one that has ended, or frees the conversation's place. Pauses shrink
// as the time does for which the prefix cache remembers.
func (p *player) finish(f *flight) error {
	now := p.cluster.Now()
	p.inFlight, p.spare = p.inFlight-1, append(p.spare, f)
	next, goesOn := f.asked.Follow(f.Output)
	due := now + time.Duration(float64(next.Think)/max(p.server.Limits.Haste, 1))
	switch {
	case !goesOn:
		p.places--
	case !p.late(due):
		i := sort.Search(len(p.turns), func(i int) bool { return p.turns[i].due > due })
		p.turns = slices.Insert(p.turns, i, turn{due, new(next)})
	}
	return p.witness.ended(f, now, nil)
}

func (p *player) advance() (err error) {
	p.next, err = p.Next()
	if errors.Is(err, io.EOF) {
		p.over, err = true, nil
	}
	return err
}

// giveUp ends the workload when its time is up, and counts the requests that were due.
func (p *player) giveUp() (err error) {
	for p.over = p.over || p.Closed(); err == nil && !p.over; p.unsent++ {
		err = p.advance()
	}
	return err
}
