// Package document reads the small files that people write and save by hand. It
// decodes their text, refuses unknown keys with a suggestion, and checks
// schema versions. Every stepcheck package shares it, so all files behave alike.
package document

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Text returns r without its byte-order mark, and as UTF-8 if the mark is that of UTF-16.
// Other input is passed on unchanged.
func Text(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(transform.Nop))
}

// CheckText returns an error if data, which came from [Text], has a NUL or is not UTF-8.
func CheckText(data []byte) error {
	if bytes.IndexByte(data, 0) >= 0 || !utf8.Valid(data) {
		return errors.New("the file is not text in UTF-8, or in UTF-16 with a byte-order mark; unpack or export it, and save it as UTF-8")
	}
	return nil
}

// SameFile also tells of files that do not exist yet.
func SameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	if errA != nil || errB != nil {
		return a != "" && filepath.Clean(a) == filepath.Clean(b)
	}
	return os.SameFile(infoA, infoB)
}
