package document

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/samber/lo"
	"go.yaml.in/yaml/v3"
)

// Decode reads one YAML or JSON document into the value that v points to, by its
// yaml tags. Keys match in any letter case, and with "-" or "_". An unknown key is
// an error that gives its line and suggests the nearest one.
//
// If schema is not empty, a document that has a "schema" key must pass
// [CheckSchema], and v needs no field for it. Files that people write may leave it out.
func Decode(r io.Reader, schema string, v any) error {
	root, err := parse(r)
	if err == nil && schema != "" && root.Kind == yaml.MappingNode {
		err = checkSchemaKey(root, schema, reflect.TypeOf(v).Elem())
	}
	if err == nil {
		err = (keyMatcher{}).match(root, reflect.TypeOf(v), 0)
	}
	if err != nil {
		return err
	}
	return reword(root.Decode(v))
}

func parse(r io.Reader) (*yaml.Node, error) {
	data, err := ReadAll(r)
	err = cmp.Or(err, CheckText(data))
	if err != nil {
		return nil, err
	}
	if json.Valid(data) {
		data = jsonEscape.ReplaceAllFunc(data, yamlEscape)
	}
	decoder := yaml.NewDecoder(bytes.NewReader(data))
	var root *yaml.Node
	for {
		var doc yaml.Node
		switch err := decoder.Decode(&doc); {
		case errors.Is(err, io.EOF) && root == nil:
			return nil, errors.New("the file is empty")
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, syntaxError(err, data)
		case doc.Content[0].Tag == "!!null":
		case root != nil:
			return nil, fmt.Errorf("line %d: a second document; keep one in a file", doc.Line)
		default:
			root = doc.Content[0]
		}
	}
}

var jsonEscape = regexp.MustCompile(`\\u[dD][89abAB]..\\u....|\\.`)

// yamlEscape rewrites an escape of JSON's, since the YAML library lacks "\/" and surrogate pairs.
func yamlEscape(escape []byte) []byte {
	var text string
	if json.Unmarshal(fmt.Appendf(nil, `"%s"`, escape), &text) != nil {
		return escape
	}
	return fmt.Appendf(nil, `\U%08x`, []rune(text)[0])
}

func syntaxError(err error, data []byte) error {
	hint := ""
	if bytes.Contains(data, []byte("\n\t")) {
		hint = "; indent with spaces, not tabs"
	}
	return fmt.Errorf("not valid YAML or JSON: %s%s", strings.TrimPrefix(err.Error(), "yaml: "), hint)
}

// checkSchemaKey checks the document's schema, and drops the key unless t has a field for it.
func checkSchemaKey(root *yaml.Node, want string, t reflect.Type) error {
	for i := 0; i < len(root.Content); i += 2 {
		if fold(root.Content[i].Value) == "schema" {
			got := root.Content[i+1].Value
			if t.Kind() != reflect.Struct || fields(t)["schema"] == nil {
				root.Content = slices.Delete(root.Content, i, i+2)
			}
			return CheckSchema(got, want)
		}
	}
	return nil
}

// typeMismatch finds the kind of Go type that was expected, such as "int" in int64.
var typeMismatch = regexp.MustCompile("^(line \\d+): cannot unmarshal !!(\\w+)(?: `(.*)`)? into (?:(\\[]|u?int|float|bool$|string$|time.Duration$)|)")

// typeWords has the YAML library's tags and Go's types in the user's terms.
var typeWords = map[string]string{
	"seq": "a list", "map": "keys and values", "[]": "a list", "": "keys and values", "int": "a whole number", "uint": "a whole number",
	"float": "a number such as 1.5", "bool": "true or false", "string": "text", "time.Duration": "a duration such as 30s",
}

// reword puts the YAML library's type errors in the user's terms.
func reword(err error) error {
	mismatch, ok := errors.AsType[*yaml.TypeError](err)
	if !ok {
		return err
	}
	part := typeMismatch.FindStringSubmatch(mismatch.Errors[0])
	if part == nil {
		return errors.New(mismatch.Errors[0])
	}
	found := fmt.Sprintf("%q", part[3])
	if part[2] == "seq" || part[2] == "map" {
		found = typeWords[part[2]]
	}
	return fmt.Errorf("%s: expected %s, found %s", part[1], typeWords[part[4]], found)
}

// A keyMatcher respells the keys of a document as the fields of a type have them.
// It remembers where it has been, since aliases can share a node many times over.
type keyMatcher map[visit]bool

type visit struct {
	node *yaml.Node
	as   reflect.Type
}

