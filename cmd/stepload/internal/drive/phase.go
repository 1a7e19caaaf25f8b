package drive

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/samber/lo"
	"golang.org/x/sync/semaphore"

	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/model"
	"stepcheck/projector/load"
	"stepcheck/projector/load/record"
)

// FailurePause keeps a closed loop that runs for a time from spinning on a server that
// refuses at once, and filling memory and disk with failures.
const FailurePause = 100 * time.Millisecond

// A phase plays the warm-up, or the measured requests. Four kinds of goroutine take part: the feed, which
// prepares requests; the dispatcher, which keeps the schedule; one for each request or conversation
// in progress; and the collector, which stores records. The first and last do all that is slow.
type phase struct {
	*Client
	workload *load.Workload
	warmup   bool
	recorder *results.Recorder

	origin         time.Duration      // the phase's start, on the client's clock
	freed          chan time.Duration // when each free place came free; nil without a cap
	requests       sync.WaitGroup
	sent, inFlight atomic.Int64
	ended          chan *job

	launched int            // the dispatcher's count of jobs
	changes  record.Changes // the workload's, up to the last of those

	done, failed, tokens int // the collector's counts
}

func (p *phase) run(ctx context.Context) (end record.End, err error) {
	ctx, abort := context.WithCancel(ctx)
	defer abort()
	feeding, stopFeeding := context.WithCancel(ctx)
	f := p.startFeed(feeding)
	p.ended = make(chan *job, 1024)
	if p.workload.Concurrency() > 0 {
		p.freed = make(chan time.Duration, p.workload.Concurrency())
	}
	for range cap(p.freed) {
		p.freed <- 0
	}
	if p.options.ServerMetrics && !p.warmup {
		defer p.watchServers(ctx)()
	}
	cpu := StartCPUMeter()
	p.origin = p.now()
	profiled := lo.Async(func() []model.Warning { return p.profile(ctx) })
	collected := lo.Async(func() error { return p.collect(abort) })

	overdue := p.dispatch(ctx, f)
	stopFeeding()
	feedErr := f.drain()
	p.requests.Wait()
	close(p.ended)
	err = cmp.Or(<-collected, feedErr)

	end = p.End()
	end.Interrupted, end.ClientCPU = ctx.Err() != nil || err != nil, cpu.Percent()
	if overdue || f.drawn > p.launched || !errors.Is(f.err, io.EOF) {
		end.Changes = p.changes // less what the feed has drawn in vain
	}
	if overdue {
		end.Unsent = f.drawn + p.countRest(ctx) - p.launched
	}
	abort()
	end.Warnings = append(end.Warnings, <-profiled...)
	return end, err
}

// dispatch sends each job at its time. It reports whether the run's time ran out on a request that was due.
func (p *phase) dispatch(ctx context.Context, f *feed) (overdue bool) {
	var timeUp <-chan time.Time
	if p.workload.Duration() > 0 {
		timeUp = time.After(p.workload.Duration())
	}
	for j := f.take(); j != nil; j = f.take() {
		due := p.origin + j.request.At
		if !p.await(ctx, due) {
			return false
		}
		free, ok := p.takePlace(ctx, timeUp)
		if !ok || p.isOverAt(free) {
			return ctx.Err() == nil && !p.workload.Closed()
		}
		j.Warmup, j.Scheduled, j.Held = p.warmup, due, max(free-due, 0)
		if p.workload.Closed() {
			j.Scheduled, j.Held = max(free, due), 0
		}
		p.changes, p.launched = j.changes, p.launched+1
		p.requests.Go(func() { p.perform(ctx, j) })
	}
	return false
}

func (p *phase) isOverAt(t time.Duration) bool {
	return p.workload.Duration() > 0 && t >= p.origin+p.workload.Duration()
}

// takePlace waits for a place under the cap, and returns since when it has been free.
func (p *phase) takePlace(ctx context.Context, timeUp <-chan time.Time) (free time.Duration, ok bool) {
	if p.freed == nil {
		return 0, true
	}
	if len(p.freed) > 0 { // a free place wins over the clock
		return <-p.freed, true
	}
	select {
	case free = <-p.freed:
		return free, ctx.Err() == nil
	case <-timeUp:
	case <-ctx.Done():
	}
	return 0, false
}

// perform sends a job, and each later turn once it is due. A conversation keeps its place
// until it is over, or until the end of the run.
func (p *phase) perform(ctx context.Context, next *job) {
	for more := true; more; {
		j := next
		p.sent.Add(1)
		p.inFlight.Add(1)
		p.send(ctx, j)
		p.inFlight.Add(-1)
		next, j.err = p.follow(j)
		if next == nil && p.freed != nil {
			p.freePlace(j.Record)
		}
		p.ended <- j
		more = next != nil && !p.isOverAt(next.Scheduled) && p.await(ctx, next.Scheduled)
	}
}

