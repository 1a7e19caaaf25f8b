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
	"maps"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"stepcheck/model"
	"stepcheck/parse"
)

// missingStep is the kind under which a reader counts the gaps in a server's numbers.
const missingStep = "missing step"

// A Log is a step log that is written as the steps come. Set its first five fields.
type Log struct {
	Out   io.Writer
	Spec  model.Spec    // for the header
	Every time.Duration // between two pages of a server
	Warn  func(model.Warning) error
	Say   func(progress string)

	// The counts, once Record has returned.
	Steps    int
	Dropped  int            // messages that the server numbered, and that never came
	Unusable map[string]int // those that came and were left out, by cause
	Windows  bool           // the steps are windows
	WhyNone  string         // what may explain that no step came

	mu     sync.Mutex
	format string
	model  string        // that the pages name
	writer *parse.Writer // into line
	line   bytes.Buffer
	pages  parse.Pages
	next   map[int]int // each engine's number for its next step
}

// Record writes until ctx ends, or a source fails. With several sources, each is an engine.
func (l *Log) Record(ctx context.Context, sources []Source) error {
	l.next, l.Unusable = map[int]int{}, map[string]int{}
	l.pages.Every, l.WhyNone = l.Every.Seconds(), "a server has none to tell of while it has no requests"
	defer func() { maps.Copy(l.Unusable, l.pages.Lost) }()
	group, ctx := errgroup.WithContext(ctx)
	for i, source := range sources {
		lines, feed := io.Pipe()
		group.Go(func() error {
			defer feed.Close()
			return source.keepReading(ctx, feed, l)
		})
		group.Go(func() error {
			err := l.copySteps(lines, source, model.Optional[int]{Value: i, Known: len(sources) > 1})
			context.AfterFunc(ctx, func() { _ = lines.Close() }) // not before, or the feed's error would hide this one
			return err
		})
	}
	return group.Wait()
}

func (l *Log) copySteps(lines io.Reader, source Source, engine model.Optional[int]) error {
	reader, err := parse.NewReader(lines, parse.Options{Name: source.name, Format: source.format, Warn: l.Warn})
	if err != nil {
		return unlessEmpty(err)
	}
	defer func() { l.count(reader.Run()) }()
	var step model.Step
	for skipped := 0; ; {
		err := reader.Read(&step)
		if err != nil {
			return unlessEmpty(err)
		}
		run := reader.Run()
		step.Engine = engine.Or(step.Engine)
		l.mu.Lock()
		err = l.write(run, &step, max(run.Skipped-skipped, 0))
		l.mu.Unlock()
		if err != nil {
			return err
		}
		skipped = run.Skipped
	}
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
		run.Name = server
		l.model = cmp.Or(l.model, run.Spec.Model)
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
	l.WhyNone = whyNone
}

func unlessEmpty(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, parse.ErrNoSteps) {
		return nil
	}
	return err
}

// write numbers the step so that those which were lost before it leave a gap, and every
// report of the log counts them too. Each line goes out whole, in one Write.
func (l *Log) write(run model.Run, step *model.Step, lost int) error {
	err := l.begin(run)
	if err != nil {
		return err
	}
	number := l.next[step.Engine] + lost
	l.next[step.Engine] = number + 1
	l.line.Reset()
	err = cmp.Or(l.writer.Write(step), l.writer.Flush())
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(l.Out, `{"step":%d,%s`, number, bytes.TrimPrefix(l.line.Bytes(), []byte("{")))
	if err != nil {
		return err
	}
	l.Steps++
	return nil
}

// begin writes the header before the first step, which tells the clock.
func (l *Log) begin(run model.Run) (err error) {
	switch {
	case l.writer != nil && run.Format != l.format:
		return fmt.Errorf("%s publishes %s, and another address %s; a log has one clock, so subscribe to each alone, or give --format", run.Name, run.Format, l.format)
	case l.writer != nil:
		return nil
	}
	l.Say(fmt.Sprintf("Reading %s, as %s", run.Name, run.Format))
	l.format, l.Windows, run.Spec = run.Format, run.Detail == model.DetailWindows, l.Spec.Over(run.Spec)
	l.writer, err = parse.NewWriter(&l.line, run, "jsonl")
	if err != nil {
		return err
	}
	_ = l.writer.Flush() // into memory
	_, err = l.line.WriteTo(l.Out)
	return err
}

func (l *Log) count(run model.Run) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for kind, n := range run.SkippedFor {
		if kind == missingStep {
			l.Dropped += n
		} else {
			l.Unusable[kind] += n
		}
	}
}