func (m keyMatcher) match(n *yaml.Node, t reflect.Type, depth int) error {
	const maxDepth = 64
	for t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if depth > maxDepth {
		return fmt.Errorf("line %d: nested over the limit of %d levels", n.Line, maxDepth)
	}
	if m[visit{n, t}] || decodesItself(t) && !t.Implements(reflect.TypeFor[keyLister]()) {
		return nil
	}
	m[visit{n, t}] = true
	switch {
	case n.Kind == yaml.AliasNode:
		return m.match(n.Alias, t, depth+1)
	case n.Kind == yaml.MappingNode && t.Kind() == reflect.Struct:
		return m.matchStruct(n, t, depth)
	case n.Kind == yaml.MappingNode && t.Kind() == reflect.Map, n.Kind == yaml.SequenceNode && t.Kind() == reflect.Slice:
		values := lo.Filter(n.Content, func(_ *yaml.Node, i int) bool { return n.Kind == yaml.SequenceNode || i%2 == 1 })
		return cmp.Or(lo.Map(values, func(value *yaml.Node, _ int) error { return m.match(value, t.Elem(), depth+1) })...)
	case n.Tag == "!!int" || n.Tag == "!!float":
		return checkNumber(n, t)
	case n.Tag == "!!str" && isQuotedNumber(n.Value, t):
		n.Tag, n.Style = "!!float", 0
		return checkNumber(n, t)
	}
	return nil
}

func (m keyMatcher) matchStruct(n *yaml.Node, t reflect.Type, depth int) error {
	known := fields(t)
	names := slices.Sorted(maps.Keys(known))
	for i := 0; i < len(n.Content); i += 2 {
		key, value := n.Content[i], n.Content[i+1]
		as := t
		if key.Tag != "!!merge" {
			at := slices.IndexFunc(names, func(name string) bool { return fold(name) == fold(key.Value) })
			if at < 0 {
				return fmt.Errorf("line %d: %w", key.Line, Unknown("key", key.Value, names))
			}
			key.Value, as = names[at], known[names[at]]
		} else if value.Kind == yaml.SequenceNode {
			as = reflect.SliceOf(t)
		}
		err := m.match(value, as, depth+1)
		if err != nil {
			return err
		}
	}
	return nil
}

var (
	leadingZeros = regexp.MustCompile(`^([-+]?)0+(\d)`)
	thousands    = regexp.MustCompile(`^[1-9]\d{0,2}\.000$`)
)

// isQuotedNumber reports whether text stands for a plain number, as templates and JSON writers leave them.
func isQuotedNumber(text string, t reflect.Type) bool {
	_, isNumber := ParseNumber(text, '.', "")
	return isNumber && t.PkgPath() == "" && (reflect.Zero(t).CanInt() || reflect.Zero(t).CanFloat())
}

// checkNumber keeps the YAML library from reading 0750 as octal, and from cutting a fraction down to an integer.
func checkNumber(n *yaml.Node, t reflect.Type) error {
	if t.Kind() != reflect.String {
		n.Value = leadingZeros.ReplaceAllString(n.Value, "$1$2")
	}
	var f float64
	if reflect.Zero(t).CanInt() && n.Tag == "!!float" && (n.Decode(&f) != nil || f != float64(int64(f)) || thousands.MatchString(n.Value)) {
		return fmt.Errorf("line %d: expected a whole number, found %s", n.Line, n.Value)
	}
	return nil
}

func decodesItself(t reflect.Type) bool {
	return t == reflect.TypeFor[yaml.Node]() || reflect.PointerTo(t).Implements(reflect.TypeFor[yaml.Unmarshaler]())
}

// A keyLister is a struct that decodes itself, and says which keys it has.
type keyLister interface{ YAMLKeys() []string }

// fields returns the keys of a struct type, with those of inline structs.
func fields(t reflect.Type) map[string]reflect.Type {
	lister, ok := reflect.Zero(t).Interface().(keyLister)
	if ok {
		return lo.SliceToMap(lister.YAMLKeys(), func(key string) (string, reflect.Type) { return key, reflect.TypeFor[yaml.Node]() })
	}
	found := map[string]reflect.Type{}
	for f := range t.Fields() {
		name, options, _ := strings.Cut(f.Tag.Get("yaml"), ",")
		switch {
		case name == "-" || !f.IsExported() && !f.Anonymous:
		case strings.Contains(options, "inline") && f.Type.Kind() == reflect.Struct:
			maps.Copy(found, fields(f.Type))
		default:
			found[cmp.Or(name, strings.ToLower(f.Name))] = f.Type
		}
	}
	return found
}

func fold(key string) string {
	return strings.NewReplacer("_", "-", " ", "-").Replace(strings.ToLower(strings.TrimSpace(key)))
}
