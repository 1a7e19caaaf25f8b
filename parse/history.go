package parse

import (
	"fmt"
	"hash/maphash"
	"math"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
)

const (
	repeatedStep = "repeated steps"

	mostRemembered = 1 << 15 // steps of an engine; a power of two
	allRemembered  = 1 << 17 // of all engines, but that each keeps its last few
	fewRemembered  = 64
	mostStretches  = 8
	maxStepNumber  = 1 << 30 // keeps the sum of the gaps from overflowing
)

// A mark is what tells a step from the others of its engine.
type mark struct {
	line, engine int
	number       int                     // the log's count of the engine's steps, or -1
	content      digest                  // of the batch and the time
	at           model.Optional[float64] // when it was logged
	exact        bool                    // at is finer than a second
	named        bool                    // the content includes request ids, or is a whole line
	sparse       bool                    // the numbers may jump although nothing is lost
	goesOn       bool                    // its requests go on from the step before
}

// A digest is a hash, for comparing within one process.
type digest = uint64

var seed = maphash.MakeSeed()

func digestOf[A, B comparable](a A, b B) digest {
	return maphash.Comparable(seed, a)*31 + maphash.Comparable(seed, b)
}

// markOf marks a step whose batch is filled in.
func markOf(step *queued, number int) mark {
	sum := math.Float64bits(step.Seconds)
	for _, r := range step.Batch {
		sum = sum*31 + uint64(r.Context<<20+r.Tokens)
	}
	m := mark{line: step.Source.Line, engine: step.Engine, number: number, content: sum, at: step.logged, named: len(step.IDs) > 0}
	if step.Start.Known {
		m.at, m.exact = step.Start, true
	}
	if m.named {
		m.content += maphash.String(seed, step.IDs[len(step.IDs)-1])
	}
	return m
}

// key is equal for a step and its repeat.
func (m mark) key() digest { return m.content ^ digest(m.number)*0x9e3779b97f4a7c15 }

// A history remembers an engine's last steps, through all parts of the run, to find those
// that come again. Steps are counted from 0 in the order that they were first read.
//
// A repeat is the step just before, or the start of a stretch that goes on in the old order. So
// the whole history is searched only where the log jumps, and a step costs a few comparisons.
type history struct {
	recent []memory // a ring
	count  int
	starts []memory // the first steps of the stretches between jumps, which outlast the ring

	cursor    int     // the step after the one that the last repeat matched, or 0
	repeating bool    // the last step was a repeat
	partStart bool    // no step has come since a header, or the start of a later part
	last      float64 // timestamp
	latest    float64

	// Of steps that have only their content to go by: the last one that was like an earlier one,
	// and how many in a row came twice, or in the old order.
	suspected, streak int
}

type memory struct {
	key   digest
	at    float64 // or 0
	index int
}

// isNew warns of a step that is a repeat, and counts those that are missing before a new one as skipped.
func (l *log) isNew(m mark) bool {
	e := l.engine(m.engine)
	h := &e.history
	m.number = min(m.number, maxStepNumber)
	jumps := h.partStart || m.number >= 0 && m.number < e.numbers.next || m.at.Value < h.last
	h.repeating = l.repeats(h, m, jumps)
	h.partStart, h.last = false, m.at.Value
	if h.repeating {
		e.numbers.next, e.numbers.abandoned = max(e.numbers.next, e.numbers.abandoned), 0 // what looked like a restart was an overlap
		l.warnOnce(m.line, repeatedStep, "this step is in the log already, as when lines are doubled or parts overlap; each step is counted once")
		return false
	}
	l.remember(h, memory{m.key(), m.at.Value, h.count}, jumps)
	e.follows = m.number >= 0 && e.numbers.follow(l, m)
	return true
}

