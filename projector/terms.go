package projector

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
)

// A TermMap says which classes of kernel a model's terms stand for, where their names do not: in text
// such as "gemm+head", or "host" for none.
type TermMap map[string]string

// usualNames are tried in order.
var usualNames = []struct {
	name    *regexp.Regexp
	classes string
}{
	{regexp.MustCompile(`(?i)^linear$`), "gemm+experts+other"}, // as in a Breakdown
	{regexp.MustCompile(`(?i)all.?(reduce|gather|to.?all)|reduce.?scatter|a2a|comm|link|collective|nccl|network|(^|_)(ar|tp)($|_)`), "communication"},
	{regexp.MustCompile(`(?i)^other$|norm|elementwise|rope|sampl|rout(er|ing)|(kv|cache).?write|residual|silu|gelu|embed`), "other"},
	{regexp.MustCompile(`(?i)moe|expert`), "experts"},
	{regexp.MustCompile(`(?i)head.?att(n|ention)$`), "attention"},
	{regexp.MustCompile(`(?i)(^|_|lm)head|logits|vocab`), "head"},
	{regexp.MustCompile(`(?i)qkv|proj|gemm|linear|matmul`), "gemm"},
	{regexp.MustCompile(`(?i)kv|cache|att(n|ention|end)|mha|mla|sdpa`), "attention"},
	{regexp.MustCompile(`(?i)host|overhead|launch|cpu|sched|fixed|const`), "host"},
	{regexp.MustCompile(`(?i)mlp|ffn|weight|dense|compute|flop`), "gemm"},
}

// Classes returns what a term stands for, and an error if neither the map nor the term's name says.
func (m TermMap) Classes(term string) ([]model.Class, error) {
	text, known := m[term]
	for i := 0; i < len(usualNames) && !known; i++ {
		text, known = usualNames[i].classes, usualNames[i].name.MatchString(term)
	}
	if !known {
		return nil, fmt.Errorf("the model's term %q counts only in the total, since its name is no class of kernel; say which it is with --term %[1]s=CLASS", term)
	}
	return lo.MapErr(lo.Without(strings.Split(text, "+"), "host"), func(name string, _ int) (model.Class, error) { return model.ParseClass(name) })
}

// TermNames lists an estimate's terms, as a TermMap names them.
func TermNames(e *model.Estimate) []string {
	return lo.Map(termsOf(e), func(t model.Term, _ int) string { return t.Name })
}

// MuchUnknown is the [UnknownShare] above which a trace's classes cannot be relied on.
const MuchUnknown = 0.05

// UnknownShare returns the share of a trace's time in kernels that no pattern knows.
func UnknownShare(kernels []model.KernelSum) float64 {
	seconds := func(k model.KernelSum) float64 { return k.Seconds }
	unknown := lo.Filter(kernels, func(k model.KernelSum, _ int) bool { return k.Unknown })
	return lo.SumBy(unknown, seconds) / cmp.Or(lo.SumBy(kernels, seconds), 1)
}

// termsOf returns an estimate's terms, by class if its breakdown tells the classes apart.
func termsOf(e *model.Estimate) (terms []model.Term) {
	if e.Breakdown.Experts+e.Breakdown.Elementwise > 0 {
		for class, seconds := range e.Breakdown.ByClass() {
			terms = append(terms, model.Term{Name: model.Class(class).String(), Seconds: seconds})
		}
		return append(terms, model.Term{Name: "overhead", Seconds: e.Breakdown.Overhead})
	}
	for name, seconds := range e.Terms() {
		terms = append(terms, model.Term{Name: name, Seconds: seconds})
	}
	return terms
}

// A Match is some of a model's terms, and the classes of a step's kernels that they stand for together.
type Match struct {
	Terms             []model.Term
	Classes           []model.Class // in order
	Projected, Actual float64

	// Excused is what other contexts could add to Projected, on its way to Actual, where one figure stands for them all.
	Excused float64
}

// GuessFactor is how far a step's contexts may be from one figure for all. A prompt's chunk may have had any.
const GuessFactor = 2

// Name returns "experts" or "gemm+head".
func (m Match) Name() string {
	return strings.Join(lo.Map(m.Classes, func(c model.Class, _ int) string { return c.String() }), "+")
}

// group joins the terms that share a class, and returns the host's seconds apart.
func (m TermMap) group(e *model.Estimate) (matches []Match, host float64) {
	for _, term := range termsOf(e) {
		classes, err := m.Classes(term.Name)
		if err != nil {
			continue
		} else if len(classes) == 0 {
			host += term.Seconds
			continue
		}
		sharing, rest := lo.FilterReject(matches, func(other Match, _ int) bool { return lo.Some(other.Classes, classes) })
		var joined Match
		for _, part := range append(sharing, Match{Terms: []model.Term{term}, Classes: classes, Projected: term.Seconds}) {
			joined = Match{Terms: append(joined.Terms, part.Terms...), Classes: lo.Union(joined.Classes, part.Classes), Projected: joined.Projected + part.Projected}
		}
		slices.Sort(joined.Classes)
		matches = append(rest, joined)
	}
	slices.SortFunc(matches, func(a, b Match) int { return int(a.Classes[0] - b.Classes[0]) })
	return matches, host
}

// Match fills in a traced step's Matches, and takes the host's time out of its estimate. Attention
// without contexts has none, and counts as it was measured.
func (m TermMap) Match(r *Result) {
	if r.Step.Kernels == nil || r.Err != nil {
		return
	}
	matches, host := m.group(&r.Estimate)
	r.Estimate.Seconds -= host
	for _, match := range matches {
		match.Actual = lo.SumBy(match.Classes, func(c model.Class) float64 { return r.Step.Kernels.Seconds[c] })
		attends := slices.Contains(match.Classes, model.Attention)
		if attends && len(match.Classes) == 1 && r.Step.Kernels.Guessed && min(match.Projected, match.Actual) > 0 {
			match.Excused = max(match.Actual, match.Projected/GuessFactor) - match.Projected
			if r.Step.Batch.Totals().Prefills == 0 {
				match.Excused = min(match.Excused, (GuessFactor-1)*match.Projected)
			}
		}
		if attends && r.Step.Kernels.NoContexts {
			r.Estimate.Seconds += match.Actual - match.Projected
		} else if match.Actual > 0 || match.Projected > 0 {
			r.Matches = append(r.Matches, match)
		}
	}
	if r.Estimate.Seconds <= 0 {
		r.Err = errors.New("all the model's time is the host's, and a trace has only the device's")
	}
}
