// Package need gives tests what they need beyond Go, or skips them with the reason.
// In CI a skip is a failure, so nothing here can go untested unnoticed. With -short, tests
// that need measurements or tools skip too: they are the long ones.
package need

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// Root returns the module's folder. Call it before the test changes directory.
func Root(t testing.TB) string {
	t.Helper()
	dir, err := os.Getwd()
	if err != nil {
		t.Fatal(err)
	}
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		_, err := os.Stat(filepath.Join(dir, "go.mod"))
		if err == nil {
			return dir
		}
	}
	t.Fatal("no go.mod above the working directory")
	return ""
}

// Time skips a long test under -short.
func Time(t testing.TB) {
	t.Helper()
	if testing.Short() {
		t.Skip("too long for -short")
	}
}

// Shared returns the path of a file in the folder "shared" beside the module, which
// holds public measurements that the project does not redistribute.
func Shared(t testing.TB, name string) string {
	t.Helper()
	Time(t)
	path := filepath.Join(Root(t), "..", "shared", name)
	_, err := os.Stat(path)
	if err != nil {
		t.Skipf("needs ../shared/%s", name)
	}
	return path
}

// Program returns the path of a program on PATH.
func Program(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		t.Skipf("needs %s on PATH", name)
	}
	return path
}

// Python returns the path of a python3 that has the modules.
func Python(t testing.TB, modules ...string) string {
	t.Helper()
	python := Program(t, "python3")
	const probe = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))"
	if exec.CommandContext(t.Context(), python, append([]string{"-c", probe}, modules...)...).Run() != nil {
		t.Skipf("needs a working python3 with the modules [%s]", strings.Join(modules, " "))
	}
	return python
}

// Tool returns the path of a file that .ci/install fetches into the folder $STEPCHECK_TOOLS.
func Tool(t testing.TB, name string) string {
	t.Helper()
	Time(t)
	dir := os.Getenv("STEPCHECK_TOOLS")
	path := filepath.Join(dir, name)
	_, err := os.Stat(path)
	if dir == "" || err != nil {
		t.Skipf("needs %s in $STEPCHECK_TOOLS, where .ci/run installs it", name)
	}
	return path
}
