// Package preflight finds the mistakes in a run's options that need no server to show,
// for callers whose first run is long in coming.
package preflight

import (
	"context"
	"errors"

	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/prompt"
	"stepcheck/cmd/stepload/internal/tokenizer"
	"stepcheck/projector/load"
)

// Workload reads the trace or the prompts, and sees that the run can end. Endless is that of [drive.Setup].
func Workload(ctx context.Context, o drive.Options, endless bool) error {
	_, err := load.New(ctx, o.Workload, load.Setup{Endless: endless})
	if err != nil {
		return err
	}
	// What goes by lengths in tokens must wait, since the server may be the one to count.
	o.Text.Class, o.Workload.OutputTokens = "", load.Fixed(1)
	_, err = o.Text.Source(ctx, prompt.Setup{Workload: o.Workload, Endless: endless, Warn: func(string, ...any) {}})
	return err
}

// Tokenizer loads the one that is named. One that stepload cannot use is left to the server.
func Tokenizer(ctx context.Context, name string) error {
	if name == "" || name == prompt.FromServer {
		return nil
	}
	_, err := tokenizer.Load(ctx, name)
	if !errors.Is(err, tokenizer.ErrUnsupported) {
		return err
	}
	return nil
}