func (p *phase) freePlace(rec *record.Record) {
	free := rec.End
	if rec.Cause != "" && p.workload.Closed() && p.workload.Requests() == 0 {
		free = max(free, rec.Sent+FailurePause)
		time.Sleep(free - p.now())
	}
	p.freed <- free
}

// countRest counts the requests that the feed had not yet come to.
func (p *phase) countRest(ctx context.Context) (n int) {
	for ; ctx.Err() == nil; n++ {
		_, err := p.workload.Next()
		if err != nil {
			break
		}
	}
	return n
}

// collect stores records until there are no more. If it cannot, it aborts the run.
func (p *phase) collect(abort func()) (err error) {
	var tick <-chan time.Time
	if p.setup.Status != nil {
		tick = time.Tick(250 * time.Millisecond)
		defer p.setup.Status("")
	}
	for {
		select {
		case j, ok := <-p.ended:
			if !ok {
				return err
			}
			err = cmp.Or(err, p.store(j), j.err)
			if err != nil {
				abort()
			}
		case <-tick:
			p.setup.Status(p.status())
		}
	}
}

func (p *phase) store(j *job) error {
	p.count(j)
	err := p.recorder.Add(j.Record)
	if j.Cause == "" {
		p.done, p.tokens = p.done+1, p.tokens+j.OutputTokens.Or(0)
	} else if j.Failed() {
		p.done, p.failed = p.done+1, p.failed+1
	}
	p.setup.Monitor.Observe(j.Record)
	return err
}

// status fits in 80 columns.
func (p *phase) status() string {
	elapsed := p.now() - p.origin
	line := elapsed.Truncate(time.Second).String()
	if p.warmup {
		line = "warm-up " + line
	}
	if p.workload.Duration() > 0 {
		line += "/" + p.workload.Duration().String()
	}
	line += fmt.Sprintf("  %d", p.done)
	if p.workload.Requests() > 0 {
		line += fmt.Sprintf("/%d", p.workload.Requests())
	}
	line += fmt.Sprintf(" done  %d failed  %d in flight", p.failed, p.inFlight.Load())
	if p.tokens > 0 {
		line += fmt.Sprintf("  %.0f tok/s", float64(p.tokens)/elapsed.Seconds())
	}
	return line
}

// feedTokens bounds the prompts that wait ready, to some 50 MB.
const feedTokens = 8 << 20

// A feed prepares requests ahead of their time, so that building a prompt delays no send.
type feed struct {
	jobs  chan *job
	room  *semaphore.Weighted
	drawn int   // valid once jobs is closed
	err   error // likewise; io.EOF if the workload came to its end
}

// startFeed returns once the feed is full, or has ended.
func (p *phase) startFeed(ctx context.Context) *feed {
	depth := feedDepth(p.workload)
	f, ready := &feed{jobs: make(chan *job, depth), room: semaphore.NewWeighted(feedTokens)}, make(chan struct{})
	full := sync.OnceFunc(func() { close(ready) })
	go func() {
		defer close(f.jobs)
		defer full()
		for f.err == nil {
			var j *job
			j, f.err = p.next(p.workload)
			if f.err != nil {
				return
			}
			f.drawn, j.size = f.drawn+1, min(max(j.size, feedTokens/depth+1), feedTokens) // so the room holds fewer than the channel
			if !f.room.TryAcquire(int64(j.size)) {
				full()
				f.err = f.room.Acquire(ctx, int64(j.size))
			}
			if f.err == nil {
				f.jobs <- j
				f.err = ctx.Err()
			}
		}
	}()
	<-ready
	return f
}

// feedDepth returns how many requests may be needed at once, or within two seconds.
func feedDepth(w *load.Workload) int {
	const least, most = 64, 1 << 16
	switch t := w.Traffic(); {
	case w.Closed():
		return min(least+t.Concurrency, most)
	case t.Rate > 0:
		return int(min(least+2*max(t.Rate, t.RampTo), most))
	case t.Arrival == "trace":
		return 8 * least
	}
	return min(least+w.Requests(), most)
}

// take returns the next job, or nil once the feed has ended.
func (f *feed) take() *job {
	j := <-f.jobs
	if j != nil {
		f.room.Release(int64(j.size))
	}
	return j
}

// drain waits for the feed to end, and returns what went wrong with it.
func (f *feed) drain() error {
	for f.take() != nil {
	}
	if errors.Is(f.err, io.EOF) || errors.Is(f.err, context.Canceled) {
		return nil
	}
	return f.err
}
