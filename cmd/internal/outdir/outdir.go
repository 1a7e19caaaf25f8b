// Package outdir writes results so that each file appears whole or not at all, a failed run
// leaves the earlier results in place, and no command replaces what is not its own.
//
// A command starts with [Claim] for a folder of results, or with [Try] for single files.
package outdir

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"unicode"

	"github.com/gofrs/flock"
	"github.com/samber/lo"

	"stepcheck/cmd/internal/cli"
)

// A Dir is a command's output folder. Its files are staged in a hidden folder inside it
// until Commit. It is safe for concurrent use.
type Dir struct {
	command     string
	inputs      []string
	path, stage string
	made        bool         // path did not exist before
	stageLock   *flock.Flock // shows that the stage is in use; nil once it is gone

	mu    sync.Mutex
	files map[string]*os.File
}

const (
	stagePrefix = ".partial-"
	claimStage  = stagePrefix + "0" // which only one command can have
)

// Create makes the folder if need be. It fails at once if that cannot be written to, or has a
// file that matches one of the globs and is not the command's to replace. Defer Discard.
func Create(command, path string, patterns ...string) (*Dir, error) {
	return (&Dir{command: command, path: path}).open(false, patterns)
}

// Claim is Create for the folder that a command was given. It refuses a folder that another
// command has claimed, and no file may replace one of env.Inputs.
func Claim(env *cli.Env, path string, patterns ...string) (*Dir, error) {
	return (&Dir{command: env.Command, inputs: env.Inputs, path: path}).open(true, patterns)
}

func (d *Dir) open(claim bool, patterns []string) (*Dir, error) {
	_, err := os.Stat(d.path)
	d.made, d.files = errors.Is(err, fs.ErrNotExist), map[string]*os.File{}
	err = cannotWrite(d.path, os.MkdirAll(d.path, 0o777))
	if err == nil {
		err = d.makeStage(claim)
	}
	if err != nil {
		return nil, err
	}
	err = d.check(d.matches(patterns...)...)
	if err != nil {
		d.Discard()
		return nil, err
	}
	return d, nil
}

// makeStage first removes the stages that killed commands have left. Where there are no locks, none is.
func (d *Dir) makeStage(claim bool) (err error) {
	defer lockFolder(d.path)()
	for _, name := range d.matches(stagePrefix + "[0-9]*") {
		stage := filepath.Join(d.path, name)
		lock := folderLock(stage)
		abandoned, err := lock.TryLock()
		_ = lock.Close()
		switch {
		case abandoned:
			_ = os.RemoveAll(stage)
		case err == nil && claim && name == claimStage:
			return fmt.Errorf("another command is writing to %s; wait for it, or name another --out", d.path)
		}
	}
	d.stage = filepath.Join(d.path, claimStage)
	if !claim || os.Mkdir(d.stage, 0o777) != nil {
		d.stage, err = os.MkdirTemp(d.path, stagePrefix)
	}
	if err != nil {
		return cannotWrite(d.path, err)
	}
	d.stageLock = folderLock(d.stage)
	_, _ = d.stageLock.TryLock()
	return nil
}

func (d *Dir) matches(patterns ...string) (names []string) {
	for _, pattern := range patterns {
		found, _ := fs.Glob(os.DirFS(d.path), pattern) // the patterns are the program's own
		names = append(names, found...)
	}
	return names
}

// check refuses the first name under which the folder has something that the command may not replace.
func (d *Dir) check(names ...string) (err error) {
	manifest := readManifest(d.path)
	for i := 0; err == nil && i < len(names); i++ {
		err = d.mayReplace(manifest, names[i])
	}
	return err
}

