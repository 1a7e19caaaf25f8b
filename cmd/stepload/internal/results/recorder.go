// Package results keeps a run's records in its folder, reads them back, and presents
// their figures: as a table, CSV, JSON and plots. It needs no server, so simulated and
// distributed runs use it too.
package results

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"stepcheck/model"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// The measurements in a run's folder, and the subfolder that those of earlier runs move to.
const (
	RecordsFile   = "requests.jsonl"
	TelemetryFile = "telemetry.csv"
	earlierFolder = "earlier"
)

// A Recorder takes the records of a run as they come. It is not safe for concurrent use.
type Recorder struct {
	figures *metrics.Accumulator
	dir     string
	file    *os.File
	writer  *record.Writer
}

// NewRecorder starts the records in dir, or only the figures if dir is empty. If dir has an
// earlier run's records, the new ones go to a file beside them until the run has succeeded.
// Defer Close.
func NewRecorder(dir string, h record.Header, o metrics.Options) (*Recorder, error) {
	if !o.Objective.IsZero() {
		h.Objectives = o.Objective
	}
	r := &Recorder{figures: metrics.New(h, o), dir: dir}
	if dir == "" {
		return r, nil
	}
	err := os.MkdirAll(dir, 0o777)
	if err == nil {
		r.file, err = createRecords(dir, h.Run)
	}
	if err == nil {
		r.writer, err = record.NewWriter(r.file, h)
	}
	if err != nil {
		r.Close()
		return nil, r.cannotWrite(err)
	}
	return r, nil
}

func createRecords(dir, run string) (*os.File, error) {
	f, err := os.OpenFile(filepath.Join(dir, RecordsFile), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if errors.Is(err, fs.ErrExist) {
		return os.Create(filepath.Join(dir, "requests-"+run+".jsonl"))
	}
	return f, err
}

func (r *Recorder) cannotWrite(err error) error {
	var onPath *fs.PathError
	if errors.As(err, &onPath) {
		err = onPath.Err
	}
	return fmt.Errorf("cannot write the records in %s: %w", r.dir, err)
}

// Add appends a record, and keeps no reference to it. It cuts the record's times to
// whole microseconds.
func (r *Recorder) Add(rec *record.Record) error {
	rec.Truncate()
	r.figures.Add(rec)
	if r.writer == nil {
		return nil
	}
	err := r.writer.Write(rec)
	if err != nil {
		return r.cannotWrite(err)
	}
	return nil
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
	err := errors.Join(r.writer.End(end), r.file.Close())
	if err != nil {
		return s, r.cannotWrite(err)
	}
	final := filepath.Join(r.dir, RecordsFile)
	if r.file.Name() != final {
		if s.Completed == 0 {
			s.Warnings = append(s.Warnings, model.Warning{Kind: "kept", Message: fmt.Sprintf(
				"%s keeps its earlier results; this run's records are in %s", r.dir, r.file.Name())})
			return s, nil
		}
		if !s.Header.Virtual() { // a simulation can be made again
			err := SetAside(r.dir, RecordsFile, TelemetryFile)
			if err != nil {
				return s, r.cannotWrite(err)
			}
		}
		err := os.Rename(r.file.Name(), final)
		if err != nil {
			return s, r.cannotWrite(err)
		}
	}
	return s, WriteFolder(r.dir, s)
}

// Close releases the file, if Finish has not. What was added stays in it.
func (r *Recorder) Close() {
	if r.file != nil {
		_ = r.file.Close()
	}
}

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
