// Package serve runs an emulated engine in real time behind the OpenAI API, as vLLM
// serves it.
package serve

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/samber/lo"
	"golang.org/x/sync/errgroup"

	"stepcheck/model"
	"stepcheck/projector/serving"
)

// A Server answers requests from an engine that nothing else uses.
type Server struct {
	name    string
	limits  serving.Limits
	log     func(*model.Step) error
	front   func(tokens int) (busy, delay float64)
	started time.Time
	meter   *meter
	serial  atomic.Uint32
	wake    chan struct{} // a request has come

	mu        sync.Mutex
	engine    *serving.Engine
	totals    totals
	frontFree time.Time // when the front end will have done the prompts so far
}

// totals counts what a server has served. Tokens count when they are generated, so
// those of an aborted request count too.
type totals struct {
	Finished, Aborted          int // requests
	PromptTokens, OutputTokens int
}

// New returns a server that calls its model name. The log may be nil, and so may front,
// which gives the seconds that the front end is busy with a prompt, and those that then pass without a queue.
func New(engine *serving.Engine, front func(tokens int) (busy, delay float64), name string, log func(*model.Step) error) *Server {
	s := &Server{name: name, limits: engine.Limits(), log: log, front: front, started: time.Now(), wake: make(chan struct{}, 1), engine: engine}
	s.meter = newMeter(s)
	return s
}

func (s *Server) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	t := s.totals
	return fmt.Sprintf("Requests finished: %d, aborted: %d. Tokens in: %d, out: %d. Simulated steps: %d.", t.Finished, t.Aborted, t.PromptTokens, t.OutputTokens, s.engine.Counts().Steps)
}

// Serve answers on the listener until the context ends, which is no error, or until a
// step cannot be projected or logged. Either way, unfinished replies are cut off.
func (s *Server) Serve(ctx context.Context, listener net.Listener) error {
	group, running := errgroup.WithContext(ctx)
	web := &http.Server{Handler: s.routes(), ReadHeaderTimeout: time.Minute}
	context.AfterFunc(running, func() { _ = web.Close() })
	group.Go(func() error { return s.runSteps(running) })
	group.Go(func() error { return web.Serve(listener) })
	err := group.Wait()
	if ctx.Err() != nil && (errors.Is(err, ctx.Err()) || errors.Is(err, http.ErrServerClosed)) {
		return nil
	}
	return err
}

// mostLag is how far the engine may fall behind its timeline and still catch up.
const mostLag = 250 * time.Millisecond

// runSteps starts each step when the one before it was due to end, not when the timer
// happened to fire, so that the timer's lateness does not add up.
func (s *Server) runSteps(ctx context.Context) error {
	start := time.Now()
	var logged model.Step
	prompts := serving.Prompts{BlockSize: s.engine.Limits().BlockSize}
	for {
		s.mu.Lock()
		step, err := s.engine.Begin(ctx)
		s.mu.Unlock()
		if err != nil {
			return err
		}
		if step == nil {
			err := wait(ctx, s.wake)
			if err != nil {
				return err
			}
			start = time.Now()
			continue
		}
		if time.Since(start) > mostLag+step.Duration {
			start = time.Now()
		}
		err = wait(ctx, time.After(time.Until(start.Add(step.Duration))))
		if err == nil && s.log != nil { // first, so that a client that has its reply finds its steps in the log
			step.Fill(&logged, start, &prompts)
			err = s.log(&logged)
		}
		if err != nil {
			return err
		}
		s.endStep()
		start = start.Add(step.Duration)
	}
}

