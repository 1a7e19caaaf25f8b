package report

import (
	"errors"
	"fmt"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/stats"
	"stepcheck/report/internal/gpu"
	"stepcheck/report/internal/perfetto"
	"stepcheck/report/internal/tally"
)

// Running returns the figures so far on one line, for a log that is still growing.
func (b *Builder) Running() string {
	var f stats.Figures
	if b.recent != nil {
		f = b.recent.Accuracy().Figures()
	} else {
		f = b.tally.Accuracy().Figures()
	}
	if f.Steps == 0 {
		return "waiting for steps"
	}
	line := fmt.Sprintf("%s, %s: efficiency %s, MAPE %s, bias %s", human.Plural(f.Steps, "step"),
		human.Seconds(f.ActualS), human.Ratio(f.Efficiency), human.Percent(f.MAPEPct), human.Signed(f.BiasPct))
	if b.failed > 0 {
		line += ", " + human.Count(b.failed) + " failed"
	}
	return line
}

// Window returns the summary of the last [Options.Window], while the log goes on. It is nil if
// there is no window, or no scored step in it. It leaves out the counts that only Finish is given.
func (b *Builder) Window() *Summary {
	if b.recent == nil {
		return nil
	}
	t := b.recent.Tally(b.options.Run.Spec.MaxRequests, b.tracker.Held())
	if t.Scored == 0 {
		return nil
	}
	t.Close()
	return b.summary(t, b.options.Run, 0, nil)
}

// Finish ends the report and writes the rest of its files. run is the log after reading,
// which gives the idle and skipped steps; unselected counts those that the user left out.
// It is an error if no step was scored.
func (b *Builder) Finish(run model.Run, unselected int) (*Summary, error) {
	err := b.tracker.Close()
	if err != nil {
		return nil, err
	}
	t := b.tally
	if b.recent != nil {
		t = b.recent.Tally(b.options.Run.Spec.MaxRequests, b.tracker.Held())
	}
	switch {
	case b.scored == 0 && b.failed > 0:
		return nil, fmt.Errorf("every projection failed; the first, for the step at %s", b.failures[0])
	case t.Scored == 0:
		return nil, errors.New("no step was scored")
	case b.options.Client != nil && b.joined == 0:
		return nil, errors.New("no request in the log has the id of one of the client's records; " +
			"give the records of the same run, and a log with request ids, as the recorder writes")
	}
	t.Close()
	history, note, err := b.readTelemetry(t)
	if err != nil {
		return nil, err
	}
	s := b.summary(t, run, unselected, history)
	s.Notes = append(s.Notes, lo.Compact([]string{note})...)
	if b.trace != nil {
		err := b.closeTrace(s)
		if err != nil {
			return nil, err
		}
	}
	if b.options.Create == nil {
		return s, nil
	}
	return s, b.writeFiles(t, s, history)
}

func (b *Builder) closeTrace(s *Summary) error {
	if b.trace.Full {
		s.Notes = append(s.Notes, fmt.Sprintf("The Perfetto trace ends after %s. Choose a later stretch with --where.", human.Plural(perfetto.MostSteps, "step")))
	}
	return b.trace.Close()
}

// readTelemetry returns the readings during the run, or a note that says why there are none.
func (b *Builder) readTelemetry(t *tally.Tally) (history *gpu.History, note string, err error) {
	if b.options.Telemetry == nil {
		return nil, "", nil
	}
	var wall tally.Wall
	for _, e := range t.Engines {
		wall.Merge(e.Timeline.Whole().Wall)
	}
	if !wall.Known {
		return nil, "The telemetry is not used: this log does not say when its steps ran. The recorder's log does.", nil
	}
	history, err = gpu.Read(b.options.Telemetry, wall)
	if history == nil && err == nil {
		note = fmt.Sprintf("The telemetry is not used: none of its readings lie within the log's times, %.0f to %.0f in Unix seconds.", wall.From, wall.To)
	}
	return history, note, err
}
