package outcome

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/samber/lo"

	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/projector/load/record"
)

// ByLoad orders rows by their rate, and then those of closed loops by their concurrency.
func ByLoad(a, b Row) int {
	return cmp.Or(cmp.Compare(a.Point.Load.Concurrency, b.Point.Load.Concurrency), cmp.Compare(a.Point.Load.Rate, b.Point.Load.Rate))
}

// repeats returns the rows of each point.
func (all *Results) repeats() [][]Row {
	var ordered []Row // as the loads rise, since a later repeat of a search may try other rates
	for _, rows := range lo.PartitionBy(all.Rows, func(r Row) series { return seriesOf(r.Point) }) {
		slices.SortStableFunc(rows, ByLoad)
		ordered = append(ordered, rows...)
	}
	return lo.PartitionBy(ordered, func(r Row) string { return r.Point.First().Name() })
}

func (all *Results) repeated() bool {
	return slices.ContainsFunc(all.Rows, func(r Row) bool { return r.Point.Repeat > 1 })
}

func finished(rows []Row) []Row {
	return lo.Filter(rows, func(r Row, _ int) bool { return r.Status == Finished })
}

// means returns a row for each point, with the means of the repeats that are finished.
func (all *Results) means() []Row {
	return lo.Map(all.repeats(), func(rows []Row, _ int) Row {
		done := finished(rows)
		mean := lo.FirstOr(done, rows[0])
		mean.Point, mean.figures, mean.warnings = mean.Point.First(), nil, nil
		var figures []record.Figure
		for _, r := range done {
			figures, mean.warnings = append(figures, r.figures...), append(mean.warnings, r.warnings...)
		}
		for _, values := range lo.PartitionBy(figures, func(f record.Figure) string { return f.Key }) {
			values[0].Value = lo.MeanBy(values, func(f record.Figure) float64 { return f.Value })
			mean.figures = append(mean.figures, values[0])
		}
		if all.repeated() {
			mean.figures = append(mean.figures, record.Figure{Key: "runs", Value: float64(len(done))})
		}
		return mean
	})
}

// A comparison is of one point with that of the first server and clock, at the same workload and load.
type comparison struct {
	Point       string               `json:"point"`
	Baseline    string               `json:"baseline"`
	Differences []results.Difference `json:"differences"`
	Conclusion  string               `json:"conclusion"`
}

func (all *Results) comparisons() (found []comparison) {
	sample := func(rows []Row) results.Sample {
		return lo.Map(finished(rows), func(r Row, _ int) []record.Figure { return r.tested })
	}
	load := func(rows []Row) string { return fmt.Sprint(rows[0].Point.Workload.Name, rows[0].Point.Load) }
	for _, points := range lo.PartitionBy(all.repeats(), load) {
		for _, other := range points[1:] {
			c := comparison{Point: other[0].Point.First().Name(), Baseline: points[0][0].Point.First().Name()}
			c.Differences = results.Differences(sample(points[0]), sample(other))
			if len(c.Differences) > 0 {
				c.Conclusion = results.Conclusion(c.Point, c.Baseline, c.Differences)
				found = append(found, c)
			}
		}
	}
	return found
}
