package serving

// A kvCache accounts for KV blocks as vLLM's block pool does. A full block that no
// request holds keeps its content in a queue, whose front is overwritten once no blank
// block is left. A request gives back its last block first, so a prefix outlives what
// follows it.
//
// Blocks are handled in runs. Only those that requests may share are named. The rest are
// counted, so a decode step costs no look-up.
type kvCache struct {
	*Limits
	used, queued int // blocks that requests hold, and free ones that keep their content
	prefixes     prefixTree
	queue        *extent // the ring's sentinel: next is the front
}

// An extent is consecutive blocks: shared ones that have the same holders, or one request's own.
type extent struct {
	blocks int

	// Its place in a prefixTree.
	path     path // of a request that has its blocks; nil if they are not shared
	first    int  // block
	parent   *extent
	children int
	holders  int       // in a KV cache
	sent     *sighting // in a router

	resumable  bool    // a preempted request may come back for it
	prev, next *extent // in the queue
}

// A holding is a request's blocks: some shared ones, and then its own.
type holding struct {
	room        int // tokens that they can store
	shared, own int
	last        *extent // of the shared ones

	left      *extent // its own full blocks, as it left them when it was preempted
	leftAfter int     // how many shared blocks came before those
}

func (h *holding) blocks() int { return h.shared + h.own }

func newKVCache(l *Limits) kvCache {
	queue := &extent{}
	queue.prev, queue.next = queue, queue
	return kvCache{Limits: l, prefixes: prefixTree{}, queue: queue}
}

func (c *kvCache) free() int { return c.Blocks - c.used }

func (c *kvCache) usage() float64 { return float64(c.used) / float64(c.Blocks) }

// admit gives a waiting request the blocks that are cached for it, and returns how many
// tokens those hold. It does nothing unless all of the request's tokens so far would fit,
// and a chunk of them fits the budget.
func (c *kvCache) admit(r *Request, budget int) (cached int, fits bool) {
	most := (r.length() - 1) / c.BlockSize // the last token is always computed, for its logits
	shared, last, held := c.prefixes.match(r.path, most)
	if c.need(c.blocksFor(r.length()))-held > c.free() || c.chunk(r.length()-shared*c.BlockSize, budget) == 0 {
		return 0, false
	}
	if shared < last.end() {
		last = c.prefixes.split(last, shared)
	}
	for e := last; e != nil; e = e.parent {
		e.holders++
		if e.next != nil {
			e.unlink()
		}
	}
	own := 0
	left := r.kv.left
	if left != nil && r.kv.leftAfter == shared {
		own = min(left.blocks, most-shared)
		left.blocks -= own
		if own > 0 && left.blocks == 0 {
			left.unlink()
		}
	}
	c.used, c.queued = c.used+shared-held+own, c.queued-(shared-held+own)
	r.kv = holding{room: (shared + own) * c.BlockSize, shared: shared, own: own, last: last}
	c.take(c.need(r.kv.blocks()) - r.kv.blocks())
	return r.kv.room, true
}

// grow gives a request room for so many tokens, if enough blocks are free.
func (c *kvCache) grow(r *Request, tokens int) bool {
	blocks := c.blocksFor(tokens - r.kv.room)
	needed := c.need(r.kv.blocks()+blocks) - c.need(r.kv.blocks())
	if needed > c.free() {
		return false
	}
	c.take(needed)
	r.kv.own += blocks
	r.kv.room += blocks * c.BlockSize
	return true
}

func (c *kvCache) take(blocks int) {
	c.used += blocks
	kept := c.free()
	if c.Haste > 1 {
		kept = int(float64(kept) / c.Haste)
	}
	for c.queued > kept {
		front := c.queue.next
		taken := min(c.queued-kept, front.blocks)
		c.queued -= taken
		front.blocks -= taken
		if front.blocks == 0 {
			front.unlink()
			if front.path != nil {
				c.prefixes.remove(front)
			}
		}
	}
}

// publish lets others find the full blocks among a request's first tokens. As in vLLM they can
// do so from the moment the blocks are scheduled, so even within the same step.
func (c *kvCache) publish(r *Request, tokens int) {
	end := min(tokens/c.BlockSize, r.path.blocks())
	if end <= r.kv.shared {
		return
	}
	r.kv.last = c.prefixes.extend(r.kv.last, r.path, end)
	r.kv.own -= r.kv.last.end() - r.kv.shared
	r.kv.shared = r.kv.last.end()
}

// release takes back the blocks of a request that ended or was preempted.
func (c *kvCache) release(r *Request) {
	if r.path.blocks() > r.Prompt/c.BlockSize { // a later prompt may hold its output
		c.publish(r, r.settled())
	}
	held := r.kv
	r.kv = holding{leftAfter: held.shared}
	full := 0
	if c.PrefixCaching {
		full = r.settled()/c.BlockSize - held.shared
	}
	c.used, c.queued = c.used-c.need(held.blocks())+held.shared, c.queued+full
	switch back := c.queue.prev; {
	case full == 0:
	case !r.gone:
		r.kv.left = &extent{blocks: full, resumable: true}
		c.enqueue(r.kv.left)
	case back != c.queue && back.path == nil && !back.resumable:
		back.blocks += full // nobody will ask for either
	default:
		c.enqueue(&extent{blocks: full})
	}
	for e := held.last; e != nil; e = e.parent {
		e.holders--
		if e.holders == 0 {
			c.enqueue(e)
			c.used, c.queued = c.used-e.blocks, c.queued+e.blocks
		}
	}
}

func (c *kvCache) enqueue(e *extent) {
	e.prev, e.next = c.queue.prev, c.queue
	e.prev.next, e.next.prev = e, e
}

func (e *extent) unlink() {
	e.prev.next, e.next.prev = e.next, e.prev
	e.prev, e.next = nil, nil
}
