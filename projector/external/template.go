package external

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
)

// A MissingError is the error for a placeholder whose setting has not been given.
type MissingError struct {
	Name string
	error
}

// placeholder also matches the forms that are left as text: ${NAME} and {{NAME}}.
var placeholder = regexp.MustCompile(`\$\{\w+\}|\{\{[A-Za-z][\w.,-]*\}\}|\{[A-Za-z][\w-]*(?:\.[\w-]+)*(?:,|\.\.\.)?\}`)

// argumentBreak parts the items of {context...}. No argument can hold it.
const argumentBreak = "\x00"

// columns give what a placeholder for the batch lists of each request.
var columns = map[string]func(model.Request) int{
	"context": func(r model.Request) int { return r.Context },
	"tokens":  func(r model.Request) int { return r.Tokens },
	"decoding": func(r model.Request) int {
		if r.Decoding {
			return 1
		}
		return 0
	},
}

// ofBatch returns the text for a placeholder's name, if it stands for the batch.
func ofBatch(name string, batch model.Batch) (string, bool) {
	bare := strings.TrimRight(name, ".,")
	if columns[bare] == nil {
		return strconv.Itoa(len(batch)), name == "requests"
	}
	separator := map[string]string{"": " ", ",": ",", "...": argumentBreak}[name[len(bare):]]
	return strings.Join(lo.Map(batch, func(r model.Request, _ int) string { return strconv.Itoa(columns[bare](r)) }), separator), true
}

// Fill returns a text with its placeholders filled in.
func Fill(text string, settings map[string]string, batch model.Batch) string {
	return placeholder.ReplaceAllStringFunc(text, func(typed string) string {
		name := typed[1 : len(typed)-1]
		switch value, listed := ofBatch(name, batch); {
		case typed[0] == '$':
			return typed
		case name[0] == '{':
			return name
		case listed:
			return value
		}
		return settings[name]
	})
}

// A template is a command line with placeholders.
type template struct {
	args     []string
	settings map[string]string // those that it names
	fixed    int               // how many of the first arguments do not depend on the batch
}

func newTemplate(args []string, settings map[string]string) (*template, error) {
	if len(args) == 0 {
		return nil, errors.New("the command is empty")
	}
	t := &template{args, map[string]string{}, len(args)}
	for i, arg := range args {
		for _, typed := range placeholder.FindAllString(arg, -1) {
			name := typed[1 : len(typed)-1]
			value, known := settings[name]
			switch _, listed := ofBatch(name, nil); {
			case name[0] == '{':
			case listed:
				t.fixed = min(t.fixed, i)
			case !known:
				return nil, &MissingError{name, document.Unknown("placeholder", name, append(slices.Sorted(maps.Keys(settings)), "context", "tokens", "decoding", "requests"))}
			case value == "":
				return nil, &MissingError{name, fmt.Errorf("the placeholder %s has no value", typed)}
			case strings.Contains(value, argumentBreak):
				return nil, fmt.Errorf("the value of %s holds a zero byte", typed)
			default:
				t.settings[name] = value
			}
		}
	}
	return t, nil
}

// Uses reports whether the model is told the named setting.
func (t *template) Uses(setting string) bool { return t.settings[setting] != "" }

// fill returns the arguments for a batch.
func (t *template) fill(batch model.Batch) []string {
	return lo.FlatMap(t.args, func(arg string, _ int) []string { return strings.Split(Fill(arg, t.settings, batch), argumentBreak) })
}

// quoted is the parts of a word that are not as they are typed. A backslash escapes only a quote, a space or a line end.
const quoted = `'[^']*'|"(?:\\"|[^"])*"|\\["' \n]`

var (
	word        = regexp.MustCompile(`\\\n|(?:` + quoted + `|[^\s'"])+|['"]`)
	quotedPart  = regexp.MustCompile(quoted)
	shellSyntax = regexp.MustCompile(`^(&&?$|[12&]*[|<>;])`)
)

// Split cuts a command line into arguments as a POSIX shell would, but expands nothing.
//
// Single and double quotes group words. A backslash escapes only a quote, a space or a
// line end, so that Windows paths need no care. An unquoted pipe, redirection or ";"
// is an error, since no shell will act on it.
func Split(line string) (args []string, _ error) {
	for _, typed := range word.FindAllString(line, -1) {
		switch {
		case typed == `"` || typed == "'":
			return nil, fmt.Errorf("the command has a %s that is never closed", typed)
		case shellSyntax.MatchString(typed):
			return nil, fmt.Errorf("%q needs a shell, and none runs; put the command in a script, or wrap it in sh -c '...'", typed)
		case typed != "\\\n":
			args = append(args, quotedPart.ReplaceAllStringFunc(typed, unquote))
		}
	}
	if len(args) == 0 {
		return nil, errors.New("the command is empty")
	}
	return args, nil
}

func unquote(part string) string {
	switch part[0] {
	case '\'':
		return part[1 : len(part)-1]
	case '"':
		return strings.NewReplacer(`\"`, `"`, "\\\n", "").Replace(part[1 : len(part)-1])
	}
	return strings.TrimSuffix(part[1:], "\n")
}
