package document

import (
	"fmt"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// A keyMatcher respells the keys of a document as the fields of a type have them.
// It remembers where it has been, since aliases can share a node many times over.
type keyMatcher map[visit]bool

type visit struct {
	node *yaml.Node
	as   reflect.Type
}

func (m keyMatcher) match(n *yaml.Node, t reflect.Type, depth int) error {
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
	case n.Kind == yaml.MappingNode && t.Kind() == reflect.Map:
		return m.matchEach(n.Content, 1, 2, t.Elem(), depth)
	case n.Kind == yaml.SequenceNode && t.Kind() == reflect.Slice:
		return m.matchEach(n.Content, 0, 1, t.Elem(), depth)
	case n.Tag == "!!int" || n.Tag == "!!float":
		return checkNumber(n, t)
	case n.Tag == "!!str" && isQuotedNumber(n.Value, t):
		n.Tag, n.Style = "!!float", 0
		return checkNumber(n, t)
	}
	return nil
}

func (m keyMatcher) matchEach(nodes []*yaml.Node, first, stride int, t reflect.Type, depth int) error {
	for i := first; i < len(nodes); i += stride {
		err := m.match(nodes[i], t, depth+1)
		if err != nil {
			return err
		}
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
	found := map[string]reflect.Type{}
	lister, ok := reflect.Zero(t).Interface().(keyLister)
	if ok {
		for _, key := range lister.YAMLKeys() {
			found[key] = reflect.TypeFor[yaml.Node]()
		}
		return found
	}
	for f := range t.Fields() {
		name, options, _ := strings.Cut(f.Tag.Get("yaml"), ",")
		switch {
		case name == "-" || !f.IsExported() && !f.Anonymous:
		case strings.Contains(options, "inline") && f.Type.Kind() == reflect.Struct:
			maps.Copy(found, fields(f.Type))
		case name == "":
			found[strings.ToLower(f.Name)] = f.Type
		default:
			found[name] = f.Type
		}
	}
	return found
}

func fold(key string) string {
	return strings.NewReplacer("_", "-", " ", "-").Replace(strings.ToLower(strings.TrimSpace(key)))
}
