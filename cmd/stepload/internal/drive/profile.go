package drive

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/samber/lo/parallel"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/model"
	"stepcheck/model/human"
)

// A profiler has each server trace a stretch of the load. It begins a third of the way into the
// run, when the batch has filled and before it drains.
type profiler struct {
	client *Client
	length time.Duration
	count  int           // the run's requests, or 0
	limit  time.Duration // the run's duration, or 0
	steady chan struct{} // closed when the stretch is to begin
	begin  func()
	end    context.CancelFunc
	done   sync.WaitGroup

	warnings []model.Warning // valid once it is done
}

// newProfiler refuses a server without a profiler before any load is sent.
func newProfiler(ctx context.Context, c *Client, length time.Duration) (*profiler, error) {
	for _, config := range c.replicas.configs() {
		if config.Lacks(ctx, "/start_profile") {
			return nil, fmt.Errorf("--profile: %s has no /start_profile; start vLLM with --profiler-config.profiler torch, as docs/servers.md shows", config.Address())
		}
	}
	p := &profiler{client: c, length: cmp.Or(length, 2*time.Second), steady: make(chan struct{})}
	p.count, p.limit = c.workload.Requests(), c.workload.Duration()
	p.begin = sync.OnceFunc(func() { close(p.steady) })
	ctx, p.end = context.WithCancel(ctx)
	p.done.Go(func() { p.trace(ctx) })
	return p, nil
}

// sent notes that the run has begun so many requests, in so much time.
func (p *profiler) sent(requests int, elapsed time.Duration) {
	if p.count > 0 && 3*requests >= p.count || p.limit > 0 && 3*elapsed >= p.limit || p.count == 0 && p.limit == 0 {
		p.begin()
	}
}

func (p *profiler) trace(ctx context.Context) {
	select {
	case <-p.steady:
	case <-ctx.Done():
	}
	if ctx.Err() != nil {
		p.warnings = []model.Warning{{Kind: "no_profile", Message: "the run ended before the profiler was started"}}
		return
	}
	p.warnings = parallel.Map(p.client.replicas.configs(), func(config *backend.Config, _ int) model.Warning {
		return p.traceServer(ctx, config)
	})
}

// traceServer stops the profiler even after Ctrl-C, since it would fill the server's memory.
func (p *profiler) traceServer(ctx context.Context, config *backend.Config) model.Warning {
	call := func(route string) error {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), max(config.Timeout, time.Minute))
		defer cancel()
		_, err := config.Fetch(ctx, config.RootRoute(route), []byte("{}"))
		if err != nil {
			_, why := config.Explain(err)
			return fmt.Errorf("%s%s failed, so there may be no trace: %s", config.Address(), route, why)
		}
		return nil
	}
	err := call("/start_profile")
	from := p.client.now()
	if err == nil {
		backend.Pause(ctx, p.length)
	}
	traced := p.client.now() - from
	err = cmp.Or(err, call("/stop_profile")) // a start that timed out may still have worked
	if err != nil {
		return model.Warning{Kind: "no_profile", Message: err.Error()}
	}
	return model.Warning{Kind: "profiled", Message: fmt.Sprintf(
		"%s was profiled for %s, from %s into the run, and took %s to save its trace; this run's latencies include that",
		config.Address(), human.Seconds(traced.Seconds()), human.Seconds(from.Seconds()), human.Seconds((p.client.now() - from - traced).Seconds()))}
}

// stop ends the stretch if the run has ended first, and waits until the traces are saved.
func (p *profiler) stop() []model.Warning {
	p.end()
	p.done.Wait()
	return p.warnings
}
