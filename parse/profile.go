package parse

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

const profileName = "torch-profiler"

// A torch profiler's trace is no series of records, so it is told from the other formats before lines are read.
func profileDescription() Format {
	return Format{
		Name: profileName, Description: "vLLM's or SGLang's profiler trace, a file for each rank",
		Detail: model.DetailTotals, Clocks: []string{"kernels"},
	}
}

var (
	traceStart = regexp.MustCompile(`^\s*\{(?s:.*)"(traceEvents|deviceProperties|baseTimeNanoseconds)"\s*:`)
	traceRank  = regexp.MustCompile(`"distributedInfo"[^}]*?"rank":\s*(\d+)`)
)

// startOf returns what has come of the input so far, without waiting for more.
func startOf(r *bufio.Reader) []byte {
	_, _ = r.Peek(1) // an error comes again with the next read
	start, _ := r.Peek(r.Buffered())
	return start
}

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

func startOfFile(path string) []byte {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return nil
	}
	file, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer file.Close()
	text, err := stream.Decode(file)
	if err != nil {
		return nil
	}
	start, _ := io.ReadAll(io.LimitReader(text, 32<<10))
	return start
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
	log     *log
	classes *classifier
	ranks   map[place]map[int][]rankStep
	world   int  // ranks that the server has
	onHost  bool // no trace has a kernel, as on a CPU
}

// openProfile reads every part, since a step needs all its ranks.
func (l *log) openProfile() (decoder, error) {
	p := &profile{log: l, classes: newClassifier(l.options.KernelPatterns), ranks: map[place]map[int][]rankStep{}, onHost: true}
	for more := true; more; more = l.nextPart(nil) {
		err := p.read()
		if err != nil {
			return decoder{}, l.errorAt(0, err)
		}
	}
	if l.err != nil {
		return decoder{}, l.err
	}
	if len(p.ranks) == 0 {
		return decoder{}, l.errorAt(0, fmt.Errorf("%w: this is a profiler's trace, but it marks no step. Give a worker's trace, not the front end's, "+
			"taken with the CPU activity on, by vLLM 0.12 or later or by SGLang, while requests ran", ErrNoSteps))
	}
	l.options.Name = l.run.Name
	f := format{Format: profileDescription(), open: p.open}
	if p.onHost {
		f.Clocks = []string{"mark"}
	}
	return l.open(f)
}

func (p *profile) read() error {
	l := p.log
	if l.trace == nil {
		return errors.New("this is no profiler's trace; beside one, give a recorder's log with --contexts")
	}
	e, err := readEvents(l.trace, p.classes)
	if err != nil || len(e.marks) == 0 {
		return err
	}
	if len(e.kernels) == 0 && len(e.Devices) > 0 {
		return errors.New("the trace has a GPU and none of its kernels; take it with the profiler's CUDA activity on")
	}
	if len(p.ranks) == 0 {
		l.run.Name, l.run.Spec, p.world = l.options.Name, e.spec(), e.Distributed.World
	}
	at, rank := placeOf(l.options.Name), e.Distributed.Rank
	if p.ranks[at] == nil {
		p.ranks[at] = map[int][]rankStep{}
	}
	p.ranks[at][rank], p.onHost = append(p.ranks[at][rank], e.steps()...), p.onHost && len(e.kernels) == 0
	return nil
}

