package input

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"stepcheck/parse"
)

const stdinPath = "-"

// Exist fails if a path names nothing, so that a misspelt one need not wait for the logs before it.
func Exist(paths []string) error {
	for _, path := range paths {
		_, err := os.Stat(path)
		if err != nil && path != stdinPath {
			return fmt.Errorf("cannot read %s: %w", path, errors.Unwrap(err))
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
	name, r = "stdin", io.NopCloser(l.env.Stdin)
	size := int64(-1)
	if path != stdinPath {
		name = path
	}
	if path != stdinPath && l.copies[path] == nil {
		r, err = os.Open(path)
	}
	switch info, missing := os.Stat(path); {
	case err != nil:
		return nil, name, fmt.Errorf("cannot read %s: %w", path, errors.Unwrap(err))
	case path != stdinPath && missing == nil && info.Mode().IsRegular():
		size = info.Size()
	case l.copies == nil:
		r = l.newPipe(r)
	default:
		r, size, err = l.copyOf(path, r)
	}
	if file, isFile := r.(*os.File); isFile && l.follows {
		return &follower{ctx: l.ctx, path: path, file: file, limit: -1}, name, nil
	} else if l.follows || err != nil {
		return r, name, err
	}
	return &source{l.ctx, r, l.env.Progress(filepath.Base(name), size)}, name, nil
}

// copyOf returns a pipe's contents from a temporary file, which it makes of r the first time.
func (l *Log) copyOf(path string, r io.ReadCloser) (_ io.ReadCloser, size int64, err error) {
	file := l.copies[path]
	if file == nil {
		file, err = os.CreateTemp("", "stepcheck-spool-*")
	}
	if err == nil && l.copies[path] == nil {
		l.copies[path] = file
		_ = os.Remove(file.Name()) // now, so that a killed run leaves none; Windows refuses, so Close tries again
		_, err = io.Copy(file, l.newPipe(r))
	}
	if err != nil {
		return nil, 0, fmt.Errorf("cannot keep a copy for the second pass: %w", err)
	}
	size, err = file.Seek(0, io.SeekEnd)
	return io.NopCloser(io.NewSectionReader(file, 0, size)), size, err
}

// A source shows its progress, and fails once its context has ended.
type source struct {
	ctx      context.Context
	r        io.ReadCloser
	progress io.WriteCloser
}

func (s *source) Read(p []byte) (int, error) {
	n, err := s.r.Read(p)
	_, _ = s.progress.Write(p[:n]) // never fails
	return n, cmp.Or(s.ctx.Err(), err)
}

func (s *source) Close() error { return errors.Join(s.progress.Close(), s.r.Close()) }

// newPipe reads input whose Read may block for ever, and gives up when the context ends. That is the end of a log that is followed.
func (l *Log) newPipe(r io.ReadCloser) io.ReadCloser {
	out, in := io.Pipe()
	context.AfterFunc(l.ctx, func() {
		if l.follows {
			_ = in.Close() // never fails
		}
		in.CloseWithError(l.ctx.Err())
	})
	go func() {
		_, err := io.Copy(in, r)
		in.CloseWithError(err)
		_ = r.Close() // it was only read
	}()
	return out
}

const pollInterval = 100 * time.Millisecond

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
		// These come before the read, so that the old file's last lines are not missed.
		stopping, moved, later := f.ctx.Err() != nil, f.hasSuccessor(), parse.HasLaterPart(f.path)
		n, err := f.readOn(p, stopping)
		if n > 0 || err != nil {
			return n, err
		}
		if moved && f.reopen() {
			continue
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
	if f.rewritten() {
		unfinished := f.tail[len(f.tail)-1] != '\n'
		f.offset, f.tail, f.limit = 0, nil, -1
		if unfinished { // it is ended with a mark that no format reads as part of a value, so that it cannot run into the new first line
			return copy(p, "?\n"), nil
		}
	}
	if stopping && f.limit < 0 {
		f.limit, _ = f.file.Seek(0, io.SeekEnd) // a fault shows in the read
	}
	if stopping {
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

// hasSuccessor reports whether another file has taken the path and its writer has moved on to it.
func (f *follower) hasSuccessor() bool {
	open, closed := f.file.Stat()
	named, err := os.Stat(f.path)
	return closed == nil && err == nil && named.Size() > 0 && !os.SameFile(open, named)
}

func (f *follower) reopen() bool {
	file, err := os.Open(f.path)
	if err == nil {
		_ = f.file.Close() // it was only read
		f.file, f.offset, f.tail, f.limit = file, 0, nil, -1
	}
	return err == nil
}

func (f *follower) Close() error { return f.file.Close() }
