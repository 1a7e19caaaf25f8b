package drive

import (
	"cmp"
	"context"
	"runtime"
	"time"

	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/cmd/stepload/internal/servermetrics"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// Run performs a whole run: warm-up, workload, figures and files.
//
// If ctx ends, the requests in flight are recorded as interrupted, and the run is reported
// as far as it got, with Ending.Interrupted set and no error. Failed requests are no error
// either. An error with a summary means that the run broke off, or that a file could not be written.
func Run(ctx context.Context, o Options, setup Setup) (*metrics.Summary, error) {
	client, err := Open(ctx, o, setup)
	if err != nil {
		return nil, err
	}
	defer client.Close()
	recorder, err := results.NewRecorder(setup.Out, client.Header(), o.Figures)
	if err != nil {
		return nil, err
	}
	defer recorder.Close()

	r := &runner{client: client, setup: setup, recorder: recorder}
	if o.ServerMetrics {
		r.watcher = servermetrics.New(client.replicas.configs(), client.header.Start, setup.warn)
	}
	end, runErr := r.run(ctx)
	end.Warnings = append(client.workload.Warnings(), client.replicas.outages()...)
	if r.watcher != nil {
		r.watcher.Stop(context.WithoutCancel(ctx))
	}
	client.Close() // idle connections may hold every file that the process is allowed
	summary, err := recorder.Finish(end, func(s *metrics.Summary) (figures []record.Figure) {
		if r.watcher != nil {
			figures = r.watcher.Report(s)
		}
		if setup.Figures != nil {
			figures = append(figures, setup.Figures(s)...)
		}
		return figures
	})
	return summary, cmp.Or(runErr, err)
}

// A runner holds what the phases of a run share.
type runner struct {
	client   *Client
	setup    Setup
	recorder *results.Recorder
	watcher  *servermetrics.Watcher // nil without --server-metrics
}

// ballastSize is the least garbage between two collections. A small heap would be collected
// several times a second, each time delaying sends by milliseconds where cores are few.
// The ballast itself is never touched, so it takes no memory.
const ballastSize = 64 << 20

func (r *runner) run(ctx context.Context) (record.End, error) {
	defer runtime.KeepAlive(make([]byte, ballastSize))
	warmup := r.client.workload.Warmup()
	if warmup != nil {
		end, err := newPhase(r, warmup, true).run(ctx)
		if err != nil || end.Interrupted {
			return record.End{Interrupted: true}, err
		}
	}
	return newPhase(r, r.client.workload, false).run(ctx)
}

// A CPUMeter measures the share of its cores that the process uses.
type CPUMeter struct {
	start time.Time
	used  time.Duration
}

// StartCPUMeter starts measuring.
func StartCPUMeter() CPUMeter { return CPUMeter{time.Now(), cpuTime()} }

// Percent returns 0 for a time too short to tell.
func (m CPUMeter) Percent() float64 {
	elapsed := time.Since(m.start)
	if elapsed < time.Second {
		return 0
	}
	return 100 * (cpuTime() - m.used).Seconds() / elapsed.Seconds() / float64(runtime.GOMAXPROCS(0))
}
