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

	"golang.org/x/sync/semaphore"

	"stepcheck/projector/load"
	"stepcheck/projector/load/record"
)

const (
	progressEvery = 250 * time.Millisecond
	// failurePause keeps a closed loop that runs for a time from spinning on a server that
	// refuses at once, and filling memory and disk with failures.
	failurePause = 100 * time.Millisecond
)

// Progress is the state of a run's warm-up, or of its measured part.
type Progress struct {
	Warmup   bool
	Elapsed  time.Duration
	Duration time.Duration // 0 if open
	Requests int           // 0 if open

	InFlight, Completed, Failed int
	OutputTokens                int64 // of the completed requests
}

// A phase plays one workload. Four kinds of goroutine take part: the feed, which prepares
// requests; the dispatcher, which keeps the schedule; one for each request or conversation in progress; and
// the collector, which stores records. The first and last do all that is slow.
type phase struct {
	*runner
	workload *load.Workload
	warmup   bool

	origin         time.Duration      // the phase's start, on the client's clock
	freed          chan time.Duration // when each free place came free; nil without a cap
	requests       sync.WaitGroup
	launched       int
	sent, inFlight atomic.Int64
	ended          chan *job
	end            record.End
}

func newPhase(r *runner, w *load.Workload, warmup bool) *phase {
	p := &phase{runner: r, workload: w, warmup: warmup, ended: make(chan *job, 1024)}
	places := w.Concurrency()
	if places > 0 {
		p.freed = make(chan time.Duration, places)
		for range places {
			p.freed <- 0
		}
	}
	return p
}

func (p *phase) run(ctx context.Context) (record.End, error) {
	ctx, abort := context.WithCancel(ctx)
	defer abort()
	feeding, stopFeeding := context.WithCancel(ctx)
	defer stopFeeding()
	f := startFeed(feeding, p.client, p.workload)
	<-f.ready

	if !p.warmup && p.watcher != nil {
		p.watcher.Start(ctx)
	}
	cpu := StartCPUMeter()
	p.origin = p.client.now()
	collected := make(chan error)
	go func() { collected <- p.collect(abort) }()
	overdue := p.dispatch(ctx, f)
	stopFeeding()
	feedErr := f.drain()
	p.requests.Wait()
	close(p.ended)
	err := cmp.Or(<-collected, feedErr)

	p.end.Interrupted, p.end.ClientCPU = ctx.Err() != nil || err != nil, cpu.Percent()
	if overdue {
		p.end.Unsent = f.drawn + p.countRest(ctx) - p.launched
	} else if f.drawn == p.launched && errors.Is(f.err, io.EOF) {
		p.end.Changes = p.workload.Changes() // with what was skipped after the last request
	}
	return p.end, err
}

