// Package cli is the frame of both programs: arguments, streams, signals, exit
// statuses and the terminal.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"reflect"
	"syscall"
	"time"

	"github.com/alecthomas/kong"

	"stepcheck/model"
)

// Exit statuses.
const (
	statusDone   = 0
	statusFailed = 1 // a check or objective failed
	statusError  = 2 // the job could not be done
)

// slowStop is how long a command may take over an interrupt before it says so.
const slowStop = 3 * time.Second

// Env is a command's outside world. A subcommand is a struct with the method
//
//	Run(ctx context.Context, env *cli.Env) error
//
// whose context ends at the first Ctrl-C, SIGTERM or SIGHUP.
type Env struct {
	Args    []string // the command line, from the program's name on
	Command string   // such as "stepcheck replay"
	Inputs  []string // every text that was given to it, since any may name a file that it reads

	Stdin  io.Reader
	Stdout io.Writer // data
	Stderr io.Writer // progress and warnings

	console console
}

// A Program is a command line's grammar, as kong reads it.
type Program struct {
	Name        string
	Description string
	Grammar     any
	Names       map[string]func() []string // what the shell completes after a flag, by the flag's name
}

// Main runs the program on the process's arguments and streams, and returns its exit status.
func (p Program) Main() int {
	ending := []os.Signal{os.Interrupt, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
		ending = append(ending, syscall.SIGHUP)
		signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP) // a closing terminal may send a second
	}
	ctx, stop := signal.NotifyContext(context.Background(), ending...)
	defer stop()
	defer context.AfterFunc(ctx, func() {
		stop()
		time.Sleep(slowStop)
		if IsTerminal(os.Stderr) {
			fmt.Fprintln(os.Stderr, "Still stopping. A second Ctrl-C ends the program at once.")
		}
	})()
	return p.Run(ctx, &Env{Args: append([]string{p.Name}, os.Args[1:]...), Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr})
}

// Run runs the subcommand that env.Args names, and returns the exit status.
func (p Program) Run(ctx context.Context, env *Env) int {
	answered := false // by --help or --version
	parser := kong.Must(p.Grammar, append(settingFlags(),
		kong.Name(p.Name), kong.Description(p.Description),
		kong.Writers(env.Stdout, env.Stderr),
		kong.Exit(func(int) { answered = true }),
		kong.Help(printHelp), kong.ConfigureHelp(kong.HelpOptions{Compact: true, NoExpandSubcommands: true, WrapUpperBound: 100}),
		kong.Vars{"version": p.Name + " " + model.Version()},
		kong.KindMapper(reflect.Int, decimal), kong.KindMapper(reflect.Int64, decimal), kong.KindMapper(reflect.Uint16, decimal),
		kong.BindTo(ctx, (*context.Context)(nil)), kong.Bind(env))...)
	args := env.Args[1:]
	if len(args) == 0 {
		args = []string{"--help"}
	}
	if args[0] == completeWord {
		return p.finish(env, p.complete(parser, args[1:]))
	}
	command, err := parser.Parse(args)
	switch {
	case answered:
		return statusDone
	case err != nil:
		return p.finish(env, p.usageError(err))
	}
	env.Command, env.Inputs = p.Name+" "+command.Selected().Name, textsOf(args)
	warnOfRepeats(env, command)
	return p.finish(env, command.Run())
}

func (p Program) usageError(err error) error {
	path := p.Name
	var parse *kong.ParseError
	if errors.As(err, &parse) && parse.Context != nil && parse.Context.Selected() != nil {
		path += " " + parse.Context.Selected().Name
	}
	return fmt.Errorf("%w\nRun '%s --help' for usage", err, path)
}

// finish prints err and turns it into an exit status.
func (p Program) finish(env *Env, err error) int {
	if err == nil {
		return statusDone
	}
	message := err.Error()
	if errors.Is(err, context.Canceled) {
		message = "interrupted"
	}
	fmt.Fprintf(env.Stderr, "%s: %s\n", p.Name, SafeLines(message))
	if errors.As(err, new(failure)) {
		return statusFailed
	}
	return statusError
}

type failure string

func (f failure) Error() string { return string(f) }

// Failedf returns the error of a check or objective that failed, which gives exit
// status 1. Every other error gives 2.
func Failedf(format string, args ...any) error { return failure(fmt.Sprintf(format, args...)) }
