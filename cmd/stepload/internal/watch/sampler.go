package watch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/model/document"
	"stepcheck/parse"
)

// GPUOptions are the flags of telemetry, and its keys in a plan.
type GPUOptions struct {
	Source   string        `name:"telemetry" yaml:"telemetry,omitempty" group:"Telemetry" placeholder:"SOURCE" help:"Sample this machine's GPUs with dcgmi, nvidia-smi or auto (the first that works), or any machine's at a dcgm-exporter URL."`
	Interval time.Duration `name:"telemetry-interval" yaml:"telemetry-interval,omitempty" group:"Telemetry" placeholder:"D" help:"Time between samples (default: 1s)."`
	GPUs     []int         `name:"gpus" yaml:"gpus,omitempty,flow" group:"Telemetry" placeholder:"N" help:"The GPUs that the server uses, by index (default: all)."`
}

const (
	auto      = "auto"
	dcgmi     = "dcgmi"
	nvidiaSMI = "nvidia-smi"

	shortestInterval = 10 * time.Millisecond
)

// Period returns the time between samples.
func (o GPUOptions) Period() time.Duration { return cmp.Or(o.Interval, time.Second) }

// Check reports what is wrong with the options.
func (o GPUOptions) Check() error {
	names := []string{auto, dcgmi, nvidiaSMI}
	if o.Source != "" && !isURL(o.Source) && !slices.Contains(names, o.Source) {
		return fmt.Errorf("%w\nFor dcgm-exporter, give its URL, such as http://127.0.0.1:9400/metrics",
			document.Unknown("telemetry source", o.Source, names))
	}
	if o.Period() < shortestInterval {
		return fmt.Errorf("telemetry-interval must be at least %s, not %s", shortestInterval, o.Interval)
	}
	return CheckGPUs(o.GPUs)
}

// CheckGPUs reports what is wrong with a list of GPUs.
func CheckGPUs(gpus []int) error {
	for i, n := range gpus {
		if n < 0 || slices.Contains(gpus[:i], n) {
			return fmt.Errorf("gpus must be different indices from 0 up, not %s", ListGPUs(gpus))
		}
	}
	return nil
}

// ListGPUs joins indices with commas, as NVIDIA's tools take them.
func ListGPUs(gpus []int) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(gpus), "[]"), " ", ",")
}

func isURL(source string) bool {
	return strings.HasPrefix(source, "http://") || strings.HasPrefix(source, "https://")
}

// A source gives samples until it fails or its context ends.
type source struct {
	name string
	run  func(ctx context.Context, emit func(parse.Sample)) error
}

func (o GPUOptions) sources() []source {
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

// A sampler keeps one source running, and starts it again if it dies or falls silent.
type sampler struct {
	period  time.Duration
	silence time.Duration // after which a source is taken to hang
	emit    func(parse.Sample)
	warn    func(string)

	stop context.CancelFunc
	done sync.WaitGroup
}

// startSampler returns once the source has given a sample, so that a source which cannot work
// is an error before any load is sent. Emit is called from one goroutine at a time.
func startSampler(ctx context.Context, o GPUOptions, emit func(parse.Sample), warn func(string)) (*sampler, error) {
	s := &sampler{period: o.Period(), silence: 20*time.Second + 3*o.Period(), emit: emit, warn: warn}
	err := s.start(ctx, o.sources())
	if err != nil {
		return nil, fmt.Errorf("no telemetry: %w", err)
	}
	return s, nil
}

func (s *sampler) start(ctx context.Context, sources []source) error {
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
func (s *sampler) Stop() {
	s.stop()
	s.done.Wait()
}

// keepRunning sends nil on first at the first sample, or else the error of a source that gave none.
func (s *sampler) keepRunning(ctx context.Context, src source, first chan<- error) {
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
		if !backend.Pause(ctx, pause) {
			return
		}
		pause = min(2*pause, longestPause)
	}
}

// runOnce stamps and passes on the samples of one run of src, and returns why it ended.
func (s *sampler) runOnce(ctx context.Context, src source, alive func()) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watchdog := time.AfterFunc(s.silence, func() { cancel(fmt.Errorf("no sample for %s", s.silence)) })
	defer watchdog.Stop()
	err := src.run(ctx, func(sample parse.Sample) {
		watchdog.Reset(s.silence)
		sample.Time = unixTime(time.Now())
		s.emit(sample)
		alive()
	})
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// unixTime returns t as the time of a sample.
func unixTime(t time.Time) float64 { return float64(t.UnixMicro()) / 1e6 }
