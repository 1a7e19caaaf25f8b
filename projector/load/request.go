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

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/load/record"
	"stepcheck/projector/serving"
)

// A Request is one request of a workload. A random prompt is only described, as
// parts, until a backend needs its tokens or its text.
type Request struct {
	Index int           // from 0; warm-up requests count apart
	At    time.Duration // when it is due; 0 in a burst or a closed loop

	PromptTokens int // with the history; 0 for a text of unknown length
	OutputTokens int
	Cut          bool // it comes from a log that shows only a part of it

	// The prompt, if it came from a [Source]. In a later turn they are still the first one's.
	Text     string
	Messages []json.RawMessage

	Conversation, Turn int           // from 1; both are 0 in a workload without conversations
	Adds               Turn          // what a turn after the first adds to the history
	Think              time.Duration // how long after the reply before it such a turn is due

	prefix []Part // what a random prompt shares with others
	seed   uint64 // of the rest
	later  []Turn
	group  int    // which of --prefixes it has, or its row's Group
	salt   uint64 // of the prefixes of its row
}

// A Turn is what a user adds to a conversation after a reply.
type Turn struct {
	Text         string // empty for random tokens
	Tokens       int    // 0 for a text of unknown length
	OutputTokens int    // 0 if the source names none
	// Delay is the pause after the reply before. Where it is missing, --think gives it.
	Delay model.Optional[time.Duration]

	// logged is the turn as a step log shows it, or nil. Its prompt may leave out some of the history, such as a reply's reasoning.
	logged *Row
}

// Follow returns the turn after r, whose reply had that many tokens. It is due Think after
// that reply's end, and keeps r's place under the concurrency cap. A turn that failed has
// no next one. Follow uses no state of the workload, so any goroutine may call it.
func (r *Request) Follow(generated int) (next Request, ok bool) {
	if len(r.later) == 0 {
		return Request{}, false
	}
	next = *r
	next.Index, next.Turn = r.Index+1, r.Turn+1
	next.Adds, next.later = r.later[0], r.later[1:]
	next.Think, next.OutputTokens = next.Adds.Delay.Value, next.Adds.OutputTokens
	next.prefix, next.seed = r.withReply(generated), mix(r.seed, 1)
	if r.PromptTokens > 0 {
		next.PromptTokens += generated + next.Adds.Tokens
	}
	if logged := next.Adds.logged; logged != nil {
		next.PromptTokens, next.prefix, next.Cut = logged.Prompt, salted(logged.Prefix, r.salt), logged.Cut
	}
	return next, true
}

// withReply returns the parts of the prompt and of a reply to it.
func (r *Request) withReply(generated int) []Part {
	return append(r.Parts(), Part{Seed: mix(r.seed, 0), Tokens: generated})
}

// AddedParts returns the first n of the random tokens that a later turn adds.
func (r *Request) AddedParts(n int) []Part { return []Part{{Seed: r.seed, Tokens: n}} }

// TurnsLeft returns how many turns of the conversation come after r.
func (r *Request) TurnsLeft() int { return len(r.later) }

// Label gives a record the request's conversation and turn.
func (r *Request) Label(rec *record.Record) { rec.Conversation, rec.Turn = r.Conversation, r.Turn }

// A Part is a stretch of a random prompt.
type Part = serving.Part

// Session names what the route "sticky" keeps on one replica: the conversation, or else the
// shared prefix. It is 0 if the request has neither.
func (r *Request) Session() int { return cmp.Or(r.Conversation, r.group) }

// Parts returns the parts of a random prompt, which add up to its length.
func (r *Request) Parts() []Part { return r.FirstParts(r.PromptTokens) }

// FirstParts returns the parts of the prompt's first n tokens.
func (r *Request) FirstParts(n int) []Part {
	parts := firstTokens(r.prefix, n)
	return appendPart(parts, r.seed, n-length(parts))
}

// firstTokens returns a copy of the parts that make up the first n tokens.
func firstTokens(parts []Part, n int) []Part {
	first := make([]Part, 0, len(parts)+2) // for the rest of a prompt, and its reply
	for _, p := range parts {
		first = appendPart(first, p.Seed, min(p.Tokens, n))
		n -= p.Tokens
	}
	return first
}

func appendPart(parts []Part, seed uint64, tokens int) []Part {
	if tokens <= 0 {
		return parts
	}
	return append(parts, Part{Seed: seed, Tokens: tokens})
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
	if len(r.later) > 0 && r.later[0].logged == nil {
		return r.withReply(r.OutputTokens)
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
	end := min(endID, cmp.Or(vocabulary-vocabulary/16, endID)) // special tokens often come last
	first, ids := min(firstID, end/4), make([]int32, 0, length(parts))
	draw(parts, end-first, func(n int) { ids = append(ids, int32(first+n)) })
	return ids
}

// Words is the [Composer] that needs no tokenizer. It writes short, common English
// words, each of which is one token in the usual vocabularies.
func Words(parts []Part) (string, error) {
	var text strings.Builder
	text.Grow(6 * length(parts))
	draw(parts, len(words), func(n int) {
		text.WriteByte(' ')
		text.WriteString(words[n])
	})
	return strings.TrimPrefix(text.String(), " "), nil
}

func length(parts []Part) int { return lo.SumBy(parts, func(p Part) int { return p.Tokens }) }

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

func salted(parts []Part, salt uint64) []Part {
	return lo.Map(parts, func(p Part, _ int) Part { return Part{Seed: mix(salt, p.Seed), Tokens: p.Tokens} })
}
