package serving_test

import (
	"context"
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"stepcheck/model"
	"stepcheck/projector/serving"
	_ "stepcheck/testdata/need" // for a fixed seed
)

const ms = time.Millisecond

// formula is a projector that gives milliseconds.
type formula func(model.Totals) float64

func (f formula) Project(_ context.Context, b model.Batch) (model.Estimate, error) {
	return model.Estimate{Seconds: f(b.Totals()) / 1e3}, nil
}

var perToken = formula(func(t model.Totals) float64 { return float64(t.Tokens()) })

func roomy() serving.Limits {
	return serving.Limits{TokenBudget: 100, MaxRequests: 100, BlockSize: 4, Blocks: 1000, PrefixCaching: true}
}

type arrival struct {
	at time.Duration
	serving.Request
}

func at(t time.Duration, prompt, output int) arrival {
	return arrival{t, serving.Request{Prompt: prompt, Output: output}}
}

// serve sends each request at its time, and returns them once all have finished.
func serve(t rapid.TB, layout serving.Layout, arrivals ...arrival) ([]*serving.Request, serving.Counts) {
	t.Helper()
	cluster, err := serving.NewCluster(layout)
	if err != nil {
		t.Fatal(err)
	}
	var sent []*serving.Request
	for done := 0; done < len(arrivals); {
		until := time.Duration(math.MaxInt64)
		if len(sent) < len(arrivals) {
			until = arrivals[len(sent)].at
		}
		finished, err := cluster.Advance(context.Background(), until)
		if err == nil && len(finished) == 0 {
			sent = append(sent, new(arrivals[len(sent)].Request))
			err = cluster.Add(sent[len(sent)-1])
		}
		if err != nil {
			t.Fatal(err)
		}
		done += len(finished)
	}
	return sent, cluster.TakeCounts()
}

// outputs gives each request's replica, and the millisecond of each of its tokens.
func outputs(t rapid.TB, layout serving.Layout, arrivals ...arrival) (all []string) {
	times := map[*serving.Request][]float64{}
	layout.Output = func(r *serving.Request, at time.Duration, tokens int) {
		times[r] = append(times[r], slices.Repeat([]float64{float64(at) / float64(ms)}, tokens)...)
	}
	requests, _ := serve(t, layout, arrivals...)
	for _, r := range requests {
		all = append(all, fmt.Sprint(r.Replica, times[r]))
	}
	return all
}

// tallied gives all that a cluster tells without Log and Output.
func tallied(t rapid.TB, layout serving.Layout, arrivals ...arrival) string {
	tokens := map[[2]time.Duration]int{} // by their time, and that of the one before
	layout.Tally = func(o serving.Outputs) {
		for _, at := range o.At {
			tokens[[2]time.Duration{o.Before, at}] += o.Requests * o.Tokens
			o.Before = at
		}
	}
	requests, counts := serve(t, layout, arrivals...)
	all := fmt.Sprint(counts, tokens)
	for _, r := range requests {
		steps, first := r.Outputs, r.First
		all += fmt.Sprintln(r.Replica, r.Cached, r.Generated, steps, first)
	}
	return all
}

