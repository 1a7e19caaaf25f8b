package requests_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"stepcheck/model"
	"stepcheck/projector/load/requests"
)

// A log is a tracker's results for steps written as "START+SECONDS qQUEUE ID:CONTEXT+TOKENS...".
// The start and the queue may be left out, and a d after the tokens marks a speculative decode.
type log struct {
	requests []requests.Request
	steps    []requests.Step
	waiting  int
}

func parseStep(line string) (step model.Step) {
	words := strings.Fields(line)
	if _, err := fmt.Sscanf(words[0], "%g+%g", &step.Start.Value, &step.Seconds); err == nil {
		step.Start.Known = true
	} else {
		step.Seconds, step.Start.Value = step.Start.Value, 0
	}
	for _, word := range words[1:] {
		id, share, found := strings.Cut(word, ":")
		var context, tokens int
		if !found {
			_, _ = fmt.Sscanf(word, "q%d", &step.Queue.Value)
			step.Queue.Known = true
			continue
		}
		_, _ = fmt.Sscanf(share, "%d+%d", &context, &tokens)
		r := model.NewRequest(context, tokens)
		r.Decoding = r.Decoding || strings.HasSuffix(share, "d")
		step.Batch = append(step.Batch, r)
		if id != "" {
			step.IDs = append(step.IDs, id)
		}
	}
	return step
}

func track(t *testing.T, lines ...string) (l log) {
	t.Helper()
	tracker := requests.Tracker{KeepTokens: true, Done: func(r *requests.Request) error {
		l.requests = append(l.requests, *r)
		l.requests[len(l.requests)-1].Tokens = slices.Clone(r.Tokens)
		return nil
	}}
	for i, line := range lines {
		step := parseStep(line)
		step.Iteration = i
		out, err := tracker.Add(&step, 0)
		if err != nil {
			t.Fatal(err)
		}
		l.steps = append(l.steps, *out)
		l.steps[i].ITLs = slices.Clone(out.ITLs)
	}
	l.waiting = tracker.Waiting()
	if err := tracker.Close(); err != nil {
		t.Fatal(err)
	}
	return l
}

func want(t *testing.T, what, expected string, got ...any) {
	t.Helper()
	if text := strings.TrimSpace(fmt.Sprintln(got...)); text != expected {
		t.Errorf("%s: got %s, want %s", what, text, expected)
	}
}

func TestArrivalsComeFromTheQueue(t *testing.T) {
	l := track(t,
		"100+2 q0 a:0+8",
		"102+1 q2 a:8+1", // b and c have come
		"103+4 q1 a:9+1 b:16+8",
		"108+4 q1 b:24+1 c:0+4", // and one that is never served
		"112+1 q1 c:4+1",
	)
	a, b, c := l.requests[0], l.requests[1], l.requests[2]
	want(t, "a's lengths", "8 0 3", a.Prompt, a.Cached, a.Output)
	want(t, "a's TTFT, TPOT and E2EL", "{2 true} {2.5 true} {7 true}", a.TTFT(), a.TPOT(), a.E2EL())
	want(t, "a's prefill, others' and decode", "2 3 2", a.PrefillS, a.OthersPrefillS, a.DecodeS())
	want(t, "a's longest ITL", "4 2", a.LongestITL, a.LongestIteration)
	want(t, "b's lengths", "24 16 2", b.Prompt, b.Cached, b.Output)
	want(t, "b's arrival, wait and TTFT", "0 2 queue {1 true} {5 true}", b.ArrivedAfter, b.Arrival, b.ArrivalFrom, b.Queued(), b.TTFT())
	want(t, "b's ITL on both clocks", "5 4", b.LongestITL, b.StepTime.LongestITL)
	want(t, "c", "{6 true} true false 1", c.Queued(), c.CutAtEnd, c.E2EL().Known, l.waiting)
	want(t, "tokens", "[{2 1} {3 1} {7 1}]", a.Tokens)
}

func TestRequestsCutByTheStartHaveNoTTFT(t *testing.T) {
	l := track(t, "1 q1 a:50+1", "1 q0 a:51+1 b:0+8", "1 q0 c:0+8", "1 q0 d:0+8")
	want(t, "TTFT known", "false false true", l.requests[0].TTFT().Known, l.requests[1].TTFT().Known, l.requests[2].TTFT().Known)
}

