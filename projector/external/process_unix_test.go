//go:build unix

package external_test

import (
	"context"
	"io"
	"os"
	"os/exec"
	"testing"

	"stepcheck/projector/external"
)

func TestTheWholeGroupEnds(t *testing.T) {
	for name, end := range map[string]func(*exec.Cmd, context.CancelFunc) error{
		"context":   func(_ *exec.Cmd, cancel context.CancelFunc) error { cancel(); return nil }, //nolint:unparam // the others can fail
		"Terminate": func(cmd *exec.Cmd, _ context.CancelFunc) error { return external.Terminate(cmd) },
		"Kill":      func(cmd *exec.Cmd, _ context.CancelFunc) error { return external.Kill(cmd) },
	} {
		t.Run(name, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			cmd := external.Process(ctx, []string{"sh", "-c", "(echo; sleep 30; echo survived) & wait"})
			output, theirs, err := os.Pipe()
			if err != nil {
				t.Fatal(err)
			}
			defer output.Close()
			cmd.Stdout = theirs
			if err := cmd.Start(); err != nil {
				t.Fatal(err)
			}
			_ = theirs.Close()
			if _, err := output.Read(make([]byte, 1)); err != nil { // the grandchild runs
				t.Fatal(err)
			}
			if err := end(cmd, cancel); err != nil {
				t.Fatal(err)
			}
			if rest, _ := io.ReadAll(output); len(rest) > 0 || cmd.Wait() == nil {
				t.Errorf("the group ran on, and printed %q", rest)
			}
		})
	}
}
