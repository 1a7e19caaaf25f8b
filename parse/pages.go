package parse

import (
	"bytes"
	"cmp"
	"errors"
	"maps"
	"regexp"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

// Pages turns the /metrics pages of some servers into windows: one for each engine, between two of its server's pages.
type Pages struct {
	Every float64        // the seconds that are expected between two pages, or 0
	Lost  map[string]int // the stretches that gave no window, by cause

	servers map[string]*pagedServer
	engines map[engineKey]int // the number of each server's each engine
}

type pagedServer struct {
	last    *Page
	seconds float64 // since the page before that
}

// Run returns what a log of such windows says of itself.
func (p *Page) Run() model.Run {
	spec := p.Spec
	if len(p.engines) > 1 {
		spec.DP, spec.NumGPUBlocks = len(p.engines), 0 // the front end adds up the engines' blocks
	}
	return model.Run{Format: pagesName, Clock: pagesClock, Detail: model.DetailWindows, Simulated: p.Simulated, Spec: spec}
}

// Add returns the windows that end with a server's page. After a restart, or a gap of several
// pages, there is none, and lost has the engines.
func (ps *Pages) Add(server string, page *Page) (windows []model.Step, lost []int) {
	const longestGap = 4.5 // pages
	if ps.servers == nil {
		ps.servers, ps.engines, ps.Lost = map[string]*pagedServer{}, map[engineKey]int{}, map[string]int{}
	}
	s := ps.servers[server]
	if s == nil {
		ps.servers[server] = &pagedServer{last: page}
		return nil, nil
	}
	before, seconds := s.last, page.At.Value-s.last.At.Value
	usual, known := max(ps.Every, s.seconds), s.seconds > 0 // Prometheus may scrape less often than it is asked about
	if page.At.Known && seconds <= 0 {
		return nil, nil // the same page again
	}
	s.last, s.seconds = page, seconds
	_, continuous := page.Counts().Since(before.Counts())
	for _, label := range slices.Sorted(maps.Keys(page.engines)) {
		all := page.engines[label].windowSince(before.engines[label])
		for rank := range page.ranks + 1 {
			key := engineKey{server + "\n" + label, rank}
			ps.engines[key] = lo.ValueOr(ps.engines, key, len(ps.engines))
			step := oneOf(all, page.ranks+1)
			step.Engine, step.Segment, step.Start, step.Seconds = ps.engines[key], server, before.At, seconds
			windows, lost = append(windows, step), append(lost, step.Engine)
		}
	}
	switch {
	case !continuous:
		ps.Lost["restart"]++
	case ps.Every > 0 && known && seconds > longestGap*usual:
		ps.Lost["gap"]++
	default:
		return windows, nil
	}
	return nil, lost
}

func (r seriesSums) windowSince(before seriesSums) model.Step {
	c, _ := countsOf(r).Since(countsOf(before))
	w := &model.Window{
		Running: c[Running].Value, PromptTokens: max(c[PromptTokens].Value-c[CachedTokens].Value, 0), OutputTokens: c[OutputTokens].Value,
		CachedTokens: c[CachedTokens], Requests: c[requestsEnded], Steps: c[stepsRun], Preemptions: c[Preemptions].Value,
		Drafts: c[draftsMade].Value, DraftTokens: c[DraftTokens].Value, AcceptedTokens: c[AcceptedTokens].Value,
	}
	for i, h := range histogramsOf(w) {
		*h = r.histogramSince(before, histogramNames[i])
	}
	return model.Step{Window: w, KVUsage: c[KVUsage], Queue: model.Optional[int]{Value: int(c[Waiting].Value), Known: c[Waiting].Known}}
}

const pagesName, pagesClock = "metrics", "server"

var metricLine = regexp.MustCompile(`^((?:vllm|sglang)[:_]\w+(?:\{.*\})?) +\S+(?: \d+)? *$`)

func isMetric(line []byte) bool {
	return (bytes.HasPrefix(line, []byte("vllm")) || bytes.HasPrefix(line, []byte("sglang"))) && metricLine.Match(line)
}

// savedPages gathers pages to the end, since their order is that of their counters and not of their files' names.
type savedPages struct {
	*log
	pages  []*Page
	text   []byte
	series map[string]bool // of the page in text
}

// add reports false for a line that starts the next page.
func (s *savedPages) add(line []byte) bool {
	match := metricLine.FindSubmatch(line)
	switch {
	case match == nil:
		return true
	case s.series[string(match[1])]:
		return false
	case s.series == nil:
		s.series = map[string]bool{}
	}
	s.series[string(match[1])] = true
	s.text = append(append(s.text, match[0]...), '\n')
	return true
}

// openPages learns the deployment from the first page.
func openPages(l *log) decoder {
	s := &savedPages{log: l}
	for r := range s.scanner.Ahead() {
		if !s.add(r.Text) {
			break
		}
	}
	page, err := ReadPage(s.text)
	if err == nil {
		s.run.Spec, s.run.Simulated = page.Run().Spec, page.Simulated
		s.resolve()
	}
	s.text, s.series = nil, nil
	return decoder{record: s.record, finish: s.finish}
}

func (s *savedPages) record(r *stream.Record) {
	const mostPages, mostSeries = 10_000, 1 << 20
	if !s.add(r.Text) {
		s.endPage(r.Line)
		s.add(r.Text)
	}
	s.within(r.Line, len(s.pages), mostPages, "saved pages")
	s.within(r.Line, len(s.series), mostSeries, "series in a page")
}

func (s *savedPages) endPage(line int) {
	page, err := ReadPage(s.text)
	if err != nil {
		s.fail(line, err)
		return
	}
	s.pages, s.text, s.series = append(s.pages, page), s.text[:0], nil
}

var errUntimed = errors.New("these pages have no times, and count no steps; 'stepload subscribe URL' reads them with their times")

func (s *savedPages) finish() {
	s.endPage(0)
	slices.SortStableFunc(s.pages, func(a, b *Page) int {
		x, y := a.Counts(), b.Counts()
		return cmp.Or(cmp.Compare(a.At.Value, b.At.Value), cmp.Compare(x[serverStart].Value, y[serverStart].Value), cmp.Compare(x[OutputTokens].Value, y[OutputTokens].Value))
	})
	if len(s.pages) == 1 {
		s.warn(0, "one page", "one page tells of all since the server's start; with --join, two tell of the time between them")
		s.pages[0].At = model.Optional[float64]{}
		s.pages = slices.Insert(s.pages, 0, &Page{})
	}
	var pages Pages
	for _, page := range s.pages {
		windows, lost := pages.Add("", page)
		if len(lost) > 0 {
			s.skipMany(1, 0, "restart", "the server started again between two pages, so that time is left out")
		}
		for _, step := range windows {
			if step.Start.Known && page.At.Known {
				s.emitWindow(&queued{Step: step})
			} else {
				s.emitUntimed(step)
			}
		}
	}
}

// emitUntimed makes a window as long as its steps took.
func (s *savedPages) emitUntimed(step model.Step) {
	w := step.Window
	step.Start, step.Seconds = model.Optional[float64]{}, w.Steps.Value*w.ITL.Mean()
	switch {
	case w.PromptTokens+w.OutputTokens == 0:
		s.run.Idle++
	case !w.Steps.Known:
		s.fail(0, errUntimed)
	case !(step.Seconds > 0):
		s.skipMany(1, 0, noTime, "nothing was decoded between two pages, so nothing tells how long that took")
	default:
		s.warnOnce(0, "untimed pages", "the pages have no times, so rates are those while the server had work")
		s.emitWindow(&queued{Step: step})
	}
}
