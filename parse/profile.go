package parse

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
)

// A torch profiler's trace is no series of records, so it is told from the other formats before lines are read.
var (
	traceStart = regexp.MustCompile(`^\s*\{(?s:.*)"(traceEvents|deviceProperties|baseTimeNanoseconds)"\s*:`)
	traceRank  = regexp.MustCompile(`"distributedInfo"[^}]*?"rank":\s*(\d+)`)
)

// AreRanks reports whether the files are profiler traces, no two of the same rank.
func AreRanks(paths []string) bool {
	ranks, ok := ranksOf(paths)
	return ok && len(lo.FindDuplicates(ranks)) == 0
}

func ranksOf(paths []string) (ranks []string, allTraces bool) {
	for _, path := range paths {
		start := startOfFile(path)
		if !traceStart.Match(start) {
			return nil, false
		}
		rank := traceRank.FindSubmatch(start) // the front end's has none
		if rank != nil {
			ranks = append(ranks, fmt.Sprint(placeOf(path), string(rank[1])))
		}
	}
	return ranks, true
}

// A place is a rank's data-parallel engine and pipeline stage, which only its file's name tells.
type place struct{ engine, stage int }

var enginePart, stagePart = regexp.MustCompile(`(?:^|_)dp(\d{1,3})_.*rank\d|-DP-(\d{1,3})\b`), regexp.MustCompile(`(?:^|_)pp(\d{1,3})_.*rank\d|-PP-(\d{1,3})\b`)

// placeOf reads vLLM's dp0_pp1_tp0_rank2.TIME.pt.trace.json, and SGLang's TIME-TP-0-DP-0-PP-1.trace.json.
func placeOf(path string) place {
	number := func(part *regexp.Regexp) int {
		return wholeNumber(strings.Join(lo.Drop(part.FindStringSubmatch(filepath.Base(path)), 1), ""))
	}
	return place{number(enginePart), number(stagePart)}
}

// A profile is the traces of a run's ranks.
type profile struct {
	*log
	classes *classifier
	ranks   map[place]map[int][]rankStep
	world   int  // ranks that the server has
	onHost  bool // no trace has a kernel, as on a CPU
	steps   []*queued
}

// openProfile reads every part, since a step needs all its ranks.
func (l *log) openProfile() decoder {
	p := &profile{log: l, classes: newClassifier(l.options.KernelPatterns), ranks: map[place]map[int][]rankStep{}, onHost: true}
	for more := true; more; more = l.nextPart(nil) {
		l.fail(0, p.read())
	}
	if len(p.ranks) == 0 {
		l.fail(0, fmt.Errorf("%w: this is a profiler's trace, but it marks no step. Give a worker's trace, not the front end's, "+
			"taken with the CPU activity on, by vLLM 0.12 or later or by SGLang, while requests ran", ErrNoSteps))
	}
	if l.err != nil {
		return decoder{}
	}
	l.options.Name = l.run.Name
	f := format{profileDescription, syntax{open: p.open}}
	if p.onHost {
		f.Clocks = []string{"mark"}
	}
	return l.open(f)
}

func (p *profile) read() error {
	if p.trace == nil {
		return errors.New("this is no profiler's trace; beside one, give a recorder's log with --contexts")
	}
	e, err := readEvents(p.trace, p.classes)
	switch {
	case err != nil || len(e.marks) == 0:
		return err
	case len(e.kernels) == 0 && len(e.Devices) > 0:
		return errors.New("the trace has a GPU and none of its kernels; take it with the profiler's CUDA activity on")
	case slices.ContainsFunc(e.marks, func(m markEvent) bool { return m.process != e.marks[0].process }):
		return errors.New("the traces of several ranks are merged in this one, so a kernel's step cannot be told; give each rank's own file")
	case len(p.ranks) == 0:
		p.run.Name, p.run.Spec, p.world = p.options.Name, e.spec(), e.Distributed.World
	}
	at, rank := placeOf(p.options.Name), e.Distributed.Rank
	if p.ranks[at] == nil {
		p.ranks[at] = map[int][]rankStep{}
	}
	p.ranks[at][rank], p.onHost = append(p.ranks[at][rank], e.steps()...), p.onHost && len(e.kernels) == 0
	return nil
}

