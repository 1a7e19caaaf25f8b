package drive

import (
	"context"
	"errors"
	"io"
	"sync"

	"golang.org/x/sync/semaphore"

	"stepcheck/projector/load"
)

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
