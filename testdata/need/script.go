package need

import (
	"errors"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
)

// Update asks for golden text to be rewritten.
var Update = flag.Bool("update", false, "rewrite golden text")

// Scripts runs the testscript files in dir. Beyond testscript's own, they have:
//
//	$ROOT, $SHARED         the module's folder, and "shared" beside it
//	need shared NAME       skip unless the file is there
//	need python MODULE...  skip unless python3 has the modules
//	need program NAME      skip unless the program is on PATH
//	status N PROGRAM ARG...  run the program, and expect that exit status
func Scripts(t *testing.T, dir string, variables ...string) {
	t.Helper()
	root := Root(t)
	testscript.Run(t, testscript.Params{
		Dir:                 dir,
		UpdateScripts:       *Update,
		RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			env.Vars = append(env.Vars, variables...)
			env.Setenv("ROOT", root)
			env.Setenv("SHARED", filepath.Join(root, "..", "shared"))
			env.Setenv("STEPCHECK_TOOLS", os.Getenv("STEPCHECK_TOOLS"))
			env.Setenv("GORACE", "atexit_sleep_ms=0")
			env.Values[testKey{}] = env.T()
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){"need": needCommand, "status": statusCommand},
	})
}

type testKey struct{}

func needCommand(ts *testscript.TestScript, negated bool, args []string) {
	t, ok := ts.Value(testKey{}).(testing.TB)
	switch {
	case !ok || negated || len(args) == 0:
	case args[0] == "python":
		Python(t, args[1:]...)
		return
	case args[0] == "shared" && len(args) == 2:
		Shared(t, args[1])
		return
	case args[0] == "program" && len(args) == 2:
		Program(t, args[1])
		return
	}
	ts.Fatalf("usage: need shared NAME | python MODULE... | program NAME")
}

func statusCommand(ts *testscript.TestScript, negated bool, args []string) {
	if negated || len(args) < 2 {
		ts.Fatalf("usage: status N PROGRAM ARG...")
	}
	got := 0
	var exit *exec.ExitError
	err := ts.Exec(args[1], args[2:]...)
	if errors.As(err, &exit) {
		got = exit.ExitCode()
	} else {
		ts.Check(err)
	}
	if strconv.Itoa(got) != args[0] {
		ts.Fatalf("%s: exit status %d, want %s", strings.Join(args[1:], " "), got, args[0])
	}
}
