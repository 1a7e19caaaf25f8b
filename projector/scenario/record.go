package scenario

import (
	"time"

	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/projector/serving"
)

// A recorder makes a run's figures. Records that are stored need the time of each token. Otherwise the
// cluster's tally gives the same figures, at no cost for each token.
type recorder struct {
	stored  Recorder
	figures *metrics.Accumulator // if none are stored
}

// newRecorder has the layout tell it what it needs.
func newRecorder(job Job, h record.Header, layout *serving.Layout) (recorder, error) {
	if job.Record != nil {
		layout.Output = func(r *serving.Request, at time.Duration, tokens int) {
			f, _ := r.Owner.(*flight)
			f.events = append(f.events, record.Event{At: at.Truncate(time.Microsecond), Tokens: tokens})
		}
		stored, err := job.Record(h)
		return recorder{stored: stored}, err
	}
	figures := metrics.New(h, job.Figures)
	figures.Expect(job.Workload.Requests)
	if !job.NoITL {
		layout.Tally = func(o serving.Outputs) { figures.AddEvents(o.Before, o.At, o.Requests, o.Tokens) }
	}
	return recorder{figures: figures}, nil
}

func (c recorder) add(r *record.Record, served *serving.Request) error {
	if c.stored != nil {
		return c.stored.Add(r)
	}
	events, first := served.Outputs()
	c.figures.AddWithoutEvents(r, events, first.Truncate(time.Microsecond))
	return nil
}

func (c recorder) finish(end record.End, more func(*metrics.Summary) []record.Figure) (*metrics.Summary, error) {
	if c.stored != nil {
		return c.stored.Finish(end, more)
	}
	c.figures.End(end)
	s := c.figures.Summary()
	s.Ending.Figures = append(s.Ending.Figures, more(s)...)
	return s, nil
}
