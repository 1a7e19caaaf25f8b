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
	"unicode"
	"unicode/utf8"

	"github.com/dlclark/regexp2/v2"
	"golang.org/x/text/unicode/norm"
)

// gpt2Pattern is the split that a ByteLevel stage makes without being told one.
const gpt2Pattern = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`

// newStages builds the stages of a normalizer or a pre-tokenizer; role names it in errors.
func newStages(role string, c *component) ([]stage, error) {
	var stages []stage
	for _, c := range c.flatten() {
		more, err := c.stages(role)
		if err != nil {
			return nil, err
		}
		stages = append(stages, more...)
	}
	return stages, nil
}

func (c *component) stages(role string) ([]stage, error) {
	forms := map[string]norm.Form{"NFC": norm.NFC, "NFD": norm.NFD, "NFKC": norm.NFKC, "NFKD": norm.NFKD}
	form, ok := forms[c.Type]
	if ok {
		return []stage{rewrite(form.String)}, nil
	}
	switch c.Type {
	case "Prepend":
		return []stage{rewrite(func(text string) string { return c.Prepend + text })}, nil
	case "PrefixSpace":
		return []stage{rewrite(prefixSpace)}, nil
	case "Replace":
		return c.replaceStage()
	case "ByteLevel":
		return c.byteLevelStages(role)
	case "Metaspace":
		return c.metaspaceStages(role)
	case "Split":
		find, err := c.Pattern.finder()
		if err != nil {
			return nil, err
		}
		return split(find, c.Behavior, c.Invert)
	case "Digits":
		if c.IndividualDigits {
			return split(findRunes(unicode.IsNumber), "Isolated", false)
		}
		return split(findRunes(unicode.IsNumber), "Contiguous", false)
	case "Punctuation":
		return split(findRunes(isPunctuation), c.Behavior, false)
	}
	return nil, unsupported("the %s %q", role, c.Type)
}

func rewrite(change func(string) string) stage {
	return func(out []piece, p piece) ([]piece, error) {
		p.text = change(p.text)
		return append(out, p), nil
	}
}

func prefixSpace(text string) string { return " " + strings.TrimPrefix(text, " ") }

func isPunctuation(r rune) bool {
	return unicode.IsPunct(r) || r < unicode.MaxASCII && unicode.IsSymbol(r)
}

func (c *component) replaceStage() ([]stage, error) {
	find, err := c.Pattern.finder()
	return []stage{func(out []piece, p piece) ([]piece, error) {
		var err error
		p.text, err = find.replace(p.text, c.Content)
		return append(out, p), err
	}}, err
}

func (c *component) byteLevelStages(role string) ([]stage, error) {
	var stages []stage
	if role == "pre-tokenizer" && isOn(c.AddPrefixSpace) {
		stages = append(stages, rewrite(prefixSpace))
	}
	if role == "pre-tokenizer" && isOn(c.UseRegex) {
		find, err := findRegex(gpt2Pattern, regexp2.None)
		if err != nil {
			return nil, err
		}
		stages = append(stages, splitter{find: find}.run)
	}
	return append(stages, rewrite(spellBytes)), nil
}

// metaspaceStages turn spaces into a visible mark, and may put one in front and split before each.
func (c *component) metaspaceStages(role string) ([]stage, error) {
	mark, scheme := c.Replacement, c.prependScheme()
	if mark == "" || !slices.Contains([]string{"always", "first", "never"}, scheme) || cmp.Or(c.WhitespaceMatch, "only_space") != "only_space" {
		return nil, unsupported("this form of the %s Metaspace", role)
	}
	stages := []stage{func(out []piece, p piece) ([]piece, error) {
		p.text = strings.ReplaceAll(p.text, " ", mark)
		if (scheme == "always" || scheme == "first" && p.first) && !strings.HasPrefix(p.text, mark) {
			p.text = mark + p.text
		}
		return append(out, p), nil
	}}
	if role == "pre-tokenizer" && isOn(c.Split) {
		stages = append(stages, splitter{find: findLiteral(mark), joins: withNext}.run)
	}
	return stages, nil
}

func (c *component) prependScheme() string {
	if !isOn(c.AddPrefixSpace) {
		return "never"
	}
	return cmp.Or(c.PrependScheme, c.Prepend, "always")
}

// A splitter cuts a piece into matches and the gaps between them.
type splitter struct {
	find   finder
	invert bool // the gaps count as the matches
	remove bool // matches are dropped
	// joins tells whether two neighbours stay together, given which of them are matches.
	joins func(left, right bool) bool
}

func withNext(left, right bool) bool { return left && !right }

func split(find finder, behavior string, invert bool) ([]stage, error) {
	s := splitter{find: find, invert: invert}
	switch behavior {
	case "Isolated", "":
	case "Removed":
		s.remove = true
	case "MergedWithPrevious":
		s.joins = func(left, right bool) bool { return !left && right }
	case "MergedWithNext":
		s.joins = withNext
	case "Contiguous":
		s.joins = func(left, right bool) bool { return left == right }
	default:
		return nil, unsupported("the split behavior %q", behavior)
	}
	return []stage{s.run}, nil
}

func (s splitter) run(out []piece, p piece) ([]piece, error) {
	start, end, wasMatch := 0, 0, false // of the piece being gathered
	emit := func() {
		if !s.remove || !wasMatch {
			out = p.part(out, start, end)
		}
		start = end
	}
	extend := func(to int, match bool) {
		if to == end {
			return
		}
		match = match != s.invert
		if s.joins == nil || !s.joins(wasMatch, match) {
			emit()
		}
		end, wasMatch = to, match
	}
	err := s.find(p.text, func(from, to int) {
		extend(from, false)
		if from == to {
			emit()
		}
		extend(to, true)
	})
	extend(len(p.text), false)
	emit()
	return out, err
}

// matchTimeout bounds the search for one match, since a file's pattern may backtrack without end.
const matchTimeout = 10 * time.Second

// A finder yields the byte range of each match in a text, from left to right.
type finder func(text string, yield func(start, end int)) error

// A pattern is a literal or a regular expression.
type pattern struct {
	String *string         `json:"String"`
	Regex  json.RawMessage `json:"Regex"` // text in version 1 of the file, an object in version 2
}

func (p pattern) finder() (finder, error) {
	if p.String != nil && *p.String != "" {
		return findLiteral(*p.String), nil
	}
	var regex struct {
		Pattern string `json:"pattern"`
	}
	if json.Unmarshal(p.Regex, &regex.Pattern) == nil {
		return findRegex(regex.Pattern, regexp2.Multiline) // as in Oniguruma
	}
	if json.Unmarshal(p.Regex, &regex) == nil && regex.Pattern != "" {
		return findRegex(regex.Pattern, regexp2.None)
	}
	return nil, errors.New("a pattern is empty")
}

func findLiteral(literal string) finder {
	return func(text string, yield func(start, end int)) error {
		for at := 0; ; at += len(literal) {
			skip := strings.Index(text[at:], literal)
			if skip < 0 {
				return nil
			}
			at += skip
			yield(at, at+len(literal))
		}
	}
}

// findRunes matches single characters.
func findRunes(matches func(rune) bool) finder {
	return func(text string, yield func(start, end int)) error {
		for at, r := range text {
			if matches(r) {
				yield(at, at+utf8.RuneLen(r))
			}
		}
		return nil
	}
}

// foreignSyntax finds what regexp2 would accept with another meaning than the file's own
// engine: intersected, nested and POSIX classes, a counted repeat under "+", and \h.
var foreignSyntax = regexp.MustCompile(`&&|\[\^?\[|\[:\^?[a-z]+:\]|\{\d+(,\d*)?\}\+|\\[hH]`)

func findRegex(expression string, options regexp2.RegexOptions) (finder, error) {
	foreign := foreignSyntax.FindString(expression)
	if foreign != "" {
		return nil, unsupported("%q in the pattern %s", foreign, expression)
	}
	// A run of spaces needs a stack as long as itself.
	regex, err := regexp2.Compile(expression, options, regexp2.OptionMaxBacktrackingStackSize(-1))
	if err != nil {
		return nil, unsupported("the pattern %s", expression)
	}
	regex.MatchTimeout = matchTimeout
	return func(text string, yield func(start, end int)) error {
		runes := []rune(text)
		atRune, atByte := 0, 0
		offset := func(index int) int { // regexp2 counts runes
			for ; atRune < index; atRune++ {
				atByte += utf8.RuneLen(runes[atRune])
			}
			return atByte
		}
		err := regex.FindRunesMatches(runes, 0, func(match regexp2.MatchView) bool {
			index, length, _ := match.GroupRange(0)
			yield(offset(index), offset(index+length))
			return true
		})
		if err != nil { // its message quotes the whole text
			return fmt.Errorf("the tokenizer's pattern %s took more than %v on one text", expression, matchTimeout)
		}
		return nil
	}, nil
}

// replace puts content in the place of every match.
func (find finder) replace(text, content string) (string, error) {
	var out strings.Builder
	done := 0
	err := find(text, func(start, end int) {
		out.WriteString(text[done:start])
		out.WriteString(content)
		done = end
	})
	out.WriteString(text[done:])
	return out.String(), err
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
