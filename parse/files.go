package parse

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"os"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse/internal/stream"
)

// Files yields the steps of one run that is in several files: its parts, or the logs of its engines.
type Files struct {
	series []*series
	steps  int

	// The time so far: that of the parts whose timestamps the last one does not go on from, and of the others.
	offset, seconds float64
	file            string
	first           model.Optional[float64] // the first timestamp of the others
	exact           bool                    // it is a start time, and files that have those may overlap
	busy            [maxEngines]float64     // by engine, where there is none
}

// A series is files that are read one after another, as the parts of one log.
type series struct {
	*Reader
	file io.Closer
	step model.Step // with several series, each is read a step ahead
}

// An Opener opens a file, and says what messages call it.
type Opener func(path string) (r io.ReadCloser, name string, err error)

// OpenFiles opens the paths, oldest first. A folder stands for the logs in it. With follow, the recorder's later parts are read as they appear.
// Files that each have the timed steps of one engine, as the recorder's do, are merged by time.
func OpenFiles(paths []string, options Options, open Opener, follow bool) (*Files, error) {
	paths, err := expand(paths)
	if len(paths) > 1 {
		sortByTime(paths)
	}
	err = cmp.Or(err, warnOfMissingParts(paths, options, 0))
	if err != nil {
		return nil, err
	}
	f := &Files{}
	for _, parts := range byEngine(paths, options) {
		s := &series{}
		f.series = append(f.series, s)
		err := s.open(parts, options, open, follow)
		if err == nil {
			s.checkJoin(f.series[0].Run(), s.Run())
			err = s.err
		}
		if err != nil {
			f.Close()
			return nil, err
		}
	}
	return f, nil
}

func (s *series) open(paths []string, options Options, open Opener, follow bool) error {
	path := ""
	next := func() (r io.Reader, name string, err error) {
		s.close()
		if follow && len(paths) == 0 {
			paths = laterParts(path)
			err = warnOfMissingParts(append([]string{path}, paths...), options, 1)
		}
		if len(paths) == 0 || err != nil {
			return nil, "", cmp.Or(err, io.EOF)
		}
		path, paths = paths[0], paths[1:]
		file, name, err := open(path)
		s.file = file
		return file, name, err
	}
	if len(paths) > 1 || follow {
		options.NextPart = next
	}
	first, name, err := next()
	if err == nil {
		options.Name = name
		s.Reader, err = NewReader(first, options)
	}
	return err
}

func (s *series) close() {
	if s.file != nil {
		_ = s.file.Close() // it was only read
	}
	s.file = nil
}

// sortByTime puts the paths in the order of their first timestamps, if all have one, since a shell's
// order is not that of rotated or numbered parts.
func sortByTime(paths []string) {
	const months = 300 * 24 * 60 * 60 // without a year, December may well come before January
	first := map[string]float64{}
	for _, path := range paths {
		for r := range stream.NewScanner(bytes.NewReader(startOfFile(path)), nil).Ahead() {
			first[path] = cmp.Or(first[path], r.Stamp.Seconds)
		}
		if first[path] == 0 {
			return
		}
	}
	if times := lo.Values(first); lo.Max(times)-lo.Min(times) < months {
		slices.SortStableFunc(paths, func(a, b string) int { return cmp.Compare(first[a], first[b]) })
	}
}

// byEngine sorts the paths into a series for each engine, or else leaves them as one.
func byEngine(paths []string, options Options) [][]string {
	_, traces := ranksOf(paths)
	engines := map[string]int{}
	for i := 0; i < len(paths) && len(paths) > 1 && !traces; i++ {
		engine, has := onlyEngine(paths[i], options)
		if engine < 0 {
			return [][]string{paths}
		}
		if has {
			engines[paths[i]] = engine
		}
	}
	last := lo.Min(lo.Values(engines))
	return lo.PartitionBy(paths, func(path string) int {
		last = lo.ValueOr(engines, path, last) // a file without steps goes with the one before
		return last
	})
}

