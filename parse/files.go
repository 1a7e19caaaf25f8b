package parse

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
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
	sortByTime(paths)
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
			run.SkippedFor = lo.Assign(run.SkippedFor, map[string]int{kind: run.SkippedFor[kind] + n})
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

// logName matches a log's file: with the number that the recorder gives each part after the first, and
// what logrotate or a kubelet has added to the name of an old one.
var logName = regexp.MustCompile(`^(?:([^.].*?)(?:\.p(\d+))?\.jsonl|([^.].*\.(?:log|out)))((?:[.-](\d[\d-]*))?(?:\.gz|\.zst)?)$`)

// A part is a file of a log.
type part struct {
	log    string // what its parts have in common; "" if the file is not named like one
	number int
	old    bool // it has been renamed or compressed
	age    int  // orders such parts, the oldest first
}

func partOf(path string) part {
	match := logName.FindStringSubmatch(filepath.Base(path))
	if match == nil {
		return part{}
	}
	p := part{cmp.Or(match[1], match[3]), wholeNumber(match[2]), match[4] != "", math.MaxInt}
	if rotation := wholeNumber(strings.ReplaceAll(match[5], "-", "")); len(match[5]) >= len("20260101") {
		p.age = rotation
	} else if match[5] != "" { // a count, which grows with the age
		p.age = -rotation
	}
	return p
}

// LogsIn returns the logs in a folder by their names, each as the paths of its parts in order. With live, it leaves out
// the parts that have been rotated or compressed. In a folder without a log, the profiler traces or the saved pages are one.
func LogsIn(folder string, live bool) (map[string][]string, error) {
	entries, err := os.ReadDir(folder)
	logs, others := map[string][]string{}, map[string][]string{}
	for _, entry := range entries {
		name, path := entry.Name(), filepath.Join(folder, entry.Name())
		switch p := partOf(name); {
		case entry.IsDir(), live && p.old:
		case p.log != "":
			logs[p.log] = append(logs[p.log], path)
		case strings.Contains(name, ".trace.json") && !strings.Contains(name, "merged-"): // that is SGLang's copy of all ranks
			others["trace"] = append(others["trace"], path)
		case strings.HasSuffix(strings.TrimSuffix(name, ".gz"), ".prom"):
			others[pagesName] = append(others[pagesName], path)
		}
	}
	for _, paths := range logs {
		slices.SortStableFunc(paths, func(a, b string) int {
			return cmp.Or(partOf(a).number-partOf(b).number, cmp.Compare(partOf(a).age, partOf(b).age))
		})
	}
	switch {
	case len(logs) > 0 || err != nil || live:
		return logs, err
	case len(others) == 0:
		return nil, fmt.Errorf("the folder %s has no file named *.jsonl or *.log; name the log itself", folder)
	}
	return others, nil
}

// expand puts the logs of a folder in its place.
func expand(paths []string) (files []string, err error) {
	for _, path := range paths {
		logs := map[string][]string{"": {path}}
		if info, missing := os.Stat(path); missing == nil && info.IsDir() && err == nil {
			logs, err = LogsIn(path, false)
		}
		for _, name := range slices.Sorted(maps.Keys(logs)) {
			files = append(files, logs[name]...)
		}
	}
	return files, err
}

// HasLaterPart reports whether the recorder has gone on from the part at path to another.
func HasLaterPart(path string) bool { return len(laterParts(path)) > 0 }

// laterParts returns the next part alone if it is there. The folder is searched only if reading has
// fallen so far behind that both this part and the next are gone.
func laterParts(path string) []string {
	p := partOf(path)
	next := partPath(filepath.Join(filepath.Dir(path), p.log), p.number+1)
	switch {
	case p.log == "" || p.old || !exists(next) && exists(path):
		return nil
	case exists(next):
		return []string{next}
	}
	logs, _ := LogsIn(filepath.Dir(path), true) // none if it is gone too
	return slices.DeleteFunc(logs[p.log], func(part string) bool { return part < next })
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// PartsPrefix returns what the paths have in common if they are the parts of one recorder's log, or else "".
func PartsPrefix(paths []string) (prefix string) {
	for _, path := range paths {
		name := partOf(path).log
		own := filepath.Join(filepath.Dir(path), name)
		if name == "" || filepath.Ext(path) != ".jsonl" || prefix != "" && prefix != own {
			return ""
		}
		prefix = own
	}
	return prefix
}

// warnOfMissingParts names the recorder's parts that come before one of the paths from an index on, and are gone.
func warnOfMissingParts(paths []string, options Options, from int) error {
	last := map[string]int{} // one past the number of each log's last part
	for i, path := range paths {
		log, number := filepath.Join(filepath.Dir(path), partOf(path).log), partOf(path).number
		missing := number - last[log]
		last[log] = number + 1
		if i < from || missing <= 0 || options.Warn == nil || exists(partPath(log, number-1)) {
			continue
		}
		message := fmt.Sprintf("%s of the log before this one, from %s on, cannot be found, so the figures leave out that time",
			human.Plural(missing, "part"), filepath.Base(partPath(log, number-missing)))
		err := options.Warn(model.Warning{Position: model.Position{File: path}, Kind: "missing parts", Message: message})
		if err != nil {
			return err
		}
	}
	return nil
}

func partPath(log string, number int) string {
	if number == 0 {
		return log + ".jsonl"
	}
	return fmt.Sprintf("%s.p%06d.jsonl", log, number)
}
