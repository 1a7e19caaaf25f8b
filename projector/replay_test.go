package projector_test

import (
	"context"
	"errors"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	_ "stepcheck/testdata/need" // for a fixed seed

	"stepcheck/model"
	"stepcheck/projector"
)

type sourceFunc func(*model.Step) error

func (f sourceFunc) Read(step *model.Step) error { return f(step) }

type projectorFunc func(context.Context, model.Batch) (model.Estimate, error)

func (f projectorFunc) Project(ctx context.Context, b model.Batch) (model.Estimate, error) {
	return f(ctx, b)
}

// numbered yields n steps, reusing the slices as a reader does. Step i has size(i)
// requests, each with the context i+1 and the id "i".
func numbered(n int, size func(i int) int) sourceFunc {
	i := -1
	return func(step *model.Step) error {
		i++
		if i >= n {
			return io.EOF
		}
		step.Iteration, step.Batch, step.IDs = i, step.Batch[:0], step.IDs[:0]
		for range size(i) {
			step.Batch = append(step.Batch, model.NewRequest(i+1, 1))
			step.IDs = append(step.IDs, strconv.Itoa(i))
		}
		step.Arrivals = append(step.Arrivals[:0], model.Arrival{At: float64(i)})
		step.Preempted = append(step.Preempted[:0], step.IDs[0])
		return nil
	}
}

func single(int) int { return 1 }

// byContext answers with the batch's total context.
func byContext(_ context.Context, b model.Batch) (model.Estimate, error) {
	return model.Estimate{Seconds: float64(b.Totals().Context())}, nil
}

func ignore(*projector.Result) error { return nil }

// inBothModes runs a test on a clock that moves only when every goroutine waits.
func inBothModes(t *testing.T, test func(*testing.T, projector.Options)) {
	t.Helper()
	for _, parallel := range []int{0, 4} {
		t.Run("parallel="+strconv.Itoa(parallel), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { test(t, projector.Options{Parallel: parallel}) })
		})
	}
}

func TestEveryStepArrivesWholeAndInOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		n := rapid.IntRange(0, 700).Draw(t, "steps")
		huge := rapid.IntRange(0, 7000).Draw(t, "huge step")
		size := func(i int) int {
			if i == huge {
				return 40000
			}
			return 1 + i%5
		}
		options := projector.Options{Parallel: rapid.IntRange(0, 5).Draw(t, "parallel")}
		next := 0
		err := projector.Replay(t.Context(), numbered(n, size), projectorFunc(byContext), options, func(r *projector.Result) error {
			if r.Step.Iteration != next || r.Estimate.Seconds != float64(size(next)*(next+1)) ||
				!slices.Equal(r.Step.IDs, slices.Repeat([]string{strconv.Itoa(next)}, size(next))) ||
				r.Step.Arrivals[0].At != float64(next) || r.Step.Preempted[0] != strconv.Itoa(next) {
				t.Fatalf("result %d is step %d, projected at %v", next, r.Step.Iteration, r.Estimate.Seconds)
			}
			next++
			return nil
		})
		if err != nil || next != n {
			t.Fatalf("%d of %d steps, error %v", next, n, err)
		}
	})
}

func TestSlowCallsOverlapUpToTheLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slow := projectorFunc(func(ctx context.Context, b model.Batch) (model.Estimate, error) {
			time.Sleep(time.Second)
			return byContext(ctx, b)
		})
		start := time.Now()
		err := projector.Replay(t.Context(), numbered(40, single), slow, projector.Options{Parallel: 4}, ignore)
		if took := time.Since(start); err != nil || took != 10*time.Second {
			t.Errorf("40 calls of 1 s, 4 at a time, took %v; error %v", took, err)
		}
	})
}

func TestStepsAreDeliveredWhileTheSourceStalls(t *testing.T) {
	inBothModes(t, func(t *testing.T, options projector.Options) {
		steps := numbered(3, single)
		stalling := sourceFunc(func(step *model.Step) error {
			time.Sleep(time.Minute)
			return steps(step)
		})
		start := time.Now()
		err := projector.Replay(t.Context(), stalling, projectorFunc(byContext), options, func(r *projector.Result) error {
			if late := time.Since(start) - time.Duration(r.Step.Iteration+1)*time.Minute; late > 100*time.Millisecond {
				t.Errorf("step %d came %v after it was read", r.Step.Iteration, late)
			}
			return nil
		})
		if err != nil {
			t.Fatal(err)
		}
	})
}

func TestReadingRunsABoundedWayAhead(t *testing.T) {
	inBothModes(t, func(t *testing.T, options projector.Options) {
		var requests atomic.Int64
		source := numbered(math.MaxInt, func(int) int { requests.Add(5000); return 5000 })
		enough := errors.New("enough")
		err := projector.Replay(t.Context(), source, projectorFunc(byContext), options, func(*projector.Result) error {
			synctest.Wait()
			return enough
		})
		if !errors.Is(err, enough) || requests.Load() > 100_000 {
			t.Errorf("%d requests read behind a stuck delivery; error %v", requests.Load(), err)
		}
	})
}

