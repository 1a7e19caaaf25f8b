package project_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"strings"
	"testing"

	"stepcheck/model"
	"stepcheck/model/sample"
	"stepcheck/projector"
	"stepcheck/report/project"
)

// chip takes a fixed time for a step, and more for each token.
type chip struct{ fixed, perToken float64 }

func (c chip) Project(_ context.Context, b model.Batch) (model.Estimate, error) {
	return model.Estimate{Seconds: c.fixed + c.perToken*float64(b.Totals().Tokens())}, nil
}

// log has n steps. Every tenth is a prefill of 91 tokens in 101 ms and the others are a
// decode in 11 ms, as chip{0.01, 0.001} has it: ten steps take 0.2 s for 100 tokens.
type log struct{ read, n int }

func (l *log) Run() model.Run { return model.Run{Name: "made-up"} }

func (l *log) Read(step *model.Step) error {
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

func ExampleStudy_Run() {
	study := project.Study{
		Source:  project.Target{Projector: chip{0.01, 0.001}},
		Targets: []project.Target{{Label: "next", Projector: chip{0.005, 0.0005}}},
	}
	p, _ := study.Run(context.Background(), &log{n: 100})
	fmt.Printf("%.1f s, %.1fx\n", p.Targets[0].TotalS, p.Targets[0].Speedup)
	// Output: 1.0 s, 2.0x
}

func near(t *testing.T, what string, got, want, share float64) {
	t.Helper()
	if !(math.Abs(got/want-1) <= share) {
		t.Errorf("%s is %g, want %g", what, got, want)
	}
}

func TestFiguresOfATarget(t *testing.T) {
	// The model is three times too slow on both sides, which must cancel.
	target := project.Target{
		Spec: model.Spec{TP: 2}, Projector: chip{0.03, 0}, Price: model.Some(3.6),
		Doubled: &project.Doubled{FLOPs: chip{0.03, 0}, Bandwidth: chip{0.015, 0}, Link: chip{0.01, 0.001}},
	}
	study := project.Study{Source: project.Target{Projector: chip{0.03, 0.003}}, Targets: []project.Target{target}}
	p, err := study.Run(t.Context(), &log{n: 20000})
	if err != nil {
		t.Fatal(err)
	}
	o := p.Targets[0]
	near(t, "the speed-up", o.Speedup, 2, 1e-9)
	near(t, "the total", o.TotalS, 2000*0.2/2, 1e-9)
	near(t, "a prefill step", o.Phases["prefill"].StepS, 0.01, 1e-9)
	near(t, "tokens a second and device", o.TokensPerSPerGPU, 100/0.1/2, 1e-9)
	near(t, "the cost", o.CostPerMillionTokens.Value, 1e6/500*0.001, 1e-9)
	near(t, "the range of a model that is 200% off", o.SpeedupHigh, 2*3, 1e-9)
	near(t, "a sensitivity, from a sample", o.Sensitivity.Link, 0.3/0.2, 0.01)
	if o.Fits.Known || o.Bound.Known {
		t.Errorf("what no one said is known: %+v", o)
	}
}

// The model sees 1.5 s of the measured 2, and gives the target 0.15 s. If the other 0.5 s
// is the host's, the target takes 0.65 s.
func TestTheRangeCoversMissedTimeThatStays(t *testing.T) {
	study := project.Study{
		Source:  project.Target{Projector: chip{0.005, 0.001}},
		Targets: []project.Target{{Projector: chip{0.0005, 0.0001}}},
	}
	p, err := study.Run(t.Context(), &log{n: 100})
	if err != nil {
		t.Fatal(err)
	}
	near(t, "the speed-up", p.Targets[0].Speedup, 10, 1e-9)
	near(t, "its low end", p.Targets[0].SpeedupLow, 2/0.65, 1e-9)
}

// The calibration has the source at its measured 2 s. Without it the source is projected at 1 s and the
// target at 0.5 s. If the other second is the source's own, as a slow link's is, the speed-up is 4.
func TestTheRangeCoversWhatOnlyTheSourceSuffers(t *testing.T) {
	study := project.Study{
		Source:  project.Target{Projector: chip{0.01, 0.001}},
		Targets: []project.Target{{Label: "next", Projector: chip{0.0025, 0.00025}, Source: &project.Target{Projector: chip{0.005, 0.0005}}}},
	}
	p, err := study.Run(t.Context(), &log{n: 100})
	if err != nil {
		t.Fatal(err)
	}
	near(t, "the speed-up", p.Targets[0].Speedup, 2, 1e-9)
	near(t, "its high end", p.Targets[0].SpeedupHigh, 4, 1e-9)
	if notes := strings.Join(p.Notes, "\n"); !strings.Contains(notes, "as much: next.") {
		t.Errorf("got %s", notes)
	}
}

// 1,000 tokens in 2 s at 3.60 an hour cost 2 a million. The targets are twice as fast, within 10%.
func TestTheSourceMayCostLeast(t *testing.T) {
	target := func(label string, price float64) project.Target {
		return project.Target{Label: label, Projector: chip{0.005, 0.0005}, Price: model.Some(price), Doubt: 0.1}
	}
	study := project.Study{
		Source:  project.Target{Projector: chip{0.01, 0.001}, Price: model.Some(3.6)},
		Targets: []project.Target{target("dear", 7.2*1.2), target("close", 7.2*1.05)},
	}
	p, err := study.Run(t.Context(), &log{n: 100})
	if err != nil {
		t.Fatal(err)
	}
	var b strings.Builder
	const want = "the source costs least: 2.00 a million tokens. Too close to call: close. target"
	if err := p.WriteText(&b); err != nil || !strings.Contains(strings.Join(strings.Fields(b.String()), " "), want) {
		t.Errorf("got %v and\n%s", err, &b)
	}
}

// The sample is one decode and one prefill, though the run has nine decodes to each prefill.
func TestASampleDoesNotFavourARarePhase(t *testing.T) {
	chosen, err := projector.NewSample(t.Context(), &log{n: 100}, 2, sample.Shares{})
	if err != nil {
		t.Fatal(err)
	}
	study := project.Study{
		Source: project.Target{Projector: chip{0.01, 0.001}}, Targets: []project.Target{{Projector: chip{0.01, 0}}},
		Options: projector.Options{Sample: chosen},
	}
	p, err := study.Run(t.Context(), &log{n: 100})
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
	var lines []int
	study := project.Study{
		Source:  project.Target{Projector: chip{0.01, 0.001}},
		Targets: []project.Target{{Label: "next", Projector: failing{chip{0.01, 0.001}, func(r model.Request) bool { return !r.Decoding }}}},
		Failed:  func(at model.Position, _ error) error { lines = append(lines, at.Line); return nil },
	}
	p, err := study.Run(t.Context(), &log{n: 30})
	if err != nil || p.Targets[0].Speedup != 1 || p.Steps != 27 || p.Failed != 3 || fmt.Sprint(lines) != "[10 20 30]" {
		t.Fatalf("got %+v, %v, lines %v", p, err, lines)
	}

	study.Targets[0].Projector = failing{fails: func(model.Request) bool { return true }}
	if _, err := study.Run(t.Context(), &log{n: 30}); err == nil || !strings.Contains(err.Error(), "line 5: next: out of range") {
		t.Errorf("a target that projects nothing: %v", err)
	}
}
