package main

import (
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"stepcheck/testdata/need"
)

// TestMain puts the program on PATH, so that tests can run it as users do.
func TestMain(m *testing.M) { testscript.Main(m, map[string]func(){"stepload": main}) }

func TestScripts(t *testing.T) { need.Scripts(t, "testdata/script") }
