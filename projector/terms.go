package projector

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
)

// A TermMap says which classes of kernel a model's terms stand for, where their names do not.
// A term with no class is the host's.
type TermMap map[string][]model.Class

// usualNames are tried in order.
var usualNames = []struct {
	name    *regexp.Regexp
	classes []model.Class
}{
	{regexp.MustCompile(`(?i)^linear$`), []model.Class{model.GEMM, model.Experts, model.Other}}, // as in a Breakdown
	{regexp.MustCompile(`(?i)all.?(reduce|gather|to.?all)|comm|link|collective|nccl|network|(^|_)(ar|tp)($|_)`), []model.Class{model.Communication}},
	{regexp.MustCompile(`(?i)^other$|norm|elementwise|rope|sampl|rout(er|ing)|kv.?write`), []model.Class{model.Other}},
	{regexp.MustCompile(`(?i)moe|expert`), []model.Class{model.Experts}},
	{regexp.MustCompile(`(?i)(^|_|lm)head|logits|vocab`), []model.Class{model.Head}},
	{regexp.MustCompile(`(?i)qkv|proj|gemm|linear|matmul`), []model.Class{model.GEMM}},
	{regexp.MustCompile(`(?i)kv|cache|att(n|ention|end)|mha|mla|sdpa`), []model.Class{model.Attention}},
	{regexp.MustCompile(`(?i)host|overhead|launch|cpu|sched|fixed|const`), nil},
	{regexp.MustCompile(`(?i)mlp|ffn|weight|dense|compute|flop`), []model.Class{model.GEMM}},
}

// Classes returns what a term stands for, and whether the map or the term's name says.
func (m TermMap) Classes(term string) ([]model.Class, bool) {
	classes, given := m[term]
	if given {
		return classes, true
	}
	for _, usual := range usualNames {
		if usual.name.MatchString(term) {
			return usual.classes, true
		}
	}
	return nil, false
}

// ParseTermMap reads each term's classes from text such as "gemm+head", or "host" for none.
func ParseTermMap(texts map[string]string) (TermMap, error) {
	m := TermMap{}
	for term, text := range texts {
		m[term] = nil
		for _, name := range lo.Without(strings.Split(text, "+"), "host") {
			class, err := model.ParseClass(name)
			if err != nil {
				return nil, fmt.Errorf("--term %s: %w", term, err)
			}
			m[term] = append(m[term], class)
		}
	}
	return m, nil
}

// Misfit says why not all of an estimate's terms can be set beside measured ones, or returns nil.
func (m TermMap) Misfit(e *model.Estimate) error {
	for _, name := range TermNames(e) {
		_, known := m.Classes(name)
		if !known {
			return fmt.Errorf("the model's term %q counts only in the total, since its name is no class of kernel; say which it is with --term %[1]s=CLASS", name)
		}
	}
	return nil
}

// Check refuses a term that is not among all those that the model gave, if it gave any.
func (m TermMap) Check(given []string) error {
	unused := lo.Without(slices.Sorted(maps.Keys(m)), given...)
	if len(unused) > 0 && len(given) > 0 {
		return fmt.Errorf("--term: %w", document.Unknown("term", unused[0], given))
	}
	return nil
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
		classes, known := m.Classes(term.Name)
		if len(classes) == 0 {
			if known {
				host += term.Seconds
			}
			continue
		}
		joined := Match{Terms: []model.Term{term}, Classes: classes, Projected: term.Seconds}
		matches = slices.DeleteFunc(matches, func(other Match) bool {
			shares := lo.Some(other.Classes, classes)
			if shares {
				joined = Match{Terms: append(other.Terms, joined.Terms...), Classes: lo.Union(other.Classes, joined.Classes), Projected: other.Projected + joined.Projected}
			}
			return shares
		})
		joined.Classes = slices.Compact(slices.Sorted(slices.Values(joined.Classes)))
		matches = append(matches, joined)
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
		if attends && r.Step.Kernels.Guessed && match.Projected > 0 {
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
