package parse

import (
	"cmp"
	_ "embed"
	"fmt"
	"io"
	"math"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
)

//go:embed kernels.yaml
var builtInClasses string

var builtInPatterns = sync.OnceValue(func() []KernelPattern { return lo.Must(ReadKernelPatterns(strings.NewReader(builtInClasses))) })

// A KernelPattern gives a class to the kernels in whose names it is found.
type KernelPattern struct {
	Names *regexp.Regexp
	Class model.Class
}

// ReadKernelPatterns reads a file in the form of kernels.yaml.
func ReadKernelPatterns(r io.Reader) (patterns []KernelPattern, err error) {
	var file struct {
		Classes []struct {
			Class model.Class `yaml:"class"`
			Names []string    `yaml:"names"`
		} `yaml:"classes"`
	}
	err = document.Decode(r, "stepcheck.kernel-classes/1", &file)
	if err != nil {
		return nil, err
	}
	for _, entry := range file.Classes {
		for _, text := range entry.Names {
			names, err := regexp.Compile("(?i)" + text)
			if err != nil {
				return nil, fmt.Errorf("a name for %s: %w", entry.Class, err)
			}
			patterns = append(patterns, KernelPattern{names, entry.Class})
		}
	}
	return patterns, nil
}

// A classifier numbers the names of kernels, and adds up each one's time.
type classifier struct {
	patterns []KernelPattern
	numbers  map[string]uint32
	names    []model.KernelSum
	sums     map[model.KernelSum]*model.KernelSum // by name and class
}

func newClassifier(own []KernelPattern) *classifier {
	return &classifier{patterns: slices.Concat(own, builtInPatterns()), numbers: map[string]uint32{}, sums: map[model.KernelSum]*model.KernelSum{}}
}

func (c *classifier) number(name []byte) uint32 {
	n, seen := c.numbers[string(name)]
	if !seen {
		pattern := lo.FindOrElse(c.patterns, KernelPattern{Class: model.Other}, func(p KernelPattern) bool { return p.Names.Match(name) })
		n = uint32(len(c.names))
		c.names = append(c.names, model.KernelSum{Name: string(name), Class: pattern.Class, Unknown: pattern.Names == nil})
		c.numbers[c.names[n].Name] = n
	}
	return n
}

// largest returns the sums, the largest first, as means over so many ranks.
func (c *classifier) largest(ranks int) (sums []model.KernelSum) {
	for _, sum := range c.sums {
		sum.Seconds, sum.Calls = sum.Seconds/float64(ranks), (sum.Calls+ranks-1)/ranks
		sums = append(sums, *sum)
	}
	slices.SortFunc(sums, func(a, b model.KernelSum) int {
		return cmp.Or(cmp.Compare(b.Seconds, a.Seconds), cmp.Compare(a.Name, b.Name))
	})
	return sums
}

// A rankStep is a step as one rank took it.
type rankStep struct {
	stepMark
	at, length  float64 // of its mark, in seconds; the first in Unix time
	kernels     model.Kernels
	collectives []float32 // the microseconds of each
	tokens      int       // as the KV cache's kernel tells them; 0 if it does not
	cut         bool      // a trace lacks some of it
}

// add adds one nth of another's times.
func (s *rankStep) add(other rankStep, n float64) {
	for class, seconds := range other.kernels.Seconds {
		s.kernels.Seconds[class] += seconds / n
	}
	s.kernels.Wait, s.cut = s.kernels.Wait+other.kernels.Wait/n, s.cut || other.cut
}

// steps reduces the events to a step for each mark.
func (e *events) steps() (steps []rankStep) {
	const leastBefore, whole = 3, 0.75 // a last step with under that share of any other's kernels was cut short
	var kernels []kernel
	var counts []int
	if slices.ContainsFunc(e.marks, func(m markEvent) bool { return strings.HasPrefix(m.text, "step[TARGET_VERIFY") }) {
		// The releases of SGLang that write this mark call the drafter's passes decodes.
		e.marks = slices.DeleteFunc(e.marks, func(m markEvent) bool { return strings.HasPrefix(m.text, "step[DECODE") })
	}
	all := e.byStep()
	_, last, _ := lo.FindLastIndexOf(all, func(bursts []burst) bool { return len(bursts) > 0 })
	for i, bursts := range all {
		kernels = kernels[:0]
		for _, b := range bursts {
			for n := b.first; n < b.end; n++ {
				kernels = append(kernels, e.kernels[n/kernelsInChunk][n%kernelsInChunk])
			}
		}
		slices.SortStableFunc(kernels, func(a, b kernel) int { return cmp.Compare(a.start, b.start) })
		m := e.marks[i]
		step := rankStep{stepMark: m.stepMark, at: e.Base/1e9 + m.start/1e6, length: m.length / 1e6}
		step.cut = last >= 0 && len(kernels) == 0 || i == last && len(counts) >= leastBefore && float64(len(kernels)) < whole*float64(slices.Min(counts))
		if m.requests() > 0 && !step.cut {
			e.classes.measure(&step, kernels)
			counts = append(counts, len(kernels))
		}
		steps = append(steps, step)
	}
	return steps
}

