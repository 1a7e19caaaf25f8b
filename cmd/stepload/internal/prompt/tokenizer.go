package prompt

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// ErrUnsupported marks a tokenizer that is sound, but of a kind that this package cannot run.
var ErrUnsupported = errors.New("not supported")

func unsupported(format string, args ...any) error {
	return fmt.Errorf("%s is %w", fmt.Sprintf(format, args...), ErrUnsupported)
}

// A Counter counts tokens, here or on a server. It is safe for concurrent use.
type Counter interface {
	// Count returns the number of tokens in text itself.
	Count(ctx context.Context, text string) (int, error)
	// Added returns how many special tokens, such as BOS, a server adds to each prompt.
	Added() int
}

// A Tokenizer encodes text with one vocabulary. It is safe for concurrent use.
type Tokenizer struct {
	stages  []stage
	model   *bpe
	before  []int32 // the special tokens around a prompt
	after   []int32
	tokens  map[int32]string
	isAdded map[int32]bool
}

// A piece is a stretch of the text on its way to becoming tokens.
type piece struct {
	text  string
	id    int32 // of the added token that it is, or none
	first bool  // it starts the whole text
}

// none stands where there is no token id or position.
const none = -1

// A stage appends what it makes of one piece. It never sees an added token or an empty piece.
type stage func(out []piece, p piece) ([]piece, error)

// Encode returns the ids of text itself. It fails only if a pattern of the file times out.
func (t *Tokenizer) Encode(text string) ([]int32, error) {
	if !utf8.ValidString(text) {
		text = string([]rune(text)) // what a server receives, once the text has been through JSON
	}
	pieces, err := runStages(t.stages, text)
	if err != nil {
		return nil, err
	}
	ids := make([]int32, 0, len(text)/3)
	merger := merger{bpe: t.model}
	for _, p := range pieces {
		if p.id != none {
			ids = append(ids, p.id)
		} else {
			ids = merger.encode(ids, p.text)
		}
	}
	return ids, nil
}

func runStages(stages []stage, text string) ([]piece, error) {
	pieces := []piece{{text: text, id: none, first: true}}
	var next []piece
	for _, run := range stages {
		next = slices.Grow(next[:0], len(pieces))
		for _, p := range pieces {
			var err error
			if p.id != none {
				next = append(next, p)
			} else if p.text != "" {
				next, err = run(next, p)
			}
			if err != nil {
				return nil, err
			}
		}
		pieces, next = next, pieces
	}
	return pieces, nil
}

// EncodePrompt returns the ids of text with the special tokens that a server adds to a prompt.
func (t *Tokenizer) EncodePrompt(text string) ([]int32, error) {
	ids, err := t.Encode(text)
	return slices.Concat(t.before, ids, t.after), err
}

// Count implements [Counter].
func (t *Tokenizer) Count(_ context.Context, text string) (int, error) {
	ids, err := t.Encode(text)
	return len(ids), err
}

// Added implements [Counter].
func (t *Tokenizer) Added() int { return len(t.before) + len(t.after) }

// Words returns the vocabulary's lower-case words of three letters or more, in order of id.
func (t *Tokenizer) Words() []string {
	var words []string
	for _, id := range slices.Sorted(maps.Keys(t.tokens)) {
		word := t.tokens[id]
		if len(word) >= 3 && !t.isAdded[id] && strings.Trim(word, "abcdefghijklmnopqrstuvwxyz") == "" {
			words = append(words, word)
		}
	}
	return words
}

// An addedToken is matched as it stands, before the text around it is split or merged.
type addedToken struct {
	ID         int32  `json:"id"`
	Content    string `json:"content"`
	SingleWord bool   `json:"single_word"` // not inside a word
	LStrip     bool   `json:"lstrip"`      // swallows the white space before it
	RStrip     bool   `json:"rstrip"`      // and after it
	Normalized bool   `json:"normalized"`  // is looked for after normalising
}

// addedTokens finds the longest added token at a position.
type addedTokens struct {
	byText  map[string]*addedToken
	lengths [256][]int // of those that start with each byte, longest first
}

func newAddedTokens() *addedTokens { return &addedTokens{byText: map[string]*addedToken{}} }

func (t *addedTokens) add(text string, token *addedToken) {
	if text == "" {
		return
	}
	t.byText[text] = token
	lengths := append(t.lengths[text[0]], len(text))
	slices.SortFunc(lengths, func(a, b int) int { return b - a })
	t.lengths[text[0]] = slices.Compact(lengths)
}

// longest returns the longest token that text starts with, and its length.
func (t *addedTokens) longest(text string) (token *addedToken, length int) {
	for _, n := range t.lengths[text[0]] {
		if n <= len(text) && t.byText[text[:n]] != nil {
			return t.byText[text[:n]], n
		}
	}
	return nil, 0
}

// cut is the stage that cuts the added tokens out of a piece.
func (t *addedTokens) cut(out []piece, p piece) ([]piece, error) {
	done := 0
	for at := 0; at < len(p.text); {
		token, length := t.longest(p.text[at:])
		start, end := at, at+length
		at += max(length, 1)
		if token == nil || token.SingleWord && touchesWord(p.text[:start], p.text[end:]) {
			continue
		}
		before := p.text[done:start]
		if token.LStrip {
			before = strings.TrimRightFunc(before, unicode.IsSpace)
		}
		if token.RStrip {
			at = len(p.text) - len(strings.TrimLeftFunc(p.text[end:], unicode.IsSpace))
		}
		out = append(p.part(out, done, done+len(before)), piece{id: token.ID})
		done = at
	}
	return p.part(out, done, len(p.text)), nil
}

func touchesWord(before, after string) bool {
	inWord := func(r rune, _ int) bool {
		return unicode.In(r, unicode.L, unicode.M, unicode.Nd, unicode.Nl, unicode.Pc, unicode.Other_Alphabetic, unicode.Join_Control)
	}
	return inWord(utf8.DecodeLastRuneInString(before)) || inWord(utf8.DecodeRuneInString(after))
}

// part appends the bytes of p from start to end as a piece, unless there are none.
func (p piece) part(out []piece, start, end int) []piece {
	if start >= end {
		return out
	}
	return append(out, piece{text: p.text[start:end], id: none, first: p.first && start == 0})
}
