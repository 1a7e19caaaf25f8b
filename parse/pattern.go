package parse

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/dlclark/regexp2/v2"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

// Limits on a user's pattern, which may backtrack.
const (
	matchTimeout   = time.Second
	maxBacktrack   = 1 << 20 // slots
	maxPatternLine = 1 << 20 // bytes; a longer record is not searched

	// All matches together may take the grace and this much for each byte, a hundred times the usual.
	matchGrace   = 5 * time.Second
	matchPerByte = 10 * time.Microsecond
)

var errBacktracks = errors.New("--pattern backtracks too much on this line; avoid a repeat inside a repeat, such as (\\d+ ?)+")

func patternDescription() Format {
	return Format{Name: "pattern", Description: "your own text, with --pattern", Detail: model.DetailRequests, Clocks: []string{}}
}

// pattern reads a step from each match of a user's pattern.
type pattern struct {
	log    *log
	re     *regexp2.Regexp
	fields fields
	own    *ownStep
	ranks  *engines[struct{}]

	runes   []rune
	overrun time.Duration // what the matches have taken beyond their allowance
}

func patternFormat(l *log, expression string) (format, error) {
	re, err := regexp2.Compile(strings.ReplaceAll(expression, "(?P<", "(?<"), regexp2.OptionMaxBacktrackingStackSize(maxBacktrack))
	if err != nil {
		return format{}, err
	}
	re.MatchTimeout = matchTimeout
	p := &pattern{log: l, re: re, ranks: newEngines[struct{}](l)}
	for _, name := range re.GetGroupNames() {
		if !stream.IsDigit(name[0]) {
			err := p.fields.add(name, name)
			if err != nil {
				return format{}, fmt.Errorf("in the name of a group: %w", err)
			}
		}
	}
	err = p.fields.check()
	if err != nil {
		return format{}, fmt.Errorf("it needs named groups, as in (?<tokens>[\\d ]+); %w", err)
	}
	return format{
		Format: p.fields.format(patternDescription()),
		whole:  true,
		starts: func(line []byte) bool { return p.find(line, l.scanner.Line()) != nil },
		message: func(line []byte) int {
			m := p.find(line, l.scanner.Line())
			if m != nil {
				return len(string(p.runes[:m.RuneIndex]))
			}
			return -1
		},
		sure:   true,
		open:   p.open,
		absent: func(first []byte) string { return fmt.Sprintf("no line matches --pattern; the first is %.200q", first) },
	}, nil
}

// open looks at the first steps for the ranks that log them.
func (p *pattern) open(l *log) (decoder, error) {
	const enough = 4
	p.own = newOwnStep(l, p.fields)
	steps := map[*stream.Origin]int{}
	for r := range l.scanner.Ahead() {
		if p.match(r) != nil {
			p.ranks.nominate(r.Origin)
			steps[r.Origin]++
		}
		if steps[r.Origin] == enough || l.err != nil {
			break
		}
	}
	return decoder{record: p.record, finish: p.ranks.checkRanks}, nil
}

// match searches the message and then, for a pattern that has the logger's prefix in it, the whole line.
func (p *pattern) match(r *stream.Record) *regexp2.Match {
	m := p.find(r.Text, r.Line)
	if m == nil && len(r.Full) > len(r.Text) {
		m = p.find(r.Full, r.Line)
	}
	return m
}

func (p *pattern) find(line []byte, number int) *regexp2.Match {
	if p.log.err != nil || !p.log.within(number, len(line), maxPatternLine, "bytes in a line for --pattern") {
		return nil
	}
	p.runes = bytes.Runes(line)
	return p.timed(number, len(p.runes), func() (*regexp2.Match, error) { return p.re.FindRunesMatch(p.runes) })
}

// timed runs a search, and ends the reading if it or all together take too long.
func (p *pattern) timed(line, size int, search func() (*regexp2.Match, error)) *regexp2.Match {
	start := time.Now()
	m, err := search()
	if err != nil { // the clock also runs while the program is stopped or starved
		m, err = search()
	}
	p.overrun += min(time.Since(start), matchTimeout) - time.Duration(size)*matchPerByte
	if err != nil || p.overrun > matchGrace {
		p.log.fail(line, errBacktracks)
		return nil
	}
	return m
}

func (p *pattern) record(r *stream.Record) {
	m := p.match(r)
	if m == nil {
		p.log.other(r)
		if r.Cut && p.log.options.NextPart != nil {
			p.log.warn(r.Line, "open end", "the part ends inside a line, so a step may be lost; join such parts with cat")
		}
	}
	for ; m != nil; m = p.timed(r.Line, 0, func() (*regexp2.Match, error) { return p.re.FindNextMatch(m) }) {
		writer := p.ranks.of(r)
		if p.ranks.beginStep(writer, r.Line) {
			p.step(r, m, writer.engine)
		}
	}
}

func (p *pattern) step(r *stream.Record, m *regexp2.Match, engine int) {
	p.own.begin(r.Line)
	p.own.step.Engine = engine
	for i := range p.fields {
		group := m.GroupByName(p.fields[i].name)
		for _, capture := range group.Captures { // a group inside a repeat has one for each request
			p.own.set(&p.fields[i], []byte(capture.String()))
		}
		if p.fields[i].makesStep() && p.own.err == nil && p.splitsNumber(m, group) {
			p.own.err = fmt.Errorf("the group %s takes %.40q, which is only part of a number; make --pattern match all of it, or the text around it", group.Name, group.String())
		}
	}
	if r.Cut && !p.endsSafely(m) {
		p.log.skip(r.Line, unfinishedStep, "the file ends without a newline, so its last value may be cut short; add one if the line is whole")
		return
	}
	if !p.own.step.Start.Known {
		p.own.step.endedAt(r.Stamp)
	}
	server := "" // the ranks have told the servers apart, unless the pattern numbers the engines
	if p.fields.find(roleEngine) != nil {
		server = r.Origin.Container
	}
	p.own.emit(server)
}

// splitsNumber reports whether a group begins or ends among a number's digits, as after a
// greedy ".*", or where "\d+" meets "31.5". A comma that the pattern goes on to match is taken
// for a separator.
func (p *pattern) splitsNumber(m *regexp2.Match, group *regexp2.Group) bool {
	if len(group.Captures) == 0 || group.RuneLength == 0 {
		return false
	}
	is := func(at int, chars string) bool {
		return at >= 0 && at < len(p.runes) && strings.ContainsRune(chars, p.runes[at])
	}
	const digits = "0123456789"
	start, end := group.Captures[0].RuneIndex, group.RuneIndex+group.RuneLength
	if is(start, digits+".") && is(start-1, digits) || is(start, digits) && is(start-1, ".") && is(start-2, digits) {
		return true
	}
	last := end == m.RuneIndex+m.RuneLength
	return is(end-1, digits+".") && is(end, digits) || is(end-1, digits) && is(end+1, digits+"+-") && (is(end, ".eE") || last && is(end, ","))
}

// endsSafely reports whether the match goes on with fixed text after its last value.
func (p *pattern) endsSafely(m *regexp2.Match) bool {
	end := 0
	for _, f := range p.fields {
		group := m.GroupByName(f.name)
		if len(group.Captures) > 0 {
			end = max(end, group.RuneIndex+group.RuneLength)
		}
	}
	after := string(p.runes[end:max(end, m.RuneIndex+m.RuneLength)])
	return strings.Trim(after, " \t,;|") != ""
}
