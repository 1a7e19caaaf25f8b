package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
)

func TestFollowWritesTheReportOnCtrlCOrAHangUp(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("a process cannot be sent Ctrl-C")
	}
	for _, ending := range []os.Signal{os.Interrupt, syscall.SIGHUP} {
		if !signal.Ignored(syscall.SIGHUP) || ending == os.Interrupt { // under nohup, the program ignores it too
			t.Run(ending.String(), func(t *testing.T) {
				t.Parallel()
				followUntil(t, ending)
			})
		}
	}
}

func followUntil(t *testing.T, ending os.Signal) {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	const header = `{"schema":"stepcheck.steps/1","model":"llama-3.1-8b","device":"h100-sxm"}` + "\n"
	dir := t.TempDir()
	path := filepath.Join(dir, "steps.jsonl")
	must(os.WriteFile(path, []byte(header+`{"context":[0],"tokens":[512],"time_ms":100}`+"\n"), 0o666))

	var stdout bytes.Buffer
	cmd := exec.CommandContext(t.Context(), "stepcheck", "replay", "steps.jsonl", "--follow", "--json")
	cmd.Dir, cmd.Stdout = dir, &stdout
	pipe, err := cmd.StderrPipe()
	must(err)
	must(cmd.Start())
	stderr := bufio.NewReader(pipe)
	for line := ""; !strings.HasPrefix(line, "1 step, 100 ms: efficiency"); {
		line, err = stderr.ReadString('\n')
		must(err)
	}

	// The log is rotated, and the server is in the middle of a line at Ctrl-C.
	must(os.Rename(path, path+".1"))
	must(os.WriteFile(path, []byte(`{"context":[512],"tokens":[1],"time_ms":25}`+"\n"+`{"context":[513],"tokens":[1],"time_ms":2`), 0o666))
	must(cmd.Process.Signal(ending))
	_, err = io.Copy(io.Discard, stderr)
	must(err)
	must(cmd.Wait())

	var summary struct {
		Steps, Skipped int
		Actual         float64 `json:"actual_s"`
	}
	must(json.Unmarshal(stdout.Bytes(), &summary))
	if summary.Steps != 2 || summary.Skipped != 1 || summary.Actual != 0.125 {
		t.Errorf("got %+v, want 2 steps of 0.125 s and 1 skipped", summary)
	}
	_, err = os.Stat(filepath.Join(dir, "stepcheck-report", "report.html"))
	must(err)
}
