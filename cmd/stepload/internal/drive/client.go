package drive

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/prompt"
	"stepcheck/model"
	"stepcheck/projector/load"
	"stepcheck/projector/load/record"
)

// A Client is a workload joined to a server, or to several replicas. It is safe for concurrent use.
type Client struct {
	replicas *replicas
	config   *backend.Config // of a replica that answered, for what all have in common
	server   backend.Server
	text     text
	header   record.Header // its Start is the zero of every record's times
	salt     string        // for the server's prefix cache

	mu       sync.Mutex
	workload *load.Workload

	drawn, abandoned atomic.Int64
}

// Open checks the options, asks the server what it serves, and loads the workload.
// It asks for no output yet.
func Open(ctx context.Context, o Options, setup Setup) (*Client, error) {
	err := o.Check()
	if err != nil {
		return nil, err
	}
	configs, err := backend.Configure(o.Server)
	if err != nil {
		return nil, err
	}
	c := &Client{config: configs[0], replicas: newReplicas(configs, setup.warn)}
	err = c.open(ctx, o, setup)
	if err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *Client) open(ctx context.Context, o Options, setup Setup) (err error) {
	err = c.describe(ctx, setup)
	if err != nil {
		return err
	}
	c.text, err = c.openText(ctx, o, setup)
	if err != nil {
		return err
	}
	run := record.NewRunID()
	salt := load.Hash(cmp.Or(setup.Test, run))
	if !o.Workload.SamePrompts {
		c.salt = strconv.FormatUint(salt, 16)
	}
	c.workload, err = load.New(ctx, o.Workload, load.Setup{
		MaxLength: c.server.MaxLength, Source: c.text.source, TextOverhead: c.server.PromptOverhead, TurnOverhead: c.server.TurnOverhead,
		DefaultOutput: setup.DefaultOutput, Salt: salt, Worker: setup.Worker, Endless: setup.Endless,
	})
	if err != nil {
		return err
	}
	if len(c.replicas.all) > 1 {
		err = c.workload.CheckRoute(o.Server.Route)
	}
	err = cmp.Or(err, c.openBackends(o.Workload))
	if err != nil {
		return err
	}
	c.header = record.Header{
		Run: run, Test: setup.Test, Start: time.Now(), Version: model.Version(), Label: o.Label, Simulated: c.server.Simulated,
		Backend: c.config.Kind.Name, URL: c.config.Address(), Model: c.config.Model, Tokenizer: c.text.tokenizer,
		Traffic: c.workload.Traffic(), Objectives: o.Figures.Objective, FreeLength: !c.config.FullReply, Metadata: o.Metadata,
	}
	c.replicas.describe(&c.header)
	return nil
}

// describeLimit is how long a server may take to say what it serves.
const describeLimit = 10 * time.Second

// describe settles the model's name and limits. A server that does not answer is no reason
// to stop: it may only lack the route, and else its requests are counted as the failures that they are.
func (c *Client) describe(ctx context.Context, setup Setup) error {
	answered := false
	for _, r := range c.replicas.all {
		r.config.Model = c.config.Model
		server, err := ask(ctx, r.config)
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case err != nil && r.config.Model == "":
			setup.warn("cannot learn the model's name or limits from %s: %v; going on without them (--model and --max-model-len give them)", r.config.Address(), err)
		case err != nil:
			setup.warn("cannot learn the model's limits from %s: %v", r.config.Address(), err)
		}
		simulated := c.server.Simulated || server.Simulated
		if !answered && err == nil {
			answered, c.config, c.server = true, r.config, server
		} else if server.MaxLength > 0 {
			c.server.MaxLength = min(cmp.Or(c.server.MaxLength, server.MaxLength), server.MaxLength)
		}
		c.server.Simulated = simulated
	}
	return nil
}

// ask asks a server about itself, and gives the config the model's name if it has none.
func ask(ctx context.Context, config *backend.Config) (backend.Server, error) {
	if config.Kind.Describe == nil {
		return backend.Server{}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, min(config.Timeout, describeLimit))
	defer cancel()
	server, err := config.Kind.Describe(ctx, config)
	config.Model = cmp.Or(config.Model, server.Model)
	if err == nil {
		return server, nil
	}
	_, why := config.Explain(err)
	if ctx.Err() != nil {
		why = "no answer in time"
	}
	return server, errors.New(why)
}

