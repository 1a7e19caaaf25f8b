package scenario

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"strings"
	"testing"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/sample"
	"stepcheck/projector"
	"stepcheck/projector/load/requests"
	"stepcheck/projector/perfmodel"
)

// chip takes a fixed time for a step, and more for each token.
type chip struct{ fixed, perToken float64 }

func (c chip) Project(_ context.Context, b model.Batch) (model.Estimate, error) {
	return model.Estimate{Seconds: c.fixed + c.perToken*float64(b.Totals().Tokens())}, nil
}

// madeUp has n steps. Every tenth is a prefill of 91 tokens in 101 ms and the others are a
// decode in 11 ms, as chip{0.01, 0.001} has it: ten steps take 0.2 s for 100 tokens.
type madeUp struct{ read, n int }

func (l *madeUp) Read(step *model.Step) error {
	l.read++
	if l.read > l.n {
		return io.EOF
	}
	*step = model.Step{Batch: model.Batch{model.NewRequest(l.read, 1)}, Seconds: 0.011, Source: model.Position{Line: l.read}}
	if l.read%10 == 0 {
		step.Batch[0], step.Seconds = model.NewRequest(0, 91), 0.101
	}
	return nil
}

// projectOn projects n steps on a source and a target.
func projectOn(t *testing.T, n int, source projector.Projector, target *column, options projector.Options) (*Projection, []int, error) {
	t.Helper()
	var failed []int
	all := &sums{warn: func(w model.Warning) error { failed = append(failed, w.Line); return nil }}
	own := all.add(&column{projector: source})
	own.before, target.label = own, "next"
	if target.before == nil {
		target.before = own
	} else {
		all.add(target.before)
	}
	all.targets = []*column{all.add(target)}
	err := all.read(t.Context(), &madeUp{n: n}, options)
	if err != nil {
		return nil, nil, err
	}
	return all.projection(model.Run{}), failed, nil
}

func outcomeOn(t *testing.T, n int, source projector.Projector, target *column) *Outcome {
	t.Helper()
	p, _, err := projectOn(t, n, source, target, projector.Options{})
	if err != nil {
		t.Fatal(err)
	}
	return p.Targets[0]
}

func near(t *testing.T, what string, got, want, share float64) {
	t.Helper()
	if !(math.Abs(got/want-1) <= share) {
		t.Errorf("%s is %g, want %g", what, got, want)
	}
}

func TestFiguresOfATarget(t *testing.T) {
	// The model is three times too slow on both sides, which must cancel.
	o := outcomeOn(t, 20000, chip{0.03, 0.003}, &column{
		side: side{Spec: model.Spec{TP: 2}, Price: 3.6}, projector: chip{0.03, 0},
		doubled: []projector.Projector{chip{0.03, 0}, chip{0.015, 0}, chip{0.01, 0.001}},
	})
	near(t, "the speed-up", o.Speedup, 2, 1e-9)
	near(t, "the total", o.TotalS, 2000*0.2/2, 1e-9)
	near(t, "a prefill step", o.Phases["prefill"].StepS, 0.01, 1e-9)
	near(t, "tokens a second and device", o.TokensPerSPerGPU, 100/0.1/2, 1e-9)
	near(t, "the cost", o.CostPerMillionTokens.Value, 1e6/500*0.001, 1e-9)
	near(t, "the range of a model that is 200% off", o.SpeedupHigh, 2*3, 1e-9)
	near(t, "a sensitivity, from a sample", o.Sensitivity["link"], 0.3/0.2, 0.01)
	if o.Fits.Known || o.Bound.Known {
		t.Errorf("what no one said is known: %+v", o)
	}
}

// The model sees 1.5 s of the measured 2, and gives the target 0.15 s. If the other 0.5 s
// is the host's, the target takes 0.65 s.
func TestTheRangeCoversMissedTimeThatStays(t *testing.T) {
	o := outcomeOn(t, 100, chip{0.005, 0.001}, &column{projector: chip{0.0005, 0.0001}})
	near(t, "the speed-up", o.Speedup, 10, 1e-9)
	near(t, "its low end", o.SpeedupLow, 2/0.65, 1e-9)
}

// The calibration has the source at its measured 2 s. Without it the source is projected at 1 s and the
// target at 0.5 s. If the other second is the source's own, as a slow link's is, the speed-up is 4.
func TestTheRangeCoversWhatOnlyTheSourceSuffers(t *testing.T) {
	o := outcomeOn(t, 100, chip{0.01, 0.001}, &column{projector: chip{0.0025, 0.00025}, before: &column{projector: chip{0.005, 0.0005}}})
	near(t, "the speed-up", o.Speedup, 2, 1e-9)
	near(t, "its high end", o.SpeedupHigh, 4, 1e-9)
	if o.Evidence != Rough || !strings.Contains(o.Because[0], "does not carry") {
		t.Errorf("got %v", o.Grade)
	}
}

// The sample is one decode and one prefill, though the run has nine decodes to each prefill.
func TestASampleDoesNotFavourARarePhase(t *testing.T) {
	two, err := projector.NewSample(t.Context(), &madeUp{n: 100}, 2, sample.Shares{})
	if err != nil {
		t.Fatal(err)
	}
	p, _, err := projectOn(t, 100, chip{0.01, 0.001}, &column{projector: chip{0.01, 0}}, projector.Options{Sample: two})
	if err != nil {
		t.Fatal(err)
	}
	near(t, "the speed-up", p.Targets[0].Speedup, 2/(100*0.01), 1e-9)
}

type failing struct {
	chip
	fails func(model.Request) bool
}

func (f failing) Project(ctx context.Context, b model.Batch) (model.Estimate, error) {
	if f.fails(b[0]) {
		return model.Estimate{}, errors.New("out of range")
	}
	return f.chip.Project(ctx, b)
}

func TestAFailedStepLeavesBothSums(t *testing.T) {
	source := chip{0.01, 0.001}
	p, lines, err := projectOn(t, 30, source, &column{projector: failing{source, func(r model.Request) bool { return !r.Decoding }}}, projector.Options{})
	if err != nil || p.Targets[0].Speedup != 1 || p.Steps != 27 || p.Failed != 3 || fmt.Sprint(lines) != "[10 20 30]" {
		t.Fatalf("got %+v, %v, lines %v", p, err, lines)
	}
	_, _, err = projectOn(t, 30, source, &column{projector: failing{fails: func(model.Request) bool { return true }}}, projector.Options{})
	if err == nil || !strings.Contains(err.Error(), "line 5: next: out of range") {
		t.Errorf("a target that projects nothing: %v", err)
	}
}

// Three replies end together, and the client pauses for 3 s. The front end then takes their turns one at a time.
func TestAPauseLosesTheFrontEndsQueue(t *testing.T) {
	server := lo.Must(Open(perfmodel.Flags{}, model.Spec{Model: "llama-3.1-8b", Device: "h200"}, ignore))
	busy, _ := server.FrontEnd(5000)
	logged := lo.Times(6, func(i int) requests.Logged {
		if i < 3 {
			return requests.Logged{At: float64(i), End: 10, Prompt: 5000, Prefix: model.Sharing{Number: i + 1}}
		}
		return requests.Logged{At: 13 + float64(i-3)*busy, Prompt: 5000, Prefix: model.Sharing{Number: i + 1, Continues: i - 2}}
	})
	for _, turn := range (&Source{cost: server.Model.Cost}).unqueued(logged)[3:] {
		near(t, "a turn's arrival", turn.At, 13, 1e-9)
	}
}
