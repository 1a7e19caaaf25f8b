package serving

import (
	"cmp"
	"time"

	"stepcheck/model"
)

// stepFacts are what only a log wants to know of a step.
type stepFacts struct {
	admitted  []*Request // for the first time
	preempted []*Request
	kvUsage   float64
}

// Fill makes s the step as a log has it, reusing its slices. Its batch is the step's own.
func (step *Step) Fill(s *model.Step, start time.Time, prompts *Prompts) {
	start = start.Add(step.Duration - step.projected)
	s.Batch, s.Seconds, s.IDs = step.Batch, step.projected.Seconds(), appendIDs(s.IDs[:0], step.Requests)
	s.KVUsage, s.Preempted = model.Some(step.facts.kvUsage), appendIDs(s.Preempted[:0], step.facts.preempted)
	s.Queue, s.Start = model.Some(step.queue), model.Some(float64(start.UnixMicro())/1e6)
	s.Prefixes = s.Prefixes[:0]
	for _, r := range step.facts.admitted {
		s.Prefixes = append(s.Prefixes, prompts.add(r))
	}
}

func appendIDs(ids []string, requests []*Request) []string {
	for _, r := range requests {
		ids = append(ids, r.ID)
	}
	return ids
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

func (p *Prompts) add(r *Request) model.Sharing {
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
