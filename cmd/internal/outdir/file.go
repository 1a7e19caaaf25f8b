package outdir

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/gofrs/flock"

	"stepcheck/model/document"
)

// A File is a single output, at a path that a flag names. An empty path is no output.
type File struct{ Flag, Path string }

// Try refuses, before the work starts, files that could not be written, or that would replace
// an input, each other or what is not the command's own.
func Try(command string, inputs []string, files ...File) error {
	for i, f := range files {
		info, err := os.Stat(f.Path)
		twin := slices.IndexFunc(files[:i], func(other File) bool { return document.SameFile(other.Path, f.Path) })
		switch {
		case err == nil && info.IsDir():
			return fmt.Errorf("%s %s is a folder; name a file", f.Flag, f.Path)
		case f.Path == "", writesInPlace(f.Path):
			continue
		case isAmong(inputs, f.Path):
			return fmt.Errorf("%s %s is one of the inputs; name another file", f.Flag, f.Path)
		case twin >= 0:
			return fmt.Errorf("%s and %s both name %s; give each a file of its own", files[twin].Flag, f.Flag, f.Path)
		}
		err = write(command, f.Path, func(d *Dir, name string) error { return d.check(name) })
		if err != nil {
			return err
		}
	}
	return nil
}

func isAmong(inputs []string, path string) bool {
	return slices.ContainsFunc(inputs, func(input string) bool { return document.SameFile(input, path) })
}

// writesInPlace reports whether the path is a device, a pipe, or a stream that the shell has sent to a file.
func writesInPlace(path string) bool {
	info, err := os.Stat(path)
	return err == nil && (!info.Mode().IsRegular() || path == "/dev/stdout" || path == "/dev/stderr")
}

// resolved follows a symbolic link, if the path is one.
func resolved(path string) string {
	target, _ := filepath.EvalSymlinks(path) // none for a file that is not there
	return cmp.Or(target, path)
}

// write calls do with a file's folder and its name there.
func write(command, path string, do func(d *Dir, name string) error) error {
	path = resolved(path)
	d, err := Create(command, filepath.Dir(path))
	if err != nil {
		return err
	}
	defer d.Discard()
	return do(d, filepath.Base(path))
}

// WriteFile writes one file, whole or not at all. A device or pipe, such as
// /dev/stdout, is written in place, and a symbolic link is followed.
func WriteFile(command, path string, content func(io.Writer) error) error {
	if writesInPlace(path) {
		f, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
		if err != nil {
			return cannotWrite(path, err)
		}
		return errors.Join(buffered(namedWriter{f, path}, content), f.Close())
	}
	return write(command, path, func(d *Dir, name string) error {
		err := d.Write(name, content)
		if err != nil {
			return err
		}
		return d.Commit()
	})
}

// Remove removes a file if it is the command's own, and refuses any other.
func Remove(command, path string) error {
	if writesInPlace(path) {
		return nil
	}
	return write(command, path, func(d *Dir, name string) error {
		err := d.check(name)
		if err != nil {
			return err
		}
		return d.remove(name)
	})
}

// A Record is a file that is written as a run goes on, so that a killed run loses nothing.
type Record struct {
	*os.File
	command, path string
	lock          *flock.Flock // nil for a device, and once it is closed
}

// Start makes a record, and its folder. It never replaces a file.
func Start(command, path string) (*Record, error) {
	r := &Record{command: command, path: path}
	flags := os.O_WRONLY | os.O_APPEND
	if !writesInPlace(path) {
		flags, r.lock = flags|os.O_CREATE|os.O_EXCL, flock.New(path)
	}
	_ = os.MkdirAll(filepath.Dir(path), 0o777) // OpenFile says what is wrong
	var err error
	r.File, err = os.OpenFile(path, flags, 0o666)
	switch {
	case errors.Is(err, fs.ErrExist):
		return nil, fmt.Errorf("%s exists; name another place, or move that file", path)
	case err != nil:
		return nil, cannotWrite(path, err)
	case r.lock == nil:
		return r, nil
	case runtime.GOOS != "windows": // where a lock would keep readers out too
		_, _ = r.lock.TryLock()
	}
	_ = list(filepath.Dir(path), map[string]listing{filepath.Base(path): {Command: command}}) // Close tries again
	return r, nil
}

// Close ends the record. It may be called again, and on nil.
func (r *Record) Close() error {
	if r == nil || r.File == nil {
		return nil
	}
	err := cannotWrite(r.path, r.File.Close())
	r.File = nil
	if r.lock == nil {
		return err
	}
	defer r.lock.Close()
	return cmp.Or(err, Adopt(r.command, r.path))
}