// File starts the file with the slash-separated name, unbuffered. Commit closes it.
func (d *Dir) File(name string) (io.Writer, error) {
	staged, final := filepath.Join(d.stage, name), filepath.Join(d.path, name)
	_ = os.MkdirAll(filepath.Dir(staged), 0o777) // OpenFile says what is wrong
	f, err := os.OpenFile(staged, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return nil, cannotWrite(final, err)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.files[name] = f
	return namedWriter{f, final}, nil
}

// Write stages one whole file.
func (d *Dir) Write(name string, write func(io.Writer) error) error {
	f, err := d.File(name)
	if err != nil {
		return err
	}
	return buffered(f, write)
}

// Commit moves the staged files into place, or none if one of them may not be replaced. It removes
// the command's own files that match one of the stale globs, and that it has not written again.
func (d *Dir) Commit(stale ...string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	names, listings := slices.Sorted(maps.Keys(d.files)), map[string]listing{}
	err := d.check(names...)
	if err != nil {
		return err
	}
	for _, name := range names {
		err := d.prepare(name)
		if err != nil {
			return cannotWrite(filepath.Join(d.path, name), err)
		}
	}
	for _, name := range names {
		listings[name] = listing{d.command, digestOf(filepath.Join(d.stage, name))}
		final := filepath.Join(d.path, name)
		err = cmp.Or(err, cannotWrite(final, os.Rename(filepath.Join(d.stage, name), final)))
	}
	for _, name := range d.matches(stale...) {
		if d.files[name] == nil && d.check(name) == nil {
			err = cmp.Or(err, d.remove(name))
		}
	}
	d.made = false
	defer d.removeStage() // at once, since printing to a closed pipe ends the program
	return cmp.Or(err, list(d.path, listings))
}

// prepare does all that can fail for one file, before any file is replaced.
func (d *Dir) prepare(name string) error {
	err := d.files[name].Close()
	if err != nil {
		return err
	}
	final := filepath.Join(d.path, name)
	info, err := os.Lstat(final)
	if err == nil && info.IsDir() {
		return errors.New("a folder has that name")
	}
	return os.MkdirAll(filepath.Dir(final), 0o777)
}

func (d *Dir) remove(name string) error {
	err := os.Remove(filepath.Join(d.path, name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (d *Dir) removeStage() {
	if d.stageLock == nil {
		return
	}
	defer lockFolder(d.path)()
	_ = d.stageLock.Close()
	_ = os.RemoveAll(d.stage) // or the next command does
	d.stageLock = nil
}

// Discard drops whatever has not been committed, and ends a claim.
func (d *Dir) Discard() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, f := range d.files {
		_ = f.Close()
	}
	d.removeStage()
	if d.made {
		_ = os.Remove(d.path)
	}
}

func buffered(w io.Writer, write func(io.Writer) error) error {
	b := bufio.NewWriterSize(w, 64<<10)
	err := write(b)
	if err != nil {
		return err
	}
	return b.Flush()
}

// namedWriter reports errors under the name that the user knows, not the staged one.
type namedWriter struct {
	f    *os.File
	path string
}

func (w namedWriter) Write(data []byte) (int, error) {
	n, err := w.f.Write(data)
	return n, cannotWrite(w.path, err)
}

func cannotWrite(path string, err error) error {
	if err == nil {
		return nil
	}
	var onPath *fs.PathError
	if errors.As(err, &onPath) {
		err = onPath.Err
	}
	return fmt.Errorf("cannot write %s: %w; fix that or name another place", path, err)
}

// ShortNames returns, for each slash-separated name of a run, a short one that is safe as
// a folder's on any system: without the folders that all share, or a log's extensions.
// None is one of taken, or another's in different letter case.
func ShortNames(names []string, taken ...string) []string {
	short := slices.Clone(names)
	for len(short) > 0 {
		folder, _, ok := strings.Cut(short[0], "/")
		if !ok || slices.ContainsFunc(short, func(name string) bool { return !strings.HasPrefix(name, folder+"/") }) {
			break
		}
		short = lo.Map(short, func(name string, _ int) string { return name[len(folder)+1:] })
	}
	for i, name := range short {
		base := folderName(name)
		short[i] = base
		for n := 2; slices.ContainsFunc(taken, func(t string) bool { return strings.EqualFold(t, short[i]) }); n++ {
			short[i] = fmt.Sprintf("%s-%d", base, n)
		}
		taken = append(slices.Clip(taken), short[i])
	}
	return short
}

func folderName(name string) string {
	const longest = 60
	for slices.Contains([]string{".gz", ".zst", ".log", ".txt", ".out", ".csv", ".json", ".jsonl", ".html"}, strings.ToLower(path.Ext(name))) {
		name = strings.TrimSuffix(name, path.Ext(name))
	}
	words := strings.FieldsFunc(name, func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) && r != '.' && r != '_' })
	letters := []rune(strings.Join(words, "-"))
	name = strings.Trim(string(letters[max(0, len(letters)-longest):]), ".-")
	return cmp.Or(name, "run")
}
