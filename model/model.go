// Package model holds the vocabulary of stepcheck and its built-in performance model.
//
// A [Step] is a [Batch] and its measured time. A [Deployment] joins an [Architecture] and
// a [Device]; a [Cost] projects batches on it, and is a projector. A [Fitter] turns measured
// steps into a [Calibration], which gives a Cost for the same deployment or for another.
//
// Projections improve from release to release; what a calibration file holds stays readable.
package model

import (
	"encoding/json"
	"fmt"
	"runtime/debug"
)

// programVersion is set by the linker in release builds.
var programVersion string

// Version returns this program's release, or what the Go toolchain recorded of the build.
func Version() string {
	if programVersion != "" {
		return programVersion
	}
	info, ok := debug.ReadBuildInfo()
	if ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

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
	o.Known = err == nil
	return err
}
