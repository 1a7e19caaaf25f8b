package replay

import (
	"cmp"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector"
	"stepcheck/report/chart"
)

// Profile is what a profiler's trace adds to a summary. Its sums are over the scored steps.
type Profile struct {
	Terms map[string]*MeasuredTerm `json:"terms"` // by class

	// Neither is part of any step's time.
	WaitS float64 `json:"wait_s"` // in collectives, for the slowest of several ranks
	GapsS float64 `json:"gaps_s"` // between a step's kernels

	// These are of the whole trace.
	Kernels    []model.KernelSum `json:"kernels"`     // the largest of each class, and of the unknown ones
	UnknownPct float64           `json:"unknown_pct"` // of the kernels' time

	Rows       []*MeasuredTerm `json:"-"` // each class once: alone, or together with others
	NoContexts bool            `json:"-"`
}

// A MeasuredTerm is the time of a class of kernels, or of several that one of the model's terms stands for.
type MeasuredTerm struct {
	Class       string                  `json:"class"`
	ActualS     float64                 `json:"actual_s"`
	ProjectedS  model.Optional[float64] `json:"projected_s,omitzero"`
	RooflinePct model.Optional[float64] `json:"roofline_pct,omitzero"` // the least time that the hardware allows, over the actual one
	ModelTerms  []string                `json:"model_terms,omitempty"`
	Together    *MeasuredTerm           `json:"together,omitempty"` // if the model has the class only with others

	idealS float64
}

// add takes a scored step of a trace. ideal may be nil.
func (p *Profile) add(r *projector.Result, ideal *model.Cost) {
	k := r.Step.Kernels
	p.WaitS, p.GapsS, p.NoContexts = p.WaitS+k.Wait, p.GapsS+k.Idle, p.NoContexts || k.NoContexts
	var least [model.NumClasses]float64
	if ideal != nil {
		least = ideal.Price(r.Step.Batch).Breakdown.ByClass()
	}
	if k.NoContexts {
		least[model.Attention] = 0
	}
	for class, seconds := range k.Seconds {
		t := p.Terms[model.Class(class).String()]
		t.ActualS, t.idealS = t.ActualS+seconds, t.idealS+least[class]
	}
	for _, m := range r.Matches {
		t := p.Terms[m.Classes[0].String()]
		if len(m.Classes) > 1 {
			t = cmp.Or(t.Together, &MeasuredTerm{Class: m.Name()})
			t.ActualS += m.Actual
			for _, class := range m.Classes {
				p.Terms[class.String()].Together, t.idealS = t, t.idealS+least[class]
			}
		}
		t.ProjectedS = model.Some(t.ProjectedS.Value + m.Projected)
		t.ModelTerms = lo.Union(t.ModelTerms, lo.Map(m.Terms, func(own model.Term, _ int) string { return own.Name }))
	}
}

func newProfile(kernels []model.KernelSum) *Profile {
	const listed = 3 // of a class
	p := &Profile{Terms: lo.SliceToMap(model.ClassNames(), func(name string) (string, *MeasuredTerm) { return name, &MeasuredTerm{Class: name} })}
	known, unknown := lo.FilterReject(kernels, func(k model.KernelSum, _ int) bool { return !k.Unknown })
	p.UnknownPct = 100 * projector.UnknownShare(kernels)
	for _, ofClass := range append(lo.PartitionBy(known, func(k model.KernelSum) model.Class { return k.Class }), unknown) {
		p.Kernels = append(p.Kernels, lo.Slice(ofClass, 0, listed)...)
	}
	return p
}

// finish adds the profile to a summary, and takes out what rests on the time between kernels: under a
// profiler that is not the server's.
func (p *Profile) finish(s *Summary) {
	for _, name := range model.ClassNames() {
		t := p.Terms[name]
		for _, one := range lo.Compact([]*MeasuredTerm{t, t.Together}) {
			one.RooflinePct = model.Optional[float64]{Value: 100 * one.idealS / one.ActualS, Known: one.idealS > 0 && one.ActualS > 0}
		}
		if t.ActualS == 0 && t.ProjectedS.Value == 0 {
			delete(p.Terms, name)
		} else {
			p.Rows = lo.Union(p.Rows, []*MeasuredTerm{cmp.Or(t.Together, t)})
		}
	}
	s.Profile, s.Terms, s.Latency = p, nil, Latency{}
	s.Serving = Serving{BatchSize: s.Serving.BatchSize, PrefillTokensPerS: s.Serving.PrefillTokensPerS, DecodeTokensPerS: s.Serving.DecodeTokensPerS}
	s.Findings = lo.Filter(s.Findings, func(f Finding, _ int) bool { return f.Kind == "impossible" })
}

func (p *Profile) plot() chart.Plot {
	c := chart.Chart{Title: "Each term, measured and projected", Y: chart.Axis{Label: "time in all steps (ms)", Zero: true}}
	c.Series = []chart.Series{{Name: "measured", Kind: chart.Bars}, {Name: "projected", Kind: chart.Bars}, {Name: "roofline", Kind: chart.Bars, Color: chart.Grey}}
	for i, t := range p.Rows {
		c.X.Names = append(c.X.Names, t.Class)
		for j, seconds := range []float64{t.ActualS, t.ProjectedS.Value, t.idealS} {
			if seconds > 0 {
				s := &c.Series[j]
				s.Points, s.Tips = append(s.Points, chart.Point{X: float64(i), Y: 1e3 * seconds}), append(s.Tips, t.Class+", "+s.Name+": "+human.Seconds(seconds))
			}
		}
	}
	return chart.Plot{Name: "terms", Chart: c, Caption: "A right model's bars are as high as the measured ones. The roofline is the least that the hardware allows."}
}

// kernelsHeader ends iterations.csv's header for a trace.
func kernelsHeader() (titles string) {
	for _, name := range model.ClassNames() {
		titles += ",actual_" + name + "_s,projected_" + name + "_s"
	}
	return titles + ",wait_s,gaps_s"
}

// kernels writes a traced step's terms. What the model has only together with other classes is left empty.
func (f *iterationRows) kernels(k *model.Kernels, matches []projector.Match) {
	if k == nil {
		return
	}
	for class, seconds := range k.Seconds {
		m, alone := lo.Find(matches, func(m projector.Match) bool { return slices.Equal(m.Classes, []model.Class{model.Class(class)}) })
		f.number(seconds)
		f.numberIf(alone, m.Projected)
	}
	f.number(k.Wait)
	f.number(k.Idle)
}
