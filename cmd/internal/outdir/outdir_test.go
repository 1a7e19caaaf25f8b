package outdir_test

import (
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/outdir"
)

func text(s string) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := io.WriteString(w, s)
		return err
	}
}

func stage(t *testing.T, path string, files map[string]string) *outdir.Dir {
	t.Helper()
	d, err := outdir.Create("stepcheck replay", path)
	if err != nil {
		t.Fatal(err)
	}
	for name, content := range files {
		if err := d.Write(name, text(content)); err != nil {
			t.Fatal(err)
		}
	}
	return d
}

func expect(t *testing.T, path string, want map[string]string) {
	t.Helper()
	got := map[string]string{}
	err := fs.WalkDir(os.DirFS(path), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || name == ".stepcheck-files.json" {
			return err
		}
		data, err := os.ReadFile(filepath.Join(path, name))
		got[name] = string(data)
		return err
	})
	if err != nil || !maps.Equal(got, want) {
		t.Fatalf("the folder holds %v (%v), want %v", got, err, want)
	}
}

func TestOnlyACommitReplacesEarlierResults(t *testing.T) {
	path := t.TempDir()
	first := map[string]string{"a.csv": "1", "plots/old.png": "1", "notes.txt": "mine"}
	if err := stage(t, path, first).Commit(); err != nil {
		t.Fatal(err)
	}
	second := map[string]string{"a.csv": "2", "plots/new.png": "2"}
	stage(t, path, second).Discard()
	expect(t, path, first)

	if err := stage(t, path, second).Commit("plots/*.png"); err != nil {
		t.Fatal(err)
	}
	expect(t, path, map[string]string{"a.csv": "2", "plots/new.png": "2", "notes.txt": "mine"})
}

func TestAFailedWriteLeavesTheFile(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "fit.yaml")
	if err := outdir.WriteFile("stepcheck calibrate", path, text("good")); err != nil {
		t.Fatal(err)
	}
	broken := errors.New("broken")
	if err := outdir.WriteFile("stepcheck calibrate", path, func(w io.Writer) error { return errors.Join(text("half")(w), broken) }); !errors.Is(err, broken) {
		t.Fatalf("got %v", err)
	}
	expect(t, dir, map[string]string{"fit.yaml": "good"})

	if _, err := outdir.Create("stepcheck replay", filepath.Join(path, "below")); err == nil || !strings.Contains(err.Error(), "cannot write") {
		t.Errorf("a folder below a file: got %v", err)
	}
}

func claim(path, command string, inputs ...string) (*outdir.Dir, error) {
	return outdir.Claim(&cli.Env{Command: command, Inputs: inputs}, path, "summary.json", "*.csv")
}

// run writes a table and a page as the command. Only the table is among the claim's patterns.
func run(path, command string, inputs ...string) error {
	d, err := claim(path, command, inputs...)
	if err != nil {
		return err
	}
	defer d.Discard()
	if err := errors.Join(d.Write("a.csv", text(command)), d.Write("page.html", text(command))); err != nil {
		return err
	}
	return d.Commit("*.csv")
}

func put(t *testing.T, path, name, content string) {
	t.Helper()
	file := filepath.Join(path, name)
	if err := errors.Join(os.MkdirAll(filepath.Dir(file), 0o777), os.WriteFile(file, []byte(content), 0o666)); err != nil {
		t.Fatal(err)
	}
}

func wantRefusal(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("got %v, want %q", err, want)
	}
}

func TestACommandReplacesOnlyItsOwnResults(t *testing.T) {
	const replay = "stepcheck replay"
	path := t.TempDir()
	put(t, path, "notes.txt", "mine")
	if err := errors.Join(run(path, replay), run(path, replay)); err != nil {
		t.Fatal(err)
	}
	wantRefusal(t, run(path, "stepcheck compare"), "a.csv, which stepcheck replay wrote")
	wantRefusal(t, run(path, replay, filepath.Join(path, "a.csv")), "one of its inputs")
	put(t, path, "page.html", "edited")
	wantRefusal(t, run(path, replay), "page.html, which has been changed")
	put(t, path, "b.csv", "mine")
	wantRefusal(t, run(path, replay), "b.csv, which it did not write")
	expect(t, path, map[string]string{"notes.txt": "mine", "a.csv": replay, "page.html": "edited", "b.csv": "mine"})
}

