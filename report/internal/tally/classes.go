package tally

import (
	"stepcheck/model"
	"stepcheck/model/stats"
)

// A Class is the scored steps of one phase and size.
type Class struct {
	stats.Accuracy
	Range  stats.Range // the sizes that occurred
	Tokens int
}

func (c *Class) add(s *Step) {
	c.Range = widened(c.Range, s.Size(), c.Steps() == 0)
	c.Add(s.Projected, s.Actual)
	c.Tokens += s.Tokens
}

func widened(r stats.Range, n int, first bool) stats.Range {
	if first {
		return stats.Range{Low: n, High: n}
	}
	return stats.Range{Low: min(r.Low, n), High: max(r.High, n)}
}

// A Cell sums scored steps.
type Cell struct {
	Steps             int
	Projected, Actual float64
}

func (c *Cell) add(s *Step) { c.Merge(Cell{1, s.Projected, s.Actual}) }

// Merge adds other.
func (c *Cell) Merge(other Cell) {
	c.Steps += other.Steps
	c.Projected += other.Projected
	c.Actual += other.Actual
}

// Efficiency returns projected / actual, which is NaN for an empty cell.
func (c Cell) Efficiency() float64 { return c.Projected / c.Actual }

// BinsPerPercent is a Histogram's resolution.
const BinsPerPercent = 10

// A Histogram counts errors from -100% to +300%. Its last bin holds all that is higher.
type Histogram [400 * BinsPerPercent]int

func (h *Histogram) add(e float64) {
	h[int(min((e+1)*100*BinsPerPercent, float64(len(h)-1)))]++
}

// Work sums what the projector says that steps are made of.
type Work struct {
	Breakdown    model.Breakdown
	FLOPs, Bytes float64
	Seconds      float64 // the actual time of the steps that FLOPs and Bytes count
}

func (w *Work) add(s *Entry) {
	w.addBreakdown(&s.Breakdown)
	if s.FLOPs > 0 && s.Bytes > 0 {
		w.FLOPs += s.FLOPs
		w.Bytes += s.Bytes
		w.Seconds += s.Actual
	}
}

func (w *Work) addBreakdown(b *model.Breakdown) {
	w.Breakdown.Linear += b.Linear
	w.Breakdown.Attention += b.Attention
	w.Breakdown.Head += b.Head
	w.Breakdown.Communication += b.Communication
	w.Breakdown.Overhead += b.Overhead
}

// Merge adds other.
func (w *Work) Merge(other *Work) {
	w.addBreakdown(&other.Breakdown)
	w.FLOPs += other.FLOPs
	w.Bytes += other.Bytes
	w.Seconds += other.Seconds
}
