package projector_test

import (
	"testing"

	"stepcheck/projector"
)

func TestATermsNameTellsItsClasses(t *testing.T) {
	for term, want := range map[string]string{
		"multi_head_attention": "attention", "lm_head": "head", "kv_cache_write": "other", "attn_out_proj": "gemm",
		"reduce_scatter": "communication", "linear": "gemm+experts+other", "overhead": "", "mine": "experts+head",
	} {
		classes, err := projector.TermMap{"mine": "experts+head"}.Classes(term)
		if got := (projector.Match{Classes: classes}).Name(); err != nil || got != want {
			t.Errorf("%s is %q, error %v; want %q", term, got, err, want)
		}
	}
}
