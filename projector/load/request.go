package load

import (
	"cmp"
	"encoding/json"
	"hash/fnv"
	"io"
	"time"
)

// A Request is one request of a workload. A random prompt is only described, as
// parts, until a backend needs its tokens or its text.
type Request struct {
	Index int           // from 0; warm-up requests count apart
	At    time.Duration // when it is due; 0 in a burst or a closed loop

	PromptTokens int // with the history; 0 for a text of unknown length
	OutputTokens int

	// The prompt, if it came from a [Source]. In a later turn they are still the first one's.
	Text     string
	Messages []json.RawMessage

	Conversation, Turn int           // from 1; both are 0 in a workload without conversations
	Adds               Turn          // what a turn after the first adds to the history
	Think              time.Duration // how long after the reply before it such a turn is due

	prefix []Part // what a random prompt shares with others
	seed   uint64 // of the rest
	later  []Turn
	group  int // which of --prefixes it has, from 1
}

// A Part is a stretch of a random prompt. Parts with one seed hold the same tokens,
// as far as the shorter one goes.
type Part struct {
	Seed   uint64
	Tokens int
}

// Session names what the route "sticky" keeps on one replica: the conversation, or else the
// shared prefix. It is 0 if the request has neither.
func (r *Request) Session() int { return cmp.Or(r.Conversation, r.group) }

// Parts returns the parts of a random prompt, which add up to its length.
func (r *Request) Parts() []Part { return r.FirstParts(r.PromptTokens) }

// FirstParts returns the parts of the prompt's first n tokens.
func (r *Request) FirstParts(n int) []Part {
	parts := make([]Part, 0, len(r.prefix)+1)
	for _, p := range r.prefix {
		p.Tokens = min(p.Tokens, n)
		if p.Tokens > 0 {
			parts = append(parts, p)
			n -= p.Tokens
		}
	}
	if n > 0 {
		parts = append(parts, Part{r.seed, n})
	}
	return parts
}

// SharedBlocks appends to dst a hash for each leading whole block of the prompt that
// another request may have too. Two hashes are equal if the prompts are equal up to the
// end of that block, which is how a prefix cache tells blocks apart. A turn that another
// follows has hashes for its reply too.
func (r *Request) SharedBlocks(dst []uint64, blockTokens int) []uint64 {
	var chain uint64
	parts, length := r.prefix, r.PromptTokens
	if len(r.later) > 0 {
		parts, length = r.withReply(r.OutputTokens), length+r.OutputTokens
	}
	reached, end := 0, blockTokens
	for _, p := range parts {
		chain = mix(chain, p.Seed)
		reached = min(reached+p.Tokens, length)
		for ; end <= reached; end += blockTokens {
			dst = append(dst, mix(chain, uint64(end)))
		}
	}
	return dst
}

// Hash makes a salt or a seed of a name.
func Hash(name string) uint64 {
	h := fnv.New64a()
	_, _ = io.WriteString(h, name) // never fails
	return h.Sum64()
}

// mix hashes two numbers into one, with the finaliser of SplitMix64.
func mix(a, b uint64) uint64 {
	x := a*0x9e3779b97f4a7c15 + b + 0x632be59bd9b4e019
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
