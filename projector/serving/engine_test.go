package serving_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"stepcheck/model"
	"stepcheck/projector/serving"
)

// fixed gives every step the same time.
type fixed struct {
	seconds float64
	err     error
}

func (f fixed) Project(context.Context, model.Batch) (model.Estimate, error) {
	return model.Estimate{Seconds: f.seconds}, f.err
}

// steps serves the requests, and describes each step.
func steps(t *testing.T, limits serving.Limits, requests ...*serving.Request) []string {
	t.Helper()
	engine, err := serving.NewEngine(limits, fixed{seconds: 0.01})
	if err != nil {
		t.Fatal(err)
	}
	for _, r := range requests {
		if err := engine.Add(r); err != nil {
			t.Fatal(err)
		}
	}
	var all []string
	for step := advance(t, engine); step != ""; step = advance(t, engine) {
		all = append(all, step)
	}
	return all
}

// advance runs a step, and describes it as "ID:context+tokens ...".
func advance(t *testing.T, engine *serving.Engine) string {
	t.Helper()
	step, err := engine.Begin(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	if step == nil {
		return ""
	}
	var parts []string
	for i, r := range step.Batch {
		parts = append(parts, fmt.Sprintf("%s:%d+%d", step.Requests[i].ID, r.Context, r.Tokens))
	}
	engine.End()
	return strings.Join(parts, " ")
}

// request shares a block of four tokens for each seed.
func request(id string, prompt, output int, seeds ...uint64) *serving.Request {
	r := &serving.Request{ID: id, Prompt: prompt, Output: output}
	for _, seed := range seeds {
		r.Shared = append(r.Shared, serving.Part{Seed: seed, Tokens: 4})
	}
	return r
}

func TestSchedules(t *testing.T) {
	for _, c := range []struct {
		name     string
		limits   serving.Limits
		requests []*serving.Request
		want     []string
	}{
		{
			"decodes come first, and a prompt is chunked into the rest of the budget",
			serving.Limits{TokenBudget: 8, MaxRequests: 4, BlockSize: 4, Blocks: 99},
			[]*serving.Request{request("a", 3, 3), request("b", 15, 2)},
			[]string{"a:0+3 b:0+5", "a:3+1 b:5+7", "a:4+1 b:12+3", "b:15+1"},
		},
		{
			"a request waits for a seat",
			serving.Limits{TokenBudget: 8, MaxRequests: 2, BlockSize: 4, Blocks: 99},
			[]*serving.Request{request("a", 1, 1), request("b", 1, 3), request("c", 2, 1)},
			[]string{"a:0+1 b:0+1", "b:1+1 c:0+2", "b:2+1"},
		},
		{
			"async scheduling frees the seat a step later",
			serving.Limits{TokenBudget: 8, MaxRequests: 2, BlockSize: 4, Blocks: 99, Async: true},
			[]*serving.Request{request("a", 1, 1), request("b", 1, 3), request("c", 2, 1)},
			[]string{"a:0+1 b:0+1", "b:1+1", "b:2+1 c:0+2"},
		},
		{
			"the latest request is preempted, and computes its prompt and output again",
			serving.Limits{TokenBudget: 16, MaxRequests: 4, BlockSize: 4, Blocks: 3},
			[]*serving.Request{request("a", 3, 4), request("b", 6, 3)},
			[]string{"a:0+3 b:0+6", "a:3+1 b:6+1", "a:4+1", "a:5+1", "b:0+8"},
		},
		{
			"with prefix caching it finds the block that was not overwritten",
			serving.Limits{TokenBudget: 16, MaxRequests: 4, BlockSize: 4, Blocks: 3, PrefixCaching: true},
			[]*serving.Request{request("a", 3, 4), request("b", 6, 3)},
			[]string{"a:0+3 b:0+6", "a:3+1 b:6+1", "a:4+1", "a:5+1", "b:4+4"},
		},
		{
			"a prefix is shared within a step, and a prompt cached whole computes its last block",
			serving.Limits{TokenBudget: 32, MaxRequests: 4, BlockSize: 4, Blocks: 99, PrefixCaching: true},
			[]*serving.Request{request("a", 9, 1, 1, 2), request("b", 10, 1, 1, 3), request("c", 8, 1, 1, 2)},
			[]string{"a:0+9 b:4+6 c:4+4"},
		},
		{
			"nothing is shared without prefix caching",
			serving.Limits{TokenBudget: 32, MaxRequests: 4, BlockSize: 4, Blocks: 99},
			[]*serving.Request{request("a", 9, 1, 1, 2), request("b", 9, 1, 1, 2)},
			[]string{"a:0+9 b:0+9"},
		},
		{
			"the end of a cached prefix is overwritten before its start",
			serving.Limits{TokenBudget: 32, MaxRequests: 1, BlockSize: 4, Blocks: 4, PrefixCaching: true},
			[]*serving.Request{request("a", 12, 1, 1, 2, 3), request("b", 8, 1), request("c", 13, 1, 1, 2, 3)},
			[]string{"a:0+12", "b:0+8", "c:8+5"},
		},
	} {
		if got := steps(t, c.limits, c.requests...); !slices.Equal(got, c.want) {
			t.Errorf("%s:\n got %q\nwant %q", c.name, got, c.want)
		}
	}
}

// Its first decode is already planned, on a token that never comes.
func TestAbortDuringAPrefillKeepsItsBlocks(t *testing.T) {
	engine, _ := serving.NewEngine(serving.Limits{TokenBudget: 16, MaxRequests: 1, BlockSize: 4, Blocks: 3, PrefixCaching: true, Async: true}, fixed{seconds: 1})
	aborted := request("a", 8, 2, 1, 2)
	_ = engine.Add(aborted)
	_, _ = engine.Begin(t.Context())
	engine.Abort(aborted)
	engine.End()
	// One block is blank, so b overwrites the second of a's, and c finds only the first.
	_, _ = engine.Add(request("b", 8, 1)), engine.Add(request("c", 9, 1, 1, 2))
	got := []string{advance(t, engine), advance(t, engine), advance(t, engine)}
	if want := []string{"a:8+1", "b:0+8", "c:4+5"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestUnusableTimeIsAnError(t *testing.T) {
	for _, p := range []fixed{{seconds: 0}, {seconds: math.NaN()}, {seconds: 1e12}, {seconds: 1, err: errors.New("broken")}} {
		engine, _ := serving.NewEngine(serving.Limits{TokenBudget: 1, MaxRequests: 1, BlockSize: 1, Blocks: 99}, p)
		_ = engine.Add(request("a", 1, 1))
		if _, err := engine.Begin(t.Context()); err == nil || !strings.Contains(err.Error(), "cannot project step 0") {
			t.Errorf("%v: got %v", p, err)
		}
	}
}

// TestProperties adds and aborts random requests during and between the steps of a small engine.
func TestProperties(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		limits := serving.Limits{
			TokenBudget:   rapid.IntRange(1, 40).Draw(t, "budget"),
			MaxRequests:   rapid.IntRange(1, 8).Draw(t, "seats"),
			BlockSize:     rapid.IntRange(1, 8).Draw(t, "block size"),
			Blocks:        rapid.IntRange(2, 24).Draw(t, "blocks"),
			StateBlocks:   rapid.IntRange(0, 1).Draw(t, "state"),
			PrefixCaching: rapid.Bool().Draw(t, "caching"),
			Async:         rapid.Bool().Draw(t, "async"),
		}
		engine, err := serving.NewEngine(limits, fixed{seconds: 0.01})
		if err != nil {
			t.Fatal(err)
		}
		w := witness{t: t, engine: engine, limits: limits, computed: map[uint64]bool{}}
		for range rapid.IntRange(1, 60).Draw(t, "moves") {
			switch move := rapid.IntRange(0, 9).Draw(t, "move"); {
			case move < 5:
				w.add()
			case move < 8:
				w.step(nil)
			case move < 9:
				w.step(w.abort)
			default:
				w.abort()
			}
		}
		w.drain()
		// Only an engine that has lost no block can serve a request that needs them all.
		w.accept(request("whole", (limits.Blocks-limits.StateBlocks)*limits.BlockSize, 1))
		w.drain()
	})
}

// A witness checks an engine by what it shows of its steps.
type witness struct {
	t        *rapid.T
	engine   *serving.Engine
	limits   serving.Limits
	all      []*serving.Request
	computed map[uint64]bool // the hashes of the blocks that some step has filled
}

// A history is what the witness saw of one request.
type history struct {
	reached, tokens int
	aborted         bool
}

func (w *witness) add() {
	r := request(fmt.Sprint(len(w.all)), rapid.IntRange(1, 50).Draw(w.t, "prompt"), rapid.IntRange(1, 30).Draw(w.t, "output"))
	hash := uint64(1)
	for range rapid.IntRange(0, min(r.Prompt/w.limits.BlockSize, 30)).Draw(w.t, "hashes") {
		hash = hash*2 + uint64(rapid.IntRange(0, 7).Draw(w.t, "content")/7) // a path in a binary tree
		r.Shared = append(r.Shared, serving.Part{Seed: hash, Tokens: w.limits.BlockSize})
	}
	if r.Prompt+r.Output-1 <= (w.limits.Blocks-w.limits.StateBlocks)*w.limits.BlockSize {
		w.accept(r)
	} else if w.engine.Add(r) == nil {
		w.t.Fatalf("%d + %d tokens can never fit, and were accepted", r.Prompt, r.Output)
	}
}

func (w *witness) accept(r *serving.Request) {
	r.Owner = &history{}
	if err := w.engine.Add(r); err != nil {
		w.t.Fatal(err)
	}
	w.all = append(w.all, r)
}

func (w *witness) abort() {
	if len(w.all) == 0 {
		return
	}
	r := rapid.SampledFrom(w.all).Draw(w.t, "aborted")
	r.Owner.(*history).aborted = true
	w.engine.Abort(r)
}

func (w *witness) step(meanwhile func()) bool {
	step, err := w.engine.Begin(context.Background())
	if err != nil {
		w.t.Fatal(err)
	}
	if step == nil {
		return false
	}
	if total := step.Batch.Totals(); total.Tokens() > w.limits.TokenBudget || total.Requests() > w.limits.MaxRequests {
		w.t.Fatalf("step %v exceeds its budgets", step.Batch)
	}
	blocks := map[any]bool{} // a block with a hash counts once, however many hold it
	for i, part := range step.Batch {
		w.see(step.Requests[i], part, blocks)
	}
	if len(blocks)+len(step.Batch)*w.limits.StateBlocks > w.limits.Blocks {
		w.t.Fatalf("step %v needs %d blocks", step.Batch, len(blocks))
	}
	if meanwhile != nil {
		meanwhile()
	}
	for _, r := range w.engine.End() {
		h := r.Owner.(*history)
		if h.aborted || h.reached != r.Prompt+h.tokens {
			w.t.Fatalf("request %s got token %d with %+v", r.ID, h.tokens, h)
		}
		h.tokens++
	}
	return true
}

func (w *witness) see(r *serving.Request, part model.Request, blocks map[any]bool) {
	h, size := r.Owner.(*history), w.limits.BlockSize
	if part.Tokens < 1 || part.Context > 0 && part.Context != h.reached && !w.limits.PrefixCaching {
		w.t.Fatalf("request %s is at %d, and was given %+v", r.ID, h.reached, part)
	}
	end := part.Context + part.Tokens
	for i := 0; i*size < end; i++ {
		hashed := w.limits.PrefixCaching && i < len(r.Shared) && (i+1)*size <= end
		if skipped := i*size < part.Context && min((i+1)*size, part.Context) > r.Prompt+h.tokens-1; skipped && !h.aborted {
			w.t.Fatalf("request %s has a context of %d before its tokens exist", r.ID, part.Context)
		}
		if h.reached == 0 && i*size < part.Context && (!hashed || !w.computed[r.Shared[i].Seed]) {
			w.t.Fatalf("request %s found block %d, which nobody computed", r.ID, i)
		}
		if hashed {
			w.computed[r.Shared[i].Seed], blocks[r.Shared[i].Seed] = true, true
		} else {
			blocks[fmt.Sprint(r.ID, " ", i)] = true
		}
	}
	h.reached = end
}

func (w *witness) drain() {
	for n := 0; w.step(nil); n++ {
		if n > 100_000 {
			w.t.Fatal("the engine makes no progress")
		}
	}
	for _, r := range w.all {
		if h := r.Owner.(*history); !h.aborted && (h.tokens != r.Output || !r.Finished()) {
			w.t.Fatalf("request %s got %d tokens of %d", r.ID, h.tokens, r.Output)
		}
	}
}
