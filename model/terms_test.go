package model_test

import (
	"slices"
	"testing"

	"stepcheck/model"
)

func TestTerms(t *testing.T) {
	own := []model.Term{{Name: "kv_read", Seconds: 3}, {Name: "gemm µ", Seconds: 0.5}}
	builtIn := model.Estimate{Seconds: 3, Breakdown: model.Breakdown{Linear: 1, Overhead: 2}}
	five := []model.Term{
		{Name: "linear", Seconds: 1}, {Name: "attention"}, {Name: "head"}, {Name: "communication"}, {Name: "overhead", Seconds: 2},
	}
	for i, estimate := range []model.Estimate{{Seconds: 1}, builtIn, builtIn.WithTerms(own...)} {
		want := [][]model.Term{nil, five, own}[i]
		got := make([]model.Term, 0, len(five))
		allocations := testing.AllocsPerRun(1, func() {
			got = got[:0]
			for name, seconds := range estimate.Terms() {
				got = append(got, model.Term{Name: name, Seconds: seconds})
			}
		})
		if !slices.Equal(got, want) || allocations > 0 {
			t.Errorf("got %v with %v allocations, want %v with none", got, allocations, want)
		}
	}
}
