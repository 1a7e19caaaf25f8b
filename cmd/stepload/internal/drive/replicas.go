package drive

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/samber/lo"
	"github.com/samber/lo/parallel"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/watch"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/parse"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// failuresWhenDown is how many failures in a row, of those that are not the request's
// own fault, take a replica out of the route. One connection that cannot be made does too.
const failuresWhenDown = 3

// A replica is one of the servers.
type replica struct {
	*backend.Config
	number int // as in the records: from 1, or 0 if it is the only one
	readings

	// Under Client.routing:
	inFlight int
	failures int // in a row
	down     bool
	outage   string // its first
	outages  int
}

// send chooses a replica for the job, and performs it there.
func (c *Client) send(ctx context.Context, j *job) {
	if len(c.replicas) == 1 {
		c.server.Send(ctx, j.Exchange)
		return
	}
	to := c.pick(&j.request)
	j.Replica = to.number
	to.Send(ctx, j.Exchange)
	c.release(to, j.Record)
}

// pick chooses among all if all are down, so that the request is counted as the failure that it is.
func (c *Client) pick(request *load.Request) *replica {
	var shared []load.Part
	if c.router.Route == model.Prefix {
		shared = request.Shared()
	}
	c.routing.Lock()
	defer c.routing.Unlock()
	anyUp := slices.ContainsFunc(c.replicas, func(r *replica) bool { return !r.down })
	loads := make([]int, len(c.replicas))
	for i, r := range c.replicas {
		loads[i] = r.inFlight
		if r.down && anyUp {
			loads[i] = -1
		}
	}
	r := c.replicas[c.router.Pick(request.Session(), shared, loads)]
	r.inFlight++
	return r
}

// release notes how a request ended.
func (c *Client) release(r *replica, rec *record.Record) {
	c.routing.Lock()
	defer c.routing.Unlock()
	r.inFlight--
	if !serversFault(rec.Cause) {
		r.failures = 0
		return
	}
	r.failures++
	if r.down || r.failures < failuresWhenDown && !slices.Contains([]record.Cause{record.Refused, record.Unreachable, record.TLS}, rec.Cause) {
		return
	}
	r.down, r.outages = true, r.outages+1
	if r.outages == 1 {
		r.outage = fmt.Sprintf("replica %d (%s) went down %s into the run (%s)", r.number, r.Address(), human.Seconds(rec.End.Seconds()), rec.Error)
		c.setup.warn("%s; the run goes on", r.outage)
	}
	go c.awaitRecovery(r)
}

func serversFault(cause record.Cause) bool {
	return cause != "" && cause != record.Interrupted && cause != record.Client && !strings.HasPrefix(string(cause), "http_4")
}

// awaitRecovery puts a replica back once it answers at /health. A server that has no such
// route, or speaks gRPC, answers in its own way.
func (c *Client) awaitRecovery(r *replica) {
	for backend.Pause(c.life, time.Second) {
		_, err := r.Get(c.life, "/health")
		cause := backend.CauseOf(err)
		if c.life.Err() == nil && (!serversFault(cause) || cause == record.Malformed) {
			c.routing.Lock()
			defer c.routing.Unlock()
			r.down, r.failures = false, 0
			return
		}
	}
}

// outages returns a warning for each replica that has been down.
func (c *Client) outages() (warnings model.Warnings) {
	c.routing.Lock()
	defer c.routing.Unlock()
	for _, r := range c.replicas {
		times, now := "", "came back"
		if r.outages > 1 {
			times = fmt.Sprintf(", %d times in all", r.outages)
		}
		if r.down {
			now = "was down at the end"
		}
		warnings.AddIf(r.outages > 0, "replica_down", "%s%s, and %s; the others took its load meanwhile", r.outage, times, now)
	}
	return warnings
}

// checkProfilers refuses a server without a profiler before any load is sent. It does not call the route.
func (c *Client) checkProfilers(ctx context.Context) error {
	for i := 0; c.options.Profile && i < len(c.replicas); i++ {
		r := c.replicas[i]
		_, err := r.Fetch(ctx, http.MethodOptions, "/start_profile", nil, 5*time.Second)
		if backend.CauseOf(err) == "http_404" {
			return fmt.Errorf("--profile: %s has no /start_profile; start vLLM with --profiler-config.profiler torch, as docs/servers.md shows", r.Address())
		}
	}
	return nil
}

