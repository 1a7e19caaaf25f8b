package model

import (
	"encoding/json"
	"fmt"
)

// Optional holds a value that may be missing, so that missing is never read as zero.
// The zero Optional is missing, and is null in JSON.
type Optional[T any] struct {
	Value T
	Known bool
}

// Some returns an Optional that holds v.
func Some[T any](v T) Optional[T] { return Optional[T]{Value: v, Known: true} }

// Or returns the value, or fallback if it is missing.
func (o Optional[T]) Or(fallback T) T {
	if o.Known {
		return o.Value
	}
	return fallback
}

func (o Optional[T]) text() string { return fmt.Sprint(o.Value) }

// MarshalJSON writes the value, or null.
func (o Optional[T]) MarshalJSON() ([]byte, error) {
	if !o.Known {
		return []byte("null"), nil
	}
	return json.Marshal(o.Value)
}

// UnmarshalJSON reads null as missing.
func (o *Optional[T]) UnmarshalJSON(data []byte) error {
	*o = Optional[T]{}
	if string(data) == "null" {
		return nil
	}
	err := json.Unmarshal(data, &o.Value)
	if err != nil {
		return err
	}
	o.Known = true
	return nil
}
