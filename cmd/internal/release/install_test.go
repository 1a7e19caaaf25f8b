package release

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"stepcheck/testdata/need"
)

// run runs a program in dir, and returns its standard output.
func run(t *testing.T, dir string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return string(out)
}

func read(t *testing.T, path ...string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// mainJob replays the sample with the programs in bin, from an empty folder.
func mainJob(t *testing.T, bin, sample, version string) {
	t.Helper()
	dir := t.TempDir()
	for _, program := range []string{"stepcheck", "stepload"} {
		if got := run(t, dir, filepath.Join(bin, program), "--version"); !strings.HasPrefix(got, program+" "+version) {
			t.Errorf("the version is %q", got)
		}
	}
	run(t, dir, filepath.Join(bin, "stepcheck"), "replay", filepath.Join(sample, "steps.jsonl.gz"), "-d", filepath.Join(sample, "cpu.yaml"))
	if rows := strings.Count(read(t, dir, "stepcheck-report", "iterations.csv"), "\n"); rows < 100 {
		t.Errorf("iterations.csv has %d rows", rows)
	}
	if !strings.Contains(read(t, dir, "stepcheck-report", "report.html"), "<svg") {
		t.Error("the page has no plot")
	}
}

func TestInstallFromAGitURL(t *testing.T) {
	need.Time(t)
	root, git, dir := need.Root(t), need.Program(t, "git"), t.TempDir()
	if _, err := os.Stat(filepath.Join(root, ".git")); err != nil {
		t.Skip("needs a git checkout")
	}
	clone, bin, sample := filepath.Join(dir, "clone"), filepath.Join(dir, "bin"), filepath.Join(dir, "sample")
	run(t, dir, git, "clone", "--quiet", "file://"+filepath.ToSlash(root), clone)
	t.Setenv("GOBIN", bin)
	run(t, clone, "go", "install", "./cmd/...")
	if installed, _ := os.ReadDir(bin); len(installed) != 2 {
		t.Errorf("installed %v, want the two programs", installed)
	}
	if err := os.Rename(filepath.Join(clone, "testdata", "sample"), sample); err != nil {
		t.Fatal(err)
	}
	if err := os.RemoveAll(clone); err != nil {
		t.Fatal(err)
	}
	mainJob(t, bin, sample, "")
}

func TestInstallFromAnArchive(t *testing.T) {
	need.Time(t)
	tar, dir := need.Program(t, "tar"), t.TempDir()
	run(t, need.Root(t), "go", "run", "./.ci/release", "-out", dir, "-platforms", runtime.GOOS+"/"+runtime.GOARCH, "v9.8.7")
	sum, archive, _ := strings.Cut(strings.TrimSpace(read(t, dir, "SHA256SUMS")), "  ")
	if got := fmt.Sprintf("%x", sha256.Sum256([]byte(read(t, dir, archive)))); got != sum {
		t.Errorf("%s has the checksum %s, not %s", archive, got, sum)
	}
	run(t, dir, tar, "-xf", archive)
	unpacked := filepath.Join(dir, "stepcheck_v9.8.7_"+runtime.GOOS+"_"+runtime.GOARCH)
	mainJob(t, unpacked, filepath.Join(unpacked, "testdata", "sample"), "v9.8.7\n")
	if !strings.Contains(read(t, unpacked, "THIRD_PARTY_LICENSES.txt"), "gonum.org/v1/plot") {
		t.Error("gonum's license is missing")
	}
}
