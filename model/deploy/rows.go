package deploy

import (
	"cmp"
	"encoding"
	"errors"
	"fmt"
	"math"
	"reflect"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
)

// A row is one field of a Settings.
type row struct {
	name  string
	tag   reflect.StructTag
	value reflect.Value
}

func (s *Settings) rows() (rows []row) {
	for _, group := range reflect.ValueOf(s).Elem().Fields() {
		for field, value := range group.Fields() {
			rows = append(rows, row{tagName(field, "yaml"), field.Tag, value})
		}
	}
	return rows
}

func tagName(field reflect.StructField, format string) string {
	name, _, _ := strings.Cut(field.Tag.Get(format), ",")
	return name
}

// Overlay returns the struct top, with its zero fields taken from base.
func Overlay[T any](top, base T) T {
	for field, value := range reflect.ValueOf(&top).Elem().Fields() {
		if value.IsZero() {
			value.Set(reflect.ValueOf(base).FieldByIndex(field.Index))
		}
	}
	return top
}

// Keys returns the name of every setting.
func Keys() []string {
	return lo.Map(new(Settings).rows(), func(r row, _ int) string { return r.name })
}

// IsSwitch reports whether a setting is true or false, so that its name alone turns it on.
func IsSwitch(name string) bool {
	return lo.ContainsBy(new(Settings).rows(), func(r row) bool { return r.name == name && r.isSwitch() })
}

// IsNumber reports whether a setting's value is a number.
func IsNumber(name string) bool {
	return lo.ContainsBy(new(Settings).rows(), func(r row) bool { return r.name == name && r.isNumber() })
}

// IsCount reports whether a setting's value is a whole number.
func IsCount(name string) bool {
	return lo.ContainsBy(new(Settings).rows(), func(r row) bool { return r.name == name && r.value.CanInt() })
}

func (r row) isNumber() bool { return r.value.CanInt() || r.value.CanFloat() }
func (r row) isSwitch() bool { return r.value.Type() == reflect.TypeFor[*bool]() }

// Stated returns the text of each setting that has a value, by its name.
func (s Settings) Stated() map[string]string {
	stated := map[string]string{}
	for _, r := range s.rows() {
		if r.text() != "" {
			stated[r.name] = r.text()
		}
	}
	return stated
}

func (r row) text() string {
	if r.value.IsZero() {
		return ""
	}
	return fmt.Sprint(reflect.Indirect(r.value).Interface())
}

// Set reads a value into the setting of that name, which must be one of Keys.
func (s *Settings) Set(name, text string) error {
	r, _ := lo.Find(s.rows(), func(r row) bool { return r.name == name })
	switch to := r.value.Addr().Interface().(type) {
	case encoding.TextUnmarshaler:
		return to.UnmarshalText([]byte(text))
	case *string:
		*to = text
	case **bool:
		word := strings.ToLower(text)
		on, err := strconv.ParseBool(cmp.Or(map[string]string{"yes": "true", "no": "false"}[word], word))
		if err != nil {
			return errors.New("expected true or false")
		}
		*to = &on
	default:
		number, _ := strconv.ParseFloat(text, 64) // what is no number is 0, and refused as that
		err := r.admit(number)
		if err != nil {
			return err
		}
		r.value.Set(reflect.ValueOf(number).Convert(r.value.Type()))
	}
	return nil
}

// Check refuses a number that no server would take.
func (s Settings) Check() error {
	for _, r := range s.rows() {
		if r.value.IsZero() || !r.isNumber() {
			continue
		}
		err := r.admit(r.value.Convert(reflect.TypeFor[float64]()).Float())
		if err != nil {
			return fmt.Errorf("--%s %w, not %s", r.name, err, r.text())
		}
	}
	return nil
}

func (r row) admit(number float64) error {
	limit := cmp.Or(r.tag.Get("max"), strconv.Itoa(math.MaxInt32))
	most, _ := strconv.ParseFloat(limit, 64)
	within := number > 0 && number <= most
	switch {
	case r.value.CanInt() && (!within || number != math.Trunc(number)):
		return fmt.Errorf("must be from 1 to %s, as a whole number", limit)
	case !within:
		return fmt.Errorf("must be above 0, and at most %s", limit)
	}
	return nil
}

// in returns the field of spec that the row fills, if it has one.
func (r row) in(spec *model.Spec) (reflect.Value, bool) {
	for field, value := range reflect.ValueOf(spec).Elem().Fields() {
		if tagName(field, "json") == Placeholder(r.name) {
			return value, true
		}
	}
	return reflect.Value{}, false
}

// Apply returns spec with what s states in place of its own.
func (s Settings) Apply(spec model.Spec) model.Spec {
	if s.Model != "" && s.Model != spec.Model {
		spec.Config = nil
	}
	s.Speculative.apply(&spec)
	for _, r := range s.rows() {
		field, ok := r.in(&spec)
		switch {
		case !ok || r.value.IsZero():
		case r.isSwitch():
			field.Set(reflect.ValueOf(model.Some(r.value.Elem().Bool())))
		default:
			field.Set(r.value.Convert(field.Type()))
		}
	}
	return spec
}

// FromSpec returns the settings that spec states.
func FromSpec(spec model.Spec) (s Settings) {
	s.Speculative = speculationOf(spec)
	for _, r := range s.rows() {
		field, ok := r.in(&spec)
		switch {
		case !ok || field.IsZero():
		case r.isSwitch():
			r.value.Set(reflect.ValueOf(new(field.Interface().(model.Optional[bool]).Value)))
		default:
			r.value.Set(field.Convert(r.value.Type()))
		}
	}
	return s
}

// Placeholder returns a setting's name as an external model and a log's header know it.
func Placeholder(name string) string { return strings.ReplaceAll(name, "-", "_") }

// Placeholders returns what an external model is told of spec. A value is empty if nothing states it.
func Placeholders(spec model.Spec) map[string]string {
	s := FromSpec(spec)
	values := map[string]string{"speculative": strconv.Itoa(spec.SpeculativeTokens)}
	for _, r := range s.rows() {
		_, ok := r.in(&spec)
		if ok {
			values[Placeholder(r.name)] = cmp.Or(r.text(), r.tag.Get("unstated"))
		}
	}
	return values
}
