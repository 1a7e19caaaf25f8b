package parse

import (
	"bytes"
	"strings"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

const keyTime = "execution time:"

var schedulerKeys = []string{keyHeader, keyTime, keyID, keyContext, keyTokens}

// scheduler reads blocks that end in their time.
type scheduler struct {
	blocks
	timer model.Optional[timer]
}

// A timer tells the step's "execution time" from another component's: by the source file
// that logs it, and by the word before it, as in "tool execution time".
type timer struct{ site, word string }

func timerOf(r *stream.Record, f *field) timer {
	lead := bytes.TrimRight(f.lead, " ")
	i := len(lead)
	for i > 0 && stream.IsWord(lead[i-1]) && !stream.IsDigit(lead[i-1]) {
		i--
	}
	if strings.HasSuffix(r.Origin.Container, string(lead[i:])) { // the end of the server's name
		return timer{site: r.Site}
	}
	return timer{r.Site, string(lead[i:])}
}

// likelihood ranks the timers of a process whose headers come from the site.
func (t timer) likelihood(site string) (score int) {
	if t.word == "" {
		score += 2
	}
	if t.site == site {
		score++
	}
	return score
}

func openScheduler(l *log) decoder {
	s := &scheduler{}
	s.blocks = blocks{engines: newEngines[block](l), keys: schedulerKeys, survey: s.survey, field: s.field, close: s.close}
	return s.open()
}

// survey looks at the first steps for the ranks that log them, and for their timer.
func (s *scheduler) survey() {
	const enough = 4 // steps of one process
	steps, sites, timers, best := map[*stream.Origin]int{}, map[*stream.Origin]string{}, map[timer]bool{}, -1
	for r := range s.scanner.Ahead() {
		f := firstField(r.Text, keyHeader, keyTime)
		if f.key == keyHeader {
			steps[r.Origin], sites[r.Origin] = steps[r.Origin]+1, r.Site
		} else if f.key == keyTime && steps[r.Origin] > 0 {
			s.nominate(r.Origin)
			t := timerOf(r, f)
			timers[t] = true
			if t.likelihood(sites[r.Origin]) > best {
				best, s.timer = t.likelihood(sites[r.Origin]), model.Some(t)
			}
		}
		if steps[r.Origin] > enough {
			break
		}
	}
	if len(timers) > 1 && best < (timer{}).likelihood("") {
		s.warn(0, "several timers", "several kinds of line have an execution time; the one read is %q", "["+s.timer.Value.site+"] "+s.timer.Value.word+" "+keyTime)
	}
}

func (s *scheduler) field(p *process[block], r *stream.Record, f *field) bool {
	switch {
	case f.key == keyHeader && s.begin(p, r):
		p.state.header(r, f)
	case f.key == keyTime && p.counted:
		if !s.timer.Known {
			s.timer = model.Some(timerOf(r, f))
		}
		if timerOf(r, f) == s.timer.Value {
			s.time(&p.state, r, f)
		}
	}
	return true
}

// time holds back a step that follows one without a time, in case a second time comes.
func (s *scheduler) time(b *block, r *stream.Record, f *field) {
	switch {
	case b.stage == between && len(b.waiting) == 0:
		s.skip(r.Line, damagedStep, "an execution time has no batch before it")
	case b.stage == between:
		s.skip(b.waiting[0].Source.Line, damagedStep, "two steps are followed by two times, so the log mixes steps that it does not label")
		b.waiting = nil
	case !b.takeTime(r, f):
	case b.lacksTime:
		b.waiting = []lateStep{{queued: b.step.clone()}}
	default:
		s.emit(&b.step)
	}
}

func (s *scheduler) close(b *block, why string) {
	if len(b.waiting) > 0 {
		s.emit(&b.waiting[0].queued)
		b.waiting = nil
	}
	b.close(why, keyTime)
}
