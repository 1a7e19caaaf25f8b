package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"stepcheck/testdata/need"
)

// manualSection returns the commands and the output that docs/diagnose.md shows between two headings.
func manualSection(t *testing.T, from, to string) (commands, output string) {
	t.Helper()
	page, err := os.ReadFile(filepath.Join(need.Root(t), "docs", "diagnose.md"))
	if err != nil {
		t.Fatal(err)
	}
	_, section, _ := strings.Cut(string(page)+"\n## end", "\n## "+from)
	section, _, _ = strings.Cut(section, "\n## "+to)
	for _, block := range regexp.MustCompile("(?s)```(sh)?\n(.*?)```").FindAllStringSubmatch(section, -1) {
		if block[1] == "sh" {
			commands += block[2]
		} else {
			output += block[2]
		}
	}
	if commands == "" || output == "" {
		t.Fatalf("the manual shows nothing under %q", from)
	}
	return commands, output
}

// expectShown runs commands in dir, and expects an exit status and each line of the manual's output.
func expectShown(t *testing.T, dir, commands, shown string, status int) {
	t.Helper()
	sh := exec.CommandContext(t.Context(), "sh", "-ec", commands)
	sh.Dir = dir
	got, _ := sh.CombinedOutput()
	if sh.ProcessState.ExitCode() != status {
		t.Fatalf("%v:\n%s", sh.ProcessState, got)
	}
	for line := range strings.Lines(shown) {
		if !strings.Contains(string(got), line) {
			t.Errorf("the manual shows %q, and the commands print:\n%s", line, got)
		}
	}
}

func TestTheManualsExampleIsDiagnosedFittedAndGated(t *testing.T) {
	need.Time(t)
	need.Program(t, "sh")
	root, work := need.Root(t), t.TempDir()
	build := exec.CommandContext(t.Context(), "go", "build", "-C", root, "-o", work, "./docs/examples/roofline")
	out, err := build.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	if err := os.Symlink(filepath.Join(root, "testdata"), filepath.Join(work, "testdata")); err != nil {
		t.Fatal(err)
	}
	commands, shown := manualSection(t, "Score and diagnose", "Reading")
	_, commands, _ = strings.Cut(commands, "\n") // in place of go install
	expectShown(t, work, "PATH=$PWD:$PATH\n"+commands, shown, 1)
}
