package stream

import (
	"bytes"
	"fmt"
	"io"
	"slices"
)

const (
	// MaxLine is the length of the longest line that is read, in bytes.
	MaxLine = 8 << 20

	firstRead = 4 << 10
	readSize  = 128 << 10 // small enough to be scanned while it is still in the CPU's cache
)

// ErrLongLine is the error for a line beyond MaxLine.
var ErrLongLine = fmt.Errorf("the line is longer than the limit of %d MiB", MaxLine>>20)

// lines splits a stream at newlines. Unlike bufio.Scanner it tells whether the last
// line had one, and shows the text that follows.
type lines struct {
	r              io.Reader
	buffer, unread []byte
	size           int  // of the next read
	number         int  // of the last line
	cut            bool // the last line has no newline
	err            error
}

// next returns a line without its newline. It is valid until the next call.
func (l *lines) next() (line []byte, err error) {
	end := bytes.IndexByte(l.unread, '\n')
	for end < 0 && l.err == nil {
		end = l.fill()
	}
	switch {
	case end >= 0:
		line, l.unread = l.unread[:end], l.unread[end+1:]
	case len(l.unread) > 0:
		line, l.unread = l.unread, nil
	default:
		return nil, l.err
	}
	l.number, l.cut = l.number+1, end < 0
	return line, nil
}

// fill reads on behind an unfinished line, and returns where that ends, or -1.
func (l *lines) fill() int {
	// A file that was truncated under its writer has a run of zeros. Inside a line one is left, to mark it as damaged.
	kept := bytes.TrimLeft(l.unread, "\x00")
	kept = kept[:min(len(kept), len(bytes.TrimRight(kept, "\x00"))+1)]
	if len(kept) > MaxLine {
		l.unread, l.err = nil, ErrLongLine
		return -1
	}
	l.buffer = slices.Grow(append(l.buffer[:0], kept...), l.size)
	n, err := l.r.Read(l.buffer[len(kept) : len(kept)+l.size])
	l.unread, l.err, l.size = l.buffer[:len(kept)+n], err, min(max(l.size, 2*n), readSize)
	end := bytes.IndexByte(l.unread[len(kept):], '\n')
	if end < 0 {
		return -1
	}
	return len(kept) + end
}

// whole returns the last line with its newline, if it had one.
func (l *lines) whole(line []byte) []byte {
	if l.cut {
		return line
	}
	return append(slices.Clip(line), '\n')
}
