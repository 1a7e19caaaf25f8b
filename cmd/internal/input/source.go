package input

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"stepcheck/cmd/internal/cli"
	"stepcheck/parse"
)

const stdinPath = "-"

func cannotRead(path string, err error) error {
	cause, ok := errors.AsType[*fs.PathError](err)
	if ok {
		err = cause.Err
	}
	return fmt.Errorf("cannot read %s: %w", path, err)
}

// Exist fails if a path names nothing, so that a misspelt one need not wait for the logs before it.
func Exist(paths []string) error {
	for _, path := range paths {
		_, err := os.Stat(path)
		if err != nil && path != stdinPath {
			return cannotRead(path, err)
		}
	}
	return nil
}

// IsFolder reports whether path is one.
func IsFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// open opens a path, with a progress bar. For a second pass, what can be read only once is copied first.
func (l *Log) open(path string) (r io.ReadCloser, name string, err error) {
	name = path
	if path == stdinPath {
		name = "stdin"
	}
	size := int64(-1)
	if l.copies[path] == nil {
		r, size, err = openPath(l.ctx, l.env, path)
	}
	file, isFile := r.(*os.File)
	switch {
	case err != nil:
		return nil, name, err
	case l.follows && isFile:
		return &follower{ctx: l.ctx, path: path, file: file, limit: -1}, name, nil
	case l.follows:
		return untilInterrupted{r}, name, nil
	case size < 0 && l.copies != nil:
		r, size, err = l.copyOf(path, r)
	}
	return &source{l.ctx, r, l.env.Progress(filepath.Base(name), size)}, name, err
}

// copyOf returns a pipe's contents from a temporary file, which it first makes of r.
func (l *Log) copyOf(path string, r io.ReadCloser) (_ io.ReadCloser, size int64, err error) {
	if r != nil {
		l.copies[path], err = os.CreateTemp("", "stepcheck-spool-*")
	}
	file := l.copies[path]
	if r != nil && err == nil {
		_ = os.Remove(file.Name()) // now, so that a killed run leaves none; Windows refuses, so Close tries again
		_, err = io.Copy(file, r)
	}
	size, _ = file.Seek(0, io.SeekEnd) // a fault shows in the reading
	if err != nil {
		err = fmt.Errorf("cannot keep a copy for the second pass: %w", err)
	}
	return io.NopCloser(io.NewSectionReader(file, 0, size)), size, err
}

// openPath opens a file or standard input. The size is -1 for what can be read only once.
func openPath(ctx context.Context, env *cli.Env, path string) (r io.ReadCloser, size int64, err error) {
	if path == stdinPath {
		return newPipe(ctx, io.NopCloser(env.Stdin)), -1, nil
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, 0, cannotRead(path, err)
	}
	info, err := file.Stat()
	switch {
	case err != nil:
		return nil, 0, errors.Join(cannotRead(path, err), file.Close())
	case info.Mode().IsRegular():
		return file, info.Size(), nil
	}
	return newPipe(ctx, file), -1, nil
}

// A source shows its progress, and fails once its context has ended.
type source struct {
	ctx      context.Context
	r        io.ReadCloser
	progress io.WriteCloser
}

func (s *source) Read(p []byte) (int, error) {
	err := s.ctx.Err()
	if err != nil {
		return 0, err
	}
	n, err := s.r.Read(p)
	_, _ = s.progress.Write(p[:n]) // never fails
	return n, err
}

func (s *source) Close() error { return errors.Join(s.progress.Close(), s.r.Close()) }

// newPipe reads input whose Read may block for ever, and gives up when ctx ends.
func newPipe(ctx context.Context, r io.ReadCloser) io.ReadCloser {
	out, in := io.Pipe()
	context.AfterFunc(ctx, func() { in.CloseWithError(ctx.Err()) })
	go func() {
		_, err := io.Copy(in, r)
		in.CloseWithError(err)
		_ = r.Close() // it was only read
	}()
	return out
}

const pollInterval = 100 * time.Millisecond

// untilInterrupted follows a pipe, which waits for its writer anyway.
type untilInterrupted struct{ io.ReadCloser }

func (u untilInterrupted) Read(p []byte) (int, error) {
	n, err := u.ReadCloser.Read(p)
	if errors.Is(err, context.Canceled) {
		err = io.EOF
	}
	return n, err
}

// A follower reads a growing file, as tail -F does. It ends once the file has a later part.
type follower struct {
	ctx    context.Context
	path   string
	file   *os.File
	offset int64
	tail   []byte // the last bytes read: if the file no longer has them, it was rewritten
	limit  int64  // the file's size when the context ended, or -1
}

func (f *follower) Read(p []byte) (int, error) {
	for {
		stopping := f.ctx.Err() != nil
		if f.rewritten() {
			return f.restart(p)
		}
		// These come before the read, so that the old file's last lines are not missed.
		next, later := f.successor(), parse.HasLaterPart(f.path)
		n, err := f.readOn(p, stopping)
		if n > 0 || err != nil {
			return n, err
		}
		if next {
			file, err := os.Open(f.path)
			if err == nil {
				_ = f.file.Close() // it was only read
				f.file, f.offset, f.tail, f.limit = file, 0, nil, -1
				continue
			}
		}
		if stopping || later {
			return 0, io.EOF
		}
		select {
		case <-f.ctx.Done():
		case <-time.After(pollInterval):
		}
	}
}

// readOn returns what the file has gained. After Ctrl-C it stops at the size that the file had then.
func (f *follower) readOn(p []byte, stopping bool) (int, error) {
	const tailSize = 256
	if stopping {
		info, err := f.file.Stat()
		if f.limit < 0 && err == nil {
			f.limit = info.Size()
		}
		p = p[:max(0, min(int64(len(p)), f.limit-f.offset))]
	}
	n, err := f.file.ReadAt(p, f.offset)
	f.offset += int64(n)
	f.tail = append(f.tail, p[max(0, n-tailSize):n]...)
	f.tail = f.tail[max(0, len(f.tail)-tailSize):]
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return n, err
}

// rewritten reports whether the file was truncated, even if it has since grown past its old size.
func (f *follower) rewritten() bool {
	now := make([]byte, len(f.tail))
	n, _ := f.file.ReadAt(now, f.offset-int64(len(now))) // a fault shows in the read that follows
	return string(now[:n]) != string(f.tail)
}

// restart goes back to the start of a truncated file. An unfinished line is ended with a mark
// that no format reads as part of a value, so that it cannot run into the new first line.
func (f *follower) restart(p []byte) (int, error) {
	unfinished := f.tail[len(f.tail)-1] != '\n'
	f.offset, f.tail, f.limit = 0, nil, -1
	if unfinished {
		return copy(p, "?\n"), nil
	}
	return f.Read(p)
}

// successor reports whether another file has taken the path and its writer has moved on to it.
func (f *follower) successor() bool {
	open, err := f.file.Stat()
	if err != nil {
		return false
	}
	named, err := os.Stat(f.path)
	return err == nil && named.Size() > 0 && !os.SameFile(open, named)
}

func (f *follower) Close() error { return f.file.Close() }
