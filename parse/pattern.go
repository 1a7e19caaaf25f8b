package parse

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/dlclark/regexp2/v2"
	"github.com/samber/lo"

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

// pattern reads a step from each match of a user's pattern.
type pattern struct {
	*ownEntry
	re    *regexp2.Regexp
	ranks *engines[struct{}]

	runes   []rune
	overrun time.Duration // what the matches have taken beyond their allowance
}

func patternFormat(l *log, expression string) ([]format, error) {
	re, err := regexp2.Compile(strings.ReplaceAll(expression, "(?P<", "(?<"), regexp2.OptionMaxBacktrackingStackSize(maxBacktrack))
	if err != nil {
		return nil, fmt.Errorf("--pattern: %w", err)
	}
	re.MatchTimeout = matchTimeout
	var fields ownFields
	for _, name := range re.GetGroupNames() {
		if !stream.IsDigit(name[0]) {
			err = cmp.Or(err, fields.add(name, name))
		}
	}
	err = cmp.Or(err, fields.check())
	if err != nil {
		return nil, fmt.Errorf("--pattern: it needs named groups, as in (?<tokens>[\\d ]+); %w", err)
	}
	p := &pattern{ownEntry: newOwnEntry(l, fields), re: re, ranks: newEngines[struct{}](l)}
	starts := func(line []byte) bool { return p.start(line) >= 0 }
	absent := func(first []byte) string { return fmt.Sprintf("no line matches --pattern; the first is %.200q", first) }
	return []format{{fields.describe(patternDescription), syntax{starts: starts, message: p.start, whole: true, sure: true, open: p.open, absent: absent}}}, nil
}

// start returns where the line's first match starts, or -1.
func (p *pattern) start(line []byte) int {
	m := p.find(line, p.log.scanner.Line())
	if m == nil {
		return -1
	}
	return len(string(p.runes[:m.RuneIndex]))
}

// open looks at the first steps for the ranks that log them.
func (p *pattern) open(l *log) decoder {
	const enough = 4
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
	return decoder{record: p.record, finish: p.ranks.checkRanks}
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
			p.step(r, m, writer.key)
		}
	}
}

func (p *pattern) step(r *stream.Record, m *regexp2.Match, engine engineKey) {
	p.begin(r.Line)
	p.rank, p.hasContext, p.hasTokens = engine.dp, true, true
	end := 0 // of the last value
	for i, f := range p.fields {
		group := m.GroupByName(f.name)
		// A group inside a repeat has a capture for each request.
		p.texts[i] = strings.Join(lo.Map(group.Captures, func(c regexp2.Capture, _ int) string { return c.String() }), " ")
		if p.texts[i] == "" {
			continue
		}
		end = max(end, group.RuneIndex+group.RuneLength)
		if f.makesStep() && p.splitsNumber(m, group) {
			p.log.skipDamaged(r.Line, fmt.Errorf("the group %s takes %.40q, which is only part of a number; make --pattern match all of it, or the text around it", f.name, group.String()))
			return
		}
	}
	if r.Cut && strings.Trim(string(p.runes[end:max(end, m.RuneIndex+m.RuneLength)]), " \t,;|") == "" { // no fixed text follows it
		p.log.skip(r.Line, unfinishedStep, "the file ends without a newline, so its last value may be cut short; add one if the line is whole")
	} else if p.readTexts() {
		if !p.Start.Known {
			p.endedAt(r.Stamp)
		}
		p.emit(engine.server)
	}
}

// splitsNumber reports whether a group begins or ends among a number's digits, as after a
// greedy ".*", or where "\d+" meets "31.5". A comma that the pattern goes on to match is taken
// for a separator.
func (p *pattern) splitsNumber(m *regexp2.Match, group *regexp2.Group) bool {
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
