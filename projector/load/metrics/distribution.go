package metrics

import (
	"maps"
	"math"
	"math/bits"
	"slices"
	"sort"
	"time"
)

// denseMicros is the time below which values are counted in a table, not a map. Nearly all
// gaps between tokens are, so they take the same memory however many there are.
const denseMicros = 1 << 18

// A histogram collects times: with append, or with add, but not with both.
type histogram struct {
	list   []time.Duration
	counts []int64 // by microsecond
	rest   map[time.Duration]int64
}

func (h *histogram) append(t time.Duration) { h.list = append(h.list, t) }

func (h *histogram) clone() histogram {
	return histogram{list: slices.Clone(h.list), rest: maps.Clone(h.rest)}
}

// round bounds the memory, by counting the times with their first 14 binary digits.
func (h *histogram) round() {
	rounded := map[time.Duration]int64{}
	add := func(t time.Duration, n int64) { rounded[t.Round(1<<max(bits.Len64(uint64(t.Abs()))-14, 0))] += n }
	for t, n := range h.rest {
		add(t, n)
	}
	for _, t := range h.list {
		add(t, 1)
	}
	h.list, h.rest = h.list[:0], rounded
}

// add counts a time of whole microseconds n times.
func (h *histogram) add(t time.Duration, n int) {
	micros := int(t / time.Microsecond)
	if micros < 0 || micros >= denseMicros {
		if h.rest == nil {
			h.rest = map[time.Duration]int64{}
		}
		h.rest[t] += int64(n)
		return
	}
	if micros >= len(h.counts) {
		h.counts = append(h.counts, make([]int64, min(2*micros+1, denseMicros)-len(h.counts))...)
	}
	h.counts[micros] += int64(n)
}

func (h *histogram) distribution() Distribution {
	if h.rest == nil && h.counts == nil {
		return distributionOf(h.list)
	}
	if len(h.list) > 0 {
		h.round()
	}
	var d Distribution
	for micros, n := range h.counts {
		if n > 0 {
			d.add(time.Duration(micros)*time.Microsecond, n)
		}
	}
	for _, t := range slices.Sorted(maps.Keys(h.rest)) {
		d.add(t, h.rest[t])
	}
	return d
}

// A Distribution is a set of times. Its figures are in milliseconds, and
// are NaN if it is empty.
type Distribution struct {
	values []time.Duration // ascending
	ranks  []int64         // how many there are up to and including each value
}

// distributionOf sorts times, and keeps their memory.
func distributionOf(times []time.Duration) Distribution {
	slices.Sort(times)
	d := Distribution{values: times, ranks: make([]int64, len(times))}
	for i := range d.ranks {
		d.ranks[i] = int64(i + 1)
	}
	return d
}

func (d *Distribution) add(t time.Duration, n int64) {
	d.ranks = append(d.ranks, d.Count()+n)
	d.values = append(d.values, t)
}

// Count returns the number of times.
func (d *Distribution) Count() int64 {
	if len(d.ranks) == 0 {
		return 0
	}
	return d.ranks[len(d.ranks)-1]
}

// Mean returns the mean.
func (d *Distribution) Mean() float64 { return d.meanOf(func(ms float64) float64 { return ms }) }

// Std returns the standard deviation of the population.
func (d *Distribution) Std() float64 {
	mean := d.Mean()
	return math.Sqrt(d.meanOf(func(ms float64) float64 { return (ms - mean) * (ms - mean) }))
}

func (d *Distribution) meanOf(f func(ms float64) float64) float64 {
	sum, before := 0.0, int64(0)
	for i, t := range d.values {
		sum += float64(d.ranks[i]-before) * f(Milliseconds(t))
		before = d.ranks[i]
	}
	return sum / float64(before)
}

// Percentile interpolates between the two nearest times, as NumPy does.
func (d *Distribution) Percentile(p float64) float64 {
	if d.Count() == 0 {
		return math.NaN()
	}
	rank, fraction := math.Modf(p / 100 * float64(d.Count()-1))
	low, high := d.at(int64(rank)), d.at(min(int64(rank)+1, d.Count()-1))
	return low + (high-low)*fraction
}

// at returns the time with that many before it.
func (d *Distribution) at(rank int64) float64 {
	return Milliseconds(d.values[sort.Search(len(d.ranks), func(i int) bool { return d.ranks[i] > rank })])
}

// Milliseconds converts a time to the unit of the figures.
func Milliseconds(t time.Duration) float64 { return float64(t) / float64(time.Millisecond) }