// spec returns what a trace says of its deployment.
func (e *events) spec() model.Spec {
	const tpGroup = 3 // where groups have no names: it comes after the default group and the world's two
	s := model.Spec{TP: e.Distributed.World, ServerVersion: e.Version}
	for i, group := range e.Distributed.Groups {
		if i == tpGroup && !strings.Contains(group.Name, ":") || group.Name == "tp:device" {
			s.TP = group.Size
		}
	}
	if strings.HasPrefix(e.marks[0].text, "step[") {
		s.Server = "sglang"
	}
	for _, d := range lo.Slice(e.Devices, 0, 1) {
		// ROCm leaves the name empty.
		s.Device = cmp.Or(d.Name, map[[2]int]string{{304, 192}: "mi300x", {304, 256}: "mi325x", {256, 288}: "mi355x"}[[2]int{d.SMs, int(math.Round(d.Memory / (1 << 30)))}])
	}
	known, err := model.LookupDevice(s.Device)
	if err == nil {
		s.Device = known.ID
	}
	return s
}

func (p *profile) open(l *log) decoder {
	places := slices.SortedFunc(maps.Keys(p.ranks), func(a, b place) int { return cmp.Or(a.engine-b.engine, a.stage-b.stage) })
	engines := lo.PartitionBy(places, func(at place) int { return at.engine })
	for _, stages := range engines {
		if len(stages) < max(l.deployment.PP, stages[len(stages)-1].stage+1) {
			l.fail(0, errors.New("a pipeline's step needs a trace of each of its stages, with the file names that the server gave them"))
		}
		p.addEngine(stages)
	}
	p.placeRanks(engines[len(engines)-1])
	if !p.onHost {
		l.run.Kernels = p.classes.largest(len(p.ranks[places[0]]))
	}
	slices.SortStableFunc(p.steps, func(a, b *queued) int { return cmp.Compare(a.logged.Value, b.logged.Value) })
	return decoder{row: func() error {
		if len(p.steps) == 0 {
			return io.EOF
		}
		l.emit(p.steps[0])
		p.steps = p.steps[1:]
		return nil
	}}
}

// placeRanks says what the ranks are, as far as the files' names tell. last is the stages of the last engine.
func (p *profile) placeRanks(last []place) {
	spec, stages, engine := &p.run.Spec, len(last), last[0].engine
	spec.TP = min(spec.TP, p.world/stages)
	if stages > 1 {
		spec.PP = stages
	}
	// Engines that step together number their ranks through. Under SGLang's DP attention they even share one TP group.
	before := lo.Min(lo.Keys(p.ranks[last[0]])) / max(engine, 1)
	if spec.Server != "sglang" { // which numbers a stage's ranks first
		before /= stages
	}
	if engine > 0 && before > 0 {
		spec.TP = min(spec.TP, before)
	}
	switch groups := p.world / max(spec.TP, 1) / stages; {
	case groups > 1 && engine > 0:
		spec.DP = groups
	case groups > max(p.deployment.DP, 1):
		p.warn(0, "other ranks", "the server has %d ranks at TP %d; give all their traces under the server's file names, or --dp", p.world, spec.TP)
	}
}

// marked returns the busy steps of one engine: the mean of a stage's ranks, and the sum of the stages.
func (p *profile) marked(stages []place) (steps []rankStep) {
	stageSteps := lo.Map(stages, func(at place, _ int) []rankStep {
		ranks := lo.Map(slices.Sorted(maps.Keys(p.ranks[at])), func(rank, _ int) []rankStep { return p.ranks[at][rank] })
		return lo.Map(sameSteps(ranks), func(alike []rankStep, _ int) rankStep { return together(alike, len(ranks)) })
	})
	for _, parts := range sameSteps(stageSteps) {
		step := parts[0]
		step.cut = step.cut || len(parts) < len(stages)
		for _, part := range parts[1:] {
			step.add(part, 1)
		}
		if step.requests() == 0 {
			p.run.Idle++
		} else {
			steps = append(steps, step)
		}
	}
	return steps
}

