package monitor

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"stepcheck/cmd/stepload/internal/results"
	"stepcheck/parse"
	"stepcheck/projector/load/metrics"
)

// A recording is the samples of one run.
type recording struct {
	gpus    []int // all if empty
	samples []parse.Sample

	file   *os.File // nil if the run writes no files
	writer *parse.TelemetryWriter
	err    error
}

// newRecording writes beside an earlier run's file until it is known that the new
// records replace that run's.
func newRecording(dir string, gpus []int) (*recording, error) {
	r := &recording{gpus: gpus}
	if dir == "" {
		return r, nil
	}
	name := results.TelemetryFile
	_, err := os.Stat(filepath.Join(dir, results.RecordsFile))
	if err == nil {
		name = fmt.Sprintf("telemetry-%d.csv", time.Now().UnixMilli())
	}
	err = os.MkdirAll(dir, 0o777)
	if err == nil {
		r.file, err = os.Create(filepath.Join(dir, name))
	}
	if err != nil {
		return nil, cannotWrite(err)
	}
	r.writer, r.err = parse.NewTelemetryWriter(r.file)
	return r, nil
}

func (r *recording) add(s parse.Sample) {
	if len(r.gpus) > 0 && !slices.Contains(r.gpus, s.GPU) {
		return
	}
	r.samples = append(r.samples, s)
	if r.file != nil && r.err == nil {
		r.err = r.writer.Write(s)
	}
}

// finish closes the file. The summary is nil if the run never began.
func (r *recording) finish(summary *metrics.Summary) error {
	if r.file == nil {
		return nil
	}
	err := cmp.Or(r.err, r.file.Close())
	dir := filepath.Dir(r.file.Name())
	switch {
	case summary == nil:
		err = os.Remove(r.file.Name())
	case summary.Completed > 0:
		err = cmp.Or(err, os.Rename(r.file.Name(), filepath.Join(dir, results.TelemetryFile)))
	}
	if err != nil {
		return cannotWrite(err)
	}
	return nil
}

func cannotWrite(err error) error { return fmt.Errorf("cannot write the telemetry: %w", err) }
