package watch

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"stepcheck/parse"
)

func TestSamplerRestartsASourceThatHangsOrFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began, runs := time.Now(), 0
		var seen, warnings []string
		flaky := source{"flaky", func(ctx context.Context, emit func(parse.Sample)) error {
			runs++
			if runs == 2 || runs == 3 {
				return errors.New("no host engine")
			}
			emit(parse.Sample{})
			<-ctx.Done()
			return ctx.Err()
		}}
		broken := source{"broken", func(context.Context, func(parse.Sample)) error { return errors.New("not there") }}
		s := &sampler{
			period: time.Second, silence: 20 * time.Second,
			emit: func(s parse.Sample) { seen = append(seen, fmt.Sprint(s.Time-unixTime(began))) },
			warn: func(format string, args ...any) { warnings = append(warnings, fmt.Sprintf(format, args...)) },
		}
		if err := s.start(t.Context(), []source{broken, flaky}); err != nil {
			t.Fatal(err)
		}
		time.Sleep(50 * time.Second)
		s.stop()
		// 20 s of silence, then pauses of 1, 2 and 4 s; after a sample the pause is 1 s again.
		if got := strings.Join(seen, " "); got != "0 27 48" || len(warnings) != 1 || !strings.Contains(warnings[0], "flaky stopped (no sample for 20s)") {
			t.Errorf("samples at %s, warnings %q", got, warnings)
		}
	})
}

func TestStartNamesEachSourceThatCannotWork(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	_, err := Start(t.Context(), Options{Source: "auto"}, nil)
	if want := "no telemetry: dcgmi: it is not on PATH\nnvidia-smi: it is not on PATH"; err == nil || err.Error() != want {
		t.Errorf("got %v", err)
	}
}
