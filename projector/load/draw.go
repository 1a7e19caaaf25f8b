package load

import (
	"cmp"
	"fmt"
	"io"

	"github.com/samber/lo"

	"stepcheck/model"
)

// maxSkips is how many requests in a row may be too long before the workload gives up.
const maxSkips = 100_000

// drawFitting draws until it has a request that the model can take.
func (w *Workload) drawFitting() (Request, error) {
	for skips := 0; skips < maxSkips || w.trace != nil && skips < len(w.trace.rows); skips++ {
		r, err := w.draw()
		if err != nil {
			return r, err
		}
		if w.fit(&r) {
			return r, nil
		}
		w.changes.Skipped++
	}
	return Request{}, errNoneFits(w.opts.MaxModelLen)
}

func errNoneFits(limit int) error {
	return fmt.Errorf("no request fits the limit of %d tokens for prompt and output together", limit)
}

func (w *Workload) draw() (Request, error) {
	n := w.drawn
	w.drawn++
	r := Request{seed: mix(w.promptSalt, uint64(n))}
	if w.setup.Source != nil {
		return w.drawText(r.seed)
	}
	if w.trace == nil {
		r.PromptTokens = w.promptLength().draw(w.prompts)
	} else if !w.fromTrace(&r, n) {
		return r, io.EOF
	}
	r.OutputTokens = w.settleOutput(r.OutputTokens)
	if w.opts.PrefixTokens > 0 {
		group := w.groups.IntN(max(w.opts.Prefixes, 1))
		r.group = group + 1
		r.prefix = []Part{{Seed: mix(^w.prefixSalt, uint64(group)), Tokens: w.opts.PrefixTokens}}
	}
	return r, nil
}

func (w *Workload) drawText(seed uint64) (Request, error) {
	p, err := w.setup.Source.Next()
	r := Request{Text: p.Text, Messages: p.Messages, PromptTokens: p.Tokens, OutputTokens: p.OutputTokens, seed: seed, later: p.Later}
	if p.Tokens > 0 {
		r.PromptTokens += w.setup.TextOverhead
	}
	if p.Repeated {
		w.changes.Repeated++
	}
	r.OutputTokens = w.settleOutput(r.OutputTokens)
	return r, err
}

// fromTrace fills r from the trace's nth row, and reports false past the workload's end.
// A trace that starts again has new prefixes on each lap.
func (w *Workload) fromTrace(r *Request, n int) bool {
	lap, row := n/len(w.trace.rows), &w.trace.rows[n%len(w.trace.rows)]
	if w.arrival == traced {
		r.At = seconds(row.at / cmp.Or(w.opts.Speed, 1))
	}
	if w.oneLap && lap > 0 || w.late(r.At) {
		return false
	}
	r.PromptTokens, r.OutputTokens, r.later, r.group = int(row.prompt), int(row.output), row.later, row.group
	salt := mix(^w.prefixSalt, uint64(lap))
	r.prefix = make([]Part, 0, len(row.blocks)+len(row.prefix))
	for _, id := range row.blocks {
		r.prefix = append(r.prefix, Part{Seed: mix(salt, id), Tokens: w.trace.blockTokens})
	}
	if len(w.opts.Rows) > 0 {
		r.prefix, r.rowSalt = salted(row.prefix, salt), model.Some(salt)
	}
	return true
}

// settleOutput returns the output's length, where the source gives that one or 0.
func (w *Workload) settleOutput(given int) int {
	if given == 0 || !w.opts.OutputTokens.IsZero() {
		return w.outputLength().draw(w.outputs)
	}
	return given
}

func (w *Workload) promptLength() Length {
	return cmp.Or(w.opts.PromptTokens, Fixed(defaultPromptTokens))
}

func (w *Workload) outputLength() Length {
	return cmp.Or(w.opts.OutputTokens, Fixed(cmp.Or(w.setup.DefaultOutput, defaultOutputTokens)))
}

// fit clips r to the model's limit, and reports false if it must be skipped instead.
// The prompt gives way first, until it has half the room. A text cannot be clipped.
func (w *Workload) fit(r *Request) bool {
	limit := w.opts.MaxModelLen
	switch {
	case limit == 0 || r.PromptTokens+r.OutputTokens <= limit:
		return true
	case w.opts.Overlong == "skip", r.Text != "" && r.PromptTokens >= limit:
		return false
	case r.Text == "":
		r.PromptTokens = min(r.PromptTokens, max(limit-r.OutputTokens, limit/2))
	}
	r.OutputTokens = min(r.OutputTokens, limit-r.PromptTokens)
	w.changes.Clipped++
	return true
}

func salted(parts []Part, salt uint64) []Part {
	return lo.Map(parts, func(p Part, _ int) Part { return Part{Seed: mix(salt, p.Seed), Tokens: p.Tokens} })
}
