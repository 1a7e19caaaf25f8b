package main

import (
	"context"
	"fmt"
	"io"
	"path"
	"path/filepath"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/report"
)

// outputFlags say where a verb puts its results.
type outputFlags struct {
	Out     string `group:"Output" short:"o" default:"${folder}" placeholder:"DIR" help:"The folder for the CSV, JSON, plots and page (default: ${folder})."`
	NoFiles bool   `group:"Output" help:"Write no files."`
	JSON    bool   `group:"Output" help:"Print JSON in place of the text."`
}

// An output is where a verb's results go: standard output, and a folder unless dir is nil.
type output struct {
	outputFlags
	env *cli.Env
	dir *outdir.Dir
}

// claim refuses, before the work starts, a folder in which one of those files could not be replaced. Defer discard.
func (f outputFlags) claim(env *cli.Env, files ...string) (o output, err error) {
	o = output{outputFlags: f, env: env}
	if !f.NoFiles {
		o.dir, err = outdir.Claim(env, f.Out, files...)
	}
	return o, err
}

func (o output) discard() {
	if o.dir != nil {
		o.dir.Discard()
	}
}

// creator returns what starts the files of a subfolder, or nil if none is written.
func (o output) creator(subfolder string) report.CreateFunc {
	if o.dir == nil {
		return nil
	}
	return func(name string) (io.Writer, error) { return o.dir.File(path.Join(subfolder, name)) }
}

// stage writes a document's files, unless create is nil.
func (o output) stage(d *report.Document, create report.CreateFunc) error {
	if create == nil {
		return nil
	}
	o.env.Sign(d)
	return d.WriteFiles(create)
}

// deliver puts the staged files in place of the stale ones, and prints a document.
func (o output) deliver(d *report.Document, stale ...string) error {
	if o.dir == nil {
		return o.env.Print(d, o.JSON)
	}
	err := o.dir.Commit(stale...)
	if err == nil {
		err = o.env.Print(d, o.JSON)
	}
	if err == nil && !o.JSON {
		_, err = fmt.Fprintf(o.env.Stdout, "\nPlots and tables: %s\n", cli.SafeLines(filepath.Join(o.Out, report.PageFile)))
	}
	return err
}

// publish writes and prints the document of what work returns.
func publish[T any](ctx context.Context, env *cli.Env, f outputFlags,
	work func(context.Context, *cli.Env) (T, error), document func(T) *report.Document,
) (result T, err error) {
	o, err := f.claim(env, report.PageFile)
	if err != nil {
		return result, err
	}
	defer o.discard()
	result, err = work(ctx, env)
	if err != nil {
		return result, err
	}
	d := document(result)
	err = o.stage(d, o.creator(""))
	if err != nil {
		return result, err
	}
	return result, o.deliver(d, report.PlotFile("*"))
}

// unselected returns the note that a log's selection calls for, if any.
func unselected(of string, log *input.Log) []string {
	if log.Unselected() == 0 {
		return nil
	}
	return []string{fmt.Sprintf("Steps%s left out by --warmup or --where: %d.", of, log.Unselected())}
}
