package cli

import (
	"fmt"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
	"github.com/posener/complete"
	"github.com/samber/lo"
	"github.com/willabides/kongplete"
)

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
