//go:build peers

package main

import (
	"strings"
	"testing"

	"stepcheck/testdata/need"
)

// TestGenZIsDiagnosed needs genz-llm in the python3 on PATH, and some minutes.
func TestGenZIsDiagnosed(t *testing.T) {
	commands, shown := manualSection(t, "GenZ", "end")
	expectShown(t, need.Root(t), strings.TrimSpace(commands)+" --no-files", shown, 0)
}
