package external_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"stepcheck/projector/external"
)

func ExampleSplit() {
	args, err := external.Split(`python3 "my model.py" -v '0.3 0.8' $HOME`)
	fmt.Printf("%q %v\n", args, err)
	// Output: ["python3" "my model.py" "-v" "0.3 0.8" "$HOME"] <nil>
}

func TestSplit(t *testing.T) {
	for line, want := range map[string][]string{
		"  a \t b\n":                {"a", "b"},
		`a "" ''`:                   {"a", "", ""},
		`a"b c"'d e'f`:              {"ab cd ef"},
		`a\ b \"c "d \" e" 'f\'`:    {"a b", `"c`, `d " e`, `f\`},
		`C:\py\python.exe \\host\m`: {`C:\py\python.exe`, `\\host\m`},
		"a \\\n  b c\\\nd":          {"a", "b", "cd"},
		`sh -c 'a | b' "|" 2 12`:    {"sh", "-c", "a | b", "|", "2", "12"},
	} {
		if got, err := external.Split(line); err != nil || !slices.Equal(got, want) {
			t.Errorf("Split(%q) = %q, %v; want %q", line, got, err, want)
		}
	}
	for line, want := range map[string]string{
		" ": "empty", `a "b`: "never closed", "a | b": "needs a shell", "a 2>&1": "needs a shell",
		"a >x": "needs a shell", "a && b": "needs a shell", "a &": "needs a shell",
	} {
		if _, err := external.Split(line); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Split(%q): error %v, want %q", line, err, want)
		}
	}
}
