package metrics

import (
	"cmp"
	"math"
	"math/bits"
	"slices"
	"sort"
	"time"

	"github.com/samber/lo"
)

// A Distribution is a set of times. Its figures are in milliseconds, and are NaN if it is empty.
type Distribution struct {
	list   []time.Duration         // the first MostKept requests' times
	dense  []int64                 // counts by microsecond, so that gaps take the same memory however many there are
	counts map[time.Duration]int64 // of all others

	ranked []ranked // all three, in ascending order, as of the last seal
}

type ranked struct {
	time time.Duration
	rank int64 // how many there are up to and including these
}

// add takes a request's time.
func (d *Distribution) add(t time.Duration, exact bool) {
	if exact {
		d.list = append(d.list, t)
	} else {
		d.count(t, 1, false)
	}
}

// addGap counts a time of whole microseconds n times.
func (d *Distribution) addGap(t time.Duration, n int) {
	const denseMicros = 1 << 18
	micros := int(t / time.Microsecond)
	if micros < 0 || micros >= denseMicros {
		d.count(t, n, len(d.counts) < MostKept)
		return
	}
	if micros >= len(d.dense) {
		d.dense = append(d.dense, make([]int64, min(2*micros+1, denseMicros)-len(d.dense))...)
	}
	d.dense[micros] += int64(n)
}

// count bounds the memory by keeping only the first 14 binary digits of a time that need not be exact.
func (d *Distribution) count(t time.Duration, n int, exact bool) {
	if d.counts == nil {
		d.counts = map[time.Duration]int64{}
	}
	if !exact {
		t = t.Round(1 << max(bits.Len64(uint64(t.Abs()))-14, 0))
	}
	d.counts[t] += int64(n)
}

// seal makes the figures those of the times so far.
func (d *Distribution) seal() {
	slices.Sort(d.list) // which is faster than the sort below, and leaves it little to do
	all := make([]ranked, 0, len(d.list)+len(d.counts))
	for _, t := range d.list {
		all = append(all, ranked{t, 1})
	}
	for micros, n := range d.dense {
		if n > 0 {
			all = append(all, ranked{time.Duration(micros) * time.Microsecond, n})
		}
	}
	for t, n := range d.counts {
		all = append(all, ranked{t, n})
	}
	slices.SortFunc(all, func(a, b ranked) int { return cmp.Or(cmp.Compare(a.time, b.time), cmp.Compare(a.rank, b.rank)) })
	for i := 1; i < len(all); i++ {
		all[i].rank += all[i-1].rank
	}
	d.ranked = all
}

// Count returns the number of times.
func (d *Distribution) Count() int64 { return lo.LastOrEmpty(d.ranked).rank }

// Mean returns the mean.
func (d *Distribution) Mean() float64 { return d.meanOf(func(ms float64) float64 { return ms }) }

// Std returns the standard deviation of the population.
func (d *Distribution) Std() float64 {
	mean := d.Mean()
	return math.Sqrt(d.meanOf(func(ms float64) float64 { return (ms - mean) * (ms - mean) }))
}

func (d *Distribution) meanOf(f func(ms float64) float64) float64 {
	sum, before := 0.0, int64(0)
	for _, r := range d.ranked {
		sum, before = sum+float64(r.rank-before)*f(Milliseconds(r.time)), r.rank
	}
	return sum / float64(before)
}

// Percentile interpolates between the two nearest times, as NumPy does.
func (d *Distribution) Percentile(p float64) float64 {
	if d.Count() == 0 {
		return math.NaN()
	}
	at := func(before int64) float64 {
		return Milliseconds(d.ranked[sort.Search(len(d.ranked), func(i int) bool { return d.ranked[i].rank > before })].time)
	}
	rank, fraction := math.Modf(p / 100 * float64(d.Count()-1))
	low, high := at(int64(rank)), at(min(int64(rank)+1, d.Count()-1))
	return low + (high-low)*fraction
}

// Milliseconds converts a time to the unit of the figures.
func Milliseconds(t time.Duration) float64 { return float64(t) / float64(time.Millisecond) }
