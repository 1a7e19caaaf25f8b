package projector

import (
	"regexp"

	"stepcheck/model"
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
	{regexp.MustCompile(`(?i)moe|expert`), []model.Class{model.Experts}},
	{regexp.MustCompile(`(?i)(^|_|lm)head|logits|vocab`), []model.Class{model.Head}},
	{regexp.MustCompile(`(?i)qkv|proj|gemm|linear|matmul`), []model.Class{model.GEMM}},
	{regexp.MustCompile(`(?i)kv|cache|att(n|ention|end)|mha|mla|sdpa`), []model.Class{model.Attention}},
	{regexp.MustCompile(`(?i)host|overhead|launch|cpu|sched|fixed|const`), nil},
	{regexp.MustCompile(`(?i)mlp|ffn|weight|dense|compute|flop`), []model.Class{model.GEMM}},
	{regexp.MustCompile(`(?i)^other$|norm|elementwise|rope|sampl`), []model.Class{model.Other}},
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
