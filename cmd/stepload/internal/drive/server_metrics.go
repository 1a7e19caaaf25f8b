package drive

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/samber/lo"
	"github.com/samber/lo/parallel"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/parse"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

const (
	period = time.Second
	// A server may count a request a moment after it has sent the reply.
	settlePause = 100 * time.Millisecond
	settleTries = 10
)

// A watcher reads the metrics of each replica, from Start to Stop.
type watcher struct {
	servers []*server
	warn    func(format string, args ...any)
	stop    context.CancelFunc
	reading sync.WaitGroup
}

// A server is one replica's readings.
type server struct {
	config  *backend.Config
	origin  time.Time
	replica int // as in the records: 0 if it is the only one

	prompts, outputs bounds // as the client counts them
	samples          []sample
	whole            bool  // the first and the last sample enclose the run
	err              error // the first
}

type sample struct {
	at time.Duration
	parse.Counts
}

// newWatcher returns a watcher whose times count from origin.
func newWatcher(configs []*backend.Config, origin time.Time, warn func(string, ...any)) *watcher {
	w := &watcher{warn: warn, stop: func() {}}
	for i, config := range configs {
		w.servers = append(w.servers, &server{config: config, origin: origin, replica: i + 1})
	}
	if len(configs) == 1 {
		w.servers[0].replica = 0
	}
	return w
}

// Start returns once it has the readings from before the run.
func (w *watcher) Start(ctx context.Context) {
	parallel.ForEach(w.servers, func(s *server, _ int) { s.whole = s.settle(ctx) })
	ctx, w.stop = context.WithCancel(ctx)
	for _, s := range w.servers {
		if !s.whole { // it is left alone: TensorRT-LLM's /metrics, for one, hands out what others want
			w.warn("%s has no metrics to read; the run goes on without them", s.config.Address())
			continue
		}
		w.reading.Go(func() { s.watch(ctx) })
	}
}

// Stop takes the readings from after the run.
func (w *watcher) Stop(ctx context.Context) {
	w.stop()
	w.reading.Wait()
	parallel.ForEach(w.servers, func(s *server, _ int) { s.whole = s.whole && s.settle(ctx) })
}

func (srv *server) watch(ctx context.Context) {
	for backend.Pause(ctx, period) {
		latest, ok := srv.scrape(ctx)
		if ok {
			srv.samples = append(srv.samples, latest)
		}
	}
}

// settle adds a sample once the token counts stand still. It gives up waiting on a server
// that has other work, and is false if the server does not answer.
func (srv *server) settle(ctx context.Context) bool {
	latest, ok := srv.scrape(ctx)
	for try := 0; ok && try < settleTries; try++ {
		before := latest
		time.Sleep(settlePause)
		latest, ok = srv.scrape(ctx)
		if latest.Counts[parse.OutputTokens] == before.Counts[parse.OutputTokens] {
			break
		}
	}
	if ok {
		srv.samples = append(srv.samples, latest)
	}
	return ok
}

func (srv *server) scrape(ctx context.Context) (latest sample, ok bool) {
	text, err := srv.config.Scrape(ctx)
	latest.at = time.Since(srv.origin)
	if err == nil {
		var page *parse.Page
		page, err = parse.ReadPage(text)
		latest.Counts = cmp.Or(page, &parse.Page{}).Counts()
	}
	if srv.err == nil && ctx.Err() == nil {
		srv.err = err
	}
	return latest, err == nil
}

// mostStored bounds the samples of one replica that a run keeps. The figures use them all.
const mostStored = 2000

// Report returns the servers' figures, and adds their samples and warnings to the summary.
// Call it after Stop.
func (w *watcher) Report(s *metrics.Summary) []record.Figure {
	var all []record.ServerSample
	var counts []parse.Counts // of each server whose counts are those of the whole run
	for _, srv := range w.servers {
		samples := srv.relative()
		all = append(all, samples...)
		for stretch := range slices.Chunk(samples, len(samples)/mostStored+1) {
			s.Ending.Server = append(s.Ending.Server, stretch[len(stretch)-1])
		}
		total, warnings := srv.totals()
		counts = append(counts, total...)
		s.Warnings = append(s.Warnings, warnings...)
	}
	if len(counts) < len(w.servers) {
		counts = nil // a sum over some replicas would pass for that of all
	}
	return figures(all, counts)
}

// relative returns the samples with their counts from the first one.
func (srv *server) relative() (samples []record.ServerSample) {
	for _, s := range srv.samples {
		r, ok := s.Since(srv.samples[0].Counts)
		stored := record.ServerSample{At: s.at.Seconds(), Replica: srv.replica, KVUsage: r[parse.KVUsage], Running: r[parse.Running], Waiting: r[parse.Waiting]}
		if ok {
			stored.Preemptions, stored.PrefixHits = r[parse.Preemptions], ratio(r[parse.PrefixHits], r[parse.PrefixQueries])
			stored.Acceptance = ratio(r[parse.AcceptedTokens], r[parse.DraftTokens])
		}
		if r[parse.Acceptance].Value > 0 { // it is 0 without speculation
			stored.Acceptance = r[parse.Acceptance]
		}
		samples = append(samples, stored)
	}
	return samples
}

