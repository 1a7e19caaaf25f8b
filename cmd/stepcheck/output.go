package main

import (
	"bytes"
	"fmt"
	"io"
	"path/filepath"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/cmd/internal/outdir"
	"stepcheck/report"
	"stepcheck/report/page"
)

// outputFlags say where compare and project put their results.
type outputFlags struct {
	Out     string `group:"Output" short:"o" default:"${folder}" placeholder:"DIR" help:"The folder for the CSV, JSON, plots and page (default: ${folder})."`
	NoFiles bool   `group:"Output" help:"Write no files."`
	JSON    bool   `group:"Output" help:"Print JSON in place of the text."`
}

// A printable has a form for the terminal and, as it marshals, for JSON.
type printable interface{ WriteText(io.Writer) error }

// A result has a form for files too.
type result interface {
	printable
	WriteFiles(create func(name string) (io.Writer, error), command string) error
}

// deliver writes and prints what work returns. It tries the folder before the work starts.
func (f outputFlags) deliver(env *cli.Env, work func() (result, error)) (err error) {
	var dir *outdir.Dir
	if !f.NoFiles {
		dir, err = outdir.Claim(env, f.Out, page.File)
		if err != nil {
			return err
		}
		defer dir.Discard()
	}
	r, err := work()
	if err == nil && dir != nil {
		err = r.WriteFiles(dir.File, env.CommandLine())
		if err == nil {
			err = dir.Commit()
		}
	}
	if err != nil {
		return err
	}
	return printResult(env, r, f.JSON, lo.Ternary(f.NoFiles, "", f.Out))
}

// printResult prints r, and says where its files are unless folder is empty.
func printResult(env *cli.Env, r printable, asJSON bool, folder string) error {
	if asJSON {
		return env.PrintJSON(r)
	}
	err := r.WriteText(env.Stdout)
	if err == nil && folder != "" {
		_, err = fmt.Fprintf(env.Stdout, "\nPlots and tables: %s\n", cli.SafeLines(filepath.Join(folder, "report.html")))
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

// publish is deliver for a verb that returns a document.
func (f outputFlags) publish(env *cli.Env, work func() (*report.Document, error)) error {
	return f.deliver(env, func() (result, error) {
		d, err := work()
		return documented{d}, err
	})
}

// printDocument prints a document that has no files.
func printDocument(env *cli.Env, d *report.Document, asJSON bool) error {
	return printResult(env, documented{d}, asJSON, "")
}

type documented struct{ *report.Document }

func (d documented) MarshalJSON() ([]byte, error) {
	var text bytes.Buffer
	err := d.WriteJSON(&text)
	return text.Bytes(), err
}

func (d documented) WriteFiles(create func(name string) (io.Writer, error), command string) error {
	d.Command = command
	return d.Document.WriteFiles(create)
}
