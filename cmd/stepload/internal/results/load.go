package results

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse/table"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// Load rebuilds the figures of stored runs. A path is a records file, a run's folder, or a
// folder of such folders. The runs are kept apart, unless merge is set or they are the
// workers of one test. Repeats get one Side: those named by [RepeatName] and, where several
// paths are compared, the like runs under one path.
func Load(ctx context.Context, paths []string, merge bool, o metrics.Options) ([]Run, error) {
	l := loader{merge: merge, opts: o, seen: map[string]string{}}
	for _, path := range paths {
		found, err := findRecords(path)
		if err != nil {
			return nil, err
		}
		l.argument = path
		for _, file := range found {
			err := l.readFile(ctx, file)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", file, err)
			}
		}
	}
	var runs []Run
	for _, groups := range lo.PartitionBy(l.groups, func(g *group) string { return g.argument }) {
		found := lo.Map(groups, func(g *group, _ int) Run { return g.run() })
		for i := range found {
			if len(paths) > 1 && areRepeats(found) {
				found[i].Side = filepath.Clean(groups[0].argument)
			}
		}
		runs = append(runs, found...)
	}
	markRepeats(runs)
	return runs, nil
}

// MostRepeats bounds the repeats of a run or a plan.
const MostRepeats = 1000

// RepeatName is the name of a repeat's folder, or what ends it. Repeats count from 1.
func RepeatName(n int) string { return fmt.Sprintf("repeat-%d", n) }

var repeatName = regexp.MustCompile(`(^|[/\\-])repeat-\d+$`)

// markRepeats puts the runs on one side whose paths differ only in a RepeatName.
func markRepeats(runs []Run) {
	without := func(r Run) string { return filepath.Clean(repeatName.ReplaceAllString(r.Path, "")) }
	for i, run := range runs {
		if run.Side == "" && lo.SomeBy(runs, func(r Run) bool { return repeatName.MatchString(r.Path) && without(r) == without(run) }) {
			runs[i].Side = without(run)
		}
	}
}

// areRepeats reports whether there are several runs, which differ in their seed at most.
// The records of a Locust test do not tell its load.
func areRepeats(runs []Run) bool {
	first := runs[0].Summary.Header
	return len(runs) > 1 && lo.EveryBy(runs, func(r Run) bool {
		h := r.Summary.Header
		return h.Test == "" && h.Label == first.Label && h.URL == first.URL && h.Model == first.Model && h.Backend == first.Backend &&
			workloadOf(r) == workloadOf(runs[0])
	})
}

func findRecords(path string) ([]string, error) {
	info, err := os.Stat(path)
	if err != nil || !info.IsDir() {
		return []string{path}, err
	}
	var found []string
	err = fs.WalkDir(os.DirFS(path), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		if name == earlierFolder {
			return fs.SkipDir
		}
		file := filepath.Join(path, name, RecordsFile)
		_, err = os.Stat(file)
		if err == nil {
			found = append(found, file)
			return fs.SkipDir
		}
		return nil
	})
	if err == nil && len(found) == 0 {
		err = fmt.Errorf("%s holds no %s; name the folder that a run wrote", path, RecordsFile)
	}
	return found, err
}

type loader struct {
	argument string // the path that is being read
	merge    bool
	opts     metrics.Options
	groups   []*group
	seen     map[string]string // the file of each run
}

// A group is the files that are reported as one run.
type group struct {
	argument, path, test string
	figures              *metrics.Accumulator
	warnings             model.Warnings
}

func (g *group) run() Run {
	s := g.figures.Summary()
	s.Warnings = append(s.Warnings, g.warnings...)
	return Run{Path: g.path, Summary: s}
}

func (l *loader) readFile(ctx context.Context, path string) error {
	f, err := table.Open(ctx, path)
	if err != nil {
		return err
	}
	defer f.Close()
	reader, err := record.NewReader(f)
	if err != nil {
		return err
	}
	g, err := l.groupFor(path, reader.Header)
	if err != nil {
		return err
	}
	for {
		rec, err := reader.Read()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		g.figures.Add(rec)
	}
	if reader.End != nil {
		g.figures.End(*reader.End)
	}
	g.warnings.AddIf(reader.Torn, "torn", "the last line of %s is cut short, and was left out", path)
	g.noteSideFiles(path)
	return nil
}

func (l *loader) groupFor(path string, h record.Header) (*group, error) {
	at := slices.IndexFunc(l.groups, func(g *group) bool { return l.merge || h.Test != "" && g.test == h.Test })
	other, again := l.seen[h.Run]
	l.seen[h.Run] = path
	switch {
	case at >= 0 && again:
		return nil, fmt.Errorf("this is the same run as %s, and merging would count it twice", other)
	case at >= 0:
		l.groups[at].figures.Merge(h)
		return l.groups[at], nil
	case filepath.Base(path) == RecordsFile:
		path = filepath.Dir(path)
	}
	g := &group{argument: l.argument, path: path, test: h.Test, figures: metrics.New(h, l.opts)}
	l.groups = append(l.groups, g)
	return g, nil
}

// noteSideFiles points out the records of runs that did not get to replace these.
func (g *group) noteSideFiles(path string) {
	if filepath.Base(path) != RecordsFile {
		return
	}
	dir := filepath.Dir(path)
	names, _ := fs.Glob(os.DirFS(dir), "requests-*.jsonl") // the pattern is good
	for _, name := range names {
		g.warnings.AddIf(true, "other_records", "%s holds another run, which was killed or failed; name that file to report it", filepath.Join(dir, name))
	}
}
