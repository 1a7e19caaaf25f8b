package compare_test

import (
	"context"
	"io"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/report/compare"
)

// A listed log is steps in memory.
type listed []model.Step

func (l *listed) Read(step *model.Step) error {
	if len(*l) == 0 {
		return io.EOF
	}
	*step, *l = (*l)[0], (*l)[1:]
	return nil
}

func (*listed) Run() model.Run  { return model.Run{Detail: model.DetailRequests} }
func (*listed) Scattered() bool { return false }

func read(steps listed) *compare.Run {
	return lo.Must(compare.Read(context.Background(), &steps, model.Spec{}, nil))
}

// A server makes up a run whose true cost is known.
type server struct {
	seed                      uint64
	steps, maxBatch, maxChunk int
	slow                      func(step int, t model.Totals) float64 // a factor on the time
}

func (s server) run() *compare.Run {
	random, run := rand.New(rand.NewPCG(s.seed, 0)), listed{}
	for i := range s.steps {
		var batch model.Batch
		for range 1 + random.IntN(s.maxBatch) {
			batch = append(batch, model.NewRequest(500+random.IntN(2000), 1))
		}
		if i%5 == 0 {
			batch = append(batch, model.NewRequest(random.IntN(2000), 64+random.IntN(s.maxChunk)))
		}
		t := batch.Totals()
		seconds := (10e-3 + 50e-6*float64(t.Tokens()) + 0.2e-6*float64(t.DecodeContext)) * (1 + 0.02*random.NormFloat64())
		if s.slow != nil {
			seconds *= s.slow(i, t)
		}
		run = append(run, model.Step{Batch: batch, Seconds: seconds})
	}
	return read(run)
}

func against(t *testing.T, b server) *compare.Comparison {
	t.Helper()
	return compare.Compare(server{seed: 1, steps: 4000, maxBatch: 16, maxChunk: 1000}.run(), b.run())
}

func near(t *testing.T, what string, got, want, within float64) {
	t.Helper()
	if !(math.Abs(got-want) <= within) {
		t.Errorf("%s is %g, want %g within %g", what, got, want, within)
	}
}

// No line fits these times: a prefill is slower alone, and again from 1,024 tokens on.
func TestEveryRowOfARunEqualsItself(t *testing.T) {
	var run listed
	for i := range 600 {
		tokens := 1000 + i%40
		step := model.Step{Batch: model.Batch{model.NewRequest(0, tokens)}, Seconds: 0.05 * float64(1+tokens/1024)}
		if i%3 > 0 {
			step.Batch, step.Seconds = append(step.Batch, model.NewRequest(100, 1)), 0.04
		}
		run = append(run, step)
	}
	c := compare.Compare(read(run), read(run))
	if len(c.Over(0)) > 0 {
		t.Errorf("%v", c.Over(0))
	}
}

func TestARunEqualsItself(t *testing.T) {
	c := against(t, server{seed: 1, steps: 4000, maxBatch: 16, maxChunk: 1000})
	if c.SlowdownPct != model.Some(0.0) || c.ComparedShare != 1 || len(c.Over(0)) > 0 {
		t.Errorf("%+v", c.Change)
	}
}

func TestALighterWorkloadIsNoSpeedUp(t *testing.T) {
	c := against(t, server{seed: 2, steps: 4000, maxBatch: 6, maxChunk: 400})
	near(t, "the slowdown", c.SlowdownPct.Value, 0, 0.5)
	near(t, "the workload's share of the difference", c.WorkloadS/(c.B.ActualS-c.A.ActualS), 1, 0.02)
}

func TestTheIntervalHoldsTheTruth(t *testing.T) {
	const tries = 20
	held := 0
	for seed := range uint64(tries) {
		a := server{seed: 100 + seed, steps: 800, maxBatch: 8, maxChunk: 500}
		b := server{seed: 200 + seed, steps: 800, maxBatch: 8, maxChunk: 500, slow: func(int, model.Totals) float64 { return 1.05 }}
		c := compare.Compare(a.run(), b.run())
		if c.HighPct.Value-c.LowPct.Value > 2 {
			t.Fatalf("%+v", c)
		}
		if c.LowPct.Value <= 5 && 5 <= c.HighPct.Value {
			held++
		}
	}
	if held < tries-3 { // a 95% interval misses 4 of 20 less than twice in a hundred times
		t.Errorf("it held the truth %d times of %d", held, tries)
	}
}

func TestStepsBeyondAAreNotComparable(t *testing.T) {
	c := against(t, server{seed: 2, steps: 4000, maxBatch: 64, maxChunk: 8000})
	for phase, most := range map[string]int{"decode": 16, "mixed": 1535} {
		for _, size := range c.Phases[phase].Sizes {
			if size.Min > most && (size.SlowdownPct.Known || size.Compared > 0) {
				t.Errorf("%s steps of %v were compared", phase, size)
			}
		}
	}
	near(t, "the slowdown of the rest", c.SlowdownPct.Value, 0, 1)
}

func TestAStallIsSetApartButManySlowStepsAreNot(t *testing.T) {
	every := func(n int, factor float64) server {
		return server{seed: 2, steps: 4000, maxBatch: 16, maxChunk: 1000, slow: func(i int, _ model.Totals) float64 {
			if i%n == 1 {
				return factor
			}
			return 1
		}}
	}
	once := against(t, every(4000, 1000)) // of a step of 10 to 20 ms
	near(t, "the slowdown", once.SlowdownPct.Value, 0, 0.5)
	near(t, "the stall", once.StallsS, 15, 5)

	// One decode step in eight takes five times as long: 4/8 more in all.
	near(t, "the slowdown of decode", against(t, every(10, 5)).Phases["decode"].SlowdownPct.Value, 50, 3)
}

// A few of B's batches are larger than any of A's. Its stall takes half its time, but is no such step.
func TestAStallIsNotCalledIncomparable(t *testing.T) {
	c := against(t, server{seed: 2, steps: 4000, maxBatch: 16, maxChunk: 1120, slow: func(i int, _ model.Totals) float64 {
		if i == 1 {
			return 6000
		}
		return 1
	}})
	if c.Compared == c.StepsB || c.StallsS < 50 || strings.Contains(strings.Join(c.Notes, ""), "Not comparable") {
		t.Errorf("%d compared, %g s of stalls, and the notes %q", c.Compared, c.StallsS, c.Notes)
	}
}

func TestALongRunIsSampledWithoutBias(t *testing.T) {
	c := against(t, server{seed: 2, steps: 60000, maxBatch: 2, maxChunk: 1000, slow: func(i int, _ model.Totals) float64 { return 1 + float64(i%2)/2 }})
	near(t, "the slowdown", c.SlowdownPct.Value, 25, 1)
	near(t, "the steps compared", float64(c.Phases["decode"].Compared), 48000, 100)
}

func TestOverNamesASlowSizeThatTheTotalsHide(t *testing.T) {
	c := against(t, server{seed: 2, steps: 4000, maxBatch: 16, maxChunk: 1000, slow: func(_ int, t model.Totals) float64 {
		if t.Requests() == 3 && t.Phase() == model.Decode {
			return 1.2
		}
		return 1
	}})
	over := c.Over(5)
	if !slices.EqualFunc(over, []string{"decode steps of 3 requests"}, func(got, want string) bool { return got[:len(want)] == want }) {
		t.Errorf("got %q", over)
	}
}
