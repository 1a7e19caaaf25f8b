package cli

import (
	"io"
	"os"
	"strings"
	"unicode"

	"stepcheck/report"

	"stepcheck/model/human"

	"golang.org/x/term"
)

// IsTerminal reports whether w is a terminal that can redraw a line.
func IsTerminal(w io.Writer) bool {
	f, ok := w.(*os.File)
	return ok && term.IsTerminal(int(f.Fd())) && os.Getenv("TERM") != "dumb"
}

// SafeLines replaces the control characters of s, but for newlines and tabs, so that
// text from a log or a server cannot steer the terminal.
func SafeLines(s string) string {
	return strings.Map(func(r rune) rune {
		if r != '\n' && r != '\t' && (unicode.IsControl(r) || unicode.Is(unicode.Bidi_Control, r)) {
			return unicode.ReplacementChar
		}
		return r
	}, s)
}

// Print writes a document, or its JSON, to standard output.
func (e *Env) Print(d *report.Document, asJSON bool) error {
	e.Sign(d)
	if asJSON {
		return d.WriteJSON(e.Stdout)
	}
	return d.WriteText(e.Stdout)
}

// CommandLine returns the command as one would type it into a POSIX shell.
func (e *Env) CommandLine() string { return human.Quote(e.Args) }
