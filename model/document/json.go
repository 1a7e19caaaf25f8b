package document

import (
	"bytes"
	"io"

	"golang.org/x/text/transform"
)

// Infinity is the number that [JSON] writes in place of Python's.
const Infinity = "1e308"

// JSON returns a text with what Python's json module writes beyond the standard made valid:
// NaN becomes null, and Infinity becomes [Infinity].
func JSON(text io.Reader) io.Reader { return transform.NewReader(text, &pythonJSON{}) }

// ValidJSON is [JSON] for a text in memory.
func ValidJSON(text []byte) []byte {
	valid, _, _ := transform.Bytes(&pythonJSON{}, text) // it has no error of its own
	return valid
}

type pythonJSON struct{ inString bool }

func (p *pythonJSON) Reset() { p.inString = false }

func (p *pythonJSON) Transform(dst, src []byte, atEOF bool) (written, read int, err error) {
	for read < len(src) {
		n, standIn := p.token(src[read:], atEOF)
		if n == 0 {
			return written, read, transform.ErrShortSrc
		}
		if len(dst)-written < max(n, len(standIn)) {
			return written, read, transform.ErrShortDst
		}
		if standIn == nil {
			standIn = src[read : read+n]
		}
		p.inString = p.inString != (src[read+n-1] == '"' && src[read] != '\\')
		written, read = written+copy(dst[written:], standIn), read+n
	}
	return written, read, nil
}

// token measures the text's start: an escape, one of the words, or what leads up to either or through a quote.
// It returns 0 if more text is needed to tell.
func (p *pythonJSON) token(text []byte, atEOF bool) (n int, standIn []byte) {
	const most = 1024
	switch {
	case p.inString && text[0] == '\\' && len(text) > 1:
		return 2, nil
	case !p.inString && bytes.HasPrefix(text, []byte("NaN")):
		return len("NaN"), []byte("null")
	case !p.inString && bytes.HasPrefix(text, []byte("Infinity")):
		return len("Infinity"), []byte(Infinity)
	case !atEOF && len(text) < len("Infinity") && bytes.ContainsAny(text[:1], `\NI`):
		return 0, nil
	}
	for n < min(len(text), most) {
		c := text[n]
		if n > 0 && (c == '\\' || !p.inString && (c == 'N' || c == 'I')) {
			break
		}
		n++
		if c == '"' {
			break
		}
	}
	return n, nil
}