// dispatch sends each job at its time. It reports whether the run's time ran out on a
// request that was due.
func (p *phase) dispatch(ctx context.Context, f *feed) (overdue bool) {
	var timeUp <-chan time.Time
	limit := p.workload.Duration()
	if limit > 0 {
		timeUp = time.After(limit)
	}
	for j := f.take(); j != nil; j = f.take() {
		due := p.origin + j.request.At
		if !p.client.await(ctx, due) {
			return false
		}
		free, ok := p.takePlace(ctx, timeUp)
		if !ok || limit > 0 && free >= p.origin+limit {
			return ctx.Err() == nil && !p.workload.Closed()
		}
		j.record.Warmup, j.record.Scheduled, j.record.Held = p.warmup, due, max(free-due, 0)
		if p.workload.Closed() {
			j.record.Scheduled, j.record.Held = max(free, due), 0
		}
		p.end.Changes = j.changes
		p.launch(ctx, j)
	}
	return false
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

func (p *phase) launch(ctx context.Context, j *job) {
	p.launched++
	p.requests.Go(func() {
		for j != nil {
			j = p.perform(ctx, j)
		}
	})
}

// perform sends a job. If a turn follows it, it returns that one once it is due. A
// conversation keeps its place until it is over, or until the end of the run.
func (p *phase) perform(ctx context.Context, j *job) (next *job) {
	sent := p.sent.Add(1)
	if p.profiler != nil && !p.warmup {
		p.profiler.sent(int(sent), p.client.now()-p.origin)
	}
	p.inFlight.Add(1)
	p.client.send(ctx, j)
	p.inFlight.Add(-1)
	next, j.err = p.client.follow(j)
	if next == nil && p.freed != nil {
		p.freePlace(j.record)
	}
	p.ended <- j
	limit := p.workload.Duration()
	if next == nil || limit > 0 && next.record.Scheduled >= p.origin+limit || !p.client.await(ctx, next.record.Scheduled) {
		return nil
	}
	return next
}

func (p *phase) freePlace(rec *record.Record) {
	free := rec.End
	if rec.Cause != "" && p.workload.Closed() && p.workload.Requests() == 0 {
		free = max(free, rec.Sent+failurePause)
		time.Sleep(free - p.client.now())
	}
	p.freed <- free
}

// countRest counts the requests that the feed had not yet come to.
func (p *phase) countRest(ctx context.Context) (n int) {
	for ctx.Err() == nil {
		_, err := p.workload.Next()
		if err != nil {
			break
		}
		n++
	}
	return n
}

// collect stores records until there are no more. If it cannot, it aborts the run.
func (p *phase) collect(abort func()) (err error) {
	progress := Progress{Warmup: p.warmup, Duration: p.workload.Duration(), Requests: p.workload.Requests()}
	tick := time.NewTicker(progressEvery)
	defer tick.Stop()
	if p.setup.Status != nil {
		defer p.setup.Status("")
	}
	for {
		select {
		case j, ok := <-p.ended:
			if !ok {
				return err
			}
			err = cmp.Or(err, p.store(j, &progress))
			if err != nil {
				abort()
			}
		case <-tick.C:
			if p.setup.Status != nil {
				progress.Elapsed, progress.InFlight = p.client.now()-p.origin, int(p.inFlight.Load())
				p.setup.Status(progress.String())
			}
		}
	}
}

func (p *phase) store(j *job, progress *Progress) error {
	p.client.count(j)
	err := p.recorder.Add(j.record)
	if j.record.Cause == "" {
		progress.Completed++
		progress.OutputTokens += int64(j.record.OutputTokens.Or(0))
	} else if j.record.Cause != record.Interrupted {
		progress.Failed++
		p.end.Abandoned += j.request.TurnsLeft()
	}
	if p.watcher != nil && !p.warmup {
		p.watcher.count(j.record)
	}
	p.setup.Monitor.Observe(j.record)
	if p.setup.Observe != nil {
		p.setup.Observe(j.record)
	}
	return cmp.Or(err, j.err)
}

// feedTokens bounds the prompts that wait ready, to some 50 MB.
const feedTokens = 8 << 20

// A feed prepares requests ahead of their time, so that building a prompt delays no send.
type feed struct {
	jobs  chan *job
	room  *semaphore.Weighted
	ready chan struct{} // closed once the feed is full for the first time, or has ended
	drawn int           // valid once jobs is closed
	err   error         // valid once jobs is closed; io.EOF if the workload came to its end
}

func startFeed(ctx context.Context, c *Client, w *load.Workload) *feed {
	f := &feed{jobs: make(chan *job, feedDepth(w)), room: semaphore.NewWeighted(feedTokens), ready: make(chan struct{})}
	full := sync.OnceFunc(func() { close(f.ready) })
	go func() {
		defer close(f.jobs)
		defer full()
		for f.err == nil {
			var j *job
			j, f.err = c.next(w)
			if f.err == nil {
				f.drawn++
				f.err = f.put(ctx, j, full)
			}
		}
	}()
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
	return min(w.Requests(), most)
}

func (f *feed) put(ctx context.Context, j *job, full func()) error {
	j.size = min(j.size, feedTokens)
	if !f.room.TryAcquire(j.size) {
		full()
		err := f.room.Acquire(ctx, j.size)
		if err != nil {
			return err
		}
	}
	if len(f.jobs) == cap(f.jobs) {
		full()
	}
	select {
	case f.jobs <- j:
		return ctx.Err()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// take returns the next job, or nil once the feed has ended.
func (f *feed) take() *job {
	j := <-f.jobs
	if j != nil {
		f.room.Release(j.size)
	}
	return j
}

// drain waits for the feed to end, and returns what went wrong with it.
func (f *feed) drain() error {
	for f.take() != nil {
		continue
	}
	if errors.Is(f.err, io.EOF) || errors.Is(f.err, context.Canceled) {
		return nil
	}
	return f.err
}

// String fits in 80 columns.
func (p Progress) String() string {
	line := p.Elapsed.Truncate(time.Second).String()
	if p.Warmup {
		line = "warm-up " + line
	}
	if p.Duration > 0 {
		line += "/" + p.Duration.String()
	}
	line += fmt.Sprintf("  %d", p.Completed+p.Failed)
	if p.Requests > 0 {
		line += fmt.Sprintf("/%d", p.Requests)
	}
	line += fmt.Sprintf(" done  %d failed  %d in flight", p.Failed, p.InFlight)
	if p.OutputTokens > 0 {
		line += fmt.Sprintf("  %.0f tok/s", float64(p.OutputTokens)/p.Elapsed.Seconds())
	}
	return line
}