func TestClusters(t *testing.T) {
	with := func(change func(*serving.Limits)) serving.Pool {
		pool := serving.Pool{Limits: roomy(), Projector: perToken}
		change(&pool.Limits)
		return pool
	}
	one, two := serving.Pool{Limits: roomy(), Projector: perToken}, serving.Pool{Replicas: 2, Limits: roomy(), Projector: perToken}
	longThenShort := []arrival{at(0, 50, 1), at(0, 2, 1), at(10*ms, 3, 1)}
	for name, c := range map[string]struct {
		layout   serving.Layout
		arrivals []arrival
		want     []string
	}{
		"round-robin queues behind the long prompt": {
			serving.Layout{Pool: two}, longThenShort, []string{"0 [50]", "1 [2]", "0 [53]"},
		},
		"least-loaded avoids it": {
			serving.Layout{Pool: two, Route: model.LeastLoaded}, longThenShort, []string{"0 [50]", "1 [2]", "1 [13]"},
		},
		"independent engines have their own pace": {
			serving.Layout{Pool: serving.Pool{Engines: 2, Limits: roomy(), Projector: perToken}},
			[]arrival{at(0, 50, 1), at(0, 2, 2)}, []string{"0 [50]", "0 [2 3]"},
		},
		"engines in lockstep wait for the slowest": {
			serving.Layout{Pool: serving.Pool{Engines: 2, Lockstep: true, Limits: roomy(), Projector: perToken}},
			[]arrival{at(0, 50, 1), at(0, 2, 2)}, []string{"0 [50]", "0 [50 51]"},
		},
		// It is busy until 4 and 8 ms, so the prompts of 10 ms reach the engine at 5 and 9 ms.
		"the front end takes one prompt at a time": {
			serving.Layout{Pool: two, FrontEnd: func(int) (busy, delay time.Duration) { return 4 * ms, ms }},
			[]arrival{at(0, 10, 1), at(0, 1, 1), at(0, 10, 1)}, []string{"0 [15]", "1 [6]", "0 [25]"},
		},
		// At 22 ms three steps are scheduled: a decode, the late prompt, and the next decode, which ends behind that.
		"an async pipeline has a step more in flight than stages": {
			serving.Layout{Pool: with(func(l *serving.Limits) { l.Stages, l.Async = 2, true })},
			[]arrival{at(0, 20, 3), at(0, 2, 1), at(ms, 2, 1)}, []string{"0 [22 23 25]", "0 [22]", "0 [24.5]"},
		},
		// Chunks of 5,000, 4,096 and 904 tokens leave the first stage at 2,500, 4,548 and 5,000 ms, and the
		// second at 5,000, 7,048 and 7,500. In one chunk the prompt would take 10,000.
		"a pipeline cuts a backlog among its stages": {
			serving.Layout{Pool: with(func(l *serving.Limits) { l.Stages, l.PipelineChunks, l.TokenBudget, l.Blocks = 2, true, 16384, 9999 })},
			[]arrival{at(0, 10_000, 1)}, []string{"0 [7500]"},
		},
		// Both prompts take 20 ms together, their copies 5 ms each in turn, and each token 1 ms.
		"a prefill replica hands over one cache at a time": {
			serving.Layout{Pool: one, Prefill: &one, Transfer: func(int) time.Duration { return 5 * ms }},
			[]arrival{at(0, 10, 2), at(0, 10, 2)}, []string{"0 [26 27]", "0 [31 32]"},
		},
		// Three chunks of 10 ms follow each other through two stages of 5 ms; a decode has to pass both.
		"a pipeline overlaps the chunks of a prompt, but not a request's decodes": {
			serving.Layout{Pool: with(func(l *serving.Limits) { l.Stages, l.TokenBudget = 2, 10 })},
			[]arrival{at(0, 30, 3)}, []string{"0 [20 21 22]"},
		},
		// A step verifies 4 tokens, even the last, of which only 2 are wanted.
		"drafts that are all accepted come together": {
			serving.Layout{Pool: with(func(l *serving.Limits) { l.Drafts, l.Acceptance = 3, 1 })},
			[]arrival{at(0, 10, 7)}, []string{"0 [10 14 14 14 14 18 18]"},
		},
		"drafts stop at the longest context": {
			serving.Layout{Pool: with(func(l *serving.Limits) { l.Drafts, l.Acceptance, l.MaxLength = 3, 1, 17 })},
			[]arrival{at(0, 10, 7)}, []string{"0 [10 14 14 14 14 16 16]"},
		},
		// Of a budget of 10, the first step has 8 tokens. The second has the last 7, and the other prompt's 3.
		"a recurrent hybrid's chunks end with a block": {
			serving.Layout{Pool: with(func(l *serving.Limits) { l.TokenBudget, l.WholeBlocks = 10, true })},
			[]arrival{at(0, 15, 1), at(0, 3, 1)}, []string{"0 [18]", "0 [18]"},
		},
		// At 1 ms each engine runs one request and queues one. The first, with 90% of its cache in use, scores
		// 2 + 6 * 0.4, so the second gets both of the next two.
		"a queue counts more before a full cache": {
			serving.Layout{Pool: serving.Pool{Engines: 2, Projector: perToken, Limits: serving.Limits{TokenBudget: 100, MaxRequests: 1, BlockSize: 4, Blocks: 10}}},
			[]arrival{at(0, 36, 1), at(0, 2, 1), at(0, 2, 1), at(0, 2, 1), at(ms, 2, 1), at(ms, 2, 1)},
			[]string{"0 [36]", "0 [2]", "0 [38]", "0 [4]", "0 [6]", "0 [8]"},
		},
	} {
		if got := outputs(t, c.layout, c.arrivals...); !slices.Equal(got, c.want) {
			t.Errorf("%s:\n got %q\nwant %q", name, got, c.want)
		}
	}
}

