package drive

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/samber/lo"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/prompt"
	"stepcheck/model"
	"stepcheck/projector/load"
	"stepcheck/projector/load/record"
	"stepcheck/projector/serving"
)

// A Client is a workload joined to a server, or to several replicas. It is safe for concurrent use.
type Client struct {
	Header record.Header // its Start is the zero of every record's times

	options  Options
	setup    Setup
	replicas []*replica
	server   *replica       // one that answered, for what all have in common
	told     backend.Server // what that told of itself
	life     context.Context
	end      context.CancelFunc

	counter prompt.Counter // may be nil
	compose load.Composer  // writes random text of exact length; may be nil
	added   int            // the special tokens that compose leaves room for
	salt    string         // for the server's prefix cache

	drawing  sync.Mutex
	workload *load.Workload
	routing  sync.Mutex
	router   serving.Router

	drawn, abandoned atomic.Int64
}

// Open checks the options, asks the server what it serves, and loads the workload. It asks for no output yet.
func Open(ctx context.Context, o Options, setup Setup) (*Client, error) {
	configs, err := backend.Configure(o.Server)
	err = cmp.Or(o.Check(), err)
	if err != nil {
		return nil, err
	}
	c := &Client{options: o, setup: setup, router: serving.Router{Route: o.Server.Route}}
	c.life, c.end = context.WithCancel(context.Background())
	c.Header = record.Header{Run: record.NewRunID(), Test: setup.Test, Version: model.Version(), Label: o.Label, Objectives: o.Figures.Objective, Metadata: o.Metadata}
	c.replicas = lo.Map(configs, func(config *backend.Config, _ int) *replica { return &replica{Config: config} })
	for _, step := range []func(context.Context) error{c.describe, c.openCounter, c.openWorkload, c.openBackends, c.checkProfilers} {
		err := cmp.Or(step(ctx), ctx.Err())
		if err != nil {
			c.Close()
			return nil, err
		}
	}
	h, server := &c.Header, c.server
	h.Start, h.Traffic, h.Backend, h.URL, h.Model, h.FreeLength = time.Now(), c.workload.Traffic(), server.Kind.Name, configs[0].Address(), server.Model, !server.FullReply
	if len(configs) > 1 {
		h.Route = string(cmp.Or(o.Server.Route, model.RoundRobin))
		for i, r := range c.replicas {
			r.number, h.Replicas = i+1, append(h.Replicas, r.Address())
		}
	}
	return c, nil
}

// describe settles the model's name and limits. A server that does not answer is no reason
// to stop: it may only lack the route, and else its requests are counted as the failures that they are.
func (c *Client) describe(ctx context.Context) error {
	for _, r := range c.replicas {
		r.Model = cmp.Or(c.server, r).Model
		told, err := r.Describe(ctx)
		c.Header.Simulated = c.Header.Simulated || told.Simulated
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case err != nil && r.Model == "":
			c.setup.warn("cannot learn the model's name or limits from %s: %v; going on without them (--model and --max-model-len give them)", r.Address(), err)
		case err != nil:
			c.setup.warn("cannot learn the model's limits from %s: %v", r.Address(), err)
		case c.server == nil:
			c.server, c.told = r, told
		case told.MaxLength > 0:
			c.told.MaxLength = min(cmp.Or(c.told.MaxLength, told.MaxLength), told.MaxLength)
		}
	}
	c.server = cmp.Or(c.server, c.replicas[0])
	return nil
}

// openCounter takes the tokenizer that was named, or else the server's. With no name, the
// server's is tried only for prompts from a file, and it is no error if there is none.
func (c *Client) openCounter(ctx context.Context) error {
	o := c.options.Text
	if o.Tokenizer == "" && o.Prompts == "" {
		return nil
	}
	local, refusal := o.LocalTokenizer(ctx)
	if local != nil || refusal != nil && !errors.Is(refusal, prompt.ErrUnsupported) {
		c.counter, c.Header.Tokenizer = local, o.Tokenizer
		return refusal
	}
	remote, err := c.server.Counter(ctx)
	switch {
	case err == nil:
		if refusal != nil {
			c.setup.warn("%v; counting with the server's /tokenize instead", refusal)
		}
		c.counter, c.Header.Tokenizer = remote, prompt.FromServer
	case refusal != nil:
		return fmt.Errorf("%w, and the server cannot count instead: %w", refusal, err)
	case o.Tokenizer != "":
		return fmt.Errorf("--tokenizer %s: %w", o.Tokenizer, err)
	}
	return nil
}