// Rename gives a closed record another path in its folder, in place of the command's own file there.
func (r *Record) Rename(path string) error {
	err := Remove(r.command, path)
	if err == nil {
		err = cannotWrite(path, os.Rename(r.path, path))
	}
	if err != nil {
		return err
	}
	r.path = path
	return Adopt(r.command, path)
}

const (
	manifestFile   = ".stepcheck-files.json"
	manifestSchema = "stepcheck.files/1"
)

// A manifest says which command wrote each file of a folder, and what it wrote.
type manifest struct {
	Schema string             `json:"schema"`
	Files  map[string]listing `json:"files"` // by slash-separated name
}

type listing struct {
	Command string `json:"command"`
	Digest  string `json:"digest"` // empty while a Record grows
}

// readManifest returns an empty one in place of one that is missing or damaged.
func readManifest(folder string) manifest {
	var m manifest
	data, _ := os.ReadFile(filepath.Join(folder, manifestFile))
	if json.Unmarshal(data, &m) != nil || m.Schema != manifestSchema || m.Files == nil {
		return manifest{manifestSchema, map[string]listing{}}
	}
	return m
}

// mayReplace is the one rule: a command replaces or removes a file only if it wrote that file,
// the file has not changed since, and it is not one of the command's inputs.
func (d *Dir) mayReplace(m manifest, name string) error {
	path := filepath.Join(d.path, name)
	listed, isListed := m.Files[name]
	var fault string
	switch info, err := os.Stat(path); {
	case err != nil || info.IsDir():
		return nil
	case isAmong(d.inputs, path):
		fault = "which is one of its inputs"
	case isListed && listed.Digest == "" && isLocked(path):
		return fmt.Errorf("another command is writing to %s; name another place", path)
	case info.Size() == 0:
		return nil // nothing can be lost
	case !isListed:
		fault = "which it did not write"
	case listed.Command != d.command:
		fault = "which " + listed.Command + " wrote"
	case !strings.HasPrefix(digestOf(path), listed.Digest): // a stored digest may lack the last part
		fault = "which has been changed since it was written"
	default:
		return nil
	}
	return fmt.Errorf("this command would replace %s, %s; name another place, or move that file", path, fault)
}

// list adds to a folder's manifest, and drops the files that are gone.
func list(folder string, files map[string]listing) error {
	defer lockFolder(folder)()
	m := readManifest(folder)
	maps.Copy(m.Files, files)
	maps.DeleteFunc(m.Files, func(name string, _ listing) bool {
		_, err := os.Lstat(filepath.Join(folder, name))
		return err != nil
	})
	path := filepath.Join(folder, manifestFile)
	data, _ := json.Marshal(m) // it has only text
	err := os.WriteFile(path+".new", append(data, '\n'), 0o666)
	if err == nil {
		err = os.Rename(path+".new", path)
	}
	return cannotWrite(path, err)
}

// Adopt lists a file, as it now is, as the command's own. It is for one that the user has asked to have replaced.
func Adopt(command, path string) error {
	path = resolved(path)
	return list(filepath.Dir(path), map[string]listing{filepath.Base(path): {command, digestOf(path)}})
}

// digestOf tells a file by its size, a hash of its start, and a checksum of the rest. A large
// one has the time of its last change in place of that, since reading it again would slow a replay.
func digestOf(path string) string {
	const headSize, large = 64 << 10, 8 << 20
	f, err := os.Open(path)
	if err != nil {
		return "unreadable"
	}
	defer f.Close()
	head, rest := sha256.New(), crc32.NewIEEE()
	first, _ := io.CopyN(head, f, headSize) // an error gives a digest that matches nothing
	info, err := f.Stat()
	if err == nil && info.Size() > large {
		return fmt.Sprintf("%d-%.8x-%d", info.Size(), head.Sum(nil), info.ModTime().UnixNano())
	}
	more, _ := io.Copy(rest, f)
	return fmt.Sprintf("%d-%.8x-%x", first+more, head.Sum(nil), rest.Sum(nil))
}

// folderLock returns a lock on a folder, or on a file in it where folders have none. It lasts
// until it is closed or the process ends. On a file system without locks, taking it fails.
func folderLock(folder string) *flock.Flock {
	if runtime.GOOS == "windows" {
		return flock.New(filepath.Join(folder, ".lock"))
	}
	return flock.New(folder, flock.SetFlag(os.O_RDONLY))
}

// lockFolder waits until no other command is changing the folder's manifest or stages.
func lockFolder(folder string) (unlock func()) {
	lock := folderLock(folder)
	_ = lock.Lock()
	return func() { _ = lock.Close() }
}

func isLocked(file string) bool {
	lock := flock.New(file, flock.SetFlag(os.O_RDONLY))
	free, err := lock.TryLock()
	return errors.Join(err, lock.Close()) == nil && !free
}