// spec returns what a trace says of its deployment.
func (e *events) spec() (s model.Spec) {
	const tpGroup = 3 // vLLM and SGLang make it first, after the default group and the world's two
	s.TP, s.ServerVersion = e.Distributed.World, e.Version
	if len(e.Distributed.Groups) > tpGroup {
		s.TP = e.Distributed.Groups[tpGroup].Size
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

func (p *profile) open(l *log) (decoder, error) {
	var steps []*queued
	places := slices.SortedFunc(maps.Keys(p.ranks), func(a, b place) int { return cmp.Or(a.engine-b.engine, a.stage-b.stage) })
	engines := lo.PartitionBy(places, func(at place) int { return at.engine })
	for _, stages := range engines {
		if len(stages) < max(l.deployment.PP, stages[len(stages)-1].stage+1) {
			return decoder{}, errors.New("a pipeline's step needs a trace of each of its stages, with the file names that the server gave them")
		}
		own, err := p.engine(stages)
		if err != nil {
			return decoder{}, err
		}
		steps = append(steps, own...)
	}
	p.placeRanks(len(engines), len(engines[0]))
	l.run.Kernels = p.classes.largest(len(p.ranks[places[0]]))
	slices.SortStableFunc(steps, func(a, b *queued) int { return cmp.Compare(a.logged.Value, b.logged.Value) })
	return decoder{row: func() error {
		if len(steps) == 0 {
			return io.EOF
		}
		l.emit(steps[0])
		steps = steps[1:]
		return nil
	}}, nil
}

// placeRanks says what the ranks beyond one TP group are, if the files' names tell.
func (p *profile) placeRanks(engines, stages int) {
	spec, given := &p.log.run.Spec, p.log.deployment
	groups := p.world / max(spec.TP, 1) / stages
	if stages > 1 {
		spec.PP = stages
	}
	if groups > 1 && engines > 1 {
		spec.DP = groups
	} else if groups > max(given.DP, 1) {
		p.log.warn(0, "other ranks", "the server has %d ranks at TP %d; give all their traces under the server's file names, or --dp", p.world, spec.TP)
	}
}

// engine returns the steps of one engine: the mean of a stage's ranks, and the sum of the stages.
func (p *profile) engine(stages []place) (steps []*queued, err error) {
	l := p.log
	stageSteps := lo.Map(stages, func(at place, _ int) []rankStep {
		ranks := lo.Map(slices.Sorted(maps.Keys(p.ranks[at])), func(rank, _ int) []rankStep { return p.ranks[at][rank] })
		return lo.Map(sameSteps(ranks), func(alike []rankStep, _ int) rankStep { return together(alike, len(ranks)) })
	})
	var marked []rankStep
	for _, parts := range sameSteps(stageSteps) {
		step := parts[0]
		for _, part := range parts[1:] {
			for class, seconds := range part.kernels.Seconds {
				step.kernels.Seconds[class] += seconds
			}
			step.kernels.Wait, step.cut = step.kernels.Wait+part.kernels.Wait, step.cut || part.cut
		}
		step.cut = step.cut || len(parts) < len(stages)
		marked = append(marked, step)
	}
	marked = slices.DeleteFunc(marked, func(s rankStep) bool { return s.requests() == 0 })
	l.run.Idle += len(stageSteps[0]) - len(marked)
	logged, err := l.loggedBatches(marked, stages[0].engine)
	for i, step := range marked {
		if step.cut {
			l.skip(0, unfinishedStep, "a rank's trace lacks some of its kernels, or all")
			continue
		}
		q := &queued{Step: model.Step{Engine: stages[0].engine, Seconds: step.length}, logged: model.Some(step.at), stated: true}
		if logged != nil {
			q.Batch, q.IDs = logged[i].Batch, logged[i].IDs
		} else {
			q.Batch, step.kernels.NoContexts = step.batch(l.options.Context), !step.hasContexts && l.options.Context == 0
			step.kernels.Guessed = !step.hasContexts && l.options.Context > 0
		}
		if !p.onHost {
			q.Kernels, q.Seconds = &step.kernels, lo.Sum(step.kernels.Seconds[:])
		}
		if !step.hasContexts && logged == nil {
			l.run.Detail = model.DetailEstimated
		}
		if q.Batch == nil {
			l.skip(0, damagedStep, "its mark, %s, does not tell its tokens; give a recorder's log of the run with --contexts", step.text)
			continue
		}
		steps = append(steps, q)
	}
	if logged != nil {
		l.run.Detail = model.DetailRequests
	}
	return steps, err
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
func (l *log) loggedBatches(traced []rankStep, engine int) (best []model.Step, err error) {
	const sameTime = 1 // second, between two clocks of one host
	if l.options.ContextLog == nil || len(traced) == 0 {
		return nil, nil
	}
	var recent []model.Step
	matches, apart := 0, math.Inf(1)
	err = l.options.ContextLog(func(step *model.Step) {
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
	switch {
	case err != nil:
	case matches == 0:
		err = fmt.Errorf("the log of --contexts does not have the trace's %d steps; is it of the same run?", len(traced))
	case matches > 1 && apart > sameTime:
		err = fmt.Errorf("%d stretches of the log of --contexts have the trace's batches, and its clock does not tell which is meant", matches)
	}
	return best, err
}
