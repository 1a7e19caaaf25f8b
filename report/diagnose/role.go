package diagnose

import (
	"fmt"
	"math"
	"regexp"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
)

// A role is the part of a step that a term stands for. Roles only
// name what is found, and choose between corrections that fit equally well.
type role string

const (
	roleUnknown          role = ""
	roleCommunication    role = "all_reduce"
	rolePrefillAttention role = "prefill_attention"
	roleKVRead           role = "kv_read"
	roleAttention        role = "attention" // both of those
	roleHost             role = "host"
	roleLinear           role = "gemm"
)

// roleNames are tried in order.
var roleNames = []struct {
	role role
	name *regexp.Regexp
}{
	{roleCommunication, regexp.MustCompile(`(?i)all.?(reduce|gather|to.?all)|comm|link|collective|nccl|network|(^|_)(ar|tp)($|_)`)},
	{roleLinear, regexp.MustCompile(`(?i)qkv|proj|gemm|linear|matmul`)},
	{rolePrefillAttention, regexp.MustCompile(`(?i)(prefill|prompt|context|ctx).*att|att.*(prefill|prompt|flop|compute)`)},
	{roleKVRead, regexp.MustCompile(`(?i)kv|cache|(decode|gen).*att|att.*(decode|mem)`)},
	{roleAttention, regexp.MustCompile(`(?i)att(n|ention|end)|mha|mla|sdpa`)},
	{roleHost, regexp.MustCompile(`(?i)host|overhead|launch|cpu|sched|fixed|const`)},
	{roleLinear, regexp.MustCompile(`(?i)mlp|ffn|weight|dense|moe|expert|head|logits|compute|flop|norm`)},
}

// roleOf goes by a term's name, and failing that by what the term grows with.
func (e *evidence) roleOf(term string) role {
	for _, r := range roleNames {
		if r.name.MatchString(term) {
			return r.role
		}
	}
	column := func(f func(*point) float64) []float64 {
		return lo.Map(e.points, func(p point, _ int) float64 { return f(&p) / p.Seconds })
	}
	own := func(p *point) float64 { return p.terms[term] }
	if 3*e.mean(own) > e.mean(correction{}.project) && e.quantile(0.05, own) > e.quantile(0.5, own)/2 {
		return roleLinear // reading the weights is a large part of even the smallest step
	}
	for _, part := range parts {
		if cosine(column(own), column(part.amount)) > 0.98 {
			return part.role
		}
	}
	return roleUnknown
}

// broad returns the role among those that the built-in model's breakdown tells apart.
func (r role) broad() role {
	if r == roleKVRead || r == rolePrefillAttention {
		return roleAttention
	}
	return r
}

// termFor returns the model's largest term in a role, or "".
func (e *evidence) termFor(r role) string {
	for _, wanted := range []role{r, r.broad()} {
		terms := lo.Filter(e.terms, func(term string, _ int) bool { return e.roles[term] == wanted })
		if len(terms) > 0 {
			return lo.MaxBy(terms, func(a, b string) bool { return e.size(a) > e.size(b) })
		}
	}
	return ""
}

// A reference is a second opinion on what each step's time is made of: the built-in model,
// calibrated on the same steps. Its physics tells apart terms that move together in the logs.
type reference map[*point]map[role]float64

var broadRoles = []role{roleCommunication, roleAttention, roleHost, roleLinear}

// newReference returns nil unless the built-in model knows every run's deployment, and the
// roles of nearly all the model's time are known.
func newReference(e *evidence) reference {
	unknown := e.mean(func(p *point) float64 { return byRole(e, p, correction{})[roleUnknown] / p.Estimate.Seconds })
	if e.terms == nil || unknown > 0.05 || slices.ContainsFunc(e.runs, func(r *Run) bool { return r.Deployment == nil }) {
		return nil
	}
	costs, err := calibrated(e.runs)
	if err != nil {
		return nil // the diagnosis stands without it
	}
	r := reference{}
	for i := range e.points {
		p := &e.points[i]
		b := costs[p.run].Price(p.Batch).Breakdown
		r[p] = map[role]float64{roleLinear: b.Linear + b.Head, roleAttention: b.Attention, roleCommunication: b.Communication, roleHost: b.Overhead}
	}
	return r
}

func calibrated(runs []*Run) (map[*Run]*model.Cost, error) {
	var fitter model.Fitter
	for _, run := range runs {
		err := fitter.Begin(run.Log, *run.Deployment)
		if err != nil {
			return nil, err
		}
		for _, step := range run.steps {
			fitter.Add(&model.Step{Batch: step.Batch, Seconds: step.Seconds})
		}
	}
	calibration, err := fitter.Fit()
	costs := map[*Run]*model.Cost{}
	for _, run := range runs {
		if err == nil {
			costs[run], _, err = calibration.Cost(*run.Deployment)
		}
	}
	return costs, err
}

// byRole returns a step's corrected time by broad role.
func byRole(e *evidence, p *point, c correction) map[role]float64 {
	seconds := map[role]float64{}
	for _, term := range e.terms {
		seconds[e.roles[term].broad()] += c.term(term, p)
	}
	for change, added := range c.added(p) {
		if !change.rescales() && !slices.Contains(e.terms, change.term) {
			seconds[change.role.broad()] += added
		}
	}
	return seconds
}

// prefers reports whether the model is clearly closer to the reference under a than under b.
func (r reference) prefers(e *evidence, a, b correction) bool {
	const clearly = 0.04
	return r != nil && r.distance(e, a) < r.distance(e, b)-clearly
}

// distance is the share of a step's time that a corrected model puts elsewhere than the reference.
func (r reference) distance(e *evidence, c correction) float64 {
	sum := 0.0
	for i := range e.points {
		p := &e.points[i]
		own := byRole(e, p, c)
		for _, role := range broadRoles {
			sum += math.Abs(own[role]-r[p][role]) / p.Seconds / 2
		}
	}
	return sum / float64(len(e.points))
}

// opinion names a role whose share of the time is far from the reference's, or returns "".
func (r reference) opinion(e *evidence, c correction) string {
	if r == nil {
		return ""
	}
	for _, role := range broadRoles {
		own := e.mean(func(p *point) float64 { return byRole(e, p, c)[role] }) / e.mean(c.project)
		theirs := e.mean(func(p *point) float64 { return r[p][role] }) / e.mean(func(p *point) float64 { return p.Seconds })
		alike := role != roleHost || own == 0 // models differ in what they count as the host's
		if alike && math.Abs(own-theirs) > 0.1 && max(own, theirs) > 3*min(own, theirs) {
			return fmt.Sprintf("%s has %.0f%% of the time, against %.0f%% in the calibrated built-in model", role, 100*own, 100*theirs)
		}
	}
	return ""
}