// onlyEngine returns the engine of a file's first steps, or -1 unless they are timed and of one engine in the native format.
// A file without steps has none.
func onlyEngine(path string, options Options) (engine int, has bool) {
	const enough = 64 // steps
	file, err := openRegular(path)
	if err != nil {
		return -1, true
	}
	defer file.Close()
	options.Warn = nil
	reader, err := NewReader(file, options)
	var step model.Step
	for i := 0; i < enough && err == nil; i++ {
		err = reader.Read(&step)
		if err == nil && (!step.Start.Known || i > 0 && step.Engine != engine || reader.format.Name != nativeName) {
			return -1, true
		}
		engine = step.Engine
	}
	return engine, !errors.Is(err, ErrNoSteps)
}

// openRegular leaves a pipe alone, which can be read only once.
func openRegular(path string) (*os.File, error) {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return nil, os.ErrInvalid
	}
	return os.Open(path)
}

// startOfFile returns the first bytes of a file's text, or none.
func startOfFile(path string) (start []byte) {
	file, err := openRegular(path)
	if err != nil {
		return nil
	}
	defer file.Close()
	text, err := stream.Decode(file)
	if err == nil {
		start, _ = io.ReadAll(io.LimitReader(text, 32<<10))
	}
	return start
}

// Read is [Reader.Read] for the run's next step.
func (f *Files) Read(step *model.Step) error {
	s, err := f.next(step)
	if err != nil {
		return err
	}
	step.Iteration, f.steps = f.steps, f.steps+1
	goesOn := s.logged.Known == f.first.Known && (!f.first.Known || f.exact && step.Start.Known || s.logged.Value >= f.first.Value+f.seconds)
	if step.Source.File != f.file && !goesOn {
		f.offset, f.first, f.exact, f.busy = f.Elapsed(), s.logged, step.Start.Known, [maxEngines]float64{}
	}
	f.file = step.Source.File
	if s.logged.Known {
		f.first = model.Some(f.first.Or(s.logged.Value))
		f.seconds = s.logged.Value - f.first.Value
	} else if !f.first.Known {
		f.seconds = f.busy[step.Engine]
		f.busy[step.Engine] += step.Seconds
	}
	return nil
}

// next takes, of several series, the step that starts first.
func (f *Files) next(step *model.Step) (first *series, _ error) {
	if len(f.series) == 1 {
		return f.series[0], f.series[0].Read(step)
	}
	for _, s := range f.series {
		if len(s.step.Batch) == 0 {
			err := s.Read(&s.step)
			if errors.Is(err, io.EOF) {
				continue
			} else if err != nil {
				return nil, err
			}
		}
		if first == nil || s.step.Start.Value < first.step.Start.Value {
			first = s
		}
	}
	if first == nil {
		return nil, io.EOF
	}
	*step, first.step = first.step, *step
	first.step.Batch = first.step.Batch[:0]
	return first, nil
}

// Elapsed returns the seconds from the first step to the one last read. It goes by the log's
// timestamps, which may be whole seconds; a log without any is taken to have had no pauses.
func (f *Files) Elapsed() float64 { return f.offset + f.seconds }

// Run is [Reader.Run] for all the files.
func (f *Files) Run() model.Run {
	run := f.series[0].Run()
	for _, s := range f.series[1:] {
		next := s.Run()
		run.Simulated, run.Idle, run.Skipped = run.Simulated || next.Simulated, run.Idle+next.Idle, run.Skipped+next.Skipped
		for kind, n := range next.SkippedFor {
			run.SkippedFor = lo.Assign(run.SkippedFor) // it may be nil
			run.SkippedFor[kind] += n
		}
	}
	return run
}

// Close releases the files. Run still answers after it.
func (f *Files) Close() {
	for _, s := range f.series {
		s.close()
	}
}