// profile has each server trace a stretch of the load, which ends with ctx at the latest. It begins a third
// of the way into the run, when the batch has filled and before it drains.
func (p *phase) profile(ctx context.Context) []model.Warning {
	if !p.options.Profile || p.warmup {
		return nil
	}
	steady := func() bool {
		count, limit := p.workload.Requests(), p.workload.Duration()
		return count > 0 && 3*int(p.sent.Load()) >= count || limit > 0 && 3*(p.now()-p.origin) >= limit || count == 0 && limit == 0
	}
	for !steady() && backend.Pause(ctx, 5*time.Millisecond) {
	}
	if ctx.Err() != nil {
		return []model.Warning{{Kind: "no_profile", Message: "the run ended before the profiler was started"}}
	}
	return parallel.Map(p.replicas, func(r *replica, _ int) model.Warning { return p.trace(ctx, r) })
}

// trace stops the profiler even after Ctrl-C, since it would fill the server's memory.
func (p *phase) trace(ctx context.Context, r *replica) model.Warning {
	call := func(route string) (seconds float64, err error) {
		_, err = r.Fetch(context.WithoutCancel(ctx), http.MethodPost, route, []byte("{}"), max(r.Timeout, time.Minute))
		if err != nil {
			err = fmt.Errorf("%s%s failed, so there may be no trace: %w", r.Address(), route, err)
		}
		return (p.now() - p.origin).Seconds(), err
	}
	from, err := call("/start_profile")
	if err == nil {
		backend.Pause(ctx, cmp.Or(p.options.ProfileFor, 2*time.Second))
	}
	to := (p.now() - p.origin).Seconds()
	saved, stopErr := call("/stop_profile") // a start that timed out may still have worked
	if err != nil || stopErr != nil {
		return model.Warning{Kind: "no_profile", Message: cmp.Or(err, stopErr).Error()}
	}
	return model.Warning{Kind: "profiled", Message: fmt.Sprintf(
		"%s was profiled for %s, from %s into the run, and took %s to save its trace; this run's latencies include that",
		r.Address(), human.Seconds(to-from), human.Seconds(from), human.Seconds(saved-to))}
}

// readings are what a replica's /metrics has shown.
type readings struct {
	pages   []page
	whole   bool  // the first and the last page enclose the run
	pageErr error // the first
}

type page struct {
	at time.Duration
	parse.Counts
}

// watchServers returns once it has the pages from before the run. Stop takes those from after it.
func (c *Client) watchServers(ctx context.Context) (stop func()) {
	parallel.ForEach(c.replicas, func(r *replica, _ int) { r.whole = c.settle(ctx, r) })
	watching, end := context.WithCancel(ctx)
	var reading sync.WaitGroup
	for _, r := range c.replicas {
		if !r.whole { // it is left alone: TensorRT-LLM's /metrics, for one, hands out what others want
			c.setup.warn("%s has no metrics to read; the run goes on without them", r.Address())
			continue
		}
		reading.Go(func() {
			for backend.Pause(watching, time.Second) {
				c.scrape(watching, r)
			}
			r.whole = c.settle(context.WithoutCancel(ctx), r)
		})
	}
	return func() {
		end()
		reading.Wait()
	}
}

// settle adds a page once the token counts stand still, since a server may count a request a moment after
// its reply. It gives up waiting on a server that has other work, and is false if the server does not answer.
func (c *Client) settle(ctx context.Context, r *replica) bool {
	at, ok := len(r.pages), c.scrape(ctx, r)
	for try, moving := 0, true; ok && moving && try < 10; try++ {
		before := r.pages[at].Counts[parse.OutputTokens]
		time.Sleep(100 * time.Millisecond)
		r.pages = r.pages[:at]
		ok = c.scrape(ctx, r)
		moving = ok && r.pages[at].Counts[parse.OutputTokens] != before
	}
	return ok
}

// scrape adds a page, if it can.
func (c *Client) scrape(ctx context.Context, r *replica) bool {
	var read *parse.Page
	text, err := r.Get(ctx, "/metrics")
	if err == nil {
		read, err = parse.ReadPage(text)
	}
	if err == nil {
		r.pages = append(r.pages, page{c.now(), read.Counts()})
	} else if ctx.Err() == nil {
		r.pageErr = cmp.Or(r.pageErr, err)
	}
	return err == nil
}

