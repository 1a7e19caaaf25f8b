package cli

import (
	"fmt"
	"slices"
	"sync"

	"github.com/samber/lo"

	"stepcheck/report"

	"stepcheck/model"
)

// shownPerKind is how many warnings of one kind are printed before the rest are only counted.
const shownPerKind = 3

// Warnf prints one warning.
func (e *Env) Warnf(format string, args ...any) {
	e.warn(model.Warning{Message: fmt.Sprintf(format, args...)})
}

func (e *Env) warn(warning model.Warning) {
	if IsTerminal(e.Stderr) {
		fmt.Fprint(e.Stderr, "\r\x1b[K") // a progress line may be in the way
	}
	fmt.Fprintf(e.Stderr, "warning: %s\n", SafeLines(warning.String()))
	if e.warned != nil {
		e.warned.Lock()
		defer e.warned.Unlock()
		e.warned.first = lo.Slice(append(e.warned.first, warning), 0, mostKept)
	}
}

// mostKept bounds the warnings in a JSON file, since a command may run for weeks.
const mostKept = 1000

type warned struct {
	sync.Mutex
	first []model.Warning
}

// Sign gives a document the command line, and the warnings that have been printed so far.
func (e *Env) Sign(d *report.Document) {
	d.Command = e.CommandLine()
	if e.warned != nil {
		e.warned.Lock()
		defer e.warned.Unlock()
		d.Warnings = slices.Clone(e.warned.first)
	}
}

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
