// Package results keeps a run's records in its folder, reads them back, and presents
// their figures: as a table, CSV, JSON and plots. It needs no server, so simulated and
// distributed runs use it too.
package results

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/outdir"
	"stepcheck/model"
	"stepcheck/parse/table"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
	"stepcheck/report"
)

// The measurements in a run's folder, and the subfolder that those of earlier runs move to.
const (
	RecordsFile   = "requests.jsonl"
	telemetryFile = "telemetry.csv"
	earlierFolder = "earlier"
	serverFile    = "server-metrics.csv"
)

// A Recorder takes the records of a run as they come. It is not safe for concurrent use.
type Recorder struct {
	figures         *metrics.Accumulator
	dir             string
	writer          *record.Writer // nil without a folder
	file, telemetry *outdir.Record
	command         string
	suffix          string // sets the run's files apart from an earlier run's, until the run has succeeded
}

// NewRecorder starts the records in dir, or only the figures if dir is empty. Defer Close.
func NewRecorder(dir string, h record.Header, o metrics.Options) (r *Recorder, err error) {
	h.Objectives = cmp.Or(o.Objective, h.Objectives)
	r = &Recorder{figures: metrics.New(h, o), dir: dir, command: Maker(h)}
	if dir == "" {
		return r, nil
	}
	out, err := outdir.Create(r.command, dir, RunFiles()...) // to fail before the run, and not after it
	if err != nil {
		return nil, err
	}
	defer out.Discard()
	_, err = os.Lstat(filepath.Join(dir, RecordsFile))
	if err == nil {
		r.suffix = "-" + h.Run
	}
	r.file, r.writer, err = CreateRecords(r.pending(RecordsFile), h)
	return r, err
}

// CreateRecords starts a file that must not exist, and makes its folder.
func CreateRecords(path string, h record.Header) (*outdir.Record, *record.Writer, error) {
	file, err := outdir.Start(Maker(h), path)
	if err != nil {
		return nil, nil, err
	}
	writer, err := record.NewWriter(file, h)
	if err != nil {
		return nil, nil, errors.Join(err, file.Close(), os.Remove(path))
	}
	return file, writer, nil
}

// Maker returns the command whose files those of a run are, whichever writes them.
func Maker(h record.Header) string {
	if h.Virtual() {
		return "stepload simulate"
	}
	return "stepload run"
}

func (r *Recorder) pending(name string) string {
	extension := filepath.Ext(name)
	return filepath.Join(r.dir, strings.TrimSuffix(name, extension)+r.suffix+extension)
}

// Telemetry starts the file for the GPUs' samples.
func (r *Recorder) Telemetry() (_ io.Writer, err error) {
	if r.writer == nil {
		return io.Discard, nil
	}
	r.telemetry, err = outdir.Start(r.command, r.pending(telemetryFile))
	return r.telemetry, err
}

// Add appends a record, and keeps no reference to it. It cuts the record's times to
// whole microseconds.
func (r *Recorder) Add(rec *record.Record) error {
	rec.Truncate()
	r.figures.Add(rec)
	if r.writer == nil {
		return nil
	}
	return r.writer.Write(rec)
}

// Finish ends the records, and writes the other files of the folder. If more is not nil, the
// figures that it derives from the summary are stored with the run, and so are the warnings
// and the server's samples that it adds. The summary is good even if there is an error.
//
// A run in which no request succeeded does not replace an earlier one.
func (r *Recorder) Finish(end record.End, more func(*metrics.Summary) []record.Figure) (*metrics.Summary, error) {
	r.figures.End(end)
	s := r.figures.Summary()
	if more != nil {
		judged := len(s.Warnings)
		s.Ending.Figures = append(s.Ending.Figures, more(s)...)
		s.Ending.Warnings = append(s.Ending.Warnings, s.Warnings[judged:]...)
		end = s.Ending
	}
	if r.writer == nil {
		return s, nil
	}
	err := errors.Join(r.writer.End(end), r.file.Close(), r.telemetry.Close())
	switch {
	case err != nil || r.suffix == "":
	case s.Completed == 0:
		s.Warnings.AddIf(true, "kept", "%s keeps its earlier results; this run's records are in %s", r.dir, r.pending(RecordsFile))
		return s, nil
	default:
		err = r.replaceEarlier(s.Header)
	}
	if err != nil {
		return s, err
	}
	return s, WriteFolder(r.dir, s)
}

