package cli

import (
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/samber/lo"
	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report"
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

// Progress returns a bar on standard error that counts the bytes written to it, out
// of size (-1 if unknown), and clears itself on Close. Off a terminal it does nothing.
func (e *Env) Progress(label string, size int64) io.WriteCloser {
	if !IsTerminal(e.Stderr) || size == 0 {
		return noProgress{io.Discard}
	}
	return progress{progressbar.NewOptions64(size,
		progressbar.OptionSetWriter(e.Stderr),
		progressbar.OptionSetDescription(SafeLines(label)),
		progressbar.OptionShowBytes(true),
		progressbar.OptionSetWidth(24),
		progressbar.OptionThrottle(100*time.Millisecond),
		progressbar.OptionClearOnFinish())}
}

type progress struct{ bar *progressbar.ProgressBar }

// Write never fails: a file that outgrows the bar must not stop the work.
func (p progress) Write(data []byte) (int, error) {
	_ = p.bar.Add(len(data))
	return len(data), nil
}

func (p progress) Close() error { return p.bar.Finish() }

type noProgress struct{ io.Writer }

func (noProgress) Close() error { return nil }

// A console is what a command has written to standard error, and is safe for concurrent use.
type console struct {
	sync.Mutex
	warnings []model.Warning // the first mostKept

	status     string    // the latest line of it
	began, due time.Time // of the work, and for the next line off a terminal
}

// mostKept bounds the warnings in a JSON file, since a command may run for weeks.
const mostKept = 1000

const eraseLine = "\r\x1b[K"

// Status shows how long work is going, on standard error. On a terminal each line takes the place of
// the last, and "" clears it. Elsewhere a line is written less and less often, and none for short work.
func (e *Env) Status(text string) {
	const soon, seldom = 5 * time.Second, time.Minute
	c, now := &e.console, time.Now()
	c.Lock()
	defer c.Unlock()
	switch {
	case IsTerminal(e.Stderr):
		fmt.Fprint(e.Stderr, eraseLine, SafeLines(text))
	case c.began.IsZero():
		c.began, c.due = now, now.Add(soon)
	case text != "" && text != c.status && now.After(c.due):
		fmt.Fprintln(e.Stderr, SafeLines(text))
		c.status, c.due = text, now.Add(min(max(now.Sub(c.began)/4, soon), seldom))
	}
}

// Sayf prints a line of progress on standard error.
func (e *Env) Sayf(format string, args ...any) {
	fmt.Fprintln(e.Stderr, SafeLines(fmt.Sprintf(format, args...)))
}

// Warnf prints one warning.
func (e *Env) Warnf(format string, args ...any) {
	e.warn(model.Warning{Message: fmt.Sprintf(format, args...)})
}

func (e *Env) warn(warning model.Warning) {
	e.console.Lock()
	defer e.console.Unlock()
	if IsTerminal(e.Stderr) {
		fmt.Fprint(e.Stderr, eraseLine) // the status may be in the way
	}
	fmt.Fprintf(e.Stderr, "warning: %s\n", SafeLines(warning.String()))
	e.console.warnings = lo.Slice(append(e.console.warnings, warning), 0, mostKept)
}

// Sign gives a document the command line, and the warnings that have been printed so far.
func (e *Env) Sign(d *report.Document) {
	e.console.Lock()
	defer e.console.Unlock()
	d.Command, d.Warnings = human.Quote(e.Args), slices.Clone(e.console.warnings)
}

// shownPerKind is how many warnings of one kind are printed before the rest are only counted.
const shownPerKind = 3

// Warnings prints warnings as they come, and folds repeats. It is safe for concurrent use.
type Warnings struct {
	env    *Env
	strict bool

	mu    sync.Mutex
	kinds []string // in order of first appearance
	count map[string]int
}

// Warnings returns a printer of warnings; a strict one turns each into an error instead.
func (e *Env) Warnings(strict bool) *Warnings {
	return &Warnings{env: e, strict: strict, count: map[string]int{}}
}

// Add reports a warning. Its error is not nil only under --strict.
func (w *Warnings) Add(warning model.Warning) error {
	if w.strict {
		return fmt.Errorf("%s (fatal under --strict)", warning)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.count[warning.Kind] == 0 {
		w.kinds = append(w.kinds, warning.Kind)
	}
	w.count[warning.Kind]++
	if w.count[warning.Kind] <= shownPerKind {
		w.env.warn(warning)
	}
	return nil
}

// Flush says how many warnings were folded, and starts counting anew.
func (w *Warnings) Flush() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, kind := range w.kinds {
		more := w.count[kind] - shownPerKind
		if more > 0 {
			w.env.Warnf("%d more like this: %s", more, kind)
		}
	}
	w.kinds = nil
	clear(w.count)
}