func TestDraftsAreAcceptedAtTheGivenRate(t *testing.T) {
	limits := roomy()
	limits.Blocks, limits.Drafts, limits.Acceptance, limits.Async = 10_000, 4, 0.4, true
	_, counts := serve(t, serving.Layout{Pool: serving.Pool{Limits: limits, Projector: perToken}}, at(0, 1, 26_000))
	if want := 26_000 / (1 + 4*0.4); math.Abs(float64(counts.Steps)/want-1) > 0.02 {
		t.Errorf("%d steps, want about %g", counts.Steps, want)
	}
	share := float64(counts.AcceptedTokens) / float64(counts.DraftTokens)
	if !(math.Abs(share-0.4) < 0.01) {
		t.Errorf("%d of %d draft tokens were accepted, want 40%%", counts.AcceptedTokens, counts.DraftTokens)
	}
}

// The first turn has 6 + 7 tokens, of which the last is never computed: three blocks of 4.
func TestALaterTurnFindsTheReplyOnItsOwnReplica(t *testing.T) {
	turns := []arrival{at(0, 6, 7), at(time.Second, 20, 1)}
	for i := range turns {
		turns[i].Shared, turns[i].Session = []serving.Part{{Seed: 1, Tokens: 13}}, 9
	}
	for route, want := range map[model.Route]int{model.Sticky: 12, model.RoundRobin: 0} {
		requests, _ := serve(t, serving.Layout{Pool: serving.Pool{Replicas: 2, Limits: roomy(), Projector: perToken}, Route: route}, turns...)
		if got := requests[1].Cached; got != want {
			t.Errorf("%s: %d cached tokens, want %d", route, got, want)
		}
	}
}

// A request of 192 tokens takes 48 blocks, and 2 for its windows: a quarter of the cache.
func TestLayersWithAWindowKeepOnlyIt(t *testing.T) {
	limits := serving.Limits{TokenBudget: 1000, MaxRequests: 9, BlockSize: 4, Blocks: 200, WindowRatio: 1, WindowBlocks: 2}
	_, counts := serve(t, serving.Layout{Pool: serving.Pool{Limits: limits, Projector: perToken}}, at(0, 192, 1))
	if counts.PeakKVUsage != 0.25 || limits.Longest() != 198*4+1 {
		t.Errorf("usage %g, and room for %d tokens", counts.PeakKVUsage, limits.Longest())
	}
}

func TestARouterPassesOverAReplicaThatIsDown(t *testing.T) {
	router := serving.Router{Route: model.Sticky}
	got := []int{router.Pick(7, nil, []int{0, 0}), router.Pick(7, nil, []int{5, 0}), router.Pick(7, nil, []int{-1, 0}), router.Pick(7, nil, []int{0, 9}), router.Pick(7, nil, []int{-1, -1})}
	if want := []int{0, 0, 1, 1, -1}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func drawPool(t *rapid.T, p formula) serving.Pool {
	pool := serving.Pool{
		Replicas: rapid.IntRange(1, 3).Draw(t, "replicas"), Engines: rapid.IntRange(1, 2).Draw(t, "engines"), Lockstep: rapid.Bool().Draw(t, "lockstep"),
		Projector: p, Limits: serving.Limits{
			TokenBudget: rapid.IntRange(2, 40).Draw(t, "budget"), MaxRequests: rapid.IntRange(1, 6).Draw(t, "seats"),
			BlockSize: 4, Blocks: rapid.IntRange(26, 60).Draw(t, "blocks"), StateBlocks: rapid.IntRange(0, 1).Draw(t, "state"),
			PrefixCaching: rapid.Bool().Draw(t, "caching"), Async: rapid.Bool().Draw(t, "async"), WholeBlocks: rapid.Bool().Draw(t, "whole blocks"),
		},
	}
	switch l := &pool.Limits; rapid.IntRange(0, 6).Draw(t, "kind") {
	case 0:
		l.Stages = 3
	case 1:
		l.Drafts, l.Acceptance = 2, 0.5
	case 2:
		l.Blocks, l.WindowRatio, l.WindowBlocks = l.Blocks+17, 3, 17
	}
	return pool
}

// A cluster that logs its steps schedules each request in each. Without interpolation it also projects each,
// and this projector is a line, in whole nanoseconds.
func TestCohortsAndStretchesChangeNothing(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		slope := float64(rapid.IntRange(0, 1).Draw(t, "slope")) / 8 // without one, many times are equal
		linear := formula(func(t model.Totals) float64 { return 1 + slope*float64(t.Context()) })
		fast := serving.Layout{Pool: drawPool(t, linear), Interpolate: true, Route: model.LeastLoaded}
		fast.Pool.Lockstep = fast.Pool.Lockstep && slope == 0 // the slowest of two lines is no line
		if rapid.Bool().Draw(t, "disaggregated") {
			fast.Prefill = new(drawPool(t, linear))
		}
		var arrivals []arrival
		var now time.Duration
		for range rapid.IntRange(1, 30).Draw(t, "requests") {
			now += time.Duration(rapid.IntRange(0, 20).Draw(t, "gap")) * ms
			a := at(now, rapid.IntRange(1, 30).Draw(t, "prompt"), rapid.IntRange(1, 60).Draw(t, "output"))
			a.Shared = []serving.Part{{Seed: 1, Tokens: min(20, a.Prompt+a.Output)}}
			a.Untallied = a.Prompt%5 == 0
			arrivals = append(arrivals, a)
		}
		slow := fast
		slow.Interpolate, slow.Log = false, func(int, *model.Step) error { return nil }
		if got, want := tallied(t, fast, arrivals...), tallied(t, slow, arrivals...); got != want {
			t.Fatalf("\n got %s\nwant %s", got, want)
		}
	})
}

