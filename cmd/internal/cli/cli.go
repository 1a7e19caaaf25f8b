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
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/alecthomas/kong"
	"github.com/posener/complete"
	"github.com/samber/lo"
	"github.com/willabides/kongplete"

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

// completeWord is the hidden first argument with which the shell scripts ask for
// candidates. The words typed so far follow it, the last behind a colon, since
// some shells drop an empty argument.
const completeWord = "__complete"

// CompletionCmd is the subcommand that prints a shell's completion script.
type CompletionCmd struct {
	Program string `kong:"-"`

	Shell string `arg:"" enum:"bash,zsh,fish,powershell" help:"One of ${enum}."`
}

// Help gives kong the examples.
func (c *CompletionCmd) Help() string {
	return strings.ReplaceAll(`Add one of these lines to the shell's start-up file.

Examples:

	source <(PROGRAM completion bash)
	source <(PROGRAM completion zsh)
	PROGRAM completion fish | source
	PROGRAM completion powershell | Out-String | Invoke-Expression`, "PROGRAM", c.Program)
}

// Run prints the script.
func (c *CompletionCmd) Run(env *Env) error {
	script := map[string]string{"bash": bashScript, "zsh": zshScript, "fish": fishScript, "powershell": powershellScript}[c.Shell]
	_, err := fmt.Fprint(env.Stdout, strings.ReplaceAll(script, "PROGRAM", c.Program))
	return err
}

// Each script falls back to file names when the program offers nothing.
const (
	bashScript = `_PROGRAM() {
    local IFS=$'\n'
    COMPREPLY=($(PROGRAM __complete "${COMP_WORDS[@]:1:COMP_CWORD-1}" ":${COMP_WORDS[COMP_CWORD]}"))
}
complete -o default -F _PROGRAM PROGRAM
`
	zshScript = `#compdef PROGRAM
_PROGRAM() {
    local -a found
    found=(${(f)"$(PROGRAM __complete "${(@)words[2,CURRENT-1]}" ":${words[CURRENT]}")"})
    if (( $#found )); then compadd -a found; else _files; fi
}
compdef _PROGRAM PROGRAM
`
	fishScript = `complete -c PROGRAM -a '(PROGRAM __complete (commandline -opc)[2..] :(commandline -ct))'
`
	powershellScript = `Register-ArgumentCompleter -Native -CommandName PROGRAM -ScriptBlock {
    param($word, $command, $cursor)
    $before = $command.CommandElements | Select-Object -Skip 1 |
        Where-Object { $_.Extent.EndOffset -lt $cursor } | ForEach-Object { "$_" }
    PROGRAM __complete $before ":$word"
}
`
)

// complete prints the candidates for the last of words.
func (p Program) complete(parser *kong.Kong, words []string) error {
	root, err := kongplete.Command(parser)
	if err != nil || len(words) == 0 {
		return err
	}
	for _, command := range parser.Model.Children {
		p.offerNames(command.Flags, root.Sub[command.Name].GlobalFlags)
	}
	before, last := words[:len(words)-1], strings.TrimPrefix(words[len(words)-1], ":")
	candidates := root.Predict(complete.Args{All: words, Completed: before, Last: last, LastCompleted: lo.LastOrEmpty(before)})
	for _, candidate := range slices.Sorted(slices.Values(lo.Compact(candidates))) {
		if strings.HasPrefix(candidate, last) {
			fmt.Fprintln(parser.Stdout, candidate)
		}
	}
	return nil
}

func (p Program) offerNames(flags []*kong.Flag, values complete.Flags) {
	for _, flag := range flags {
		names := p.Names[flag.Name]
		if names != nil && !flag.Hidden {
			values["--"+flag.Name] = complete.PredictFunc(func(complete.Args) []string { return names() })
			if flag.Short != 0 {
				values["-"+string(flag.Short)] = values["--"+flag.Name]
			}
		}
	}
}
