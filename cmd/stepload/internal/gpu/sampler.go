package gpu

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"stepcheck/parse"
)

// A source gives samples until it fails or its context ends.
type source struct {
	name string
	run  func(ctx context.Context, emit func(parse.Sample)) error
}

func (o Options) sources() []source {
	switch o.Source {
	case auto:
		return []source{dcgmiSource(o.Period()), smiSource(o.Period())}
	case dcgmi:
		return []source{dcgmiSource(o.Period())}
	case nvidiaSMI:
		return []source{smiSource(o.Period())}
	}
	return []source{exporterSource(o.Source, o.Period())}
}

// A Sampler keeps one source running, and starts it again if it dies or falls silent.
type Sampler struct {
	period  time.Duration
	silence time.Duration // after which a source is taken to hang
	emit    func(parse.Sample)
	warn    func(string)

	stop context.CancelFunc
	done sync.WaitGroup
}

// Start returns once the source has given a sample, so that a source which cannot work
// is an error before any load is sent. Emit is called from one goroutine at a time.
func Start(ctx context.Context, o Options, emit func(parse.Sample), warn func(string)) (*Sampler, error) {
	s := &Sampler{period: o.Period(), silence: 20*time.Second + 3*o.Period(), emit: emit, warn: warn}
	err := s.start(ctx, o.sources())
	if err != nil {
		return nil, fmt.Errorf("no telemetry: %w", err)
	}
	return s, nil
}

func (s *Sampler) start(ctx context.Context, sources []source) error {
	ctx, s.stop = context.WithCancel(ctx)
	var failures []error
	for _, src := range sources {
		first := make(chan error, 1)
		s.done.Go(func() { s.keepRunning(ctx, src, first) })
		err := <-first
		if err == nil {
			return nil
		}
		failures = append(failures, fmt.Errorf("%s: %w", src.name, err))
	}
	s.Stop()
	return errors.Join(failures...)
}

// Stop ends the source, and waits for it.
func (s *Sampler) Stop() {
	s.stop()
	s.done.Wait()
}

// keepRunning sends nil on first at the first sample, or else the error of a source that gave none.
func (s *Sampler) keepRunning(ctx context.Context, src source, first chan<- error) {
	const longestPause = 30 * time.Second
	works, warned, pause := false, false, s.period
	for {
		err := s.runOnce(ctx, src, func() {
			if !works {
				first <- nil
			}
			works, pause = true, s.period
		})
		switch {
		case !works:
			first <- err
			return
		case ctx.Err() != nil:
			return
		case !warned:
			s.warn(fmt.Sprintf("telemetry: %s stopped (%v); it is restarted whenever it does, and the readings in between are missing", src.name, err))
			warned = true
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
			pause = min(2*pause, longestPause)
		}
	}
}

// runOnce stamps and passes on the samples of one run of src, and returns why it ended.
func (s *Sampler) runOnce(ctx context.Context, src source, alive func()) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watchdog := time.AfterFunc(s.silence, func() { cancel(fmt.Errorf("no sample for %s", s.silence)) })
	defer watchdog.Stop()
	err := src.run(ctx, func(sample parse.Sample) {
		watchdog.Reset(s.silence)
		sample.Time = Unix(time.Now())
		s.emit(sample)
		alive()
	})
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// Unix returns t as the time of a sample.
func Unix(t time.Time) float64 { return float64(t.UnixMicro()) / 1e6 }