// replaceEarlier gives the run's files their own names.
func (r *Recorder) replaceEarlier(h record.Header) (err error) {
	if !h.Virtual() { // a simulation can be made again
		err = SetAside(r.dir, RecordsFile, telemetryFile)
	}
	if err == nil && r.telemetry != nil {
		err = r.telemetry.Rename(filepath.Join(r.dir, telemetryFile))
	}
	if err != nil {
		return err
	}
	return r.file.Rename(filepath.Join(r.dir, RecordsFile))
}

// Close releases the files. They were written unbuffered, so what was added stays in them.
func (r *Recorder) Close() { _, _ = r.telemetry.Close(), r.file.Close() }

// SetAside moves the files and folders that match the globs to a subfolder for earlier runs,
// which is named after the time at which the first of them was last written.
func SetAside(dir string, patterns ...string) error {
	kept := ""
	for _, pattern := range patterns {
		names, _ := fs.Glob(os.DirFS(dir), pattern) // the patterns are the program's own
		for _, name := range names {
			info, err := os.Lstat(filepath.Join(dir, name))
			if err != nil {
				return err
			}
			kept = cmp.Or(kept, filepath.Join(dir, earlierFolder, info.ModTime().Format("2006-01-02T150405.000")))
			to := filepath.Join(kept, name)
			err = cmp.Or(os.MkdirAll(filepath.Dir(to), 0o777), os.Rename(filepath.Join(dir, name), to))
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// SummaryFiles lists what WriteFolder may write or remove.
func SummaryFiles() []string {
	return []string{
		report.PageFile, "summary.json", "summary.csv", "requests.csv", serverFile,
		"plots/ttft.png", "plots/tpot.png", "plots/e2el.png", "plots/requests.png", "plots/throughput.png",
	}
}

// RunFiles lists what a run's folder may hold.
func RunFiles() []string { return append(SummaryFiles(), RecordsFile, telemetryFile) }

// ComparisonFiles lists what a [Comparison] may write or remove, as globs.
func ComparisonFiles() []string {
	return []string{report.PageFile, "comparison.json", "comparison.csv", "plots/comparison-*.png"}
}

// WriteFolder writes all that is made from a run's records.
func WriteFolder(dir string, s *metrics.Summary) error {
	return Write(Maker(s.Header), dir, Document(s), SummaryFiles()...)
}

// Write replaces a document's files together, and removes the stale ones that it has not written.
// The document of a run comes with a table of its requests.
func Write(command, dir string, d *report.Document, stale ...string) error {
	out, err := outdir.Create(command, dir)
	if err != nil {
		return err
	}
	defer out.Discard()
	err = d.WriteFiles(out.File)
	s, isRun := d.Data.(*metrics.Summary)
	if err == nil && isRun && s.Stride == 1 {
		err = out.Write("requests.csv", func(w io.Writer) error { return writeRequestsCSV(w, s) })
	}
	if err != nil {
		return err
	}
	return out.Commit(stale...)
}

// Load rebuilds the figures of stored runs. A path is a records file, a run's folder, or a
// folder of such folders. The runs are kept apart, unless merge is set or they are the
// workers of one test. Repeats get one Side: those named by [RepeatName] and, where several
// paths are compared, the like runs under one path.
func Load(ctx context.Context, paths []string, merge bool, o metrics.Options) ([]Run, error) {
	l := loader{merge: merge, opts: o, seen: map[string]string{}}
	for _, path := range paths {
		err := l.readPath(ctx, path)
		if err != nil {
			return nil, err
		}
	}
	for _, g := range l.groups {
		g.Summary = g.figures.Summary()
		g.Summary.Warnings = append(g.Summary.Warnings, g.warnings...)
	}
	// Runs whose paths differ only in a RepeatName are on one side too.
	without := func(g *group) string { return filepath.Clean(repeatName.ReplaceAllString(g.Path, "")) }
	return lo.Map(l.groups, func(g *group, _ int) Run {
		beside := lo.Filter(l.groups, func(other *group, _ int) bool { return other.argument == g.argument })
		if len(paths) > 1 && len(beside) > 1 && lo.EveryBy(beside, g.repeats) {
			g.Side = filepath.Clean(g.argument)
		} else if lo.SomeBy(l.groups, func(other *group) bool { return without(other) == without(g) && repeatName.MatchString(other.Path) }) {
			g.Side = without(g)
		}
		return g.Run
	}), nil
}

// MostRepeats bounds the repeats of a run or a plan.
const MostRepeats = 1000

// RepeatName is the name of a repeat's folder, or what ends it. Repeats count from 1.
func RepeatName(n int) string { return fmt.Sprintf("repeat-%d", n) }

var repeatName = regexp.MustCompile(`(^|[/\\-])repeat-\d+$`)

type loader struct {
	merge  bool
	opts   metrics.Options
	groups []*group
	seen   map[string]string // the file of each run
}

// A group is the files that are reported as one run.
type group struct {
	Run
	argument, test string
	figures        *metrics.Accumulator
	warnings       model.Warnings
}

// repeats reports whether two runs differ in their seed at most. The records of a Locust test do not tell its load.
func (g *group) repeats(other *group) bool {
	a, b := g.Summary.Header, other.Summary.Header
	return b.Test == "" && a.Label == b.Label && a.URL == b.URL && a.Model == b.Model && a.Backend == b.Backend && workloadOf(a) == workloadOf(b)
}

func (l *loader) readPath(ctx context.Context, path string) error {
	files, err := findRecords(path)
	for i := 0; err == nil && i < len(files); i++ {
		err = l.readFile(ctx, path, files[i])
		if err != nil {
			return fmt.Errorf("%s: %w", files[i], err)
		}
	}
	return err
}

func findRecords(path string) (found []string, err error) {
	info, err := os.Stat(path)
	if err != nil || !info.IsDir() {
		return []string{path}, err
	}
	err = fs.WalkDir(os.DirFS(path), ".", func(name string, entry fs.DirEntry, err error) error {
		file := filepath.Join(path, name, RecordsFile)
		switch _, absent := os.Stat(file); {
		case err != nil || !entry.IsDir() || name != earlierFolder && absent != nil:
			return err
		case name != earlierFolder:
			found = append(found, file)
		}
		return fs.SkipDir
	})
	if err == nil && len(found) == 0 {
		err = fmt.Errorf("%s holds no %s; name the folder that a run wrote", path, RecordsFile)
	}
	return found, err
}

func (l *loader) readFile(ctx context.Context, argument, path string) error {
	f, err := table.Open(ctx, path)
	if err != nil {
		return err
	}
	defer f.Close()
	reader, err := record.NewReader(f)
	if err != nil {
		return err
	}
	h := reader.Header
	g, found := lo.Find(l.groups, func(g *group) bool { return l.merge || h.Test != "" && g.test == h.Test })
	switch {
	case !found:
		g = &group{Run: Run{Path: path}, argument: argument, test: h.Test, figures: metrics.New(h, l.opts)}
		l.groups = append(l.groups, g)
	case l.seen[h.Run] != "":
		return fmt.Errorf("this is the same run as %s, and merging would count it twice", l.seen[h.Run])
	default:
		g.figures.Merge(h)
	}
	l.seen[h.Run] = path
	return g.read(reader, path)
}

func (g *group) read(reader *record.Reader, path string) error {
	rec, err := reader.Read()
	for ; err == nil; rec, err = reader.Read() {
		g.figures.Add(rec)
	}
	if !errors.Is(err, io.EOF) {
		return err
	}
	if reader.End != nil {
		g.figures.End(*reader.End)
	}
	g.warnings.AddIf(reader.Torn, "torn", "the last line of %s is cut short, and was left out", path)
	dir, ofFolder := filepath.Dir(path), filepath.Base(path) == RecordsFile
	if ofFolder && g.Path == path {
		g.Path = dir
	}
	others, _ := fs.Glob(os.DirFS(dir), "requests-*.jsonl") // of runs that did not get to replace these records
	for _, name := range others {
		g.warnings.AddIf(ofFolder, "other_records", "%s holds another run, which was killed or failed; name that file to report it", filepath.Join(dir, name))
	}
	return nil
}
