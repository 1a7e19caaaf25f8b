package main

import (
	"context"
	"fmt"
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

// publish writes and prints the document of what work returns. It tries the folder before the work starts.
func publish[T any](ctx context.Context, env *cli.Env, f outputFlags,
	work func(context.Context, *cli.Env) (T, error), document func(T) *report.Document,
) (result T, err error) {
	var dir *outdir.Dir
	if !f.NoFiles {
		dir, err = outdir.Claim(env, f.Out, report.PageFile)
		if err != nil {
			return result, err
		}
		defer dir.Discard()
	}
	result, err = work(ctx, env)
	if err != nil {
		return result, err
	}
	d := document(result)
	if f.NoFiles {
		return result, env.Print(d, f.JSON)
	}
	env.Sign(d)
	err = d.WriteFiles(dir.File)
	if err == nil {
		err = dir.Commit(report.PlotFile("*"))
	}
	if err != nil {
		return result, err
	}
	return result, printWithFolder(env, d, f.JSON, f.Out)
}

// printWithFolder prints d, and says where its files are unless folder is empty.
func printWithFolder(env *cli.Env, d *report.Document, asJSON bool, folder string) error {
	err := env.Print(d, asJSON)
	if err == nil && folder != "" && !asJSON {
		_, err = fmt.Fprintf(env.Stdout, "\nPlots and tables: %s\n", cli.SafeLines(filepath.Join(folder, report.PageFile)))
	}
	return err
}

// unselected returns the note that a log's selection calls for, if any.
func unselected(of string, log *input.Log) []string {
	if log.Unselected() == 0 {
		return nil
	}
	return []string{fmt.Sprintf("Steps%s left out by --warmup or --where: %d.", of, log.Unselected())}
}