func (l *log) remember(h *history, step memory, jumps bool) {
	if h.count == 0 || jumps && len(h.starts) < mostStretches {
		h.starts = append(h.starts, step)
	}
	n := len(h.recent)
	if h.count == n && n < mostRemembered && (n < fewRemembered || l.remembered < allRemembered) {
		h.recent = append(h.recent, make([]memory, max(n, 1))...)
		l.remembered += n
	}
	h.recent[h.count&(len(h.recent)-1)] = step
	h.count++
	h.latest = max(h.latest, step.at)
}

// repeats reports whether the step's number or time proves it a repeat.
func (l *log) repeats(h *history, m mark, jumps bool) bool {
	earlier, known := h.find(m, jumps)
	if !known && h.repeating && h.cursor < h.count-len(h.recent) && m.at.Value <= h.latest && (m.number < 0 || jumps) {
		h.cursor++ // the middle of an overlap that is longer than the ring
		return true
	}
	if !known {
		return false
	}
	inOrder := earlier.index == h.cursor
	h.cursor = earlier.index + 1
	switch apart := math.Abs(m.at.Value - earlier.at); {
	case m.number >= 0: // each copy of a doubled line may have its own timestamp
		return apart <= 1 || !m.at.Known || earlier.at == 0
	case m.exact && !m.named:
		return apart < 1e-3
	case m.named && m.at.Known:
		return apart < 1e-3 || m.exact && earlier.index == h.count-1 && apart < 0.1
	}
	l.suspectRepeat(h, m, earlier.index, inOrder)
	return false
}

// find returns an earlier step with the same number and content.
func (h *history) find(m mark, jumps bool) (earlier memory, known bool) {
	const near, young, sampled = 4, 1024, 4096
	key, oldest, mask := m.key(), max(0, h.count-len(h.recent)), len(h.recent)-1
	for i := h.cursor; i >= max(1, oldest) && i < min(h.cursor+near, h.count); i++ {
		if h.recent[i&mask].key == key {
			return h.recent[i&mask], true
		}
	}
	// Nothing shows a jump within one second, or in a log without numbers and timestamps.
	blind := m.number < 0 && !m.at.Known && (h.count < young || h.count%sampled == 0)
	all := jumps || blind || h.repeating && h.cursor >= oldest
	for i := h.count - 1; i >= oldest; i-- {
		step := h.recent[i&mask]
		if step.key == key {
			return step, true
		}
		if !all && (m.number >= 0 || m.goesOn || !m.at.Known || step.at != m.at.Value || i < h.count-young) {
			break
		}
	}
	return lo.Find(h.starts, func(start memory) bool { return start.key == key })
}

// suspectRepeat takes a step that is like an earlier one, and warns once that is no longer chance.
func (l *log) suspectRepeat(h *history, m mark, index int, inOrder bool) {
	const few, many = 3, 16
	doubled := index == h.count-1
	if doubled && h.count != h.suspected+2 || !doubled && (!inOrder || h.count != h.suspected+1) {
		h.streak = 0
	}
	h.suspected, h.streak = h.count, h.streak+1
	if !l.run.Simulated && (h.partStart || h.streak >= many || h.streak >= few && (m.named || doubled) || m.named && doubled) {
		l.warnOnce(m.line, repeatedStep, "steps come again with the same batch and time, as when lines are doubled or parts overlap; "+
			"no step number or timestamp proves it, so all are counted")
	}
}

// startPart notes a header, or the start of another file.
func (l *log) startPart() {
	for _, e := range l.perEngine {
		e.history.partStart = e.history.count > 0
		e.numbers.abandoned = 0
	}
}

// numbers follows the numbers that a log gives an engine's steps. They reveal lost lines, and
// two servers that the log does not tell apart. Each field is 0 while it has no value.
type numbers struct {
	next      int // the number that follows on
	abandoned int // the number that was due when the count last went back

	gapFrom, gapTo int // the first missing number of the last gap, and the one after its last
	missing        int // of those, how many are counted as skipped
}

