package main

import (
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

// publish writes and prints what work returns. It tries the folder before the work starts.
func (f outputFlags) publish(env *cli.Env, work func() (*report.Document, error)) error {
	if f.NoFiles {
		d, err := work()
		if err != nil {
			return err
		}
		return env.Print(d, f.JSON)
	}
	dir, err := outdir.Claim(env, f.Out, report.PageFile)
	if err != nil {
		return err
	}
	defer dir.Discard()
	d, err := work()
	if err != nil {
		return err
	}
	env.Sign(d)
	err = d.WriteFiles(dir.File)
	if err == nil {
		err = dir.Commit(report.PlotFile("*"))
	}
	if err != nil {
		return err
	}
	return printWithFolder(env, d, f.JSON, f.Out)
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