func TestPreemption(t *testing.T) {
	l := track(t,
		"1 q0 a:0+8 b:0+8",
		"1 q0 a:8+1 b:8+1",
		"1 q1 a:9+1",  // b is back in the queue
		"1 q2 a:10+1", // c has come
		"3 q1 b:4+6",  // 4 tokens are still in the prefix cache
		"2 q0 b:10+1 c:0+8",
		"1 q0 c:8+1",
	)
	b, c := l.requests[1], l.requests[2]
	want(t, "rows", "3", len(l.requests))
	want(t, "b's preemptions, recomputed tokens and output", "1 5 4", b.Preemptions, b.RecomputedTokens, b.Output)
	want(t, "b's time out, recomputing, and longest ITL", "5 3 5", b.PreemptedS, b.RecomputeS, b.LongestITL)
	want(t, "b's ITLs", "[{5 1 2} {2 1 0}]", l.steps[5].ITLs)
	want(t, "c's arrival", "3", c.Arrival)
}

func TestPreemptionDuringPrefill(t *testing.T) {
	b := track(t, "1 a:0+8 b:0+8", "1 a:8+1", "2 b:0+16", "1 b:16+1").requests[1]
	want(t, "preemptions, recomputed, time out, prompt", "1 8 2 16", b.Preemptions, b.RecomputedTokens, b.PreemptedS, b.Prompt)
}

// A prefill that is complete yields a token, even if the request is preempted before it decodes.
func TestPreemptionStraightAfterAPrefill(t *testing.T) {
	const other = "1 a:0+4"
	b := track(t, "1 b:0+8", other, "2 b:0+9", other, "3 b:0+10", "1 b:10+1").requests[0]
	want(t, "before any decode", "8 4 2 [{1 1} {4 1} {8 1} {9 1}]", b.Prompt, b.Output, b.Preemptions, b.Tokens)
	b = track(t, "1 b:0+8", "1 b:8+1", other, "2 b:0+10", other, "3 b:0+11", other, "1 b:0+12", "1 b:12+1").requests[0]
	want(t, "after one", "8 6 3 [{1 1} {2 1} {5 1} {9 1} {11 1} {12 1}]", b.Prompt, b.Output, b.Preemptions, b.Tokens)
}

func TestAnIDUsedAgainIsANewRequest(t *testing.T) {
	l := track(t, "1 a:0+8", "1 a:8+1", "1 a:9+1", "1 b:0+4", "1 a:0+8", "1 a:8+1")
	want(t, "rows", "3", len(l.requests))
	want(t, "outputs and preemptions", "3 2 0 0", l.requests[0].Output, l.requests[2].Output, l.requests[0].Preemptions, l.requests[2].Preemptions)
}

func TestAcceptedTokensAreTheContextsAdvance(t *testing.T) {
	l := track(t, "1 a:0+8", "1 a:8+4d", "1 a:11+4d", "1 a:12+4d")
	want(t, "drafts", "1 3 2", l.steps[2].Drafts, l.steps[2].DraftTokens, l.steps[2].AcceptedTokens)
	want(t, "output", "6 [{1 1} {2 3} {3 1} {4 1}]", l.requests[0].Output, l.requests[0].Tokens)
}

func TestStepsSatOutCountWithoutIDs(t *testing.T) {
	l := track(t, "1 :8+1 :8+1", "5 :0+64", "1 :9+1 :9+1 :64+1")
	want(t, "ITLs", "[{1 1 0} {6 2 1}]", l.steps[2].ITLs)
}

func TestMissingStepsMakeNoLongITL(t *testing.T) {
	l := track(t, "0+1 a:0+8", "1+1 a:8+1", "50+1 a:57+1")
	want(t, "longest ITL and output", "1 51", l.requests[0].LongestITL, l.requests[0].Output)
}

func TestAClockThatGoesBackCarriesOn(t *testing.T) {
	l := track(t, "100+1 a:0+8", "101+1 a:8+1", "5+1 a:9+1", "7+1 a:10+1")
	want(t, "starts", "2 4", l.steps[2].Start, l.steps[3].Start)
}

func TestAbsentRequestsAreLetGo(t *testing.T) {
	done := 0
	tracker := requests.Tracker{Done: func(*requests.Request) error {
		done++
		return nil
	}}
	for i := range 10000 {
		step := parseStep(fmt.Sprintf("1 r%d:0+8", i))
		if _, err := tracker.Add(&step, 0); err != nil {
			t.Fatal(err)
		}
	}
	if held := len(slices.Collect(tracker.Held())); held+done != 10000 || held > 2048+512 {
		t.Errorf("%d done and %d held", done, held)
	}
}