// totals returns what the server counted during the run, if that is known, and compares it
// with what the client sent there.
func (srv *server) totals() (total []parse.Counts, warnings []model.Warning) {
	if srv.err != nil {
		warnings = append(warnings, srv.failure())
	}
	if !srv.whole {
		return nil, warnings
	}
	counted, ok := srv.samples[len(srv.samples)-1].Since(srv.samples[0].Counts)
	if !ok {
		return nil, append(warnings, model.Warning{Kind: "server_restarted", Message: fmt.Sprintf(
			"the counters of %s fell during the run, so it started again, or several servers answer at that address", srv.config.Address())})
	}
	if srv.prompts.excludes(counted[parse.PromptTokens]) || srv.outputs.excludes(counted[parse.OutputTokens]) {
		warnings = append(warnings, model.Warning{Kind: "server_tokens", Message: fmt.Sprintf(
			"%s counted %s prompt and %s output tokens, and the client %s and %s; someone else may be using the server, or its /metrics may cover other replicas than those that answered",
			srv.config.Address(), human.Whole(counted[parse.PromptTokens].Or(math.NaN())), human.Whole(counted[parse.OutputTokens].Or(math.NaN())), human.Count(srv.prompts.least), human.Count(srv.outputs.least))})
	}
	return []parse.Counts{counted}, warnings
}

func (srv *server) failure() model.Warning {
	cause, why := srv.config.Explain(srv.err)
	message := fmt.Sprintf("cannot read /metrics at %s: %s", srv.config.Address(), why)
	if len(srv.samples) > 0 {
		message = fmt.Sprintf("some readings of /metrics at %s are missing: %s", srv.config.Address(), why)
	} else if cause == record.HTTPStatus(http.StatusNotFound) {
		message += "; SGLang needs --enable-metrics"
	}
	return model.Warning{Kind: "no_server_metrics", Message: message}
}

// bounds hold a count of tokens. A server may have done any part of a request that failed.
type bounds struct{ least, most int }

func (b *bounds) add(counted model.Optional[int], asked int, succeeded bool) {
	if succeeded && counted.Known {
		b.least += counted.Value
		b.most += counted.Value
	} else {
		b.most += cmp.Or(asked, math.MaxInt32)
	}
}

// tolerance allows for a tokenizer's count, where the server gave the client none.
const tolerance = 0.005

func (b bounds) excludes(n model.Optional[float64]) bool {
	return n.Known && (n.Value < (1-tolerance)*float64(b.least) || n.Value > (1+tolerance)*float64(b.most))
}

// count notes the tokens of a measured request that has ended.
func (w *watcher) count(r *record.Record) {
	srv := w.servers[max(r.Replica-1, 0)]
	srv.prompts.add(r.PromptTokens, r.AskedPrompt, r.Cause == "")
	srv.outputs.add(r.OutputTokens, r.AskedOutput, r.Cause == "")
}

func figures(samples []record.ServerSample, counts []parse.Counts) (all []record.Figure) {
	add := func(key, label string, v model.Optional[float64], scale float64) {
		if v.Known {
			all = append(all, record.Figure{Key: "server_" + key, Label: "Server: " + label, Value: scale * v.Value})
		}
	}
	sum := func(q parse.Quantity) model.Optional[float64] {
		return over(counts, func(r parse.Counts) model.Optional[float64] { return r[q] }, lo.Sum)
	}
	usage := func(s record.ServerSample) model.Optional[float64] { return s.KVUsage }
	queue := func(s record.ServerSample) model.Optional[float64] { return s.Waiting }
	accepted := ratio(sum(parse.AcceptedTokens), sum(parse.DraftTokens))
	if !accepted.Known {
		accepted = over(samples, func(s record.ServerSample) model.Optional[float64] { return s.Acceptance }, lo.Mean)
	}
	add("input_tokens", "input tokens", sum(parse.PromptTokens), 1)
	add("cached_tokens", "cached tokens", sum(parse.CachedTokens), 1)
	add("output_tokens", "output tokens", sum(parse.OutputTokens), 1)
	add("prefix_hit_pct", "prefix cache hit rate (%)", ratio(sum(parse.PrefixHits), sum(parse.PrefixQueries)), 100)
	add("peak_kv_pct", "peak KV usage (%)", over(samples, usage, slices.Max), 100)
	add("peak_waiting", "longest queue", over(samples, queue, slices.Max), 1)
	add("preemptions", "preemptions", sum(parse.Preemptions), 1)
	add("acceptance_pct", "draft tokens accepted (%)", accepted, 100)
	return all
}

// over reduces the values that are known, if there are any.
func over[T any](items []T, value func(T) model.Optional[float64], reduce func([]float64) float64) model.Optional[float64] {
	known := lo.FilterMap(items, func(item T, _ int) (float64, bool) { return value(item).Value, value(item).Known })
	if len(known) == 0 {
		return model.Optional[float64]{}
	}
	return model.Some(reduce(known))
}

func ratio(part, whole model.Optional[float64]) model.Optional[float64] {
	if !part.Known || whole.Value <= 0 {
		return model.Optional[float64]{}
	}
	return model.Some(part.Value / whole.Value)
}
