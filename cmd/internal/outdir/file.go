package outdir

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"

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
