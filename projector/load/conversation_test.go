package load_test

import (
	"errors"
	"testing"
	"time"

	"gonum.org/v1/gonum/stat"
	"pgregory.net/rapid"

	"stepcheck/projector/load"
)

func talking(t fataler, o load.Options, turns, think string) load.Options {
	t.Helper()
	if err := errors.Join(o.Turns.UnmarshalText([]byte(turns)), o.Think.UnmarshalText([]byte(think))); err != nil {
		t.Fatal(err)
	}
	return o
}

// turnsOf plays a conversation to its end, with replies of the length asked for.
func turnsOf(first load.Request) (all []load.Request) {
	for r, ok := first, true; ok; r, ok = r.Follow(r.OutputTokens) {
		all = append(all, r)
	}
	return all
}

func TestATurnAddsToItsHistory(t *testing.T) {
	const block = 16
	rapid.Check(t, func(t *rapid.T) {
		o := talking(t, load.Options{
			Requests: rapid.IntRange(1, 40).Draw(t, "requests"), Seed: rapid.Int64().Draw(t, "seed"), MaxModelLen: rapid.IntRange(200, 900).Draw(t, "limit"),
			PromptTokens: length(t, "20-100"), OutputTokens: length(t, "1-50"), PrefixTokens: 18,
		}, "1-6", "1s-2s")
		sent := 0
		for _, first := range play(t, o) {
			turns := turnsOf(first)
			sent += len(turns)
			for i, r := range turns[1:] {
				before := turns[i]
				history := before.PromptTokens + before.OutputTokens
				added := r.PromptTokens - history
				if added < 20 || added > 100 || r.PromptTokens+r.OutputTokens > o.MaxModelLen || r.Think < time.Second || r.Think > 2*time.Second {
					t.Fatalf("%+v follows %+v", r, before)
				}
				if sharedBlocks(before, r, block) != history/block {
					t.Fatalf("turn %d does not find the %d blocks of its history", r.Turn, history/block)
				}
			}
		}
		if sent != o.Requests {
			t.Fatalf("%d turns, not %d", sent, o.Requests)
		}
	})
}

func TestTheRateCountsConversations(t *testing.T) {
	firsts := play(t, talking(t, load.Options{Rate: 10, Arrival: "uniform", Requests: 9000}, "3", "exp:2s"))
	var pauses []float64
	for _, first := range firsts {
		for _, r := range turnsOf(first)[1:] {
			pauses = append(pauses, r.Think.Seconds())
		}
	}
	if len(firsts) != 3000 || firsts[2999].At != 299900*time.Millisecond {
		t.Errorf("%d conversations until %v", len(firsts), firsts[len(firsts)-1].At)
	}
	near(t, "mean pause", stat.Mean(pauses, nil), 2, 0.1)
	near(t, "its deviation", stat.StdDev(pauses, nil), 2, 0.15)
}

func TestThinkTimesNeedAUnit(t *testing.T) {
	for _, text := range []string{"5", "", "2-10s", "3s-1s", "-1s", "exp:", "exp:-1s", "normal:1s"} {
		if new(load.Think).UnmarshalText([]byte(text)) == nil {
			t.Errorf("%q was taken", text)
		}
	}
}

// FuzzDistributions checks that lengths, turns and think times which are accepted can be drawn.
func FuzzDistributions(f *testing.F) {
	f.Add("capped-exp:200,1000", "2-6", "exp:5s,1m")
	f.Add("100-900", "exp:4", "2s-10s")
	f.Fuzz(func(t *testing.T, length, turns, think string) {
		o := load.Options{Requests: 4}
		if errors.Join(o.OutputTokens.UnmarshalText([]byte(length)), o.Turns.UnmarshalText([]byte(turns)), o.Think.UnmarshalText([]byte(think))) != nil {
			return
		}
		w, err := load.New(t.Context(), o, load.Setup{})
		if err != nil {
			return // over a limit
		}
		for _, r := range drain(t, w) {
			if next, _ := r.Follow(1); r.OutputTokens < 1 || next.Think < 0 {
				t.Errorf("%q %q %q give %+v, then %+v", length, turns, think, r, next)
			}
		}
	})
}