// reportServers returns the servers' figures, and adds their samples and warnings to the summary.
func (c *Client) reportServers(s *metrics.Summary) (figures record.Figures) {
	const mostStored = 2000 // samples of one replica; the figures use them all
	var all []record.ServerSample
	var counts []parse.Counts // of each server whose counts are those of the whole run
	for _, r := range c.replicas {
		samples := lo.Map(r.pages, r.sample)
		all, counts = append(all, samples...), append(counts, r.counted(s)...)
		for stretch := range slices.Chunk(samples, len(samples)/mostStored+1) {
			s.Ending.Server = append(s.Ending.Server, stretch[len(stretch)-1])
		}
	}
	if len(counts) < len(c.replicas) {
		counts = nil // a sum over some replicas would pass for that of all
	}
	sum := func(q parse.Quantity) number {
		return watch.Over(counts, func(r parse.Counts) number { return r[q] }, lo.Sum)
	}
	add := func(key, label string, v number, scale float64) {
		figures.Add("server_"+key, "Server: "+label, scale*v.Or(math.NaN()))
	}
	add("input_tokens", "input tokens", sum(parse.PromptTokens), 1)
	add("cached_tokens", "cached tokens", sum(parse.CachedTokens), 1)
	add("output_tokens", "output tokens", sum(parse.OutputTokens), 1)
	add("prefix_hit_pct", "prefix cache hit rate (%)", ratio(sum(parse.PrefixHits), sum(parse.PrefixQueries)), 100)
	add("peak_kv_pct", "peak KV usage (%)", watch.Over(all, func(s record.ServerSample) number { return s.KVUsage }, slices.Max), 100)
	add("peak_waiting", "longest queue", watch.Over(all, func(s record.ServerSample) number { return s.Waiting }, slices.Max), 1)
	add("preemptions", "preemptions", sum(parse.Preemptions), 1)
	add("acceptance_pct", "draft tokens accepted (%)", cmp.Or(ratio(sum(parse.AcceptedTokens), sum(parse.DraftTokens)),
		watch.Over(all, func(s record.ServerSample) number { return s.Acceptance }, lo.Mean)), 100)
	return figures
}

// sample counts from the replica's first page.
func (r *replica) sample(p page, _ int) record.ServerSample {
	n, ok := p.Since(r.pages[0].Counts)
	s := record.ServerSample{At: p.at.Seconds(), Replica: r.number, KVUsage: n[parse.KVUsage], Running: n[parse.Running], Waiting: n[parse.Waiting]}
	if ok {
		s.Preemptions, s.PrefixHits = n[parse.Preemptions], ratio(n[parse.PrefixHits], n[parse.PrefixQueries])
		s.Acceptance = ratio(n[parse.AcceptedTokens], n[parse.DraftTokens])
	}
	if n[parse.Acceptance].Value > 0 { // it is 0 without speculation
		s.Acceptance = n[parse.Acceptance]
	}
	return s
}

// counted returns what the server counted during the run, if that is known, and warns unless
// it is what the client sent there.
func (r *replica) counted(s *metrics.Summary) []parse.Counts {
	s.Warnings.AddIf(r.pageErr != nil && len(r.pages) > 0, "no_server_metrics", "some readings of /metrics at %s are missing: %v", r.Address(), r.pageErr)
	s.Warnings.AddIf(r.pageErr != nil && len(r.pages) == 0, "no_server_metrics", "cannot read /metrics at %s: %v", r.Address(), backend.AdviseOnMetrics(r.pageErr))
	if !r.whole {
		return nil
	}
	n, ok := r.pages[len(r.pages)-1].Since(r.pages[0].Counts)
	s.Warnings.AddIf(!ok, "server_restarted", "the counters of %s fell during the run, so it started again, or several servers answer at that address", r.Address())
	if !ok {
		return nil
	}
	own := lo.FindOrElse(s.ByReplica, metrics.Group{Summary: &metrics.Summary{}}, func(g metrics.Group) bool { return g.Number == r.number }).Summary
	if r.number == 0 {
		own = s
	}
	var unsurePrompts, unsureOutputs int // a server may have done any part of a request that failed, or that has no count
	for _, q := range s.Requests {
		if q.Replica == r.number && (q.Cause != "" || !q.PromptTokens.Known || !q.OutputTokens.Known) {
			unsurePrompts, unsureOutputs = unsurePrompts+cmp.Or(q.AskedPrompt, 1<<24), unsureOutputs+q.AskedOutput
		}
	}
	differs := func(server number, client int64, unsure int) bool {
		const tolerance = 0.005 // for a tokenizer's count, where the server gave the client none
		return server.Known && (server.Value < (1-tolerance)*float64(client) || server.Value > (1+tolerance)*(float64(client)+float64(unsure*s.Stride)))
	}
	prompts, outputs := n[parse.PromptTokens], n[parse.OutputTokens]
	s.Warnings.AddIf(differs(prompts, own.InputTokens.Value, unsurePrompts) || differs(outputs, own.OutputTokens.Value, unsureOutputs), "server_tokens",
		"%s counted %s prompt and %s output tokens, and the client %s and %s; someone else may be using the server, or its /metrics may cover other replicas than those that answered",
		r.Address(), human.Whole(prompts.Or(math.NaN())), human.Whole(outputs.Or(math.NaN())), human.Count(int(own.InputTokens.Value)), human.Count(int(own.OutputTokens.Value)))
	return []parse.Counts{n}
}

type number = model.Optional[float64]

func ratio(part, whole number) number {
	if !part.Known || whole.Value <= 0 {
		return number{}
	}
	return model.Some(part.Value / whole.Value)
}
