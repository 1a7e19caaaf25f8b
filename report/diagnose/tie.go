package diagnose

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/floats"

	"stepcheck/model"
	"stepcheck/projector"
)

// A probe is a batch of a workload that the logs may lack.
type probe struct {
	workload string
	requests int
	model.Request
}

var probes = []probe{
	{"one short request at a time", 1, model.NewRequest(128, 1)},
	{"128 short requests at a time", 128, model.NewRequest(128, 1)},
	{"32 requests at a time with 8,000 tokens of context", 32, model.NewRequest(8000, 1)},
	{"many prompts of 128 tokens", 16, model.NewRequest(0, 128)},
	{"prompts of 16,000 tokens", 1, model.NewRequest(14000, 2000)},
}

// Probe asks the run's projector about a few batches of other workloads, so that a diagnosis
// can name the run that would tell two terms apart. A batch that it refuses is left out.
func (r *Run) Probe(ctx context.Context, p projector.Projector) {
	r.probes = map[string]point{}
	for _, probe := range probes {
		batch := slices.Repeat(model.Batch{probe.Request}, probe.requests)
		estimate, err := projector.Ask(ctx, p, batch)
		if err == nil {
			r.probes[probe.workload] = newPoint(r, Step{Batch: batch, Estimate: estimate})
		}
	}
}

// decidingRun names the run on which two corrections differ most.
func (e *evidence) decidingRun(a, b correction, roles ...role) string {
	const visible = 0.1 // the difference that a run shows above its noise
	workload, most := "", visible
	for _, run := range e.runs {
		for _, probe := range probes {
			p, asked := run.probes[probe.workload]
			if !asked {
				continue
			}
			gap := math.Abs(math.Log(a.project(&p) / b.project(&p)))
			if gap > most {
				workload, most = probe.workload, gap
			}
		}
	}
	oneTP := len(lo.UniqBy(e.runs, func(r *Run) int { return r.Log.Spec.TP })) == 1
	switch {
	case oneTP && slices.Contains(roles, roleCommunication):
		return "a run at another TP size"
	case workload != "":
		return "a run of " + workload
	}
	return "a run of another model, or on another device,"
}

// describeTies returns the terms that could be at fault in place of c's, and what to do about it.
func (e *evidence) describeTies(f *fit, c *change, ties []*fit, r reference) (terms []string, advice string) {
	rival := func(tie *fit) *change { return tie.changes[len(tie.changes)-1] }
	terms = lo.Without(lo.Uniq(lo.Map(ties, func(tie *fit, _ int) string { return rival(tie).term })), c.term)
	other := rival(ties[0])
	fault := other.term + " being " + offBy(e.factor(other.term, ties[0].only(func(c *change) bool { return c == other })))
	if other.part != nil {
		fault = "time that " + other.part.words
	}
	advice = fmt.Sprintf("These logs cannot tell that from %s; %s would.", fault, e.decidingRun(f.correction, ties[0].correction, c.role, other.role))
	if r.prefers(e, f.correction, ties[0].correction) {
		advice += " The calibrated built-in model points to " + c.term + "."
	}
	return terms, advice
}

// describeRival returns a note on another correction that fits about as well as f.
func (e *evidence) describeRival(f, rival *fit) string {
	faults := lo.Map(rival.changes, func(c *change, _ int) string { return c.term + " " + e.describeChange(c, rival.correction) })
	roles := lo.Map(slices.Concat(f.changes, rival.changes), func(c *change, _ int) role { return c.role })
	return fmt.Sprintf("It fits about as well that %s; %s would decide.", list(faults), e.decidingRun(f.correction, rival.correction, roles...))
}

// blindSpots returns a note for each of the sound terms that moves with others of them.
func (e *evidence) blindSpots(sound []string, c correction) (notes []string) {
	const parallel = 0.998
	shares := map[string][]float64{}
	for _, term := range sound {
		shares[term] = e.column(func(p *point) float64 { return p.terms[term] / c.project(p) })
	}
	for i, a := range sound {
		alike := lo.Filter(sound[i+1:], func(b string, _ int) bool {
			return cosine(shares[a], shares[b]) > parallel
		})
		if len(alike) > 0 {
			run := e.decidingRun(e.raising(a, 1), e.raising(alike[0], floats.Sum(shares[a])/floats.Sum(shares[alike[0]])), e.roles[a], e.roles[alike[0]])
			notes = append(notes, fmt.Sprintf("%s moves with %s, so a fault in one can hide in the other; %s would tell them apart.", a, list(alike), run))
		}
	}
	return notes
}

// raising returns the correction that adds so many times a term.
func (e *evidence) raising(term string, times float64) correction {
	return correction{[]*change{e.rescaling(term, 0)}, []float64{times}}
}

func cosine(a, b []float64) float64 {
	return floats.Dot(a, b) / (floats.Norm(a, 2) * floats.Norm(b, 2))
}
