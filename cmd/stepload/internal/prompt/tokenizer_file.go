package prompt

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/dlclark/regexp2/v2"
	"github.com/samber/lo"
	"github.com/tidwall/gjson"
	"golang.org/x/text/unicode/norm"
)

// spec is a tokenizer.json, in version 1 or 2. Truncation and padding are left out on
// purpose, since servers turn them off, and so is the decoder.
type spec struct {
	Version         string          `json:"version"`
	AddedTokens     []addedToken    `json:"added_tokens"`
	Normalizer      json.RawMessage `json:"normalizer"`
	PieceNormalizer json.RawMessage `json:"piece_normalizer"`
	PreTokenizer    json.RawMessage `json:"pre_tokenizer"`
	PostProcessor   json.RawMessage `json:"post_processor"`
	Model           modelSpec       `json:"model"`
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

// components lists those of a normalizer, a pre-tokenizer or a post-processor, with sequences opened.
func components(c gjson.Result) []gjson.Result {
	if c.Get("type").Str != "Sequence" {
		return c.Array() // none of null, and else itself
	}
	members := slices.Concat(c.Get("normalizers").Array(), c.Get("pretokenizers").Array(), c.Get("processors").Array())
	return lo.FlatMap(members, func(member gjson.Result, _ int) []gjson.Result { return components(member) })
}

// parse builds the tokenizer that a tokenizer.json describes.
func parse(data []byte) (*Tokenizer, error) {
	var s spec
	err := json.Unmarshal(data, &s)
	switch mistyped, _ := errors.AsType[*json.UnmarshalTypeError](err); {
	case mistyped != nil && mistyped.Field == "model.vocab" && mistyped.Value == "array":
		return nil, unsupported(`the model "Unigram"`) // old files do not name it
	case err != nil || !utf8.Valid(data):
		return nil, fmt.Errorf("not a tokenizer.json: %w", cmp.Or(err, errors.New("it is not UTF-8")))
	}
	return s.build()
}

func (s *spec) check() error {
	switch m := &s.Model; {
	case len(m.Vocab) == 0:
		return errors.New("not a tokenizer.json: it has no model with a vocabulary")
	case lo.Min(lo.Values(m.Vocab)) < 0 || lo.SomeBy(s.AddedTokens, func(t addedToken) bool { return t.ID < 0 }):
		return errors.New("a token has a negative id")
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
	b := builder{err: s.check()}
	normalize := b.stages("normalizer", s.Normalizer)
	later := append(b.stages("piece normalizer", s.PieceNormalizer), b.stages("pre-tokenizer", s.PreTokenizer)...)
	if s.Model.ByteLevel {
		later = append(later, rewrite(spellBytes))
	}
	t := &Tokenizer{added: s.AddedTokens}
	for _, c := range components(gjson.ParseBytes(s.PostProcessor)) {
		before, after := b.frame(c)
		t.before, t.after = append(before, t.before...), append(t.after, after...)
	}
	if b.err != nil {
		return nil, b.err
	}
	normalized, raw := lo.FilterReject(s.AddedTokens, func(token addedToken, _ int) bool { return token.Normalized })
	for i, token := range normalized {
		pieces, err := runStages(normalize, token.Content)
		normalized[i].Content = lo.FirstOrEmpty(pieces).text
		b.fail(err)
	}
	t.stages = slices.Concat([]stage{cutOut(raw)}, normalize, []stage{cutOut(normalized)}, later)
	model, err := newBPE(&s.Model)
	t.model = model
	return t, cmp.Or(b.err, err)
}

// A builder keeps the first fault of a file's components. What it returns after one must not be run.
type builder struct{ err error }

func (b *builder) fail(err error) { b.err = cmp.Or(b.err, err) }

// frame returns the special tokens that a post-processor puts around one text.
func (b *builder) frame(c gjson.Result) (before, after []int32) {
	ids := func(list gjson.Result) []int32 {
		return lo.Map(list.Array(), func(id gjson.Result, _ int) int32 { return int32(id.Int()) })
	}
	switch c.Get("type").Str {
	case "ByteLevel":
	case "RobertaProcessing", "BertProcessing":
		return ids(c.Get("cls.1")), ids(c.Get("sep.1"))
	case "TemplateProcessing":
		side := &before
		for _, item := range c.Get("single").Array() { // special tokens, by name or by id, or else the place of the text
			if item.Get("SpecialToken").Exists() {
				item = c.Get("special_tokens").Map()[item.Get("SpecialToken.id").Str]
			} else if !item.Get("ids").IsArray() {
				side = &after
			}
			*side = append(*side, ids(item.Get("ids"))...)
		}
	default:
		b.fail(unsupported("the post-processor %q", c.Get("type").Str))
	}
	return before, after
}

// stages builds those of a normalizer or a pre-tokenizer, which role names.
func (b *builder) stages(role string, raw json.RawMessage) []stage {
	return lo.FlatMap(components(gjson.ParseBytes(raw)), func(c gjson.Result, _ int) []stage { return b.stagesOf(role, c) })
}

// gpt2Pattern is the split that a ByteLevel stage makes without being told one.
const gpt2Pattern = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`

func (b *builder) stagesOf(role string, c gjson.Result) (stages []stage) {
	isOn := func(key string) bool { return role == "pre-tokenizer" && c.Get(key).Type != gjson.False }
	prefixSpace := rewrite(func(text string) string { return " " + strings.TrimPrefix(text, " ") })
	switch kind := c.Get("type").Str; kind {
	case "NFC", "NFD", "NFKC", "NFKD":
		return []stage{rewrite(map[string]norm.Form{"NFC": norm.NFC, "NFD": norm.NFD, "NFKC": norm.NFKC, "NFKD": norm.NFKD}[kind].String)}
	case "Prepend":
		prefix := c.Get("prepend").Str
		return []stage{rewrite(func(text string) string { return prefix + text })}
	case "PrefixSpace":
		return []stage{prefixSpace}
	case "Replace":
		literal, content := c.Get("pattern.String").Str, c.Get("content").Str
		if literal != "" { // as in Llama 2 and Gemma, for every space
			return []stage{rewrite(strings.NewReplacer(literal, content).Replace)}
		}
		return []stage{b.pattern(c).replace(content)}
	case "ByteLevel":
		if isOn("add_prefix_space") {
			stages = append(stages, prefixSpace)
		}
		if isOn("use_regex") {
			stages = append(stages, b.split(b.compile(gpt2Pattern), "Isolated", false))
		}
		return append(stages, rewrite(spellBytes))
	case "Metaspace":
		stages = []stage{b.metaspace(c)}
		if isOn("split") {
			stages = append(stages, b.split(b.compile(regexp2.Escape(c.Get("replacement").Str)), "MergedWithNext", false))
		}
		return stages
	case "Split":
		return []stage{b.split(b.pattern(c), c.Get("behavior").Str, c.Get("invert").Bool())}
	case "Digits":
		if c.Get("individual_digits").Bool() {
			return []stage{b.split(b.compile(`\p{N}`), "Isolated", false)}
		}
		return []stage{b.split(b.compile(`\p{N}+`), "Isolated", false)}
	case "Punctuation":
		return []stage{b.split(b.compile("[\\p{P}$+<=>^`|~]"), c.Get("behavior").Str, false)}
	}
	b.fail(unsupported("the %s %q", role, c.Get("type").Str))
	return nil
}

