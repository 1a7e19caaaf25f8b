package load

import (
	"encoding/json"
	"math/rand/v2"
	"strings"
)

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