func TestSourceErrorComesAfterItsSteps(t *testing.T) {
	inBothModes(t, func(t *testing.T, options projector.Options) {
		steps, delivered := numbered(300, single), 0
		broken := sourceFunc(func(step *model.Step) error {
			if steps(step) != nil {
				return io.ErrUnexpectedEOF
			}
			return nil
		})
		err := projector.Replay(t.Context(), broken, projectorFunc(byContext), options, func(*projector.Result) error { delivered++; return nil })
		if !errors.Is(err, io.ErrUnexpectedEOF) || delivered != 300 {
			t.Errorf("%d steps delivered, error %v", delivered, err)
		}
	})
}

func TestUnusableTimesAreFailures(t *testing.T) {
	answers := []float64{0, -1, math.NaN(), math.Inf(1), 0.5, 0, 0, 0, 0, 0, 0}
	inBothModes(t, func(t *testing.T, options projector.Options) {
		p := projectorFunc(func(_ context.Context, b model.Batch) (model.Estimate, error) {
			return model.Estimate{Seconds: answers[b[0].Context-1]}, nil
		})
		var scored []int
		err := projector.Replay(t.Context(), numbered(len(answers), single), p, options, func(r *projector.Result) error {
			if r.Scored() {
				scored = append(scored, r.Step.Iteration)
			} else if r.Estimate.Seconds != 0 {
				t.Errorf("a failed step has the estimate %v", r.Estimate)
			}
			return nil
		})
		if err != nil || !slices.Equal(scored, []int{4}) {
			t.Errorf("scored %v, error %v", scored, err)
		}
	})
}

func TestAModelThatNeverWorksStopsTheReplay(t *testing.T) {
	inBothModes(t, func(t *testing.T, options projector.Options) {
		var calls atomic.Int64
		cause := errors.New("no licence")
		p := projectorFunc(func(context.Context, model.Batch) (model.Estimate, error) {
			calls.Add(1)
			return model.Estimate{}, cause
		})
		err := projector.Replay(t.Context(), numbered(10000, single), p, options, ignore)
		if !errors.Is(err, cause) || !strings.Contains(err.Error(), "first 5") || calls.Load() > 25 {
			t.Errorf("%d calls, error %v", calls.Load(), err)
		}
	})
}

func TestCancellingEndsCallsAndLeavesABlockedRead(t *testing.T) {
	inBothModes(t, func(t *testing.T, options projector.Options) {
		steps, never := numbered(2, single), make(chan struct{})
		defer close(never)
		blocked := sourceFunc(func(step *model.Step) error {
			err := steps(step)
			if err != nil {
				<-never
			}
			return err
		})
		var running sync.WaitGroup
		hanging := projectorFunc(func(ctx context.Context, _ model.Batch) (model.Estimate, error) {
			running.Add(1)
			defer running.Done()
			<-ctx.Done()
			return model.Estimate{}, errors.New("killed")
		})
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		err := projector.Replay(ctx, blocked, hanging, options, func(r *projector.Result) error {
			t.Errorf("an interrupted call was delivered: %v", r.Err)
			return nil
		})
		if running.Wait(); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("error %v", err)
		}
	})
}

func TestAllocationsDoNotGrowWithTheLog(t *testing.T) {
	allocations := func(n int) float64 {
		return testing.AllocsPerRun(1, func() {
			left := n
			source := sourceFunc(func(step *model.Step) error {
				left--
				if left < 0 {
					return io.EOF
				}
				step.Batch = append(step.Batch[:0], model.NewRequest(9, 1))
				return nil
			})
			if err := projector.Replay(t.Context(), source, projectorFunc(byContext), projector.Options{}, ignore); err != nil {
				t.Fatal(err)
			}
		})
	}
	if short, long := allocations(5000), allocations(50_000); long > short+100 {
		t.Errorf("%v allocations for 5,000 steps, %v for 50,000", short, long)
	}
}

// A slow receiver makes the reading side project, and a slow source the receiving side.
func TestBuiltInModelAnswersAlikeOnEitherSide(t *testing.T) {
	architecture, _ := model.LookupModel("llama-3.1-8b")
	device, _ := model.LookupDevice("h200")
	deployment, _, _ := model.NewDeployment(architecture, device, model.Spec{})
	cost, err := model.NewCost(deployment)
	if err != nil {
		t.Fatal(err)
	}
	for _, receiverWaits := range []time.Duration{0, time.Second} {
		synctest.Test(t, func(t *testing.T) {
			steps, delivered := numbered(5000, single), 0
			source := sourceFunc(func(step *model.Step) error {
				time.Sleep(time.Millisecond)
				return steps(step)
			})
			err := projector.Replay(t.Context(), source, cost, projector.Options{}, func(r *projector.Result) error {
				time.Sleep(receiverWaits)
				delivered++
				if want := cost.Price(model.Batch{model.NewRequest(delivered, 1)}); r.Estimate.Seconds != want.Seconds {
					t.Fatalf("step %d: got %+v, want %+v", delivered, r.Estimate, want)
				}
				return nil
			})
			if err != nil || delivered != 5000 {
				t.Errorf("%d steps, error %v", delivered, err)
			}
		})
	}
}
