package prompt

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// spec is a tokenizer.json, in version 1 or 2. Truncation and padding are left out on
// purpose, since servers turn them off, and so is the decoder.
type spec struct {
	Version         string       `json:"version"`
	AddedTokens     []addedToken `json:"added_tokens"`
	Normalizer      *component   `json:"normalizer"`
	PieceNormalizer *component   `json:"piece_normalizer"`
	PreTokenizer    *component   `json:"pre_tokenizer"`
	PostProcessor   *component   `json:"post_processor"`
	Model           modelSpec    `json:"model"`
}

type modelSpec struct {
	Type         string           `json:"type"`
	Vocab        map[string]int32 `json:"vocab"`
	Merges       []mergeRule      `json:"merges"`
	UnkToken     string           `json:"unk_token"`
	FuseUnk      bool             `json:"fuse_unk"`
	ByteFallback bool             `json:"byte_fallback"`
	ByteLevel    bool             `json:"byte_level"`
	IgnoreMerges bool             `json:"ignore_merges"`
	Dropout      float64          `json:"dropout"`
	Prefix       string           `json:"continuing_subword_prefix"`
	Suffix       string           `json:"end_of_word_suffix"`
}

// A mergeRule is two tokens, which a file writes as a pair or with a space between them.
type mergeRule [2]string

func (m *mergeRule) UnmarshalJSON(data []byte) error {
	if data[0] == '[' {
		return json.Unmarshal(data, (*[2]string)(m))
	}
	var line string
	err := json.Unmarshal(data, &line)
	m[0], m[1], _ = strings.Cut(line, " ")
	return err
}

// A component is any normalizer, pre-tokenizer or post-processor. Its type says
// which fields count.
type component struct {
	Type          string       `json:"type"`
	Normalizers   []*component `json:"normalizers"`
	PreTokenizers []*component `json:"pretokenizers"`
	Processors    []*component `json:"processors"`

	Pattern          pattern `json:"pattern"`
	Content          string  `json:"content"`
	Prepend          string  `json:"prepend"`
	Behavior         string  `json:"behavior"`
	Invert           bool    `json:"invert"`
	IndividualDigits bool    `json:"individual_digits"`
	AddPrefixSpace   *bool   `json:"add_prefix_space"`
	UseRegex         *bool   `json:"use_regex"`
	Split            *bool   `json:"split"`
	Replacement      string  `json:"replacement"`
	PrependScheme    string  `json:"prepend_scheme"`
	WhitespaceMatch  string  `json:"whitespace_match"`

	Single        []templateItem `json:"single"`
	SpecialTokens map[string]struct {
		IDs []int32 `json:"ids"`
	} `json:"special_tokens"`
	CLS [2]any `json:"cls"` // text and id
	SEP [2]any `json:"sep"`
}

// A templateItem is special tokens, by id or by name, or else the place of the text.
type templateItem struct {
	IDs          []int32 `json:"ids"`
	SpecialToken *struct {
		ID string `json:"id"`
	} `json:"SpecialToken"`
}

// isOn reads a switch that is on unless the file says otherwise.
func isOn(flag *bool) bool { return flag == nil || *flag }

// flatten lists the components that c stands for, with sequences opened.
func (c *component) flatten() []*component {
	if c == nil {
		return nil
	}
	if c.Type != "Sequence" {
		return []*component{c}
	}
	var all []*component
	for _, member := range slices.Concat(c.Normalizers, c.PreTokenizers, c.Processors) {
		all = append(all, member.flatten()...)
	}
	return all
}

// parse builds the tokenizer that a tokenizer.json describes.
func parse(data []byte) (*Tokenizer, error) {
	var s spec
	err := json.Unmarshal(data, &s)
	var mistyped *json.UnmarshalTypeError
	switch {
	case errors.As(err, &mistyped) && mistyped.Field == "model.vocab" && mistyped.Value == "array":
		return nil, unsupported(`the model "Unigram"`) // old files do not name it
	case err != nil:
		return nil, fmt.Errorf("not a tokenizer.json: %w", err)
	case len(s.Model.Vocab) == 0:
		return nil, errors.New("not a tokenizer.json: it has no model with a vocabulary")
	}
	return s.build()
}

func (s *spec) check() error {
	switch m := &s.Model; {
	case !slices.Contains([]string{"", "1.0", "2.0"}, s.Version):
		return unsupported("version %s of the file", s.Version)
	case m.Type != "" && m.Type != "BPE":
		return unsupported("the model %q", m.Type)
	case m.Merges == nil:
		return unsupported("a model without merges (WordPiece or WordLevel)")
	case m.Dropout != 0:
		return unsupported("BPE with dropout")
	case m.Prefix != "" || m.Suffix != "":
		return unsupported("BPE with a subword prefix or an end-of-word suffix")
	}
	return nil
}

func (s *spec) build() (*Tokenizer, error) {
	err := s.check()
	if err != nil {
		return nil, err
	}
	t := &Tokenizer{tokens: make(map[int32]string, len(s.Model.Vocab)), isAdded: map[int32]bool{}}
	for token, id := range s.Model.Vocab {
		t.tokens[id] = token
	}
	for _, token := range s.AddedTokens {
		t.tokens[token.ID], t.isAdded[token.ID] = token.Content, true
	}
	_, ok := t.tokens[none]
	if ok {
		return nil, errors.New("a token has a negative id")
	}
	t.stages, err = s.stages()
	if err != nil {
		return nil, err
	}
	for _, c := range s.PostProcessor.flatten() {
		before, after, err := c.frame()
		if err != nil {
			return nil, err
		}
		t.before, t.after = append(before, t.before...), append(t.after, after...)
	}
	t.model, err = newBPE(&s.Model)
	return t, err
}

// stages lists everything that happens to a text before its pieces are merged.
func (s *spec) stages() ([]stage, error) {
	normalize, err := newStages("normalizer", s.Normalizer)
	if err != nil {
		return nil, err
	}
	mark, err := newStages("piece normalizer", s.PieceNormalizer)
	if err != nil {
		return nil, err
	}
	split, err := newStages("pre-tokenizer", s.PreTokenizer)
	if err != nil {
		return nil, err
	}
	if s.Model.ByteLevel {
		split = append(split, rewrite(spellBytes))
	}
	raw, normalized := newAddedTokens(), newAddedTokens()
	for _, token := range s.AddedTokens {
		if !token.Normalized {
			raw.add(token.Content, &token)
			continue
		}
		pieces, err := runStages(normalize, token.Content)
		if err != nil {
			return nil, err
		}
		for _, p := range pieces {
			normalized.add(p.text, &token)
		}
	}
	return slices.Concat([]stage{raw.cut}, normalize, []stage{normalized.cut}, mark, split), nil
}

// frame returns the special tokens that a post-processor puts around one text.
func (c *component) frame() (before, after []int32, err error) {
	switch c.Type {
	case "ByteLevel":
		return nil, nil, nil
	case "RobertaProcessing", "BertProcessing":
		cls, _ := c.CLS[1].(float64)
		sep, _ := c.SEP[1].(float64)
		return []int32{int32(cls)}, []int32{int32(sep)}, nil
	case "TemplateProcessing":
		side := &before
		for _, item := range c.Single {
			switch {
			case item.SpecialToken != nil:
				*side = append(*side, c.SpecialTokens[item.SpecialToken.ID].IDs...)
			case item.IDs != nil:
				*side = append(*side, item.IDs...)
			default:
				side = &after
			}
		}
		return before, after, nil
	}
	return nil, nil, unsupported("the post-processor %q", c.Type)
}
