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

	"github.com/samber/lo"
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
	stages        []stage
	model         *bpe
	before, after []int32 // the special tokens around a prompt
	added         []addedToken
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
	words := lo.PickBy(t.model.vocab, func(word string, _ int32) bool {
		return len(word) >= 3 && strings.Trim(word, "abcdefghijklmnopqrstuvwxyz") == ""
	})
	for _, token := range t.added {
		delete(words, token.Content)
	}
	return slices.SortedFunc(maps.Keys(words), func(a, b string) int { return int(words[a] - words[b]) })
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

// cutOut returns the stage that cuts added tokens out of a piece, the longest first.
func cutOut(tokens []addedToken) stage {
	var byFirst [256][]addedToken
	for _, token := range slices.SortedStableFunc(slices.Values(tokens), func(a, b addedToken) int { return len(b.Content) - len(a.Content) }) {
		if token.Content != "" {
			byFirst[token.Content[0]] = append(byFirst[token.Content[0]], token)
		}
	}
	return func(out []piece, p piece) ([]piece, error) {
		done := 0
		for at := 0; at < len(p.text); {
			token, found := lo.Find(byFirst[p.text[at]], func(t addedToken) bool { return strings.HasPrefix(p.text[at:], t.Content) })
			start, end := at, at+len(token.Content)
			at = max(end, at+1)
			if !found || token.SingleWord && touchesWord(p.text[:start], p.text[end:]) {
				continue
			}
			if token.LStrip {
				start = done + len(strings.TrimRightFunc(p.text[done:start], unicode.IsSpace))
			}
			if token.RStrip {
				at = len(p.text) - len(strings.TrimLeftFunc(p.text[end:], unicode.IsSpace))
			}
			out, done = append(p.part(out, done, start), piece{id: token.ID}), at
		}
		return p.part(out, done, len(p.text)), nil
	}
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

// bpe is a vocabulary with its ranked merges.
type bpe struct {
	vocab   map[string]int32
	letters map[rune]int32 // the tokens of one character
	merges  map[pair]merge
	// joins holds the two characters that meet in each merge. Between any others no token
	// can form, so a long piece falls into short ones there, and time grows with its length.
	joins       map[pair]bool
	bytes       [256]int32 // the tokens <0x00> to <0xFF>, or none unless unknown characters fall back to them
	unknown     int32
	fuseUnknown bool
	wholeFirst  bool // a piece that is in the vocabulary is taken without merging
}

type pair struct{ left, right int32 }

type merge struct{ rank, id int32 }

func newBPE(spec *modelSpec) (*bpe, error) {
	m := &bpe{
		vocab: spec.Vocab, letters: map[rune]int32{}, merges: make(map[pair]merge, len(spec.Merges)), joins: map[pair]bool{},
		fuseUnknown: spec.FuseUnk, wholeFirst: spec.IgnoreMerges,
	}
	for token, id := range m.vocab {
		r, size := utf8.DecodeRuneInString(token)
		if size > 0 && size == len(token) {
			m.letters[r] = id
		}
	}
	m.unknown = m.id(spec.UnkToken)
	for b := range m.bytes {
		m.bytes[b] = none
		if spec.ByteFallback {
			m.bytes[b] = m.id(fmt.Sprintf("<0x%02X>", b))
		}
	}
	for rank, rule := range spec.Merges {
		left, right, both := m.id(rule[0]), m.id(rule[1]), m.id(rule[0]+rule[1])
		if left == none || right == none || both == none {
			return nil, fmt.Errorf("the merge of %q and %q needs a token that is not in the vocabulary", rule[0], rule[1])
		}
		m.merges[pair{left, right}] = merge{int32(rank), both}
		end, _ := utf8.DecodeLastRuneInString(rule[0])
		start, _ := utf8.DecodeRuneInString(rule[1])
		m.joins[pair{m.letter(end), m.letter(start)}] = true
	}
	return m, nil
}

func (m *bpe) id(token string) int32 { return lo.ValueOr(m.vocab, token, none) }

func (m *bpe) letter(r rune) int32 { return lo.ValueOr(m.letters, r, none) }

// A merger holds the buffers for encoding the pieces of one text.
type merger struct {
	*bpe
	symbols []symbol // a linked list, in which a merge swallows its right half
	queue   queue
}

type symbol struct{ id, prev, next int32 }

// encode appends the tokens of a piece.
func (m *merger) encode(ids []int32, text string) []int32 {
	if m.wholeFirst && m.id(text) != none {
		return append(ids, m.id(text))
	}
	last, lastUnknown := int32(none), false
	for _, r := range text {
		id := m.letter(r)
		if id == none {
			last, lastUnknown = none, m.pushStranger(r, lastUnknown)
			continue
		}
		if last != none && !m.joins[pair{last, id}] {
			ids = m.flush(ids)
		}
		m.push(id)
		last, lastUnknown = id, false
	}
	return m.flush(ids)
}

// pushStranger adds a character that has no token, and reports whether it became the unknown token.
func (m *merger) pushStranger(r rune, afterUnknown bool) bool {
	raw := []byte(string(r))
	if !slices.ContainsFunc(raw, func(b byte) bool { return m.bytes[b] == none }) {
		for _, b := range raw {
			m.push(m.bytes[b])
		}
		return false
	}
	if m.unknown != none && (!afterUnknown || !m.fuseUnknown) {
		m.push(m.unknown)
	}
	return true
}

func (m *merger) push(id int32) {
	at := int32(len(m.symbols))
	m.symbols = append(m.symbols, symbol{id: id, prev: at - 1, next: at + 1})
}

// flush merges the symbols, lowest rank first and then leftmost, and appends what is left.
func (m *merger) flush(ids []int32) []int32 {
	end := int32(len(m.symbols))
	for at := range end - 1 {
		m.offer(at)
	}
	for len(m.queue) > 0 {
		rank, at := m.queue.pop()
		rule, ok := m.rule(at)
		if !ok || rule.rank != rank {
			continue // one half has been merged since
		}
		left := &m.symbols[at]
		right := &m.symbols[left.next]
		left.id, left.next, right.id = rule.id, right.next, none
		if left.next < end {
			m.symbols[left.next].prev = at
		}
		m.offer(left.prev)
		m.offer(at)
	}
	for at := int32(0); at < end; at = m.symbols[at].next {
		ids = append(ids, m.symbols[at].id)
	}
	m.symbols = m.symbols[:0]
	return ids
}

// rule returns the merge of a symbol with the next one.
func (m *merger) rule(at int32) (merge, bool) {
	if at == none || m.symbols[at].id == none || int(m.symbols[at].next) == len(m.symbols) {
		return merge{}, false
	}
	rule, ok := m.merges[pair{m.symbols[at].id, m.symbols[m.symbols[at].next].id}]
	return rule, ok
}

func (m *merger) offer(at int32) {
	rule, ok := m.rule(at)
	if ok {
		m.queue.push(rule.rank, at)
	}
}

// A queue is a min-heap of possible merges, each a rank and a position in one number.
// container/heap would allocate for every push.
type queue []int64

func (q *queue) push(rank, at int32) {
	*q = append(*q, int64(rank)<<32|int64(at))
	for h, i := *q, len(*q)-1; i > 0 && h[i] < h[(i-1)/2]; i = (i - 1) / 2 {
		h[i], h[(i-1)/2] = h[(i-1)/2], h[i]
	}
}

func (q *queue) pop() (rank, at int32) {
	h, last := *q, len(*q)-1
	top := h[0]
	h[0], *q = h[last], h[:last]
	for i, child := 0, 1; child < last; i, child = child, 2*child+1 {
		if child+1 < last && h[child+1] < h[child] {
			child++
		}
		if h[i] <= h[child] {
			break
		}
		h[i], h[child] = h[child], h[i]
	}
	return int32(top >> 32), int32(top)
}
