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
	Name    string
	unknown error // if not even the name is known
}

func (e *MissingError) Error() string {
	if e.unknown != nil {
		return e.unknown.Error()
	}
	return "the placeholder {" + e.Name + "} has no value"
}

// placeholder also matches the forms that are left as text: ${NAME} and {{NAME}}.
var placeholder = regexp.MustCompile(`\$\{\w+\}|\{\{[A-Za-z][\w.,-]*\}\}|\{[A-Za-z][\w-]*(?:\.[\w-]+)*(?:,|\.\.\.)?\}`)

// column returns what a batch placeholder lists for each request, or nil if name is not one.
func column(name string) func(model.Request) int {
	switch name {
	case "context":
		return func(r model.Request) int { return r.Context }
	case "tokens":
		return func(r model.Request) int { return r.Tokens }
	case "decoding":
		return func(r model.Request) int {
			if r.Decoding {
				return 1
			}
			return 0
		}
	}
	return nil
}

// A template is a command line with its settings filled in, and gaps for a batch.
type template struct {
	args     [][]piece
	settings []string // those that it names
}

// A piece is part of an argument: text or, if fill is not nil, a gap.
type piece struct {
	text string
	fill func(model.Batch) string
}

// argumentBreak parts the items of {context...}. No argument can hold it.
const argumentBreak = "\x00"

func parseTemplate(args []string, settings map[string]string) (*template, error) {
	if len(args) == 0 {
		return nil, errors.New("the command is empty")
	}
	t := &template{}
	for _, arg := range args {
		var pieces []piece
		done := 0
		for _, at := range placeholder.FindAllStringIndex(arg, -1) {
			p, err := t.resolve(arg[at[0]:at[1]], settings)
			if err != nil {
				return nil, err
			}
			pieces, done = append(pieces, piece{text: arg[done:at[0]]}, p), at[1]
		}
		t.args = append(t.args, append(pieces, piece{text: arg[done:]}))
	}
	return t, nil
}

// resolve turns one match of placeholder into a piece.
func (t *template) resolve(typed string, settings map[string]string) (piece, error) {
	inner := typed[1 : len(typed)-1]
	name := strings.TrimRight(inner, ".,")
	value, isSetting := settings[inner]
	switch {
	case typed[0] == '$':
		return piece{text: typed}, nil
	case inner[0] == '{':
		return piece{text: inner}, nil
	case column(name) != nil:
		separator := map[string]string{"": " ", ",": ",", "...": argumentBreak}[inner[len(name):]]
		return piece{fill: list(column(name), separator)}, nil
	case inner == "requests":
		return piece{fill: func(b model.Batch) string { return strconv.Itoa(len(b)) }}, nil
	case !isSetting:
		known := append(slices.Sorted(maps.Keys(settings)), "context", "tokens", "decoding", "requests")
		return piece{}, &MissingError{inner, document.Unknown("placeholder", inner, known)}
	case value == "":
		return piece{}, &MissingError{Name: inner}
	case strings.Contains(value, argumentBreak):
		return piece{}, fmt.Errorf("the value of %s holds a zero byte", typed)
	}
	t.settings = append(t.settings, inner)
	return piece{text: value}, nil
}

func list(item func(model.Request) int, separator string) func(model.Batch) string {
	return func(batch model.Batch) string {
		return strings.Join(lo.Map(batch, func(r model.Request, _ int) string { return strconv.Itoa(item(r)) }), separator)
	}
}

// firstGap returns the index of the first argument that depends on the batch, or -1.
func (t *template) firstGap() int {
	return slices.IndexFunc(t.args, func(pieces []piece) bool {
		return slices.ContainsFunc(pieces, func(p piece) bool { return p.fill != nil })
	})
}

// fill returns the arguments for a batch.
func (t *template) fill(batch model.Batch) []string {
	args := make([]string, 0, len(t.args))
	for _, pieces := range t.args {
		var arg strings.Builder
		for _, p := range pieces {
			arg.WriteString(p.text)
			if p.fill != nil {
				arg.WriteString(p.fill(batch))
			}
		}
		args = slices.AppendSeq(args, strings.SplitSeq(arg.String(), argumentBreak))
	}
	return args
}
