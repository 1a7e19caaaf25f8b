package main

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"stepcheck/testdata/need"
)

const (
	benchLog     = "data/steps/a6000/chunk-1024-2.log.gz"
	benchSteps   = 7828
	benchRepeats = 40
)

// BenchmarkReplay times whole replays of a 730 MB log, with all their files, by turns with
// grep -c on it, and gives the medians' ratios. The native log has the same steps.
// STEPCHECK_BEFORE may name an earlier build of stepcheck, which then takes turns too.
//
//	go test ./cmd/stepcheck -run '^$' -bench 'Replay$' -benchtime 9x
func BenchmarkReplay(b *testing.B) {
	r := newReplayBench(b)
	grep, before := need.Program(b, "grep"), os.Getenv("STEPCHECK_BEFORE")
	for _, format := range []string{"text", "jsonl"} {
		r.save(b, format)
		b.Run(format, func(b *testing.B) {
			var peer, own, earlier timings
			for b.Loop() {
				peer.run(b, exec.Command(grep, "-c", "total_requests_num", r.path("text")))
				own.run(b, r.command(r.path(format)))
				r.checkSteps(b, benchRepeats)
				if before != "" {
					earlier.run(b, exec.Command(before, r.command(r.path(format)).Args[1:]...))
					r.checkSteps(b, benchRepeats)
				}
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(peer.wall), "grep-s")
			b.ReportMetric(median(own.wall), "replay-s")
			b.ReportMetric(median(own.wall)/median(peer.wall), "x-grep")
			b.ReportMetric(median(own.cpu)/median(peer.cpu), "x-grep-cpu")
			if before != "" {
				b.ReportMetric(median(own.wall)/median(earlier.wall), "x-before")
			}
		})
	}
}

// timings are the seconds that the runs of one command took.
type timings struct{ wall, cpu []float64 }

