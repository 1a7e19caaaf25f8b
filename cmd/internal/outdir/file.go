package outdir

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"stepcheck/model/document"
)

// A File is a single output, at a path that a flag names.
type File struct {
	Flag, Path string         // an empty path is no output
	Own        *regexp.Regexp // matches the start of an earlier file of this kind, which may be replaced
}

// Schema matches the start of a JSON file whose schema's name begins with name.
func Schema(name string) *regexp.Regexp {
	return regexp.MustCompile(`"schema":\s*"` + regexp.QuoteMeta(name))
}

// Simulated matches the start of a file that holds no measurement.
var Simulated = regexp.MustCompile(`"simulated":\s*true`)

// Try refuses, before the work starts, files that could not be written, or that would replace
// an input, each other or a file of another kind.
func Try(inputs []string, files ...File) error {
	for i, f := range files {
		info, err := os.Stat(f.Path)
		twin := slices.IndexFunc(files[:i], func(other File) bool { return document.SameFile(other.Path, f.Path) })
		switch {
		case err == nil && info.IsDir():
			return fmt.Errorf("%s %s is a folder; name a file", f.Flag, f.Path)
		case f.Path == "", err == nil && writesInPlace(f.Path, info):
			continue
		case slices.ContainsFunc(inputs, func(input string) bool { return document.SameFile(input, f.Path) }):
			return fmt.Errorf("%s %s is one of the inputs; name another file", f.Flag, f.Path)
		case twin >= 0:
			return fmt.Errorf("%s and %s both name %s; give each a file of its own", files[twin].Flag, f.Flag, f.Path)
		case err == nil && info.Size() > 0 && !f.Own.Match(headOf(f.Path)):
			return fmt.Errorf("%s %s would replace a file that this command did not write; name another, or move that file", f.Flag, f.Path)
		}
		dir, err := Create(filepath.Dir(f.Path))
		if err != nil {
			return err
		}
		dir.Discard()
	}
	return nil
}

// writesInPlace reports whether the path is a device, a pipe, or a stream that the shell has sent to a file.
func writesInPlace(path string, info os.FileInfo) bool {
	return !info.Mode().IsRegular() || path == "/dev/stdout" || path == "/dev/stderr"
}

// Start opens a file that is written as a run goes on, in place of an earlier one that [Try] has
// allowed. It refuses a file that another process has started.
func Start(path string) (*os.File, error) {
	_ = os.MkdirAll(filepath.Dir(path), 0o777) // OpenFile says what is wrong
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o666)
	if err != nil {
		return nil, cannotWrite(path, err)
	}
	info, err := f.Stat()
	if err != nil || writesInPlace(path, info) {
		return f, err
	}
	if errors.Is(lockFile(f), errLocked) {
		return nil, errors.Join(fmt.Errorf("another command is writing to %s; name another file", path), f.Close())
	}
	return f, f.Truncate(0)
}

// WriteFile writes one file, whole or not at all. A device or pipe, such as
// /dev/stdout, is written in place, and a symbolic link is followed.
func WriteFile(path string, write func(io.Writer) error) error {
	info, err := os.Stat(path)
	if err == nil && writesInPlace(path, info) {
		return writeInPlace(path, write)
	}
	target, err := filepath.EvalSymlinks(path)
	if err == nil {
		path = target
	}
	d, err := Create(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer d.Discard()
	err = d.Write(filepath.Base(path), write)
	if err != nil {
		return err
	}
	return d.Commit()
}

func writeInPlace(path string, write func(io.Writer) error) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return cannotWrite(path, err)
	}
	return errors.Join(buffered(namedWriter{f, path}, write), f.Close())
}
