package prompt

import (
	"bytes"
	"encoding/json"
	"regexp"

	"github.com/samber/lo"

	"stepcheck/parse/table"
	"stepcheck/projector/load"
)

// A reader yields the entries of a file. Finding an entry is much cheaper than reading
// it, and a sample reads few.
type reader interface {
	// Next moves to the next entry, or returns io.EOF.
	Next() error
	// Line is where the current one starts.
	Line() int
	// entry reads the current one. Its text is empty if it holds no prompt.
	entry() (entry, error)
}

// A format is a kind of prompt file.
type format int

const (
	textFile  format = iota
	fieldFile        // a table, or JSON
	shareGPTFile
)

// newReader tells the file's format.
func (o Options) newReader(file *table.File, w load.Options, warn func(string, ...any)) (_ reader, _ format, err error) {
	fields := &fieldReader{turns: !w.Turns.IsZero(), warn: warn}
	switch {
	case o.Separator != "":
		return newTextReader(file, o.Separator), textFile, nil
	case file.Extension == ".csv" || file.Extension == ".tsv":
		fields.Entries, err = file.Table(textKeys, w.NumberFormat, warn)
		return fields, fieldFile, err
	case !file.NamedJSON() && !looksLikeJSON(file.Head):
		return newTextReader(file, ""), textFile, nil
	}
	fields.Entries = file.JSON(table.MaxEntry)
	return fields, lo.Ternary(conversationKey.Match(file.Head), shareGPTFile, fieldFile), nil
}

var (
	jsonStart       = regexp.MustCompile(`^\s*((\[\s*)?\{\s*"[^"]*"\s*:|\[\s*"([^"\\]|\\.)*"\s*[,\]])`)
	conversationKey = regexp.MustCompile(`[^\\]"conversations?"\s*:\s*\[`)
)

// looksLikeJSON tells JSON from text in a file whose name does not. A line of text may be in
// quotes, so strings count only if every line is one.
func looksLikeJSON(head []byte) bool {
	if jsonStart.Match(head) {
		return true
	}
	end := bytes.LastIndexByte(head, '\n')
	if end > 0 {
		head = head[:end] // the last line may go on
	}
	quoted := false
	for _, line := range bytes.FieldsFunc(head, func(r rune) bool { return r == '\n' || r == '\r' }) {
		line = bytes.TrimSpace(line)
		if len(line) == 0 {
			continue
		}
		quoted = line[0] == '"' && json.Valid(line)
		if !quoted {
			return false
		}
	}
	return quoted
}
