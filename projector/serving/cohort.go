package serving

import (
	"math"
	"slices"

	"stepcheck/model"
)

// A cohort is the leading running requests that each decode one token in every step. Nearly all
// of an engine's work is theirs, so they are scheduled as one: a member's own fields stay as
// they were when it joined, and are brought up to date when it leaves. The steps are the same
// as without a cohort, but do not list its members in Requests.
type cohort struct {
	members []member
	span    int // the running requests up to the last member, with any that have left to finish
	tallied int // members that are not Untallied

	tick    int   // steps scheduled so far
	finish  int   // the tick at which the first member has all its tokens scheduled
	regroup int   // the tick at which the first member's window is full
	growth  []int // KV blocks that the members take in a step, by its tick modulo the block size
	round   int   // their sum
}

type member struct {
	request         *Request
	context, finish int // the first at tick 0
}

// largestCohortBlock bounds the table of growth.
const largestCohortBlock = 1 << 14

// newCohort returns nil for an engine whose decodes are not alike from step to step.
func newCohort(l Limits) *cohort {
	if l.Stages > 1 || l.Drafts > 0 || l.BlockSize > largestCohortBlock {
		return nil
	}
	return &cohort{finish: math.MaxInt, regroup: math.MaxInt, growth: make([]int, l.BlockSize)}
}

// enrol takes in the requests after the cohort that the step just scheduled has left decoding.
func (s *scheduler) enrol() {
	c := s.cohort
	for ; c.span < len(s.running); c.span++ {
		r := s.running[c.span]
		if r.planned == r.Output {
			continue
		}
		if r.sampledIn != s.scheduled {
			return
		}
		m := member{r, r.computed - c.tick, c.tick + r.Output - r.planned}
		c.members, c.finish = append(c.members, m), min(c.finish, m.finish)
		r.joined = c.tick
		c.count(r, 1, &s.limits)
		steady := s.cache.steadyUntil(r.kv.blocks())
		if steady < math.MaxInt {
			c.regroup = min(c.regroup, steady*s.limits.BlockSize-m.context)
		}
	}
}

// count adds a member to the sums, or with a sign of -1 takes it out.
func (c *cohort) count(r *Request, sign int, l *Limits) {
	full := r.joined + r.kv.room - r.computed // the tick at which it next needs a block
	blocks := sign * (l.need(r.kv.blocks()+1) - l.need(r.kv.blocks()))
	c.growth[full%l.BlockSize] += blocks
	c.round, c.tallied = c.round+blocks, c.tallied+sign*r.tallies()
}

// reach returns how many of the next steps, up to most, the members can take with the free blocks,
// and the blocks that they take in those.
func (c *cohort) reach(most, free int) (steps, blocks int) {
	most = min(most, c.finish-c.tick, c.regroup-c.tick)
	rounds := min(most/len(c.growth), free/max(c.round, 1))
	steps, blocks = rounds*len(c.growth), rounds*c.round
	for phase := c.tick % len(c.growth); steps < most && blocks+c.growth[phase] <= free; steps++ {
		blocks += c.growth[phase]
		phase++
		if phase == len(c.growth) {
			phase = 0
		}
	}
	return steps, blocks
}

// continueCohort puts the members in the step. If they cannot all go on, it dissolves the cohort.
func (s *scheduler) continueCohort(step *Step) {
	c := s.cohort
	steps, blocks := c.reach(1, s.cache.free())
	if steps == 0 {
		s.release(func(member) bool { return true }, s.steps[:s.inFlight])
		c.span, c.regroup = 0, math.MaxInt
	}
	s.cache.take(blocks)
	batch := slices.Grow(step.Batch, len(c.members))[:len(c.members)]
	for i, m := range c.members {
		batch[i] = model.Request{Context: m.context + c.tick, Tokens: 1, Decoding: true}
	}
	c.tick++
	step.Batch, step.members, step.tallied, step.tick, step.repeats = batch, len(batch), c.tallied, c.tick, c.finish-c.tick
	s.releaseFinishing(s.steps[:s.inFlight+1])
}

func (s *scheduler) releaseFinishing(inFlight []*Step) {
	c := s.cohort
	if c.finish == c.tick {
		s.release(func(m member) bool { return m.finish == c.tick }, inFlight)
	}
}

// release takes members out of the cohort.
func (s *scheduler) release(leaves func(member) bool, inFlight []*Step) {
	c := s.cohort
	stay := 0
	c.finish = math.MaxInt
	for i, m := range c.members {
		if leaves(m) {
			c.count(m.request, -1, &s.limits)
			s.catchUp(m.request, inFlight)
			continue
		}
		if stay < i {
			c.members[stay] = m
		}
		stay++
		c.finish = min(c.finish, m.finish)
	}
	c.members = c.members[:stay]
}

// catchUp gives a member what the cohort's steps did for it, and lists it in those still in flight.
func (s *scheduler) catchUp(r *Request, inFlight []*Step) {
	steps := s.cohort.tick - r.joined
	r.computed += steps
	r.planned += steps
	r.decoding = r.decoding || steps > 0
	blocks := s.cache.blocksFor(r.computed) - r.kv.blocks()
	r.kv.own += blocks
	r.kv.room += blocks * s.limits.BlockSize
	for _, step := range inFlight {
		if step.tick > r.joined {
			steps--
			step.sampled, step.members, step.tallied = append(step.sampled, r), step.members-1, step.tallied-r.tallies()
		}
	}
	r.Generated += steps
	r.Outputs += steps
	if steps > 0 {
		r.latest = s.latest
	}
}

// tallies is 1 for a request whose tokens Layout.Tally is told of, and else 0.
func (r *Request) tallies() int {
	if r.Untallied {
		return 0
	}
	return 1
}

// stretch returns how many steps, up to most, will repeat the current one unless a request arrives.
func (s *scheduler) stretch(most int) int {
	if s.inFlight == 0 {
		return most
	}
	for _, step := range s.steps {
		if step.members == 0 || step.members != len(step.Batch) || step.members != len(s.current().Batch) {
			return 0
		}
	}
	steps, _ := s.cohort.reach(most, s.cache.free())
	return steps
}

// skip completes so many steps of a stretch. The current step then stands for the one after them.
func (s *scheduler) skip(steps int) {
	_, blocks := s.cohort.reach(steps, s.cache.free())
	s.cache.take(blocks)
	s.counts.PeakKVUsage = max(s.counts.PeakKVUsage, s.cache.usage())
	s.cohort.tick += steps
	for i, step := range s.steps {
		step.tick += steps
		step.repeats -= steps
		if i > 0 {
			lengthen(step.Batch, steps)
		}
	}
	s.releaseFinishing(s.steps)
}