// follow takes a new step's number, and reports whether it follows on.
func (n *numbers) follow(l *log, m mark) bool {
	due := n.next
	switch {
	case due == 0, m.number == due:
	case m.number == n.abandoned && n.abandoned > 0:
		l.fail(m.line, fmt.Errorf("step %d goes on with a count that other steps interrupted, so the log mixes servers or ranks that "+
			"it does not name; keep the lines of one, or put each one's name before its lines", m.number))
	case m.number > due && !m.sparse:
		counted := min(m.number-due, l.damaged)
		l.damaged -= counted
		n.gapFrom, n.gapTo, n.missing = due, m.number, m.number-due-counted
		if n.missing > 0 {
			l.skipMany(n.missing, m.line, missingStep, fmt.Sprintf("step %d follows step %d: those between are not in the log", m.number, due-1))
		}
	case m.number < due && n.missing > 0 && m.number >= n.gapFrom && m.number < n.gapTo && due-m.number <= maxLateSteps:
		n.missing-- // a collector has put its line behind the next ones
		l.run.Skipped--
		l.run.SkippedFor[missingStep]--
		return false
	case m.number < due:
		n.abandoned, n.missing = due, 0
	}
	if m.number == n.abandoned+1 { // the count has passed it again
		n.abandoned = 0
	}
	n.next = m.number + 1
	return due > 0 && m.number == due
}

// A span compares an engine's step times with its timestamps. Steps run one after another,
// so times that add up to more than the time that passed overlap, and are not step times.
// It compares sums, since a collector may stamp several steps at once.
type span struct {
	first, last  float64 // timestamps, since they last went back
	steps        int
	busy, passed float64
	longest      float64 // of the steps; a stamp may be of its step's start or of its end
	resolution   float64 // of the timestamps
}

// checkSpan takes an engine's next step.
func (l *log) checkSpan(step *queued) {
	const (
		idle   = 2    // seconds of a gap beyond the step's time; more is a pause, which would hide an overlap
		window = 4096 // steps
	)
	if !step.logged.Known {
		return
	}
	s, at := &l.engine(step.Engine).span, step.logged.Value
	if s.steps > 0 && at < s.last-idle-step.Seconds {
		l.warnTimeGoesBack(step, s.last-at, s.first)
		l.judgeSpan(s)
		s.first = 0
	}
	if s.first == 0 {
		s.first, s.last = at, at
	}
	s.passed += min(at-s.last, max(step.Seconds, s.longest)+idle)
	s.busy, s.longest, s.last, s.steps = s.busy+step.Seconds, max(s.longest, step.Seconds), at, s.steps+1
	if !step.Start.Known {
		s.resolution = 1
	}
	if s.steps == window {
		l.judgeSpan(s)
	}
}

func (l *log) warnTimeGoesBack(step *queued, seconds, first float64) {
	if step.logged.Value >= first {
		l.warnOnce(step.Source.Line, "time goes back", "the timestamps go back by %.0f s, into time that this engine's steps have filled; "+
			"all count as one engine's, so if they are another server's, replay the logs apart", seconds)
	} else if step.logged.Value > 1e8 { // a monotonic clock starts over with its machine
		l.warnOnce(step.Source.Line, "time goes back", "the timestamps go back by %.0f s; give a log's parts oldest first, and its times in UTC", seconds)
	}
}

// judgeSpan warns of an overlap, and starts the sums anew.
func (l *log) judgeSpan(s *span) {
	const tolerance, fewest = 1.2, 5
	available := s.passed + s.longest + s.resolution
	// A pipeline has one batch in each stage.
	if s.steps >= fewest && s.passed > 0 && s.busy > tolerance*available*float64(max(1, l.run.Spec.PP)) {
		l.warnOnce(0, "overlapping times", "the times of %d steps of one engine add up to %s, but their timestamps span %s. So the timer spans more "+
			"than a step (as with overlapped scheduling or a pipeline), or the log mixes servers; efficiency reads about %.1f times too low",
			s.steps, human.Seconds(s.busy), human.Seconds(s.passed), s.busy/(s.passed*float64(s.steps)/float64(s.steps-1)))
	}
	*s = span{first: s.first, last: s.last}
}
