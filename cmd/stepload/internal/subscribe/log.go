// Package subscribe takes the steps that a running server publishes, or the windows that its
// /metrics shows, and writes them as a native log. A source only yields JSON lines or pages.
// Package parse makes steps of those, as it does of saved ones.
package subscribe

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/parse"
)

// A Log is a step log that is written as the steps come. Set its exported fields.
type Log struct {
	Out   io.Writer
	Spec  model.Spec    // for the header
	Every time.Duration // between two pages of a server
	Warn  func(model.Warning) error
	Sayf  func(format string, args ...any)

	mu      sync.Mutex
	run     model.Run     // of the first step
	model   string        // that the pages name
	writer  *parse.Writer // into line
	line    bytes.Buffer
	pages   parse.Pages
	next    map[int]int // each engine's number for its next step
	steps   int
	lost    []map[string]int // what each source left out, by cause
	whyNone string           // what may explain that no step came
}

const idle = "a server has none to tell of while it has no requests"

// Record writes until ctx ends or a source fails, and says how much. With several sources, each is an engine.
func (l *Log) Record(ctx context.Context, sources []Source) (steps int, _ error) {
	l.lost = make([]map[string]int, len(sources))
	l.next, l.pages.Every, l.whyNone = map[int]int{}, l.Every.Seconds(), idle
	group, ctx := errgroup.WithContext(ctx)
	for i, source := range sources {
		lines, feed := io.Pipe()
		group.Go(func() error {
			defer feed.Close()
			return source.keepReading(ctx, feed, l)
		})
		group.Go(func() error {
			err := l.copySteps(lines, source, i)
			context.AfterFunc(ctx, func() { _ = lines.Close() }) // not before, or the feed's error would hide this one
			if errors.Is(err, io.EOF) || errors.Is(err, parse.ErrNoSteps) {
				return nil
			}
			return err
		})
	}
	err := group.Wait()
	if l.steps == 0 {
		return 0, cmp.Or(err, errors.New("no step came; "+l.whyNone))
	}
	l.Sayf("%s", l.outcome())
	return l.steps, err
}

func (l *Log) outcome() string {
	const dropped = "missing step" // the kind under which a reader counts the gaps in a server's numbers
	lost := map[string]int{}
	for _, counts := range append(l.lost, l.pages.Lost) {
		for cause, n := range counts {
			lost[cause] += n
		}
	}
	text := fmt.Sprintf("Wrote %s. Dropped on the way: %s.", human.Plural(l.steps, "step"), human.Count(lost[dropped]))
	if l.run.Detail == model.DetailWindows {
		text = fmt.Sprintf("Wrote %s.", human.Plural(l.steps, "window"))
	}
	delete(lost, dropped)
	if len(lost) > 0 {
		text += " Left out: " + human.Causes(lost) + "."
	}
	return text
}

func (l *Log) copySteps(lines io.Reader, source Source, index int) error {
	reader, err := parse.NewReader(lines, parse.Options{Name: source.name, Format: source.format, Warn: l.Warn})
	for step, skipped := new(model.Step), 0; err == nil; skipped = reader.Run().Skipped {
		err = reader.Read(step)
		if len(l.lost) > 1 {
			step.Engine = index
		}
		l.mu.Lock()
		l.lost[index] = reader.Run().SkippedFor
		if err == nil {
			err = l.write(reader.Run(), step, max(reader.Run().Skipped-skipped, 0))
		}
		l.mu.Unlock()
	}
	return err
}

// addPage writes the windows that end with a server's page, but for idle ones.
func (l *Log) addPage(server string, page *parse.Page) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	windows, lost := l.pages.Add(server, page)
	for _, engine := range lost {
		l.next[engine]++
	}
	for _, step := range windows {
		if step.Window.PromptTokens+step.Window.OutputTokens == 0 && step.Queue.Value == 0 {
			continue
		}
		run := page.Run()
		run.Name, l.model = server, cmp.Or(l.model, run.Spec.Model)
		if run.Spec.Model != l.model {
			return fmt.Errorf("both %s and %s are served, and a log is of one deployment; name its servers alone, or give --select model_name=NAME", l.model, run.Spec.Model)
		}
		err := l.write(run, &step, 0)
		if err != nil {
			return err
		}
	}
	return nil
}

func (l *Log) explain(whyNone string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.whyNone = whyNone
}

// write numbers the step so that those which were lost before it leave a gap, and every
// report of the log counts them too. Each line goes out whole, in one Write.
func (l *Log) write(run model.Run, step *model.Step, lost int) (err error) {
	if l.writer == nil { // the header waits for the first step, which tells the clock
		l.Sayf("Reading %s, as %s", run.Name, run.Format)
		l.run, run.Spec = run, l.Spec.Over(run.Spec)
		l.writer, err = parse.NewWriter(&l.line, run, "jsonl")
	}
	if err != nil {
		return err
	}
	if run.Format != l.run.Format {
		return fmt.Errorf("%s publishes %s, and another address %s; a log has one clock, so subscribe to each alone, or give --format", run.Name, run.Format, l.run.Format)
	}
	_ = l.writer.Flush() // into memory
	header := string(l.line.Next(l.line.Len()))
	err = cmp.Or(l.writer.Write(step), l.writer.Flush())
	if err == nil {
		_, err = fmt.Fprintf(l.Out, `%s{"step":%d,%s`, header, l.next[step.Engine]+lost, bytes.TrimPrefix(l.line.Next(l.line.Len()), []byte("{")))
	}
	if err == nil {
		l.next[step.Engine], l.steps = l.next[step.Engine]+lost+1, l.steps+1
	}
	return err
}
