package sweep

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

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

func (l stepLogs) mark() mark {
	paths, _ := filepath.Glob(l.pattern) // the plan has checked it
	if l.dir != "" {
		paths, _ = fs.Glob(os.DirFS(l.dir), l.pattern)
	}
	m := mark{}
	for _, path := range paths {
		end, err := lastLineEnd(filepath.Join(l.dir, path))
		if err == nil { // a file may go as it is rotated
			m[filepath.Join(l.dir, path)] = end
		}
	}
	return m
}

// settledMark waits for the files to stop growing, since a step can be logged after its
// tokens were sent. It gives up on a server that has other work.
func (l stepLogs) settledMark() mark {
	before, m := mark{}, l.mark()
	for try := 0; try < 10 && !maps.Equal(m, before); try++ {
		time.Sleep(200 * time.Millisecond)
		before, m = m, l.mark()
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

// writeSlice copies what was logged between two marks into dir, one engine after the other, each
// under its header. It returns the new file's name, or "" if nothing was logged.
func writeSlice(dir string, before, after mark) (name string, err error) {
	var parts []io.Reader
	for _, path := range slices.Sorted(maps.Keys(after)) {
		if after[path] < before[path] {
			return "", errors.New(path + " has shrunk, so it was rotated or written anew")
		}
		f, err := os.Open(path)
		if err != nil {
			return "", err
		}
		defer f.Close()
		header, err := bufio.NewReader(io.LimitReader(f, 16<<20)).ReadBytes('\n')
		if err != nil || !bytes.Contains(header, []byte(`"stepcheck.steps/`)) { // as the native and the text format have
			header = nil
		}
		from := max(before[path], int64(len(header)))
		if after[path] <= from {
			continue
		}
		if parts == nil && bytes.HasPrefix(header, []byte("{")) {
			name = "steps.jsonl"
		}
		parts = append(parts, bytes.NewReader(header), io.NewSectionReader(f, from, after[path]-from))
	}
	if parts == nil {
		return "", nil
	}
	name = cmp.Or(name, "steps.log")
	return name, outdir.WriteFile(command, filepath.Join(dir, name), func(w io.Writer) error {
		_, err := io.Copy(w, io.MultiReader(parts...))
		return err
	})
}
