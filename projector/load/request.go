package load

import (
	"cmp"
	"encoding/json"
	"hash/fnv"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"stepcheck/model"
	"stepcheck/projector/serving"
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
	// rowSalt is known if it comes from a Row, whose prefix is all that it shares.
	rowSalt model.Optional[uint64]
}

// A Part is a stretch of a random prompt.
type Part = serving.Part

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
		parts = append(parts, Part{Seed: r.seed, Tokens: n})
	}
	return parts
}

// Shared returns the leading parts of the prompt that another request may have too. A turn that
// another follows shares its reply as well. The caller must not change them.
func (r *Request) Shared() []Part {
	if r.Text != "" {
		return r.SharedWith(textParts(r.Text))
	}
	return r.shared()
}

func (r *Request) shared() []Part {
	switch {
	case r.rowSalt.Known:
		return r.prefix
	case len(r.later) > 0:
		return r.withReply(r.OutputTokens)
	case length(r.prefix) > r.PromptTokens:
		return r.Parts()
	}
	return r.prefix
}

// SharedWith is Shared for a text whose own parts are known. They take the place of as many tokens
// of the part that stands for it, which is a conversation's first.
func (r *Request) SharedWith(text []Part) []Part {
	parts := r.shared()
	if len(parts) == 0 {
		return text
	}
	rest := Part{Seed: parts[0].Seed, Tokens: max(0, parts[0].Tokens-length(text))}
	return slices.Concat(text, []Part{rest}, parts[1:])
}

// textParts cuts up a text that has not been tokenised, which is enough for a router.
func textParts(text string) (parts []Part) {
	const partBytes, partTokens = 256, 64
	for ; len(text) >= partBytes; text = text[partBytes:] {
		parts = append(parts, Part{Seed: Hash(text[:partBytes]), Tokens: partTokens})
	}
	return parts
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

// A Source supplies real prompts in place of random ones. It is called from one
// goroutine at a time, ahead of the sends. The workload ends when Next returns io.EOF.
type Source interface {
	Next() (Prompt, error)
}

// A Prompt is a text from a [Source].
type Prompt struct {
	Text         string
	Tokens       int  // 0 if unknown
	OutputTokens int  // 0 if the source names no output length; --output-tokens overrides it
	Repeated     bool // the source ran out, and has given this text before

	Messages []json.RawMessage // if not empty, a chat backend sends these, and not Text
	Later    []Turn            // the user's further turns, for --turns
}

// A Composer writes a random prompt as text, for a server that takes no token ids.
// Equal leading parts must give equal leading text. It must be safe for concurrent use.
type Composer func(parts []Part) (string, error)

// Random token ids lie above the special and byte tokens of the usual vocabularies,
// and below the end of the smallest.
const (
	firstID = 1000
	endID   = 30000
)

// TokenIDs returns the tokens of a random prompt, for a vocabulary of that size (0 if unknown).
func TokenIDs(parts []Part, vocabulary int) []int32 {
	end := endID
	if vocabulary > 0 {
		end = min(end, vocabulary-vocabulary/16) // special tokens often come last
	}
	first := min(firstID, end/4)
	ids := make([]int32, 0, length(parts))
	draw(parts, end-first, func(n int) { ids = append(ids, int32(first+n)) })
	return ids
}

// Words is the [Composer] that needs no tokenizer. It writes short, common English
// words, each of which is one token in the usual vocabularies.
func Words(parts []Part) (string, error) {
	var text strings.Builder
	text.Grow(6 * length(parts))
	draw(parts, len(words), func(n int) {
		if text.Len() > 0 {
			text.WriteByte(' ')
		}
		text.WriteString(words[n])
	})
	return text.String(), nil
}

func length(parts []Part) (tokens int) {
	for _, p := range parts {
		tokens += p.Tokens
	}
	return tokens
}

// draw yields a number below n for each token of the parts.
func draw(parts []Part, n int, yield func(int)) {
	var rng rand.PCG
	for _, p := range parts {
		rng.Seed(p.Seed, 0)
		for range p.Tokens {
			yield(int(rng.Uint64() >> 32 * uint64(n) >> 32))
		}
	}
}

var words = strings.Fields(`
	the of and to in is for on that with as it at by from this be are or an was not but all can one
	if we out so up has more will new when there what about which time no some like them other into
	only its then than also over two first any now these may how after use way well work back where
	most year just good make see part life day world long great old high own right still man here
	end why under same last never down off next while small place home point case number group form
	set line name side head hand house water light state book city land word order power game play
	run open show field music film art air car red blue green white black left top best full
`)