func TestInterpolationFollowsABend(t *testing.T) {
	calls := 0
	bent := func(context int) float64 { return 10 + max(0, float64(context-1100))/20 }
	layout := serving.Layout{Interpolate: true, Pool: serving.Pool{Limits: roomy(), Projector: formula(func(t model.Totals) float64 {
		calls++
		return bent(t.Context())
	})}}
	layout.Log = func(_ int, step *model.Step) error {
		if want := bent(step.Batch[0].Context) / 1e3; math.Abs(step.Seconds/want-1) > 0.002 {
			t.Errorf("%v took %g s, want %g", step.Batch, step.Seconds, want)
		}
		return nil
	}
	serve(t, layout, at(0, 1000, 1000))
	if calls > 100 {
		t.Errorf("%d projections for 1,009 steps", calls)
	}
}

// The same prompts, told as long parts and block by block, give the same steps.
func TestRunsOfBlocksChangeNothing(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		layout := serving.Layout{Pool: drawPool(t, perToken)}
		layout.Pool.Limits.PrefixCaching = true
		var runs, blocks []arrival
		for i := range rapid.IntRange(1, 40).Draw(t, "requests") {
			a := at(time.Duration(i)*20*ms, rapid.IntRange(1, 60).Draw(t, "prompt"), rapid.IntRange(1, 30).Draw(t, "output"))
			var tokens []int32
			for left := rapid.IntRange(0, a.Prompt+a.Output).Draw(t, "shared"); left > 0; left -= 17 {
				seed := rapid.Int32Range(0, 1).Draw(t, "content")
				a.Shared = append(a.Shared, serving.Part{Seed: uint64(seed), Tokens: min(left, 17)})
				tokens = append(tokens, slices.Repeat([]int32{seed}, min(left, 17))...)
			}
			runs = append(runs, a)
			a.Shared = serving.TokenParts(4, "", tokens)
			blocks = append(blocks, a)
		}
		if got, want := tallied(t, layout, runs...), tallied(t, layout, blocks...); got != want {
			t.Fatalf("\n got %s\nwant %s", got, want)
		}
	})
}

func TestThePrefixRoute(t *testing.T) {
	router := serving.Router{Route: model.Prefix}
	system := serving.Part{Seed: 1, Tokens: 100}
	pick := func(document uint64, inFlight ...int) int {
		return router.Pick(0, []serving.Part{system, {Seed: document, Tokens: 900}}, inFlight)
	}
	got := []int{
		pick(7, 1, 0, 1),  // nothing is known, so the idlest
		pick(8, 1, 9, 0),  // the system prompt is on 1, which has over 1.25 x 10/3 + 2 requests
		pick(7, 0, 3, 0),  // 3 is within 1.25 x 1 + 2
		pick(8, 0, 0, 3),  // the longest match counts
		pick(7, 0, 5, 1),  // 5 is over 1.25 x 2 + 2
		pick(7, 2, -1, 0), // its first replica is down, and its second has room
	}
	if want := []int{1, 2, 1, 2, 0, 0}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	for document := range uint64(50) {
		pick(100+document, 1, 1, 1)
	}
	if got := pick(200, 1, 1, 0); got != 2 {
		t.Errorf("a prefix that every prompt has drew a request to replica %d", got)
	}
}
