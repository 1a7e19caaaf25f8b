package model

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"stepcheck/model/document"
	"stepcheck/model/human"
	"stepcheck/model/internal/arch"
)

// maxDrafted bounds the tokens that a step drafts for a request, far above any real setting.
const maxDrafted = 256

// Speculation says how a deployment drafts tokens. The zero value drafts none.
type Speculation struct {
	Tokens     int     // drafted for each request in a step, so that a decode has one more
	Acceptance float64 // accepted over drafted tokens, as vLLM reports it; 0 if unknown

	// Method is "mtp", "eagle", "eagle3", "draft_model", or "ngram" for a drafter that runs on the host.
	Method string
	draft  Architecture // of a draft model, or of an EAGLE head whose config is known
	named  bool         // the drafter has a checkpoint of its own
}

func newSpeculation(model Architecture, spec Spec) Speculation {
	if spec.SpeculativeTokens.Value == 0 {
		return Speculation{}
	}
	s := Speculation{Tokens: spec.SpeculativeTokens.Value, Acceptance: spec.Acceptance, Method: draftMethod(model, spec)}
	s.named = spec.DraftModel != "" && spec.DraftModel != spec.Model
	switch {
	case s.Method == "mtp" || s.Method == "ngram":
	case model.draft != nil:
		s.draft = *model.draft
	case s.Method == "draft_model":
		s.draft, _ = LookupModel(spec.DraftModel) // a log may name one that is not here, which is a warning
		s.draft.Name = cmp.Or(s.draft.Name, spec.DraftModel)
	}
	return s
}

// draftMethod goes by the draft's name where the method is not stated, as vLLM does.
func draftMethod(model Architecture, spec Spec) string {
	method, name := strings.ToLower(spec.SpeculativeMethod), strings.ToLower(spec.DraftModel)
	switch {
	case strings.HasSuffix(method, "mtp"):
		return "mtp"
	case strings.HasPrefix(method, "ngram") || method == "suffix":
		return "ngram"
	case method != "":
		return method
	case strings.Contains(name, "eagle3") || name == "" && !model.shape.HasMTP:
		return "eagle3"
	case strings.Contains(name, "eagle"):
		return "eagle"
	case name == "" || spec.DraftModel == spec.Model:
		return "mtp"
	}
	return "draft_model"
}

func (d Deployment) validateSpeculation() error {
	s, modelled := d.Speculation, []string{"mtp", "eagle", "eagle3", "draft_model", "ngram"}
	switch {
	case s.Tokens < 0 || s.Tokens > maxDrafted:
		return fmt.Errorf("%d speculative tokens; there must be from 0 to %d", s.Tokens, maxDrafted)
	case !(s.Acceptance >= 0 && s.Acceptance <= 1):
		return fmt.Errorf("the acceptance is %g; it must be from 0 to 1", s.Acceptance)
	case s.Method == "draft_model" && s.draft.Name == "":
		return fmt.Errorf("name the draft model, as in --speculative %d,draft=qwen3-0.6b", s.Tokens)
	case s.Tokens == 0 || slices.Contains(modelled, s.Method):
		return nil
	case slices.Contains([]string{"medusa", "mlp_speculator", "dflash", "dspark", "custom_class", "extract_hidden_states"}, s.Method):
		return fmt.Errorf("the speculative method %s cannot be modelled; --speculative %d,method=ngram leaves the drafter's time out", s.Method, s.Tokens)
	}
	return document.Unknown("speculative method", s.Method, modelled)
}

// drafter returns what drafts on the device, or nil.
func (d Deployment) drafter() *arch.Model {
	const eagle3Vocab = 32000 // of most published heads
	s, m := d.Speculation, d.Model.shape
	if s.Tokens == 0 {
		return nil
	}
	switch s.Method {
	case "mtp":
		head := m.MTP()
		head.Quantization, _ = d.quantization() // the deployment is valid
		return head
	case "eagle":
		return m.EAGLE(s.draft.shape, 1, m.Vocab)
	case "eagle3":
		return m.EAGLE(s.draft.shape, 3, eagle3Vocab)
	case "draft_model":
		return s.draft.shape
	}
	return nil
}

// String names the drafter, as in "3 speculative tokens by mtp".
func (s Speculation) String() string {
	if s.Tokens == 0 {
		return "no speculation"
	}
	return human.Plural(s.Tokens, "speculative token") + " by " + cmp.Or(s.draft.Name, s.Method)
}
