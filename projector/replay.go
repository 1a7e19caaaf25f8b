package projector

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"stepcheck/model"
)

const (
	blocksPerCall = 4                     // how far reading runs ahead of delivery
	stallCheck    = 25 * time.Millisecond // the longest that a step waits for its block to fill
	readGrace     = time.Second           // how long a replay that ends early waits for a Read
	giveUpAfter   = 5                     // failed calls, when none has worked yet
)

// Options adjust [Replay]. The zero Options suit a projector that answers in microseconds.
type Options struct {
	// Parallel is the most calls to the projector at a time. Above 1, every call is
	// handed to another goroutine, which pays only if calls are slow.
	Parallel int

	// Sample, if not nil, limits projection to its steps. The others are delivered as Unsampled.
	Sample Sample

	Terms TermMap // for a profiler's trace
}

// Replay projects each step of source and passes the result to deliver, in log order and
// on the caller's goroutine. The source is read ahead on another goroutine, so deliver
// must not touch it; steps are delivered promptly even while the source stalls.
//
// If p is nil, every step is Unsampled.
//
// A failed projection is delivered with its error, unless the first five all fail,
// which ends the replay. So does an error from deliver, the end of ctx, or an error from
// the source, which is returned after the steps before it have been delivered.
//
// When Replay returns it no longer uses p or source, with one exception: a replay that
// ends early leaves behind a Read that stays blocked, and drops its step.
func Replay(ctx context.Context, source Source, p Projector, options Options, deliver func(*Result) error) error {
	blocks := blocksPerCall * max(options.Parallel, 2)
	r := &replay{
		source: source, projector: p, deliver: deliver, Options: options,
		free: make(chan *block, blocks), queue: make(chan *block, blocks),
	}
	for range blocks {
		r.free <- &block{sealed: make(chan struct{}, 1)}
	}

	ctx, cancel := context.WithCancel(ctx)
	var callers sync.WaitGroup
	if options.Parallel > 1 {
		r.calls = make(chan *block, blocks)
		for range options.Parallel {
			callers.Go(func() { r.call(ctx) })
		}
	}
	readerDone := make(chan struct{})
	go func() {
		defer close(readerDone)
		defer close(r.queue)
		r.readErr = r.read(ctx)
	}()
	defer func() {
		cancel()
		callers.Wait()
		select {
		case <-readerDone:
		case <-time.After(readGrace):
		}
	}()
	return r.receive(ctx)
}

// A replay reuses its blocks in turn: free, filled by read, queue, emptied by receive.
// Each channel has room for every block, so a send never waits.
type replay struct {
	source    Source
	projector Projector
	deliver   func(*Result) error
	Options
	steps int // read

	free, queue chan *block
	calls       chan *block // blocks whose last step awaits a parallel call; nil if receive projects
	readErr     error       // set before queue is closed

	worked   bool // some call has
	failures int  // before that
}

// read fills blocks until the source or ctx ends.
func (r *replay) read(ctx context.Context) error {
	var step model.Step
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case b := <-r.free:
			r.queue <- b
			err := r.fill(ctx, b, &step)
			if err != nil {
				return err
			}
		}
	}
}

// fill reads into b until it is full, or holds a step for a parallel call, which then seals it.
func (r *replay) fill(ctx context.Context, b *block, step *model.Step) error {
	// The built-in model runs on whichever side has time to spare: here, if no other block is free.
	_, builtIn := r.projector.(*model.Cost)
	projects := builtIn && len(r.free) == 0
	for !b.full() && ctx.Err() == nil {
		err := r.source.Read(step)
		if err != nil {
			b.seal()
			return err
		}
		result := b.add(step)
		result.Unsampled = r.projector == nil || r.Sample != nil && !r.Sample[r.steps]
		r.steps++
		if r.calls != nil && !result.Unsampled {
			r.calls <- b
			return nil
		}
		if projects && !result.Unsampled {
			r.project(ctx, result)
		}
		b.publish()
	}
	b.seal()
	return ctx.Err()
}

func (r *replay) project(ctx context.Context, result *Result) {
	if result.Step.Window != nil {
		result.Estimate, result.Err = askMix(ctx, r.projector, result.Step.Window.Mix)
		return
	}
	result.Estimate, result.Err = Ask(ctx, r.projector, result.Step.Batch, result.Step.Peers...)
	r.Terms.Match(result)
}

