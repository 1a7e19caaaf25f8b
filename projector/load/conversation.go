package load

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"stepcheck/model"
	"stepcheck/projector/load/record"
)

// A Turn is what a user adds to a conversation after a reply.
type Turn struct {
	Text         string // empty for random tokens
	Tokens       int    // 0 for a text of unknown length
	OutputTokens int    // 0 if the source names none
	// Delay is the pause after the reply before. Where it is missing, --think gives it.
	Delay model.Optional[time.Duration]

	logged *loggedTurn // nil unless it comes from a step log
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
		next.PromptTokens, next.prefix = logged.prompt, salted(logged.prefix, r.rowSalt.Value)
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

// Conversations reports whether the requests are turns of conversations.
func (w *Workload) Conversations() bool {
	return !w.warmup && (!w.opts.Turns.IsZero() || w.sessions)
}

// CheckRoute refuses a route over several replicas that could do nothing with these requests.
func (w *Workload) CheckRoute(route model.Route) error {
	grouped := w.trace != nil && slices.ContainsFunc(w.trace.rows, func(r row) bool { return r.group > 0 })
	if route == model.Sticky && !w.Conversations() && w.opts.PrefixTokens == 0 && !grouped {
		return errors.New("the route sticky keeps a conversation, or one of --prefixes, on its replica, and these requests have neither; " +
			"the route prefix goes by what the prompts share")
	}
	return nil
}

// drawTurns makes r the first turn of a conversation, and settles all the others. They
// are drawn now, so that they do not depend on the order in which replies end.
func (w *Workload) drawTurns(r *Request) {
	given := r.later // by a trace or a file
	r.later = nil
	if !w.Conversations() {
		return
	}
	w.conversations++
	r.Conversation, r.Turn = w.conversations, 1
	length, count := r.PromptTokens+r.OutputTokens, w.laterTurns(len(given))
	for i := range count {
		var turn Turn
		if i < len(given) {
			turn = given[i]
		}
		w.settleTurn(&turn)
		length += turn.Tokens + turn.OutputTokens
		if turn.logged != nil {
			length = turn.logged.prompt + turn.OutputTokens
		}
		limit := w.opts.MaxModelLen
		if limit > 0 && length > limit {
			w.changes.Skipped += count - i
			return
		}
		r.later = append(r.later, turn)
	}
}

// laterTurns returns how many turns follow the first, where the source has that many.
func (w *Workload) laterTurns(given int) int {
	count := given
	if w.trace == nil {
		count = min(w.opts.Turns.draw(w.turns), maxTurns) - 1
	}
	if w.setup.Source != nil {
		count = min(count, given)
	}
	if w.opts.Requests > 0 {
		count = min(count, w.opts.Requests-w.yielded-1)
	}
	return count
}

func (w *Workload) settleTurn(t *Turn) {
	switch {
	case t.Text == "" && t.Tokens == 0:
		t.Tokens = w.promptLength().draw(w.prompts)
	case t.Text != "" && t.Tokens > 0:
		t.Tokens += w.setup.TurnOverhead
	}
	t.OutputTokens = w.settleOutput(t.OutputTokens)
	t.Delay = model.Some(t.Delay.Or(w.opts.Think.draw(w.pauses)))
}

const maxTurns = 10_000

// Turns is a distribution of the turns in a conversation, in the forms of a [Length].
type Turns struct{ Length }

// UnmarshalText reads a flag or a plan's value.
func (t *Turns) UnmarshalText(text []byte) error {
	if t.Length.UnmarshalText(text) != nil || t.average() > maxTurns {
		return fmt.Errorf("%q is not a number of turns; write 3, 2-6 or exp:4, with counts from 1 to %d", text, maxTurns)
	}
	return nil
}

// Think is a distribution of pauses. As text it is one of
//
//	D               always D, such as 5s
//	MIN-MAX         uniform
//	exp:MEAN[,MAX]  exponential; a draw over MAX becomes MAX
type Think struct {
	low, high, mean time.Duration
	text            string
}

// UnmarshalText reads a flag or a plan's value.
func (t *Think) UnmarshalText(text []byte) error {
	*t = Think{text: strings.ToLower(strings.ReplaceAll(string(text), " ", ""))}
	var firstErr, secondErr error
	args, exponential := strings.CutPrefix(t.text, "exp:")
	if exponential {
		mean, limit, _ := strings.Cut(args, ",")
		t.mean, firstErr = time.ParseDuration(mean)
		t.high, secondErr = time.ParseDuration(cmp.Or(limit, farthest.String()))
	} else {
		low, high, isRange := strings.Cut(strings.TrimPrefix(t.text, "uniform:"), "-")
		if !isRange {
			high = low
		}
		t.low, firstErr = time.ParseDuration(low)
		t.high, secondErr = time.ParseDuration(high)
	}
	if firstErr != nil || secondErr != nil || t.mean < 0 || t.high < t.low || t.high > farthest {
		return fmt.Errorf("%q is not a think time; write 5s, 2s-10s or exp:5s, each time with its unit", text)
	}
	return nil
}

// MarshalText writes what UnmarshalText reads.
func (t Think) MarshalText() ([]byte, error) { return []byte(t.text), nil }

func (t Think) String() string { return t.text }

// IsZero reports whether no think time was given.
func (t Think) IsZero() bool { return t.text == "" }

func (t Think) average() time.Duration { return cmp.Or(min(t.mean, t.high), t.low/2+t.high/2) }

func (t Think) draw(rng *rand.Rand) time.Duration {
	if strings.HasPrefix(t.text, "exp:") {
		return min(seconds(t.mean.Seconds()*rng.ExpFloat64()), t.high)
	}
	return t.low + time.Duration(rng.Int64N(int64(t.high-t.low)+1))
}