// measure fills in what a step's kernels say, given in order of time.
func (c *classifier) measure(step *rankStep, kernels []kernel) {
	classes := c.classesOf(kernels)
	shares, idle := shareTime(kernels)
	step.kernels.Idle = idle / 1e6
	for i, k := range kernels {
		key := c.names[k.name]
		key.Class = classes[i]
		if c.sums[key] == nil {
			c.sums[key] = new(key)
		}
		sum := c.sums[key]
		sum.Seconds, sum.Calls = sum.Seconds+shares[i]/1e6, sum.Calls+1
		step.kernels.Seconds[key.Class] += shares[i] / 1e6
		if key.Class == model.Communication {
			step.collectives = append(step.collectives, k.length)
		}
		if step.countsOnly && step.tokens == 0 && strings.Contains(key.Name, "_and_cache") { // it has a block for each token
			step.tokens = int(k.rows)
		}
	}
}

// classesOf tells the head from the other GEMMs, unless a pattern has: it is the step's last. Where a drafter
// follows, its likes are heads too, and so is any that dwarfs the first layers' GEMMs, if those are far fewer than the layers.
func (c *classifier) classesOf(kernels []kernel) []model.Class {
	const alike, fewer = 0.25, 16
	classes := lo.Map(kernels, func(k kernel, _ int) model.Class { return c.names[k.name].Class })
	gemms := lo.Filter(lo.Range(len(kernels)), func(i, _ int) bool {
		return classes[i] == model.GEMM && !strings.Contains(c.names[kernels[i].name].Name, "splitKreduce")
	})
	if len(gemms) == 0 || slices.Contains(classes, model.Head) {
		return classes
	}
	last := gemms[len(gemms)-1]
	layers := lo.Max(lo.Map(gemms[:len(gemms)/2], func(i, _ int) float32 { return kernels[i].length }))
	heads := lo.Filter(gemms, func(i, _ int) bool {
		return kernels[i].length > 2*layers || kernels[i].name == kernels[last].name && math.Abs(float64(kernels[i].length/kernels[last].length)-1) < alike
	})
	if fewer*len(heads) > len(gemms) {
		heads = nil
	}
	for _, i := range append(heads, last) {
		classes[i] = model.Head
	}
	return classes
}

// shareTime returns each kernel's part of the time in which any ran, and the gaps between them.
// Those that run at once have equal parts of that stretch.
func shareTime(kernels []kernel) (shares []float64, idle float64) {
	shares = make([]float64, len(kernels))
	end := func(i int) float64 { return kernels[i].start + float64(kernels[i].length) }
	var running []int
	for now, next := math.Inf(-1), 0; next < len(kernels) || len(running) > 0; {
		until := math.Inf(1)
		if next < len(kernels) {
			until = kernels[next].start
		}
		for _, i := range running {
			until = min(until, end(i))
		}
		for _, i := range running {
			shares[i] += (until - now) / float64(len(running))
		}
		if len(running) == 0 && next > 0 {
			idle += until - now
		}
		now = until
		if next < len(kernels) && kernels[next].start <= now {
			running, next = append(running, next), next+1
		}
		running = slices.DeleteFunc(running, func(i int) bool { return end(i) <= now })
	}
	return shares, idle
}

// together returns the mean of the ranks' steps. No collective ends before the last rank has begun it, so
// the shortest of its kernels is the communication, and what the others take beyond that is a wait.
func together(ranks []rankStep, traced int) rankStep {
	step, n := ranks[0], float64(len(ranks))
	step.kernels, step.collectives, step.cut = model.Kernels{}, slices.Clone(step.collectives), len(ranks) < traced
	var spent float64
	for _, r := range ranks {
		step.add(r, n)
		step.kernels.Idle += r.kernels.Idle / n
		spent += float64(lo.Sum(r.collectives)) / n
		if len(r.collectives) != len(step.collectives) { // they cannot be paired
			r.collectives, step.collectives = []float32{lo.Sum(r.collectives)}, []float32{lo.Sum(step.collectives)}
		}
		for i, length := range r.collectives {
			step.collectives[i] = min(step.collectives[i], length)
		}
	}
	if spent > 0 && n > 1 {
		step.kernels.Wait = step.kernels.Seconds[model.Communication] * max(0, 1-float64(lo.Sum(step.collectives))/spent)
		step.kernels.Seconds[model.Communication] -= step.kernels.Wait
	}
	return step
}
