package main

import (
	"os"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"stepcheck/testdata/need"
)

// bareLoops are what the benchmarks compare with, by the last argument. Each needs a process of its own.
var bareLoops = map[string]func(){}

// TestMain puts the program on PATH, so that tests can run it as users do.
func TestMain(m *testing.M) {
	loop, found := bareLoops[os.Args[len(os.Args)-1]]
	if found {
		loop()
		return
	}
	testscript.Main(m, map[string]func(){"stepload": main})
}

func TestScripts(t *testing.T) { need.Scripts(t, "testdata/script", "CLOSED="+closedAddress(t)) }
