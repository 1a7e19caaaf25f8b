package human

import (
	"bytes"
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"unicode"
)

// CSVText returns s as a CSV field that a spreadsheet shows and does not run: text that
// would be read as a formula gets an apostrophe in front, and a control character is spelt
// out, as in \x1b. Use it for text that comes from a log, a server or a user, not for numbers. Quoting is still the CSV writer's job.
func CSVText(s string) string {
	if strings.ContainsFunc(s, unicode.IsControl) {
		s = controls.ReplaceAllStringFunc(s, func(control string) string { return fmt.Sprintf(`\x%02x`, []rune(control)[0]) })
	}
	rest := strings.TrimLeftFunc(s, unicode.IsSpace)
	if rest != "" && strings.IndexByte("=+-@", rest[0]) >= 0 || s != "" && (s[0] == '\t' || s[0] == '\r') {
		return "'" + s
	}
	return s
}

// controls leaves out tabs and line breaks.
var controls = regexp.MustCompile(`[^\P{Cc}\t\n\r]`)

// TerminalText returns s on one line, and unable to steer a terminal: control characters
// and those that reorder text are replaced.
func TerminalText(s string) string {
	return strings.Map(func(r rune) rune {
		switch {
		case r == '\n' || r == '\t':
			return ' '
		case unicode.IsControl(r) || unicode.Is(unicode.Bidi_Control, r):
			return unicode.ReplacementChar
		}
		return r
	}, s)
}

var plainWord = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

// Quote joins args as one would type them into a POSIX shell.
func Quote(args []string) string {
	words := make([]string, len(args))
	for i, arg := range args {
		words[i] = arg
		if !plainWord.MatchString(arg) {
			words[i] = "'" + strings.ReplaceAll(arg, "'", `'\''`) + "'"
		}
	}
	return strings.Join(words, " ")
}

// Notes are sentences for a reader.
type Notes []string

// AddIf adds one if it applies.
func (n *Notes) AddIf(applies bool, format string, args ...any) {
	if applies {
		*n = append(*n, fmt.Sprintf(format, args...))
	}
}

// List returns "a, b and c", with a conjunction such as "and".
func List(items []string, conjunction string) string {
	last := len(items) - 1
	if last < 1 {
		return strings.Join(items, "")
	}
	return strings.Join(items[:last], ", ") + " " + conjunction + " " + items[last]
}

// JSON is json.Marshal, but leaves a command's < and & as they are.
func JSON(v any) ([]byte, error) {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(v)
	return text.Bytes(), err
}