func (t *timings) run(b *testing.B, command *exec.Cmd) {
	t.wall = append(t.wall, timed(b, command))
	t.cpu = append(t.cpu, (command.ProcessState.UserTime() + command.ProcessState.SystemTime()).Seconds())
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// BenchmarkReplayMemory gives the peak resident memory of replaying that log, and one ten
// times as long. Both come through a pipe, so that no 7 GB file is needed. Linux only.
//
//	go test ./cmd/stepcheck -run '^$' -bench ReplayMemory -benchtime 1x
func BenchmarkReplayMemory(b *testing.B) {
	r := newReplayBench(b)
	for _, format := range []string{"text", "jsonl"} {
		b.Run(format, func(b *testing.B) {
			var short, long float64
			for b.Loop() {
				short, long = max(short, r.peakMiB(b, format, benchRepeats)), max(long, r.peakMiB(b, format, 10*benchRepeats))
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(short, "MiB")
			b.ReportMetric(long, "MiB-at-10x")
			b.ReportMetric(long/short, "x-growth")
		})
	}
}

type replayBench struct {
	dir, program string
	pieces       []logPiece
}

// A logPiece is unchanging text, and then the part of an id or a context that changes with each repeat.
type logPiece struct {
	text    []byte
	context int // -1 if an id follows
}

func newReplayBench(b *testing.B) *replayBench {
	file, err := os.Open(need.Shared(b, benchLog))
	mustWork(b, err)
	defer file.Close()
	unpacked, err := gzip.NewReader(file)
	mustWork(b, err)
	log, err := io.ReadAll(unpacked)
	mustWork(b, err)

	r := &replayBench{dir: b.TempDir()}
	r.program = filepath.Join(r.dir, "stepcheck")
	timed(b, exec.Command("go", "build", "-o", r.program, "."))
	done := 0
	for _, at := range regexp.MustCompile(`request id: (cmpl)|context_len: (\d+)`).FindAllSubmatchIndex(log, -1) {
		piece, from, to := logPiece{context: -1}, at[2], at[3]
		if from < 0 {
			from, to = at[4], at[5]
			piece.context, err = strconv.Atoi(string(log[from:to]))
			mustWork(b, err)
		}
		piece.text, done = log[done:from], to
		r.pieces = append(r.pieces, piece)
	}
	r.pieces = append(r.pieces, logPiece{text: log[done:], context: -2})
	return r
}

// write repeats the log with fresh ids and shifted contexts, so that no cache of batches can help.
func (r *replayBench) write(w io.Writer, repeats int) error {
	out := bufio.NewWriterSize(w, 1<<20)
	for repeat := range repeats {
		id := fmt.Sprintf("r%03d", repeat)
		for _, piece := range r.pieces {
			line := append(out.AvailableBuffer(), piece.text...)
			if piece.context == -1 {
				line = append(line, id...)
			} else if piece.context >= 0 {
				line = strconv.AppendInt(line, int64(piece.context+repeat), 10)
			}
			if _, err := out.Write(line); err != nil {
				return err
			}
		}
	}
	return out.Flush()
}

// generate writes the repeated log in a format.
func (r *replayBench) generate(w io.Writer, format string, repeats int) error {
	if format == "text" {
		return r.write(w, repeats)
	}
	text, into := io.Pipe()
	defer text.Close()
	go func() { into.CloseWithError(r.write(into, repeats)) }()
	convert := exec.Command(r.program, "convert", "-", "--as", format)
	convert.Stdin, convert.Stdout = text, w
	return convert.Run()
}

func (r *replayBench) path(format string) string { return filepath.Join(r.dir, "log."+format) }

func (r *replayBench) save(b *testing.B, format string) {
	file, err := os.Create(r.path(format))
	mustWork(b, err)
	mustWork(b, r.generate(file, format, benchRepeats))
	mustWork(b, file.Sync()) // or the disk would still be busy while the clock runs
	mustWork(b, file.Close())
}

func (r *replayBench) command(log string) *exec.Cmd {
	return exec.Command(r.program, "replay", log, "-m", "llama-3.1-8b", "-d", "rtx-a6000", "-g", "2", "--scheduling", "sync", "--out", r.path("report"))
}

// checkSteps fails unless the last replay scored every step, and removes its report.
func (r *replayBench) checkSteps(b *testing.B, repeats int) {
	var summary struct{ Steps int }
	data, err := os.ReadFile(filepath.Join(r.path("report"), "summary.json"))
	mustWork(b, err)
	mustWork(b, json.Unmarshal(data, &summary))
	if summary.Steps != repeats*benchSteps {
		b.Fatalf("scored %d steps, want %d", summary.Steps, repeats*benchSteps)
	}
	mustWork(b, os.RemoveAll(r.path("report")))
}

// peakMiB watches the kernel's high-water mark until the replay ends. The figure that wait
// returns would not do: it includes this process's own peak, from before the exec.
func (r *replayBench) peakMiB(b *testing.B, format string, repeats int) (peak float64) {
	replay := r.command("-")
	stdin, err := replay.StdinPipe()
	mustWork(b, err)
	mustWork(b, replay.Start())
	generated := make(chan error, 1)
	go func() {
		defer stdin.Close()
		generated <- r.generate(stdin, format, repeats)
	}()
	mark := regexp.MustCompile(`VmHWM:\s*(\d+) kB`)
	for ; ; time.Sleep(time.Millisecond) {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", replay.Process.Pid))
		found := mark.FindSubmatch(status)
		if found == nil { // it has ended
			break
		}
		kib, _ := strconv.Atoi(string(found[1]))
		peak = float64(kib) / 1024
	}
	mustWork(b, replay.Wait())
	mustWork(b, <-generated)
	r.checkSteps(b, repeats)
	if peak == 0 {
		b.Skip("needs /proc")
	}
	return peak
}

// timed runs a command and returns its wall time. Its output goes to a pipe, since grep
// stops at the first match if that is /dev/null.
func timed(b *testing.B, command *exec.Cmd) float64 {
	var output bytes.Buffer
	command.Stdout, command.Stderr = &output, &output
	start := time.Now()
	if err := command.Run(); err != nil {
		b.Fatalf("%s: %v\n%s", command, err, &output)
	}
	return time.Since(start).Seconds()
}

func mustWork(b testing.TB, err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}
