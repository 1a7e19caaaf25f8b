package projector_test

import (
	"context"
	"io"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"stepcheck/model"
	"stepcheck/model/sample"
	"stepcheck/projector"
)

func batches(all []model.Batch) sourceFunc {
	i := -1
	return func(step *model.Step) error {
		i++
		if i == len(all) {
			return io.EOF
		}
		*step = model.Step{Iteration: i, Batch: all[i]}
		return nil
	}
}

// sampled returns the iterations that a sample of n scores.
func sampled(t rapid.TB, all []model.Batch, n, parallel int) (scored []int) {
	t.Helper()
	ctx := context.Background()
	chosen, err := projector.NewSample(ctx, batches(all), n, sample.Shares{})
	if err != nil {
		t.Fatal(err)
	}
	delivered := 0
	options := projector.Options{Sample: chosen, Parallel: parallel}
	err = projector.Replay(ctx, batches(all), projectorFunc(byContext), options, func(r *projector.Result) error {
		delivered++
		if r.Scored() {
			scored = append(scored, r.Step.Iteration)
		}
		return nil
	})
	if err != nil || delivered != len(all) {
		t.Fatalf("%d of %d steps delivered, error %v", delivered, len(all), err)
	}
	return scored
}

func TestSampleHasExactlyItsSize(t *testing.T) {
	request := rapid.Custom(func(t *rapid.T) model.Request {
		return model.NewRequest(1, rapid.IntRange(1, 5000).Draw(t, "tokens"))
	})
	batch := rapid.Map(rapid.SliceOfN(request, 1, 3), func(r []model.Request) model.Batch { return r })
	rapid.Check(t, func(t *rapid.T) {
		all, n := rapid.SliceOfN(batch, 0, 300).Draw(t, "batches"), rapid.IntRange(1, 40).Draw(t, "n")
		serial, parallel := sampled(t, all, n, 1), sampled(t, all, n, 3)
		if len(serial) != min(n, len(all)) || !slices.Equal(serial, parallel) {
			t.Fatalf("asked for %d of %d: %v, and in parallel %v", n, len(all), serial, parallel)
		}
	})
}

func TestSampleKeepsProportionsAndRarePhases(t *testing.T) {
	decode, prefill := model.NewRequest(7, 1), model.NewRequest(7, 500)
	all := slices.Concat(
		slices.Repeat([]model.Batch{{decode}}, 600),                               // steps 0-599
		slices.Repeat([]model.Batch{slices.Repeat(model.Batch{decode}, 40)}, 200), // 600-799
		slices.Repeat([]model.Batch{{decode, prefill}}, 200),                      // 800-999
		[]model.Batch{{prefill}})
	// One step for the lone prefill, and the middle one of every hundred of the rest.
	want := []int{50, 150, 250, 350, 450, 550, 650, 750, 850, 950, 1000}
	if got := sampled(t, all, 11, 1); !slices.Equal(got, want) {
		t.Errorf("sampled %v, want %v", got, want)
	}
}