// call projects the last step of each block that it is given, and seals the block.
func (r *replay) call(ctx context.Context) {
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case b := <-r.calls:
			r.project(ctx, &b.results[b.filled-1])
			b.seal()
		}
	}
}

// receive delivers the blocks in order.
func (r *replay) receive(ctx context.Context) error {
	stalled := time.NewTicker(stallCheck)
	defer stalled.Stop()
	for b := range r.queue {
		err := r.drain(ctx, b, stalled.C)
		if err != nil {
			return err
		}
		b.reset()
		r.free <- b
	}
	if errors.Is(r.readErr, io.EOF) {
		return nil
	}
	return r.readErr
}

// drain delivers the steps of b, and returns once it is sealed and none is left.
func (r *replay) drain(ctx context.Context, b *block, stalled <-chan time.Time) error {
	for next, sealed := 0, false; !sealed; {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-b.sealed:
			sealed = true
		case <-stalled:
		}
		for ready := int(b.ready.Load()); next < ready; next++ {
			err := r.finish(ctx, &b.results[next])
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// finish projects a step, if no other goroutine has, and delivers it.
func (r *replay) finish(ctx context.Context, result *Result) error {
	if result.Estimate.Seconds == 0 && result.Err == nil && !result.Unsampled {
		r.project(ctx, result)
	}
	err := ctx.Err()
	if err != nil {
		return err // an interrupted call is no fault of the model
	}
	r.worked = r.worked || result.Scored()
	if !r.worked && result.Err != nil {
		r.failures++
		if r.failures == giveUpAfter {
			return fmt.Errorf("stopped, because the first %d projections all failed; the last, for the step at %s: %w",
				giveUpAfter, result.Step.Source, result.Err)
		}
	}
	return r.deliver(result)
}

// A block is full at either limit, so that its size does not depend on the batches'.
const (
	blockSteps    = 256
	blockRequests = 8192
)

// A block carries consecutive steps from the goroutine that reads to the one that
// delivers. It is handed over while still empty: the receiver normally sleeps until
// it is sealed, but can take the ready steps of a block that is slow to fill.
type block struct {
	results  [blockSteps]Result
	requests model.Batch // backs the results' batches
	ids      []string    // backs their ids
	arrivals []model.Arrival
	prefixes []model.Sharing
	filled   int // results written; the receiver must use ready

	ready  atomic.Int32  // results that the receiver may take
	sealed chan struct{} // receives once, when ready is final
}

// add copies step into the block. The receiver does not see it until publish or seal.
func (b *block) add(step *model.Step) *Result {
	result := &b.results[b.filled]
	b.filled++
	*result = Result{}
	result.Step = *step
	b.requests, result.Step.Batch = appendPart(b.requests, step.Batch)
	b.ids, result.Step.IDs = appendPart(b.ids, step.IDs)
	b.arrivals, result.Step.Arrivals = appendPart(b.arrivals, step.Arrivals)
	b.prefixes, result.Step.Prefixes = appendPart(b.prefixes, step.Prefixes)
	b.ids, result.Step.Preempted = appendPart(b.ids, step.Preempted)
	if len(step.Peers) > 0 {
		result.Step.Peers = step.Clone().Peers
	}
	return result
}

// appendPart appends items to all, and returns also the part that holds them.
func appendPart[S ~[]E, E any](all, items S) (grown, part S) {
	grown = append(all, items...)
	return grown, grown[len(all):len(grown):len(grown)]
}

func (b *block) full() bool { return b.filled == blockSteps || len(b.requests) >= blockRequests }

func (b *block) publish() { b.ready.Store(int32(b.filled)) }

func (b *block) seal() {
	b.publish()
	b.sealed <- struct{}{}
}

// reset empties the block, and lets go of what an outsize batch made it hold.
func (b *block) reset() {
	if cap(b.requests) > 4*blockRequests {
		b.requests, b.ids, b.arrivals = nil, nil, nil
		clear(b.results[:])
	}
	b.requests, b.ids, b.arrivals, b.prefixes, b.filled = b.requests[:0], b.ids[:0], b.arrivals[:0], b.prefixes[:0], 0
	b.ready.Store(0)
}
