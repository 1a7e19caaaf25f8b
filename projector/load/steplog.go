package load

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"slices"

	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector/load/requests"
)

// WithRequests returns o with a log's requests as its trace, with their arrivals and cached prefixes.
func (o Options) WithRequests(name string, requests []requests.Logged) Options {
	o.Trace, o.loaded = name, nil
	o.Rows, o.Primers = sharePrefixes(requests)
	return o
}

// withStepLog reads the trace if it is a step log, or a folder of them. Any other is left to the readers of traces, with its faults.
func (o Options) withStepLog(ctx context.Context) (Options, error) {
	info, err := os.Stat(o.Trace)
	if len(o.Rows) > 0 || o.loaded != nil || o.TraceMap != "" || err != nil || !info.Mode().IsRegular() && !info.IsDir() {
		return o, nil
	}
	open := func(path string) (io.ReadCloser, string, error) {
		file, err := os.Open(path)
		context.AfterFunc(ctx, func() { _ = file.Close() }) // which ends the reading
		return file, path, err
	}
	var warnings []model.Warning // the first of each kind
	log, err := parse.OpenFiles([]string{o.Trace}, parse.Options{Warn: func(w model.Warning) error {
		if !slices.ContainsFunc(warnings, func(seen model.Warning) bool { return seen.Kind == w.Kind }) {
			warnings = append(warnings, model.Warning{Kind: w.Kind, Message: w.String()})
		}
		return nil
	}}, open, false)
	switch {
	case err != nil && info.IsDir():
		return o, err
	case err != nil:
		return o, nil
	}
	defer log.Close()
	traffic, err := requests.Read(log, nil)
	if err != nil {
		return o, cmp.Or(ctx.Err(), fmt.Errorf("%s is a step log, but %w", o.Trace, err))
	}
	o.warnings = warnings
	return o.WithRequests(o.Trace, traffic.Requests), nil
}

const (
	// lookBack is how many earlier requests are searched for the one that a cached prefix came from.
	lookBack = 4096
	// recentTokens is what even a small KV cache still holds. An older prompt may have been evicted,
	// so it is the source only if no recent one can be.
	recentTokens = 1 << 17
)

// A loggedPrompt is a request's tokens, as parts that other prompts may begin with too.
type loggedPrompt struct {
	parts          []Part
	cached, length int
	shared         int // the most of it that a later prompt has
}

// sharePrefixes returns rows whose prompts overlap so that each finds as many tokens in a prefix
// cache as it did in the log. A log does not say whose they were, so they are taken from an earlier
// request that could have left them. Where none could, a primer is sent before the run.
func sharePrefixes(requests []requests.Logged) (rows, primers []Row) {
	prompts := make([]loggedPrompt, len(requests))
	for i, r := range requests {
		p := loggedPrompt{cached: r.Cached, length: r.Prompt}
		from := prefixSource(prompts[max(0, i-lookBack):i], r)
		switch {
		case r.Cached == 0:
		case from != nil:
			p.parts = firstTokens(from.parts, r.Cached)
			from.shared = max(from.shared, r.Cached)
		default:
			p.parts = []Part{{Seed: ^uint64(i), Tokens: r.Cached}}
			primers = append(primers, Row{Prompt: r.Cached + 1, Output: 1, Prefix: p.parts[:1:1]})
		}
		p.parts = append(p.parts, Part{Seed: uint64(i), Tokens: r.Prompt - r.Cached})
		prompts[i] = p
	}
	for i, r := range requests {
		p := prompts[i]
		rows = append(rows, Row{At: r.At, Prompt: r.Prompt, Output: r.Output, Prefix: firstTokens(p.parts, max(p.cached, p.shared))})
	}
	return rows, primers
}

// prefixSource returns the earlier prompt that best explains a request's cached tokens, or nil: one that had
// as many cached, as with a system prompt, or else the shortest that is long enough, as with a conversation.
func prefixSource(earlier []loggedPrompt, r requests.Logged) (best *loggedPrompt) {
	if r.Cached == 0 || r.CutAtStart {
		return nil
	}
	age := 0
	for i := len(earlier) - 1; i >= 0 && (best == nil || age < recentTokens); i-- {
		p := &earlier[i]
		age += p.length - p.cached
		if p.cached == r.Cached {
			return p
		}
		if p.length >= r.Cached && (best == nil || p.length < best.length) {
			best = p
		}
	}
	return best
}

// firstTokens returns a copy of the parts that make up the first n tokens.
func firstTokens(parts []Part, n int) (first []Part) {
	for _, part := range parts {
		if n <= 0 {
			break
		}
		first = append(first, Part{Seed: part.Seed, Tokens: min(part.Tokens, n)})
		n -= part.Tokens
	}
	return first
}
