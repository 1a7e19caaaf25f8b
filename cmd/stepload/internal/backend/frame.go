package backend

import (
	"bytes"
	"cmp"
	"errors"
	"io"

	"stepcheck/projector/load/record"
)

// A framing is how a body divides into messages.
type framing int

// The framings.
const (
	whole   framing = iota // the body is one message
	sse                    // server-sent events; a message is an event's data
	lines                  // each ends with a newline or a NUL byte
	objects                // JSON objects, with or without space between them
)

// errDone is what a handler returns on a stream's last message, if the protocol has one.
var errDone = errors.New("the reply is complete")

// A buffer starts small, since there may be tens of thousands, and grows only
// for a long message or a reader that has fallen behind.
const (
	smallBuffer = 1 << 10
	busyBuffer  = 8 << 10
)

// A framer cuts a body into messages, and notes the time as soon as a read returns.
type framer struct {
	framing framing
	reply   *Reply
	handle  func(message []byte) error

	buf      []byte // read, and from start on not yet used
	start    int
	searched int // bytes after start that hold no end of a message
	messages int
	idle     int // bytes since the last message

	event  []byte // SSE: the data of the event in progress
	failed bool   // SSE: the event in progress is named "error"
	object objectScanner
}

// read hands each message of body to the handler, until the body ends or the handler fails.
func (f *framer) read(body io.Reader) error {
	f.buf = make([]byte, 0, smallBuffer)
	for {
		n, readErr := body.Read(f.buf[len(f.buf):cap(f.buf)])
		if n > 0 {
			f.reply.Arrived()
		}
		f.buf, f.idle = f.buf[:len(f.buf)+n], f.idle+n
		err := f.split()
		if err != nil {
			return err
		}
		switch {
		case errors.Is(readErr, io.EOF):
			return f.finish()
		case readErr != nil:
			return readErr
		case f.idle > f.reply.maxMessage:
			return errEndless()
		}
		f.makeRoom()
	}
}

func (f *framer) makeRoom() {
	rest, size := f.buf[f.start:], cap(f.buf)
	if len(f.buf) == size && (size < busyBuffer || len(rest) > size/2) {
		f.buf = append(make([]byte, 0, max(2*size, busyBuffer)), rest...)
	} else if f.start > 0 {
		f.buf = f.buf[:copy(f.buf, rest)]
	}
	f.start = 0
}

// split uses every piece that is complete.
func (f *framer) split() error {
	for f.start < len(f.buf) {
		rest := f.buf[f.start:]
		n := f.pieceEnd(rest[f.searched:])
		if n < 0 {
			f.searched = len(rest)
			return nil
		}
		n += f.searched
		f.start, f.searched = f.start+n, 0
		err := f.use(rest[:n])
		if err != nil {
			return err
		}
	}
	return nil
}

// pieceEnd returns the offset after the end of the line or object in progress, or -1.
func (f *framer) pieceEnd(data []byte) int {
	end := -1
	switch f.framing {
	case sse:
		end = bytes.IndexByte(data, '\n')
	case lines:
		end = bytes.IndexAny(data, "\n\x00")
	case objects:
		end = f.object.end(data)
	case whole:
	}
	if end < 0 {
		return -1
	}
	return end + 1
}

func (f *framer) use(piece []byte) error {
	if f.framing == sse {
		return f.useLine(bytes.TrimSuffix(bytes.TrimSuffix(piece, []byte("\n")), []byte("\r")))
	}
	piece = bytes.Trim(piece, " \t\r\n\x00")
	if len(piece) > 0 {
		return f.deliver(piece)
	}
	return nil
}

// useLine takes one line of an event stream.
func (f *framer) useLine(line []byte) error {
	data, ok := bytes.CutPrefix(line, []byte("data:"))
	if ok {
		if len(f.event) > 0 {
			f.event = append(f.event, '\n')
		}
		f.event = append(f.event, bytes.TrimPrefix(data, []byte(" "))...)
		return nil
	}
	if len(line) == 0 {
		return f.endEvent()
	}
	switch field, value, _ := bytes.Cut(line, []byte(":")); string(field) {
	case "", "id", "retry":
		return nil
	case "event":
		f.failed = string(bytes.TrimSpace(value)) == "error"
		return nil
	case "error": // llama.cpp's way, before it took up OpenAI's
		return Failf(record.ServerError, "%s", errorText(string(value)))
	}
	return notEvents(line)
}

func (f *framer) endEvent() error {
	data := f.event
	if f.failed {
		return Failf(record.ServerError, "%s", cmp.Or(errorText(string(data)), "an error event"))
	}
	f.event = f.event[:0]
	if len(data) == 0 {
		return nil
	}
	return f.deliver(data)
}

func (f *framer) deliver(message []byte) error {
	f.messages++
	if f.messages > f.reply.maxMessages {
		return errEndless()
	}
	f.idle = 0
	return f.handle(message)
}

// finish uses what is left when the body ends. That may be a whole message without its
// separator, so it counts as cut only if the handler cannot read it.
func (f *framer) finish() error {
	rest := f.buf[f.start:]
	if f.framing == whole {
		return f.deliver(rest)
	}
	if f.framing == sse && f.messages == 0 && len(rest) > 0 && !bytes.HasPrefix(rest, []byte("data:")) {
		return f.use(rest)
	}
	err := f.use(rest)
	if err == nil {
		err = f.endEvent()
	}
	if err != nil && !errors.Is(err, errDone) && causeOf(err) == record.Malformed {
		return Failf(record.Cut, "the stream ended in the middle of a message")
	}
	return err
}

// notEvents explains a line that does not belong in an event stream.
func notEvents(line []byte) error {
	_, err := parseJSON(line)
	switch {
	case err != nil && causeOf(err) == record.ServerError:
		return err
	case line[0] == '{':
		return Failf(record.Malformed, "expected a stream of events, found plain JSON (if the server cannot stream, use --no-stream): %s", excerpt(string(line)))
	}
	return Failf(record.Malformed, "expected a stream of events, found: %s", excerpt(string(line)))
}

// An objectScanner finds where JSON objects end, across reads.
type objectScanner struct {
	depth            int
	inString, escape bool
}

// end returns the offset of the byte that closes the outermost value, or -1.
func (s *objectScanner) end(data []byte) int {
	for i, c := range data {
		switch {
		case s.escape:
			s.escape = false
		case s.inString:
			s.escape, s.inString = c == '\\', c != '"'
		case c == '"':
			s.inString = true
		case c == '{' || c == '[':
			s.depth++
		case c == '}' || c == ']':
			s.depth = max(s.depth-1, 0)
			if s.depth == 0 {
				return i
			}
		}
	}
	return -1
}