func wait[T any](ctx context.Context, event <-chan T) error {
	select {
	case <-event:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *Server) endStep() {
	s.mu.Lock()
	defer s.mu.Unlock()
	now, before := time.Now(), s.totals
	for _, r := range s.engine.End() {
		j, _ := r.Owner.(*job) // submit is the engine's only source
		s.meter.observe(j, now)
		if j.counted == 0 {
			s.totals.PromptTokens += r.Prompt
		}
		s.totals.OutputTokens += r.Generated - j.counted // several, where drafts were accepted
		j.counted = r.Generated
		if r.Finished() {
			s.totals.Finished++
		}
		if j.streamed || r.Finished() {
			j.generated.Store(int64(r.Generated))
			signal(j.progress)
		}
	}
	s.meter.stepTokens.Observe(float64(s.totals.PromptTokens + s.totals.OutputTokens - before.PromptTokens - before.OutputTokens))
}

// A job is a request as its handler sees it. The engine only moves its counter, so a
// client that reads slowly delays nobody, and gets several tokens in one event.
type job struct {
	request                serving.Request
	streamed               bool
	counted                int       // of its output tokens, in the totals
	arrived, first, latest time.Time // the last two are of its tokens
	generated              atomic.Int64
	progress               chan struct{}
}

func (s *Server) submit(ctx context.Context, r serving.Request, streamed bool) (*job, error) {
	j := &job{request: r, streamed: streamed, arrived: time.Now(), progress: make(chan struct{}, 1)}
	j.request.Owner = j
	if s.front != nil && r.Prompt <= s.limits.Longest() {
		busy, delay := s.front(r.Prompt)
		s.mu.Lock()
		s.frontFree = lo.Latest(s.frontFree, j.arrived).Add(time.Duration(busy * 1e9))
		queued := s.frontFree.Add(time.Duration(delay * 1e9))
		s.mu.Unlock()
		_ = wait(ctx, time.After(time.Until(queued))) // a client that has left is noticed later
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	err := s.engine.Add(&j.request)
	if err != nil {
		return nil, err
	}
	signal(s.wake)
	return j, nil
}

// leave aborts the job if its client went away early.
func (s *Server) leave(j *job) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !j.request.Finished() {
		s.engine.Abort(&j.request)
		s.totals.Aborted++
	}
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// A meter shows a server's counts under vLLM's names.
type meter struct {
	registry                                            *prometheus.Registry
	ttft, itl, tpot, e2el, prompts, outputs, stepTokens prometheus.Histogram
}

func newMeter(s *Server) *meter {
	m := &meter{registry: prometheus.NewRegistry()}
	labels := prometheus.Labels{"model_name": strings.ToValidUTF8(s.name, "?"), "simulated": "true"}
	add := promauto.With(prometheus.WrapRegistererWith(labels, prometheus.WrapRegistererWithPrefix("vllm:", m.registry)))
	for name, read := range map[string]func() float64{
		"num_requests_running":                  func() float64 { running, _ := s.engine.Load(); return float64(running) },
		"num_requests_waiting":                  func() float64 { _, waiting := s.engine.Load(); return float64(waiting) },
		"kv_cache_usage_perc":                   s.engine.KVUsage,
		"request_success_total":                 func() float64 { return float64(s.totals.Finished) },
		"prompt_tokens_total":                   func() float64 { return float64(s.totals.PromptTokens) },
		"generation_tokens_total":               func() float64 { return float64(s.totals.OutputTokens) },
		"num_preemptions_total":                 func() float64 { return float64(s.engine.Counts().Preemptions) },
		"prefix_cache_queries_total":            func() float64 { return float64(s.engine.Counts().PromptTokens) },
		"prefix_cache_hits_total":               func() float64 { return float64(s.engine.Counts().CachedTokens) },
		"spec_decode_num_draft_tokens_total":    func() float64 { return float64(s.engine.Counts().DraftTokens) },
		"spec_decode_num_accepted_tokens_total": func() float64 { return float64(s.engine.Counts().AcceptedTokens) },
	} {
		locked := func() float64 {
			s.mu.Lock()
			defer s.mu.Unlock()
			return read()
		}
		if strings.HasSuffix(name, "_total") {
			add.NewCounterFunc(prometheus.CounterOpts{Name: name}, locked)
		} else {
			add.NewGaugeFunc(prometheus.GaugeOpts{Name: name}, locked)
		}
	}
	histogram := func(name string, least float64) prometheus.Histogram {
		return add.NewHistogram(prometheus.HistogramOpts{Name: name, Buckets: prometheus.ExponentialBuckets(least, 2, 18)})
	}
	m.ttft, m.itl = histogram("time_to_first_token_seconds", 1e-3), histogram("inter_token_latency_seconds", 1e-3)
	m.tpot, m.e2el = histogram("request_time_per_output_token_seconds", 1e-3), histogram("e2e_request_latency_seconds", 1e-3)
	m.prompts, m.outputs = histogram("request_prompt_tokens", 1), histogram("request_generation_tokens", 1)
	m.stepTokens = histogram("iteration_tokens_total", 1)
	return m
}

// observe notes that a job has got tokens.
func (m *meter) observe(j *job, now time.Time) {
	if j.first.IsZero() {
		j.first = now
		m.ttft.Observe(now.Sub(j.arrived).Seconds())
	} else {
		m.itl.Observe(now.Sub(j.latest).Seconds())
	}
	j.latest = now
	r := &j.request
	if !r.Finished() {
		return
	}
	m.e2el.Observe(now.Sub(j.arrived).Seconds())
	m.prompts.Observe(float64(r.Prompt))
	m.outputs.Observe(float64(r.Generated))
	if r.Generated > 1 {
		m.tpot.Observe(now.Sub(j.first).Seconds() / float64(r.Generated-1))
	}
}
