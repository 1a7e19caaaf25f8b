package serving

import (
	"cmp"
	"sort"

	"stepcheck/model"
)

// A Part is a stretch of a prompt. Parts with one seed hold the same tokens, as far as the shorter one goes.
type Part struct {
	Seed   uint64
	Tokens int
}

// TokenParts returns a part for each whole block of a prompt whose tokens are known. Prompts with
// different salts share nothing.
func TokenParts(blockSize int, salt string, tokens []int32) []Part {
	hash := uint64(1)
	for _, b := range []byte(salt) {
		hash = mix(hash, ^uint64(b))
	}
	parts := make([]Part, len(tokens)/blockSize)
	for i := range parts {
		for _, token := range tokens[i*blockSize:][:blockSize] {
			hash = mix(hash, uint64(token))
		}
		parts[i] = Part{hash, blockSize}
	}
	return parts
}

// mix is a step of a 64-bit hash. A collision would cost only a false cache hit.
func mix(hash, value uint64) uint64 {
	hash = (hash + value + 1) * 0x9e3779b97f4a7c15
	return hash ^ hash>>29
}

// A path names a request's leading blocks, in runs: a prompt of 100,000 tokens may be one.
type path []run

// A run is the blocks that end within one part. Its id stands for that part and all before it.
type run struct {
	id  uint64
	end int // in blocks, from the start of the prompt
}

func newPath(parts []Part, blockSize int) path {
	p := make(path, 0, len(parts))
	id, tokens := uint64(0), 0
	for _, part := range parts {
		id = mix(mix(id, part.Seed), uint64(tokens))
		tokens += part.Tokens
		end := tokens / blockSize
		if end > p.blocks() {
			p = append(p, run{id, end})
		}
	}
	return p
}

func (p path) blocks() int {
	if len(p) == 0 {
		return 0
	}
	return p[len(p)-1].end
}

// from returns the runs from the one that holds a block.
func (p path) from(block int) path {
	return p[sort.Search(len(p), func(i int) bool { return p[i].end > block }):]
}

// agrees returns the first block, from the given one, in which two paths differ or one has ended.
func (p path) agrees(other path, block int) int {
	p, other = p.from(block), other.from(block)
	for i := 0; i < min(len(p), len(other)) && p[i].id == other[i].id; i++ {
		block = min(p[i].end, other[i].end)
	}
	return block
}

// A prefixTree is a radix tree of the shared blocks, whose nodes are extents. It finds each by its
// first block. An extent is removed before its parent, as the cache's queue sees to.
type prefixTree map[blockKey]*extent

type blockKey struct {
	run   uint64
	block int
}

func (p path) key(block int) blockKey { return blockKey{p.from(block)[0].id, block} }

func (e *extent) end() int {
	if e == nil {
		return 0
	}
	return e.first + e.blocks
}

// match returns how many of a path's first blocks, up to most, are in the tree, the extent that has
// the last of them, and how many of them some request holds.
func (t prefixTree) match(p path, most int) (blocks int, last *extent, held int) {
	for blocks < min(most, p.blocks()) && blocks == last.end() {
		next := t[p.key(blocks)]
		if next == nil {
			break
		}
		last, blocks = next, min(p.agrees(next.path, blocks), next.end(), most)
		if last.holders > 0 {
			held = blocks
		}
	}
	return blocks, last, held
}

// split cuts an extent before a block, and returns the first part. The rest keeps its holders,
// its children and its place in the queue.
func (t prefixTree) split(e *extent, block int) *extent {
	head := &extent{blocks: block - e.first, path: e.path, first: e.first, parent: e.parent, children: 1, holders: e.holders, sent: e.sent}
	e.first, e.blocks, e.parent = block, e.blocks-head.blocks, head
	t[e.path.key(head.first)], t[e.path.key(block)] = head, e
	return head
}

// extend adds a path's blocks after the extent that its request holds last, up to an end, and returns
// the new last one. It adds none if the next is there already, as with the last block of a prompt that
// was cached whole: the request's copy then stays its own.
func (t prefixTree) extend(last *extent, p path, end int) *extent {
	if last != nil && last.holders == 1 && last.children == 0 {
		last.path, last.blocks = p, end-last.first
		return last
	}
	if t[p.key(last.end())] != nil {
		return last
	}
	added := t.add(last, p, end)
	added.holders = 1
	return added
}

// add returns a new extent, with a path's blocks after the last one up to an end.
func (t prefixTree) add(last *extent, p path, end int) *extent {
	first := last.end()
	added := &extent{blocks: end - first, path: p, first: first, parent: last}
	t[p.key(first)] = added
	if last != nil {
		last.children++
	}
	return added
}

func (t prefixTree) remove(e *extent) {
	delete(t, e.path.key(e.first))
	if e.parent != nil {
		e.parent.children--
	}
}

// mostParts bounds each of the two generations of a Prompts.
const mostParts = 1 << 20

// Prompts remembers for one log which request first had each part of a prompt, as the recorder does.
type Prompts struct {
	BlockSize int

	requests     int
	newer, older map[uint64]owner // by a hash of the part and of all before it
}

type owner struct{ number, prompt, partTokens int }

// Add returns what a request shares with those before it, as a prefix cache that loses nothing would find.
func (p *Prompts) Add(r *Request) model.Sharing {
	if p.newer == nil || len(p.newer) > mostParts {
		p.newer, p.older = map[uint64]owner{}, p.newer
	}
	p.requests++
	prefix := model.Sharing{ID: r.ID, Number: p.requests}
	id, at := uint64(0), 0
	for _, part := range r.Shared {
		id = mix(mix(id, part.Seed), uint64(at))
		had := cmp.Or(p.newer[id], p.older[id])
		shared := min(at+min(had.partTokens, part.Tokens), r.Prompt) / p.BlockSize * p.BlockSize
		isReply := had.number > 0 && at >= had.prompt
		if had.number > 0 && shared > prefix.Tokens || isReply {
			prefix.From, prefix.Tokens, prefix.Continues = had.number, shared, 0
		}
		if isReply {
			prefix.Continues = had.number
		}
		if had.partTokens < part.Tokens {
			had = owner{p.requests, r.Prompt, part.Tokens}
		}
		p.newer[id], at = had, at+part.Tokens
	}
	return prefix
}
