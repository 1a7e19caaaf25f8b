package sweep

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/outdir"
)

// stepLogs are the files that a server appends its steps to. A point's steps are found from
// where the files ended before and after it, which needs no clock and suits any format.
type stepLogs struct {
	dir     string // taken literally
	pattern string
}

// A mark holds where each file's last whole line ends.
type mark map[string]int64

func (l stepLogs) paths() []string {
	if l.dir == "" {
		paths, _ := filepath.Glob(l.pattern) // the plan has checked it
		return paths
	}
	names, _ := fs.Glob(os.DirFS(l.dir), l.pattern)
	return lo.Map(names, func(name string, _ int) string { return filepath.Join(l.dir, name) })
}

func (l stepLogs) mark() mark {
	m := mark{}
	for _, path := range l.paths() {
		end, err := lastLineEnd(path)
		if err == nil { // a file may go as it is rotated
			m[path] = end
		}
	}
	return m
}

// settledMark waits for the files to stop growing, since a step can be logged after its
// tokens were sent. It gives up on a server that has other work.
func (l stepLogs) settledMark() mark {
	const quiet, tries = 200 * time.Millisecond, 10
	m := l.mark()
	for try := 0; try < tries && len(m) > 0; try++ {
		time.Sleep(quiet)
		before := m
		m = l.mark()
		if maps.Equal(m, before) {
			break
		}
	}
	return m
}

func lastLineEnd(path string) (int64, error) {
	f, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	end, err := f.Seek(0, io.SeekEnd)
	for block := make([]byte, 16<<10); err == nil && end > 0; {
		start := max(end-int64(len(block)), 0)
		_, err = f.ReadAt(block[:end-start], start)
		at := bytes.LastIndexByte(block[:end-start], '\n')
		if at >= 0 {
			return start + int64(at) + 1, err
		}
		end = start
	}
	return 0, err
}

// A slice is the part of one file that belongs to a point, and the header that it needs.
type slice struct {
	path     string
	header   []byte
	from, to int64
}

// writeSlice copies what was logged between two marks into dir, one engine after the other.
// It returns the new file's name, or "" if nothing was logged.
func writeSlice(dir string, before, after mark) (name string, err error) {
	var parts []slice
	for _, path := range slices.Sorted(maps.Keys(after)) {
		s := slice{path: path, from: before[path], to: after[path]}
		if s.to < s.from {
			return "", errors.New(path + " has shrunk, so it was rotated or written anew")
		}
		s.header, err = readHeader(path)
		if err != nil {
			return "", err
		}
		s.from = max(s.from, int64(len(s.header)))
		if s.to > s.from {
			parts = append(parts, s)
		}
	}
	if len(parts) == 0 {
		return "", nil
	}
	name = "steps.log"
	if bytes.HasPrefix(parts[0].header, []byte("{")) {
		name = "steps.jsonl"
	}
	return name, outdir.WriteFile(command, filepath.Join(dir, name), func(w io.Writer) error {
		for _, s := range parts {
			err := s.copyTo(w)
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// readHeader returns a log's first line if that is the header of the native or the text format.
func readHeader(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	line, err := bufio.NewReader(io.LimitReader(f, 16<<20)).ReadBytes('\n')
	if err != nil || !bytes.Contains(line, []byte(`"stepcheck.steps/`)) {
		return nil, nil // a read error comes back when the file is copied
	}
	return line, nil
}

func (s slice) copyTo(w io.Writer) error {
	f, err := os.Open(s.path)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = io.Copy(w, io.MultiReader(bytes.NewReader(s.header), io.NewSectionReader(f, s.from, s.to-s.from)))
	return err
}
