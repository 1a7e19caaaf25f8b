package deploy

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"stepcheck/model"
	"stepcheck/model/document"
)

// Speculation is the value of --speculative: K[,acceptance=P][,method=M][,draft=MODEL].
// It is the one row that fills several fields of a model.Spec.
type Speculation struct {
	Tokens        model.Optional[int] // 0 turns speculation off
	Acceptance    float64
	Method, Draft string
}

// SpeculationKeys lists what may follow the number of tokens.
func SpeculationKeys() []string { return []string{"acceptance", "method", "draft"} }

// UnmarshalText reads the flag. Without a number it keeps that of the log or the source.
func (s *Speculation) UnmarshalText(text []byte) error {
	*s = Speculation{}
	for i, part := range strings.Split(string(text), ",") {
		key, value, hasKey := strings.Cut(part, "=")
		if !hasKey && i == 0 {
			key, value = "", key
		}
		err := s.set(strings.TrimSpace(key), strings.TrimSpace(value))
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *Speculation) set(key, value string) (err error) {
	switch _, notNumber := strconv.Atoi(key); {
	case value == "" || notNumber == nil:
		return errors.New("write K[,acceptance=P][,method=M][,draft=MODEL], as in 3,acceptance=0.7")
	case key == "":
		s.Tokens.Value, err = strconv.Atoi(value)
		s.Tokens.Known = true
		if err != nil || s.Tokens.Value < 0 {
			return fmt.Errorf("%q is not a number of tokens to draft; write it as in 3,acceptance=0.7", value)
		}
	case key == "acceptance":
		s.Acceptance, err = strconv.ParseFloat(value, 64)
		if err != nil || !(s.Acceptance > 0 && s.Acceptance <= 1) {
			return fmt.Errorf("acceptance=%s: expected the share of drafted tokens that are accepted, above 0 and at most 1", value)
		}
	case key == "method":
		s.Method = value
	case key == "draft":
		s.Draft = value
	default:
		return document.Unknown("key", key, SpeculationKeys())
	}
	return nil
}

// String is the inverse of UnmarshalText.
func (s Speculation) String() string {
	var parts []string
	add := func(stated bool, format string, value any) {
		if stated {
			parts = append(parts, fmt.Sprintf(format, value))
		}
	}
	add(s.Tokens.Known, "%d", s.Tokens.Value)
	add(s.Acceptance > 0, "acceptance=%g", s.Acceptance)
	add(s.Method != "", "method=%s", s.Method)
	add(s.Draft != "", "draft=%s", s.Draft)
	return strings.Join(parts, ",")
}

// MarshalText writes the setting as a suite has it.
func (s Speculation) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// over returns s, with what it leaves out taken from base. A method and its draft go together.
func (s Speculation) over(base Speculation) Speculation {
	if s.Tokens == model.Some(0) {
		return s
	}
	if s.Method != "" && s.Method != base.Method {
		base.Draft = ""
	}
	return Overlay(s, base)
}

func speculationOf(spec model.Spec) Speculation {
	tokens := model.Optional[int]{Value: spec.SpeculativeTokens, Known: spec.SpeculativeTokens > 0}
	return Speculation{tokens, spec.Acceptance, spec.SpeculativeMethod, spec.DraftModel}
}

func (s Speculation) apply(spec *model.Spec) {
	s = s.over(speculationOf(*spec))
	spec.SpeculativeTokens, spec.Acceptance, spec.SpeculativeMethod, spec.DraftModel = s.Tokens.Value, s.Acceptance, s.Method, s.Draft
}

// agrees reports whether s adds to what a log says, and changes none of it.
func (s Speculation) agrees(log model.Spec) bool {
	return s.Tokens.Or(log.SpeculativeTokens) == log.SpeculativeTokens && strings.HasSuffix(cmp.Or(log.SpeculativeMethod, s.Method), s.Method)
}

// withDraft adds the draft's own config to a model. A draft that is not on this machine is left to
// model.NewDeployment, which knows the usual shape of an EAGLE head.
func withDraft(architecture model.Architecture, spec model.Spec) (model.Architecture, error) {
	name := spec.DraftModel
	method := spec.SpeculativeMethod
	unused := strings.HasPrefix(method, "ngram") || method == "suffix" || strings.HasSuffix(method, "mtp")
	if spec.SpeculativeTokens == 0 || name == "" || name == spec.Model || unused || configPath(name) == "" && cachedConfig(repositoryID(name)) == "" {
		return architecture, nil
	}
	draft, err := findModel(model.Spec{Model: name})
	if err != nil {
		return architecture, fmt.Errorf("the draft: %w", err)
	}
	return architecture.WithDraft(draft), nil
}