func (p *profile) addEngine(stages []place) {
	marked, context := p.marked(stages), p.options.Context
	logged := p.loggedBatches(marked, stages[0].engine)
	for i, step := range marked {
		q := &queued{Step: model.Step{Engine: stages[0].engine, Seconds: step.length}, logged: model.Some(step.at), stated: true}
		q.Batch = step.batch(context, p.drafts)
		if logged != nil {
			q.Batch, q.IDs, p.run.Detail = logged[i].Batch, logged[i].IDs, model.DetailRequests
		} else if !step.hasContexts {
			step.kernels.NoContexts, step.kernels.Guessed, p.run.Detail = context == 0, context > 0, model.DetailEstimated
		}
		if !p.onHost {
			q.Kernels, q.Seconds = &step.kernels, lo.Sum(step.kernels.Seconds[:])
		}
		switch {
		case step.cut:
			p.skip(0, unfinishedStep, "a rank's trace lacks some of its kernels, or all")
		case q.Batch == nil && step.verifies:
			p.skip(0, damagedStep, "its mark, %s, does not tell its draft tokens; give them with --speculative", step.text)
		case q.Batch == nil:
			p.skip(0, damagedStep, "its mark, %s, does not tell its tokens; give a recorder's log of the run with --contexts", step.text)
		default:
			p.steps = append(p.steps, q)
		}
	}
}

// sameSteps returns, for each step of the first rank, that step of every rank whose trace has it. Profilers
// that began at different steps are brought in line by the clock.
func sameSteps(ranks [][]rankStep) [][]rankStep {
	steps := lo.Map(ranks[0], func(s rankStep, _ int) []rankStep { return []rankStep{s} })
	for _, other := range ranks[1:] {
		shift := 0
		if !slices.EqualFunc(ranks[0], other, func(a, b rankStep) bool { return a.text == b.text }) {
			later := max(ranks[0][0].at, other[0].at)
			shift = nearest(other, later) - nearest(ranks[0], later)
		}
		for i := max(0, -shift); i < min(len(steps), len(other)-shift); i++ {
			if other[i+shift].text == steps[i][0].text {
				steps[i] = append(steps[i], other[i+shift])
			}
		}
	}
	return steps
}

func nearest(steps []rankStep, at float64) int {
	_, i := lo.MinIndexBy(steps, func(a, b rankStep) bool { return math.Abs(a.at-at) < math.Abs(b.at-at) })
	return i
}

// loggedBatches finds an engine's traced steps in another log of the run: the stretch with the same requests and
// tokens. In a steady decode many have those, and the clock decides. It returns nil if no log was given.
func (l *log) loggedBatches(traced []rankStep, engine int) (best []model.Step) {
	const sameTime = 1 // second, between two clocks of one host
	if l.options.ContextLog == nil || len(traced) == 0 {
		return nil
	}
	var recent []model.Step
	matches, apart := 0, math.Inf(1)
	err := l.options.ContextLog(func(step *model.Step) {
		if step.Engine != engine {
			return
		}
		recent = append(recent[max(0, len(recent)+1-len(traced)):], step.Clone())
		if !slices.EqualFunc(traced, recent, rankStep.describes) {
			return
		}
		matches++
		gap := math.Abs(recent[0].Start.Value - traced[0].at)
		if gap < apart {
			best, apart = slices.Clone(recent), gap
		}
	})
	l.fail(0, err)
	if matches == 0 {
		l.fail(0, fmt.Errorf("the log of --contexts does not have the trace's %d steps; is it of the same run?", len(traced)))
	} else if matches > 1 && apart > sameTime {
		l.fail(0, fmt.Errorf("%d stretches of the log of --contexts have the trace's batches, and its clock does not tell which is meant", matches))
	}
	return best
}