func rewrite(change func(string) string) stage {
	return func(out []piece, p piece) ([]piece, error) {
		p.text = change(p.text)
		return append(out, p), nil
	}
}

// metaspace turns spaces into a visible mark, and may put one in front.
func (b *builder) metaspace(c gjson.Result) stage {
	mark, scheme := c.Get("replacement").Str, cmp.Or(c.Get("prepend_scheme").Str, c.Get("prepend").Str, "always")
	if c.Get("add_prefix_space").Type == gjson.False {
		scheme = "never"
	}
	if mark == "" || !slices.Contains([]string{"always", "first", "never"}, scheme) || cmp.Or(c.Get("whitespace_match").Str, "only_space") != "only_space" {
		b.fail(unsupported("this form of Metaspace"))
	}
	return func(out []piece, p piece) ([]piece, error) {
		p.text = strings.ReplaceAll(p.text, " ", mark)
		if (scheme == "always" || scheme == "first" && p.first) && !strings.HasPrefix(p.text, mark) {
			p.text = mark + p.text
		}
		return append(out, p), nil
	}
}

// behaviors tell whether two neighbours of a split stay together, given which of them are matches.
var behaviors = map[string]func(left, right bool) bool{
	"Isolated":           func(_, _ bool) bool { return false },
	"Removed":            func(_, _ bool) bool { return false },
	"MergedWithPrevious": func(left, right bool) bool { return !left && right },
	"MergedWithNext":     func(left, right bool) bool { return left && !right },
	"Contiguous":         func(left, right bool) bool { return left == right },
}

