// Package results keeps a run's records in its folder, reads them back, and presents
// their figures: as a table, CSV, JSON and plots. It needs no server, so simulated and
// distributed runs use it too.
package results

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"stepcheck/cmd/internal/outdir"
	"stepcheck/model"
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
	figures *metrics.Accumulator
	dir     string
	records *Records // nil without a folder
	// suffix sets the run's files apart from an earlier run's, until the run has succeeded.
	suffix    string
	telemetry *outdir.Record
	command   string
}

// NewRecorder starts the records in dir, or only the figures if dir is empty. Defer Close.
func NewRecorder(dir string, h record.Header, o metrics.Options) (r *Recorder, err error) {
	if !o.Objective.IsZero() {
		h.Objectives = o.Objective
	}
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
	r.records, err = CreateRecords(r.pending(RecordsFile), h)
	return r, err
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
	if r.records == nil {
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
	if r.records == nil {
		return nil
	}
	return r.records.Add(rec)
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
	if r.records == nil {
		return s, nil
	}
	err := r.records.End(end)
	r.Close()
	switch {
	case err != nil || r.suffix == "":
	case s.Completed == 0:
		s.Warnings = append(s.Warnings, model.Warning{Kind: "kept", Message: fmt.Sprintf(
			"%s keeps its earlier results; this run's records are in %s", r.dir, r.pending(RecordsFile))})
		return s, nil
	default:
		err = cannotWrite(r.replaceEarlier(s.Header))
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
	return r.records.file.Rename(filepath.Join(r.dir, RecordsFile))
}

// Close releases the files. What was added stays in them.
func (r *Recorder) Close() {
	_ = r.telemetry.Close() // it was written unbuffered, and may be nil
	if r.records != nil {
		_ = r.records.file.Close()
	}
}

// Records is a file of request records, which grows as requests end.
type Records struct {
	file   *outdir.Record
	writer *record.Writer
}

// CreateRecords starts a file that must not exist, and makes its folder.
func CreateRecords(path string, h record.Header) (r *Records, err error) {
	r = &Records{}
	r.file, err = outdir.Start(Maker(h), path)
	if err != nil {
		return nil, err
	}
	r.writer, err = record.NewWriter(r.file, h)
	if err != nil {
		return nil, cannotWrite(errors.Join(err, r.file.Close(), os.Remove(path)))
	}
	return r, nil
}

// Add appends a record. After a failure nothing more is written, since the last line may be torn.
func (r *Records) Add(rec *record.Record) error { return cannotWrite(r.writer.Write(rec)) }

// End writes the last line, and closes the file.
func (r *Records) End(end record.End) error {
	return cannotWrite(errors.Join(r.writer.End(end), r.file.Close()))
}

func cannotWrite(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("cannot write the records: %w", err)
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
	return write(Maker(s.Header), dir, Document(s), SummaryFiles(), func(out *outdir.Dir) error {
		if s.Stride > 1 {
			return nil
		}
		return out.Write("requests.csv", func(w io.Writer) error { return writeRequestsCSV(w, s) })
	})
}

// Write replaces a document's files together, and removes the stale ones that it has not written.
func Write(command, dir string, d *report.Document, stale ...string) error {
	return write(command, dir, d, stale, func(*outdir.Dir) error { return nil })
}

func write(command, dir string, d *report.Document, stale []string, more func(*outdir.Dir) error) error {
	out, err := outdir.Create(command, dir)
	if err != nil {
		return err
	}
	defer out.Discard()
	err = cmp.Or(d.WriteFiles(out.File), more(out))
	if err != nil {
		return err
	}
	return out.Commit(stale...)
}
