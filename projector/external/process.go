package external

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"time"
)

// pipeGrace bounds the wait for output that a stray descendant holds open.
const pipeGrace = 2 * time.Second

// Process is like [exec.CommandContext], but the program leads a process group of its
// own, and the end of ctx kills the whole group. The terminal's Ctrl-C does not reach
// the group, so let ctx end on it. Args must not be empty.
func Process(ctx context.Context, args []string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.SysProcAttr = ownGroup()
	cmd.Cancel = func() error { return Kill(cmd) }
	cmd.WaitDelay = pipeGrace
	return cmd
}

// Terminate asks the group of a started [Process] to end: SIGTERM, or Ctrl-Break on
// Windows. It returns [os.ErrProcessDone] if none of the group is left.
func Terminate(cmd *exec.Cmd) error { return terminate(cmd.Process.Pid) }

// Kill ends the group of a started [Process] at once. On Unix it also reaches what
// the program left running when it exited. It returns [os.ErrProcessDone] if none of the
// group is left.
func Kill(cmd *exec.Cmd) error { return kill(cmd) }

// Split cuts a command line into arguments as a POSIX shell would, but expands nothing.
//
// Single and double quotes group words. A backslash escapes only a quote, a space or a
// line end, so that Windows paths need no care. An unquoted pipe, redirection or ";"
// is an error, since no shell will act on it.
func Split(line string) ([]string, error) {
	var args []string
	for {
		line = strings.TrimLeft(line, blanks)
		rest, continued := strings.CutPrefix(line, "\\\n")
		if continued {
			line = rest
			continue
		}
		if line == "" {
			break
		}
		word, rest, err := cutWord(line)
		if err != nil {
			return nil, err
		}
		typed := line[:len(line)-len(rest)]
		if isShellSyntax(typed) {
			return nil, fmt.Errorf("%q needs a shell, and none runs; put the command in a script, or wrap it in sh -c '...'", typed)
		}
		args, line = append(args, word), rest
	}
	if len(args) == 0 {
		return nil, errors.New("the command is empty")
	}
	return args, nil
}

const blanks = " \t\r\n"

// cutWord returns the first word of line without its quotes, and what follows it.
func cutWord(line string) (word, rest string, err error) {
	var text []byte
	var quote byte
	for i := 0; i < len(line); i++ {
		switch c := line[i]; {
		case c == '\\' && i+1 < len(line) && escapes(line[i+1], quote):
			i++
			if line[i] != '\n' {
				text = append(text, line[i])
			}
		case quote == 0 && strings.IndexByte(blanks, c) >= 0:
			return string(text), line[i:], nil
		case quote == 0 && (c == '"' || c == '\''):
			quote = c
		case quote != 0 && c == quote:
			quote = 0
		default:
			text = append(text, c)
		}
	}
	if quote != 0 {
		return "", "", fmt.Errorf("the command has a %c that is never closed", quote)
	}
	return string(text), "", nil
}

// escapes reports whether a backslash before c is an escape, within the given quote.
func escapes(c, quote byte) bool {
	return quote == 0 && strings.IndexByte("\"' \n", c) >= 0 || quote == '"' && (c == '"' || c == '\n')
}

func isShellSyntax(typed string) bool {
	operator := strings.TrimLeft(typed, "12&")
	return typed == "&" || typed == "&&" || operator != "" && strings.IndexByte("|<>;", operator[0]) >= 0
}