func (c *Client) openWorkload(ctx context.Context) (err error) {
	o, setup, salt := c.options, c.setup, load.Hash(cmp.Or(c.setup.Test, c.Header.Run))
	if !o.Workload.SamePrompts {
		c.salt = strconv.FormatUint(salt, 16)
	}
	if c.counter != nil && c.told.PromptOverhead == 0 { // a chat template has the special tokens in it
		c.added = c.counter.Added()
	}
	switch {
	case setup.Source != nil:
	case o.Text.Prompts != "" && c.counter == nil && c.server.Kind.Can.Has(backend.NeedsLength):
		err = fmt.Errorf("the %s server must be told each prompt's length, so --prompts needs --tokenizer", c.server.Kind.Name)
	case o.Text.Prompts != "":
		setup.Source, err = o.Text.Source(ctx, prompt.Setup{
			Workload: o.Workload, Worker: setup.Worker, Endless: setup.Endless, Counter: c.counter, Added: c.added, Warn: setup.warn})
	case c.counter != nil:
		c.compose, err = prompt.NewComposer(ctx, c.counter, c.added)
	}
	if err != nil {
		return err
	}
	c.workload, err = o.newWorkload(ctx, load.Setup{
		MaxLength: c.told.MaxLength, Source: setup.Source, TextOverhead: c.told.PromptOverhead, TurnOverhead: c.told.TurnOverhead,
		DefaultOutput: setup.DefaultOutput, Salt: salt, Worker: setup.Worker, Endless: setup.Endless,
	})
	return err
}

func (c *Client) openBackends(ctx context.Context) error {
	o, kind, name, requests := c.options.Workload, c.server.Kind, c.server.Model, 0
	if o.Duration == 0 {
		requests = c.workload.Requests()
	}
	if kind.Can.Has(backend.WholeBatch) && (requests == 0 || o.Concurrency > 0 || o.Warmup > 0 || c.workload.Conversations() || len(c.replicas) > 1) {
		return fmt.Errorf("the %s server answers only once all requests have arrived, so it needs --requests, and cannot honour --concurrency, --duration, --warmup, --turns or a second --url", kind.Name)
	}
	for _, r := range c.replicas {
		r.Model, r.Requests = name, requests
		err := r.Open(ctx)
		if err != nil {
			return err
		}
	}
	return nil
}

// End returns what the records so far do not tell.
func (c *Client) End() record.End {
	c.drawing.Lock()
	defer c.drawing.Unlock()
	return record.End{Changes: c.workload.Changes(), Abandoned: int(c.abandoned.Load()), Warnings: append(c.workload.Warnings(), c.outages()...)}
}

// Close releases the connections.
func (c *Client) Close() {
	c.end()
	for _, r := range c.replicas {
		r.Close()
	}
}

func (c *Client) now() time.Duration { return time.Since(c.Header.Start) }

// await sleeps until a time on the client's clock, and is false if ctx has ended.
func (c *Client) await(ctx context.Context, due time.Duration) bool {
	return backend.Pause(ctx, due-c.now())
}

// A job is a request that is ready to be sent, and then its record.
type job struct {
	*backend.Exchange
	request load.Request
	changes record.Changes // the workload's, up to this request
	size    int            // roughly, in tokens
	prompt  backend.Call   // kept only if a turn follows
	exact   bool           // the prompt is known to have the length asked for, without the server's word
	err     error          // of preparing the next turn
}

// next draws a request of w, or the first turn of a conversation, and prepares it.
func (c *Client) next(w *load.Workload) (*job, error) {
	c.drawing.Lock()
	r, err := w.Next()
	j := &job{request: r, changes: w.Changes()}
	c.drawing.Unlock()
	var call backend.Call
	switch {
	case err != nil:
		return nil, err
	case r.Text != "":
		call, j.exact = backend.Call{Text: r.Text, Messages: r.Messages, CacheSalt: c.salt}, r.PromptTokens > 0
	case c.server.Kind.Can.Has(backend.TokenIDs) && c.compose == nil && r.Turn == 0: // a reply comes back as text
		call.TokenIDs, j.exact = load.TokenIDs(r.Parts(), c.told.Vocabulary), true
	default:
		call.Text, err = c.write(r.FirstParts(max(r.PromptTokens-c.told.PromptOverhead, 1)))
		j.exact = c.compose != nil
	}
	return j, cmp.Or(err, c.prepare(j, call))
}