// split cuts a piece into matches and the gaps between them. With invert, the gaps count as the matches.
func (b *builder) split(by pattern, behavior string, invert bool) stage {
	joins := behaviors[cmp.Or(behavior, "Isolated")]
	if joins == nil {
		b.fail(unsupported("the split behavior %q", behavior))
	}
	return func(out []piece, p piece) ([]piece, error) {
		start, end, wasMatch := 0, 0, false // of the piece being gathered
		emit := func() {
			if behavior != "Removed" || !wasMatch {
				out = p.part(out, start, end)
			}
			start = end
		}
		extend := func(to int, match bool) {
			if to > end {
				if !joins(wasMatch, match) {
					emit()
				}
				end, wasMatch = to, match
			}
		}
		err := by.find(p.text, func(from, to int) {
			extend(from, invert)
			if from == to {
				emit()
			}
			extend(to, !invert)
		})
		extend(len(p.text), invert)
		emit()
		return out, err
	}
}

type pattern struct{ *regexp2.Regexp }

// foreignSyntax finds what regexp2 would accept with another meaning than the file's own
// engine: intersected, nested and POSIX classes, a counted repeat under "+", and \h.
var foreignSyntax = regexp.MustCompile(`&&|\[\^?\[|\[:\^?[a-z]+:\]|\{\d+(,\d*)?\}\+|\\[hH]`)

// pattern returns a component's literal or regular expression.
func (b *builder) pattern(c gjson.Result) pattern {
	literal, regex := c.Get("pattern.String").Str, c.Get("pattern.Regex")
	expression := cmp.Or(regex.Str, regex.Get("pattern").Str) // in version 1 of the file, and in version 2
	switch foreign := foreignSyntax.FindString(expression); {
	case literal != "":
		expression = regexp2.Escape(literal)
	case expression == "":
		b.fail(errors.New("a pattern is empty"))
	case foreign != "":
		b.fail(unsupported("%q in the pattern %s", foreign, expression))
	case regex.Str != "":
		return b.compile(expression, regexp2.Multiline) // as in Oniguruma
	}
	return b.compile(expression)
}

func (b *builder) compile(expression string, options ...regexp2.CompileOption) pattern {
	// A run of spaces needs a stack as long as itself.
	regex, err := regexp2.Compile(expression, append(options, regexp2.OptionMaxBacktrackingStackSize(-1))...)
	if err != nil {
		b.fail(unsupported("the pattern %s", expression))
		return pattern{}
	}
	regex.MatchTimeout = 10 * time.Second // for one match, since a file's pattern may backtrack without end
	return pattern{regex}
}

// find yields the byte range of each match in a text, from left to right.
func (p pattern) find(text string, yield func(start, end int)) error {
	runes, atRune, atByte := []rune(text), 0, 0
	offset := func(index int) int { // regexp2 counts runes
		for ; atRune < index; atRune++ {
			atByte += utf8.RuneLen(runes[atRune])
		}
		return atByte
	}
	err := p.FindRunesMatches(runes, 0, func(match regexp2.MatchView) bool {
		index, length, _ := match.GroupRange(0)
		yield(offset(index), offset(index+length))
		return true
	})
	if err != nil { // its message quotes the whole text
		return fmt.Errorf("the tokenizer's pattern %s took more than %v on one text", p, p.MatchTimeout)
	}
	return nil
}

// replace puts content in the place of every match.
func (p pattern) replace(content string) stage {
	return func(out []piece, whole piece) ([]piece, error) {
		var text []byte
		done := 0
		err := p.find(whole.text, func(start, end int) { text, done = append(append(text, whole.text[done:start]...), content...), end })
		whole.text = string(text) + whole.text[done:]
		return append(out, whole), err
	}
}

// A byte-level vocabulary spells each byte as one visible character. The visible
// characters of Latin-1 stand for themselves, and the other bytes follow from U+0100 on.
var letterOfByte = func() (letters [256]rune) {
	spare := rune(0x100)
	for b := range rune(256) {
		letters[b] = b
		if b <= ' ' || b >= 0x7f && b <= 0xa0 || b == 0xad {
			letters[b] = spare
			spare++
		}
	}
	return letters
}()

func spellBytes(text string) string {
	var out strings.Builder
	out.Grow(len(text) + 1)
	for i := range len(text) {
		out.WriteRune(letterOfByte[text[i]])
	}
	return out.String()
}