func (c *Client) openBackends(o load.Options) (err error) {
	kind, requests := c.config.Kind, 0
	if o.Duration == 0 {
		requests = c.workload.Requests()
	}
	if kind.Can.Has(backend.WholeBatch) && (requests == 0 || o.Concurrency > 0 || o.Warmup > 0 || c.workload.Conversations() || len(c.replicas.all) > 1) {
		return fmt.Errorf("the %s server answers only once all requests have arrived, so it needs --requests, and cannot honour --concurrency, --duration, --warmup, --turns or a second --url", kind.Name)
	}
	for _, r := range c.replicas.all {
		r.config.Model, r.config.Requests = c.config.Model, requests
		r.backend, err = r.config.Kind.Open(r.config)
		if err != nil {
			return err
		}
	}
	return nil
}

// Header describes the run, for its records.
func (c *Client) Header() record.Header { return c.header }

// End returns what the records of the [User]s so far do not tell.
func (c *Client) End() record.End {
	c.mu.Lock()
	defer c.mu.Unlock()
	return record.End{Changes: c.workload.Changes(), Abandoned: int(c.abandoned.Load()), Warnings: append(c.workload.Warnings(), c.replicas.outages()...)}
}

// Close releases the connections.
func (c *Client) Close() { c.replicas.close() }

func (c *Client) now() time.Duration { return time.Since(c.header.Start) }

// await sleeps until a time on the client's clock, and is false if ctx has ended.
func (c *Client) await(ctx context.Context, due time.Duration) bool {
	return backend.Pause(ctx, due-c.now())
}

// text is what a run has for dealing with text. Any of it may be missing.
type text struct {
	source    load.Source
	compose   load.Composer // writes random text of exact length
	count     func(text string) (int, error)
	added     int    // the special tokens that compose leaves room for
	tokenizer string // its name, for the header
}

// write returns random text, whose length is exact only with a tokenizer.
func (t text) write(parts []load.Part) (string, error) {
	if t.compose == nil {
		return load.Words(parts)
	}
	return t.compose(parts)
}

// openText is called once the server has been asked about itself.
func (c *Client) openText(ctx context.Context, o Options, setup Setup) (t text, err error) {
	counter, name, err := c.openCounter(ctx, o.Text, setup)
	if err != nil {
		return t, err
	}
	if counter != nil {
		if c.server.PromptOverhead == 0 { // a chat template has the special tokens in it
			t.added = counter.Added()
		}
		// An interrupted run still counts the replies that it has.
		t.count = func(text string) (int, error) { return counter.Count(context.WithoutCancel(ctx), text) }
		t.tokenizer = name
	}
	switch {
	case setup.Source != nil:
		t.source = setup.Source
	case o.Text.Prompts != "" && counter == nil && c.config.Kind.Can.Has(backend.NeedsLength):
		err = fmt.Errorf("the %s server must be told each prompt's length, so --prompts needs --tokenizer", c.config.Kind.Name)
	case o.Text.Prompts != "":
		t.source, err = o.Text.Source(ctx, prompt.Setup{
			Workload: o.Workload, Worker: setup.Worker, Endless: setup.Endless, Counter: counter, Added: t.added, Warn: setup.warn})
	case counter != nil:
		t.compose, err = prompt.NewComposer(ctx, counter, t.added)
	}
	return t, err
}

// openCounter returns the tokenizer that was named, or else the server's. With no name, the
// server's is tried only for prompts from a file, and it is no error if there is none.
func (c *Client) openCounter(ctx context.Context, o prompt.Options, setup Setup) (prompt.Counter, string, error) {
	if o.Tokenizer == "" && o.Prompts == "" {
		return nil, "", nil
	}
	var refusal error
	if o.Tokenizer != "" && o.Tokenizer != prompt.FromServer {
		var local *prompt.Tokenizer
		local, refusal = prompt.LoadTokenizer(ctx, o.Tokenizer)
		if !errors.Is(refusal, prompt.ErrUnsupported) {
			return local, o.Tokenizer, refusal
		}
	}
	remote, err := c.config.Counter(ctx)
	switch {
	case err == nil:
		if refusal != nil {
			setup.warn("%v; counting with the server's /tokenize instead", refusal)
		}
		return remote, prompt.FromServer, nil
	case refusal != nil:
		return nil, "", fmt.Errorf("%w, and the server cannot count instead: %w", refusal, err)
	case o.Tokenizer != "":
		return nil, "", fmt.Errorf("--tokenizer %s: %w", o.Tokenizer, err)
	}
	return nil, "", ctx.Err()
}
