package requests

import (
	"slices"

	"stepcheck/model"
)

const (
	// lookBack is how many earlier requests are searched for the one that a cached prefix came from.
	lookBack = 4096
	// recentTokens is what even a small KV cache still holds. An older prompt may have been evicted,
	// so it is the source only if no recent one can be.
	recentTokens = 1 << 17
	// blockTokens is the usual size of the blocks in which a cache finds prefixes.
	blockTokens = 16
)

// WithPrefixes returns the requests with what their prompts share. Where the log does not say, each
// request's cached tokens are taken from an earlier one that could have left them.
func WithPrefixes(all []Logged) []Logged {
	if knowsPrefixes(all) {
		return all
	}
	all = slices.Clone(all)
	for i := range all {
		r := &all[i]
		r.Prefix = model.Sharing{Number: i + 1}
		from, continues := prefixSource(all[max(0, i-lookBack):i], r)
		if from != nil {
			r.Prefix.From, r.Prefix.Tokens = from.Prefix.Number, r.Cached
		}
		if continues {
			r.Prefix.Continues = from.Prefix.Number
		}
	}
	return all
}

// prefixSource returns the earlier request that best explains r's cached tokens, or nil. That is one that has ended
// and had just so many, which r then continues; or one that had as many cached, as with a system prompt; or else
// the shortest that is long enough.
func prefixSource(earlier []Logged, r *Logged) (best *Logged, continues bool) {
	if r.Cached == 0 || r.CutAtStart {
		return nil, false
	}
	age, alike := 0, false
	for i := len(earlier) - 1; i >= 0 && (best == nil || age < recentTokens); i-- {
		p := &earlier[i]
		age += p.Prompt - p.Cached
		spare := p.Prompt + p.Output - r.Cached
		switch {
		case spare >= 0 && spare <= blockTokens && r.Cached > p.Prompt && p.End <= r.Start && !continued(earlier[i+1:], p):
			return p, true
		case alike:
		case p.Cached == r.Cached && p.Prefix.Continues == 0:
			return p, false
		case p.Cached == r.Cached: // conversations may be of one shape
			best, alike = p, true
		case p.Prompt >= r.Cached && (best == nil || p.Prompt < best.Prompt):
			best = p
		}
	}
	return best, false
}

func continued(later []Logged, p *Logged) bool {
	return slices.ContainsFunc(later, func(r Logged) bool { return r.Prefix.Continues == p.Prefix.Number })
}