// write returns random text, whose length is exact only with a tokenizer.
func (c *Client) write(parts []load.Part) (string, error) {
	if c.compose == nil {
		return load.Words(parts)
	}
	return c.compose(parts)
}

// prepare completes a job from its prompt.
func (c *Client) prepare(j *job, call backend.Call) (err error) {
	r := &j.request
	call.ID, call.PromptTokens, call.OutputTokens = record.ID(c.Header.Run, int(c.drawn.Add(1)-1)), r.PromptTokens, r.OutputTokens
	if r.TurnsLeft() > 0 {
		j.prompt = call
	}
	j.Exchange, err = c.server.Prepare(call, c.Header.Start)
	j.size, j.KeepText = max(call.PromptTokens, len(call.Text)/4), c.counter != nil || r.TurnsLeft() > 0
	r.Label(j.Record)
	return err
}

// count supplies the counts that the server has not given. It runs after the times are
// taken and the request's place is free, since a tokenizer is slow.
func (c *Client) count(j *job) {
	if j.Cause != "" {
		return
	}
	if !j.PromptTokens.Known && j.exact {
		j.PromptTokens = model.Some(j.AskedPrompt)
	}
	if !j.OutputTokens.Known && c.counter != nil {
		n, err := c.counter.Count(c.life, j.Text()) // an interrupted run still counts the replies that it has
		j.OutputTokens = model.Optional[int]{Value: n, Known: err == nil}
	}
	if c.server.Kind.Can.Has(backend.Overruns) {
		j.OutputTokens.Value = min(j.OutputTokens.Value, j.AskedOutput)
	}
}

// follow prepares the turn after j, which has been sent, with j's prompt and reply as its
// history. It returns nil if j was the last turn, or failed.
func (c *Client) follow(j *job) (_ *job, err error) {
	if j.Failed() && !j.Warmup {
		c.abandoned.Add(int64(j.request.TurnsLeft()))
	}
	if j.Cause != "" || j.request.TurnsLeft() == 0 {
		return nil, nil
	}
	c.count(j)
	r, _ := j.request.Follow(j.OutputTokens.Or(j.AskedOutput))
	text, separator := r.Adds.Text, "\n\n"
	if text == "" {
		separator = " "
		text, err = c.write(r.AddedParts(max(r.Adds.Tokens-c.told.TurnOverhead, 1) + c.added))
	}
	call := backend.Call{CacheSalt: j.prompt.CacheSalt}
	if c.server.Kind.Can.Has(backend.Chat) {
		call.Messages = append(slices.Clip(j.prompt.Chat()), backend.Message("assistant", j.Answer()), backend.Message("user", text))
	} else {
		call.Text = j.prompt.Text + j.Text() + separator + text
	}
	next := &job{request: r, exact: j.exact && j.OutputTokens.Known}
	err = cmp.Or(err, c.prepare(next, call))
	if err != nil {
		return nil, err
	}
	next.Warmup, next.Scheduled = j.Warmup, j.End+r.Think
	return next, nil
}

// A User sends one request after another: the turns of a conversation, and then those of
// the workload's next one.
type User struct {
	client *Client
	next   *job // the next turn of its conversation, if it is in one
}

// NewUser returns a user for one goroutine.
func (c *Client) NewUser() *User { return &User{client: c} }

// Think waits until the user's next request is due, and is false if ctx has ended.
func (u *User) Think(ctx context.Context) bool {
	return ctx.Err() == nil && (u.next == nil || u.client.await(ctx, u.next.Scheduled))
}

// Do sends the user's next request at once, and returns its record. A request that fails,
// or that ctx interrupts, has a record too. The error is io.EOF after the last request.
func (u *User) Do(ctx context.Context) (_ *record.Record, err error) {
	c, j := u.client, u.next
	if j == nil {
		j, err = c.next(c.workload)
		if err != nil {
			return nil, err
		}
		j.Scheduled = c.now()
	}
	j.Scheduled = min(j.Scheduled, c.now())
	c.send(ctx, j)
	c.count(j)
	u.next, err = c.follow(j)
	return j.Record, err
}
