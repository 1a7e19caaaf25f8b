package scenario

import (
	"context"
	"math"
	"strings"

	"github.com/samber/lo"

	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

func reach(ends [2]float64, value float64) [2]float64 {
	return [2]float64{min(ends[0], value), max(ends[1], value)}
}

// A long run takes its ranges, as shares, from a stretch of it.
const (
	stretchRequests = 1000
	longRun         = 4 * stretchRequests
)

// A spread is how a run's figures move when every step is faster, and slower, by the server's margin.
type spread struct {
	Grade         // withheld if the log leaves too much open
	base  figures // of the stretch; nil if the whole run was served again
	ends  []figures
	steps float64 // the margin
	ttft  float64 // the factor by which TTFT may be further off than the steps
}

func (s Server) spread(ctx context.Context, job Job) (p spread, err error) {
	if s.Margin.Time == 0 {
		return p, nil
	}
	serve := func(job Job, factor float64) figures {
		job.Steps, job.Record = nil, nil
		summary, failed := Run(ctx, s.Scaled(factor), job)
		if failed != nil {
			err = failed
			return nil
		}
		return figuresOf(summary)
	}
	part, whole := job.stretch()
	if !whole {
		p.base = serve(part, 1)
	}
	factors := [...]float64{faster: 1 / s.Margin.Time, slower: s.Margin.Time}
	p.ends, p.steps, p.ttft = []figures{serve(part, factors[faster]), serve(part, factors[slower])}, s.Margin.Time, max(s.Margin.TTFT/s.Margin.Time, 1)
	for _, r := range job.readings {
		read := lo.PickBy(serve(r.job, factors[r.end]), func(key string, _ float64) bool { return strings.HasSuffix(key, "_ms") || key == "attainment_pct" })
		p.ends = append(p.ends, read)
		if math.Abs(math.Log(read["mean_e2el_ms"]/p.ends[r.end]["mean_e2el_ms"])) > math.Log(mostDoubt) {
			p.withhold("%s", r.lacks)
		}
	}
	return p, err
}

// stretch returns the job, or a part of it if it may be long.
func (job Job) stretch() (_ Job, whole bool) {
	w := &job.Workload
	switch {
	case job.Stretch != nil:
		return *job.Stretch, false
	case len(w.Rows) > 0 || w.Requests <= longRun && (w.Requests > 0 || w.Duration == 0 && w.Trace == ""):
		return job, true
	}
	w.Requests = max(stretchRequests, w.Requests/20)
	return job, false
}

func (p spread) ranges(central figures) map[string][2]float64 {
	ranges := map[string][2]float64{}
	for _, key := range rangedKeys {
		value, known := central[key]
		if !known || p.ends == nil {
			continue
		}
		ends := [2]float64{value, value}
		for _, end := range p.ends {
			ends = reach(ends, p.moved(key, value, end))
		}
		if strings.HasSuffix(key, "_ms") { // other batches may hide the steps' error in one run, and not in the next
			ends = reach(reach(ends, value*p.steps), value/p.steps)
		}
		if strings.HasSuffix(key, "_ttft_ms") {
			ends = [2]float64{ends[0] / p.ttft, ends[1] * p.ttft}
		}
		ranges[key] = ends
	}
	return ranges
}

// moved returns a figure of the whole run, changed as the stretch's is at one end.
func (p spread) moved(key string, whole float64, end figures) float64 {
	value, known := end[key]
	switch base := p.base[key]; {
	case !known:
		return whole
	case p.base == nil:
		return value
	case key == "attainment_pct":
		return min(max(whole+value-base, 0), 100)
	case base == 0:
		return whole + value
	default:
		return whole * value / base
	}
}

// means returns the ranges of the mean latencies, as figures that a run's records keep.
func (p spread) means(s *metrics.Summary) (means []record.Figure) {
	if p.ends == nil {
		return nil
	}
	ranges := p.ranges(figuresOf(s))
	for _, name := range []string{"TTFT", "TPOT"} {
		key := "mean_" + strings.ToLower(name) + "_ms"
		ends, has := ranges[key]
		if has {
			means = append(means,
				record.Figure{Key: key + "_low", Label: "Range of mean " + name + ", from (ms)", Value: ends[0]},
				record.Figure{Key: key + "_high", Label: "Range of mean " + name + ", to (ms)", Value: ends[1]})
		}
	}
	return means
}
