package cli

import (
	"io"
	"time"

	"github.com/schollz/progressbar/v3"
)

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

// statusEvery is the time between two lines of status where standard error is no terminal.
const statusEvery = 5 * time.Second

// Status shows how long work is going, on standard error. On a terminal each line takes the place of
// the last, and "" clears it. Elsewhere a line is written now and then, so short work writes none.
// It is not safe for concurrent use.
func (e *Env) Status(text string) {
	switch {
	case IsTerminal(e.Stderr):
		_, _ = io.WriteString(e.Stderr, "\r\x1b[K"+SafeLines(text))
	case e.statusAt.IsZero():
		e.statusAt = time.Now()
	case text != "" && time.Since(e.statusAt) >= statusEvery:
		_, _ = io.WriteString(e.Stderr, SafeLines(text)+"\n")
		e.statusAt = time.Now()
	}
}