func TestAFileIsNotOursForLookingLikeOurs(t *testing.T) {
	const replay = "stepcheck replay"
	path := t.TempDir()
	put(t, path, "summary.json", `{"schema": "stepcheck.summary/1"}`)
	wantRefusal(t, run(path, replay), "summary.json, which it did not write")
	wantRefusal(t, outdir.WriteFile(replay, filepath.Join(path, "summary.json"), text("new")), "which it did not write")
}

func TestAnEditFarIntoAFileIsSeen(t *testing.T) {
	path, long := t.TempDir(), strings.Repeat("1,2\n", 1<<16)
	file := filepath.Join(path, "a.csv")
	if err := outdir.WriteFile("stepcheck replay", file, text(long+"3")); err != nil {
		t.Fatal(err)
	}
	put(t, path, "a.csv", long+"4")
	wantRefusal(t, outdir.WriteFile("stepcheck replay", file, text("new")), "has been changed")
}

func TestAFileThatAppearsDuringTheWorkIsKept(t *testing.T) {
	path := t.TempDir()
	d := stage(t, path, map[string]string{"a.csv": "ours"})
	put(t, path, "stale.csv", "mine")
	if err := d.Commit("*.csv"); err != nil {
		t.Fatal(err)
	}
	d = stage(t, path, map[string]string{"a.csv": "again", "b.csv": "again"})
	put(t, path, "b.csv", "mine")
	wantRefusal(t, d.Commit(), "b.csv, which it did not write")
	d.Discard()
	expect(t, path, map[string]string{"a.csv": "ours", "b.csv": "mine", "stale.csv": "mine"})
}

func TestARecordIsReplacedOnlyOnceItHasEnded(t *testing.T) {
	const serve = "stepload serve"
	file := filepath.Join(t.TempDir(), "steps.jsonl")
	record, err := outdir.Start(serve, file)
	if err != nil {
		t.Fatal(err)
	}
	wantRefusal(t, outdir.Remove(serve, file), "another command is writing")
	if err := errors.Join(text("step")(record), record.Close()); err != nil {
		t.Fatal(err)
	}
	_, err = outdir.Start(serve, file)
	wantRefusal(t, err, "exists")
	if err := outdir.Remove(serve, file); err != nil {
		t.Error(err)
	}
}

func TestCommandsThatShareAFolderAllKeepTheirFiles(t *testing.T) {
	path := t.TempDir()
	for range 2 {
		var group errgroup.Group
		for _, name := range strings.Split("abcdefgh", "") {
			group.Go(func() error { return outdir.WriteFile("stepcheck calibrate", filepath.Join(path, name), text(name)) })
		}
		if err := group.Wait(); err != nil {
			t.Fatal(err)
		}
	}
}

func TestASecondWriterIsRefusedAndAKilledOneIsCleared(t *testing.T) {
	path := t.TempDir()
	first, err := claim(path, "stepload run")
	if err != nil {
		t.Fatal(err)
	}
	wantRefusal(t, run(path, "stepload run"), "another command is writing")
	first.Discard()

	living := stage(t, path, map[string]string{"fit.json": "slow"})
	put(t, path, ".partial-123/a.csv", "killed")
	put(t, path, ".partial-notes/a.txt", "mine")
	if err := errors.Join(run(path, "stepload run"), living.Commit()); err != nil {
		t.Fatal(err)
	}
	expect(t, path, map[string]string{"a.csv": "stepload run", "page.html": "stepload run", "fit.json": "slow", ".partial-notes/a.txt": "mine"})
}

func TestFilesAreListedBeforeTheClaimEnds(t *testing.T) {
	path := t.TempDir()
	d, err := claim(path, "stepcheck whatif")
	if err != nil {
		t.Fatal(err)
	}
	defer d.Discard()
	if err := errors.Join(d.Write("page.html", text("new")), d.Commit()); err != nil {
		t.Fatal(err)
	}
	left := t.TempDir() // what a kill would leave now
	if err := errors.Join(os.CopyFS(left, os.DirFS(path)), run(left, "stepcheck whatif")); err != nil {
		t.Error(err)
	}
}

func TestTheFrozenManifestOpens(t *testing.T) {
	manifest, err := os.ReadFile("../../../testdata/compat/files-v1.json")
	if err != nil {
		t.Fatal(err)
	}
	path := t.TempDir()
	put(t, path, ".stepcheck-files.json", string(manifest))
	put(t, path, "a.csv", "abc") // its SHA-256 starts with ba7816bf8f01cfea
	if err := run(path, "stepcheck replay"); err != nil {
		t.Fatal(err)
	}
}
