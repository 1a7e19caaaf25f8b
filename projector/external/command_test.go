package external_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"stepcheck/projector/external"
)

func command(t *testing.T, options external.Options, args ...string) *external.Command {
	t.Helper()
	c, err := external.NewCommand(self(args...), options)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestReadingTheTime(t *testing.T) {
	for _, c := range []struct {
		pattern, output string
		want            float64
		failure         string
	}{
		{output: "total time: 0.01\n", want: 0.01},
		{output: "total time:9.5e-05", want: 9.5e-05},
		{output: "total time: 10 ms\r\n", want: 0.01},
		{output: "total time: 250µs", want: 0.00025},
		{output: "total time: 10 (ms)", want: 0.01},
		{output: "INFO total time: .5 seconds, bound: memory", want: 0.5},
		{output: "total time: 0.5 flops: 3", want: 0.5},
		{output: "total time: 0.5 for 3 requests", want: 0.5},
		{output: "\x1b[1mtotal time:\x1b[0m 2.\n", want: 2},
		{output: "total time: 0.01\nsubtotal time: 0.002\nsub-total time: 3\n", want: 0.01},
		{output: "total time: 5\ntotal time: 0.01\ntotal time: ...\n", want: 0.01},
		{output: "", failure: "printed no line"},
		{output: "subtotal time: 1", failure: "stdout: subtotal time: 1"},
		{output: "total time: 1\ntotal time: nan", failure: "finite and positive"},
		{output: "total time: inf", failure: "finite and positive"},
		{output: "total time: 1e999", failure: "finite and positive"},
		{output: "total time: -0.5", failure: "finite and positive"},
		{output: "total time: 0.000", failure: "finite and positive"},
		{output: "total time: 1,234.5 ms", failure: "not a plain number"},
		{output: "total time: 1 234.5", failure: "not a plain number"},
		{output: "total time: 1\u202f234 ms", failure: "not a plain number"},
		{output: "total time: 1/2", failure: "not a plain number"},
		{output: "total time: 12 ± 1 ms", failure: "not a plain number"},
		{output: "total time: 0.5-0.7", failure: "not a plain number"},
		{output: "total time: 12, ms", failure: "two ways"},
		{output: "total time: 12 (+/- 1) ms", failure: "two ways"},
		{output: "total time: 0.5 (500 ms)", want: 0.5},
		{output: "total time: 0.5, s=3", want: 0.5},
		{pattern: `took (\S+)`, output: "took 1 234 ms", failure: "not a plain number"},
		{output: "total time: 0:00:01.5", failure: "not a plain number"},
		{output: "total time: 1 min 30 s", failure: "two ways"},
		{output: "total time: 0.5 min: 0.1", failure: "two ways"},
		{output: "total time: 12 ms: decode", want: 0.012},
		{output: "total time: 12 ms_per_token=3", want: 12},
		{output: "total time: 12 in milliseconds", failure: "unknown unit"},
		{output: "total time: 12 \xb5s", failure: "unknown unit"},
		{output: "total time: 1200 cycles", failure: "unknown unit"},
		{pattern: `latency = ([\d.]+)`, output: "latency = 9.5e-05 memory\ndone", want: 9.5e-05},
		{pattern: `→ (\S+)`, output: "é → 12 ms", want: 0.012},
		{pattern: `(step|layer)_ms=(?<ms>\S+)`, output: "step_ms=12", want: 0.012},
		{pattern: `^(?P<us>[\d.]+),`, output: "us,n\n1.5,7", want: 1.5e-6},
		{pattern: `latency (\S+)`, output: "total time: 1", failure: "result pattern"},
	} {
		t.Run(c.output, func(t *testing.T) {
			p := command(t, external.Options{ResultPattern: c.pattern}, "print", c.output)
			if c.failure != "" {
				wantFailure(t, p, mixed(), c.failure)
			} else {
				wantSeconds(t, p, mixed(), c.want)
			}
		})
	}
}

func TestPlaceholders(t *testing.T) {
	settings := map[string]string{"model": "a b; $(x) {tokens}", "hbm.gb-s": "9", "unused": "1"}
	c := command(t, external.Options{Settings: settings}, "args",
		"{context}", "-t={tokens,}", "{decoding...}", "{requests}", "{model}", "{hbm.gb-s}", "{{model}}", `{"a":{}}`, "${HOME}")
	answer, err := c.Run(t.Context(), mixed())
	want := fmt.Sprintf("%q", []string{"512 0", "-t=1,64", "1", "0", "2", "a b; $(x) {tokens}", "9", "{model}", `{"a":{}}`, "${HOME}"})
	if err != nil || answer.Stderr != want {
		t.Errorf("the model got %s, error %v; want %s", answer.Stderr, err, want)
	}
	if !c.Uses("model") || c.Uses("unused") {
		t.Error("Uses does not follow the template")
	}
}

func TestMistakesAreFoundBeforeAnyCall(t *testing.T) {
	options := external.Options{Settings: map[string]string{"device": ""}}
	_, err := external.NewCommand(self("{device}"), options)
	if wantError(t, err, "{device} has no value"); !errors.As(err, new(*external.MissingError)) {
		t.Errorf("%v is not a MissingError", err)
	}
	_, err = external.NewCommand(self("{contxt}"), options)
	wantError(t, err, `did you mean "context"`)
	_, err = external.NewCommand([]string{"no-such-model"}, options)
	wantError(t, err, `cannot run "no-such-model"`)
	_, err = external.NewCommand(self(), external.Options{ResultPattern: `time \d+`})
	wantError(t, err, "needs a group")
	_, err = external.NewCommand(self(), external.Options{ResultPattern: `(`})
	wantError(t, err, "not valid")
}

func TestCommandFailures(t *testing.T) {
	wantFailure(t, command(t, external.Options{}, "crash"), mixed(), "exit status 3", "stdout: total time: 1", "stderr: out of licences")
	wantFailure(t, command(t, external.Options{}, "flood"), mixed(), "over 16 MiB")
	wantFailure(t, command(t, external.Options{Timeout: 50 * time.Millisecond}, "hang"), mixed(), "timed out after 50ms")
	wantFailure(t, command(t, external.Options{Timeout: 1}, "hang"), mixed(), "timed out after 1ns") // before it has started
}
