package prompt

import (
	"fmt"
	"unicode/utf8"
)

// bpe is a vocabulary with its ranked merges.
type bpe struct {
	vocab   map[string]int32
	letters map[rune]int32 // the tokens of one character
	merges  map[pair]merge
	// joins holds the two characters that meet in each merge. Between any others no token
	// can form, so a long piece falls into short ones there, and time grows with its length.
	joins       map[pair]bool
	bytes       []int32 // the tokens <0x00> to <0xFF>, if unknown characters fall back to them
	unknown     int32
	fuseUnknown bool
	wholeFirst  bool // a piece that is in the vocabulary is taken without merging
}

type pair struct{ left, right int32 }

type merge struct{ rank, id int32 }

func newBPE(spec *modelSpec) (*bpe, error) {
	m := &bpe{
		vocab: spec.Vocab, letters: map[rune]int32{}, merges: make(map[pair]merge, len(spec.Merges)), joins: map[pair]bool{},
		unknown: none, fuseUnknown: spec.FuseUnk, wholeFirst: spec.IgnoreMerges,
	}
	for token, id := range m.vocab {
		r, size := utf8.DecodeRuneInString(token)
		if size > 0 && size == len(token) {
			m.letters[r] = id
		}
	}
	id, ok := m.vocab[spec.UnkToken]
	if ok {
		m.unknown = id
	}
	if spec.ByteFallback {
		m.bytes = make([]int32, 256)
		for b := range m.bytes {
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

func (m *bpe) id(token string) int32 {
	id, ok := m.vocab[token]
	if ok {
		return id
	}
	return none
}

func (m *bpe) letter(r rune) int32 {
	id, ok := m.letters[r]
	if ok {
		return id
	}
	return none
}

// A merger holds the buffers for encoding the pieces of one text.
type merger struct {
	*bpe
	symbols []symbol // a linked list, in which a merge swallows its right half
	queue   queue
}

type symbol struct{ id, prev, next int32 }

// encode appends the tokens of a piece.
func (m *merger) encode(ids []int32, text string) []int32 {
	if m.wholeFirst {
		id, ok := m.vocab[text]
		if ok {
			return append(ids, id)
		}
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
	var buffer [utf8.UTFMax]byte
	raw := utf8.AppendRune(buffer[:0], r)
	spelt := m.bytes != nil
	for _, b := range raw {
		spelt = spelt && m.bytes[b] != none
	}
	if spelt {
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
