package release

import (
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"stepcheck/testdata/need"
)

// TestREADME runs every command of the README, in order, and looks for the lines that it quotes.
func TestREADME(t *testing.T) {
	need.Time(t)
	root, bin, work := need.Root(t), t.TempDir(), t.TempDir()
	t.Setenv("GOBIN", bin)
	t.Setenv("PATH", bin+string(os.PathListSeparator)+os.Getenv("PATH"))
	quoted := 0
	for _, e := range examples(read(t, root, "README.md")) {
		if e.command == "go test ./..." { // which is what runs this
			continue
		}
		script := e.command
		if strings.HasPrefix(script, "go run") {
			script += ` --out "$0"` // and not into the checkout
		}
		checkQuoted(t, e, run(t, root, "sh", "-c", script, t.TempDir()))
		quoted += len(e.output)
	}
	if quoted == 0 {
		t.Fatal("found no output to check")
	}
	t.Run("help", func(t *testing.T) { checkHelp(t, work) })
	t.Run("closed pipe", func(t *testing.T) { checkClosedPipe(t, filepath.Join(root, "testdata", "sample")) })
}

// An example is a command, and some lines of its output.
type example struct {
	command string
	output  []string
}

// examples returns each line of a page's sh blocks, and each command of its console blocks.
func examples(page string) (found []example) {
	for _, block := range regexp.MustCompile("(?s)```(sh|console)\n(.*?)```").FindAllStringSubmatch(page, -1) {
		for line := range strings.Lines(strings.ReplaceAll(block[2], "\\\n", "")) {
			line, _, _ = strings.Cut(strings.TrimSpace(line), " #")
			command, prompted := strings.CutPrefix(line, "$ ")
			if prompted || block[1] == "sh" {
				found = append(found, example{command: strings.TrimSpace(command)})
			} else if line != "" {
				last := &found[len(found)-1]
				last.output = append(last.output, line)
			}
		}
	}
	return found
}

// checkQuoted wants the same words, and the same numbers to within 2% or a last digit, since
// processors round a fit differently.
func checkQuoted(t *testing.T, e example, output string) {
	number := regexp.MustCompile(`\d+(?:\\?\.\d+)?`)
	output = strings.Join(strings.Fields(output), " ")
	for _, line := range e.output {
		line = strings.Join(strings.Fields(line), " ")
		want := number.FindAllString(line, -1)
		pattern := regexp.MustCompile(number.ReplaceAllLiteralString(regexp.QuoteMeta(line), `(\d+(?:\.\d+)?)`))
		same := func(match []string) bool { return slices.EqualFunc(match[1:], want, near) }
		if !slices.ContainsFunc(pattern.FindAllStringSubmatch(output, -1), same) {
			t.Errorf("%s no longer prints\n%s\nbut\n%s", e.command, line, output)
		}
	}
}

func near(got, want string) bool {
	g, _ := strconv.ParseFloat(got, 64)
	w, _ := strconv.ParseFloat(want, 64)
	_, decimals, fractional := strings.Cut(want, ".")
	return math.Abs(g-w) <= 0.02*w || fractional && math.Abs(g-w) < 1.5*math.Pow10(-len(decimals))
}

func checkHelp(t *testing.T, dir string) {
	for _, program := range []string{"stepcheck", "stepload"} {
		subcommands := strings.Fields(run(t, dir, program, "__complete", ":"))
		if len(subcommands) < 10 {
			t.Errorf("%s completes only %v", program, subcommands)
		}
		for _, subcommand := range subcommands {
			_, examples, _ := strings.Cut(run(t, dir, program, subcommand, "--help"), "Example")
			if !strings.Contains(examples, program+" "+subcommand) {
				t.Errorf("the help of %s %s has no example", program, subcommand)
			}
		}
	}
}

func checkClosedPipe(t *testing.T, dir string) {
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer w.Close()
	r.Close()
	var stderr strings.Builder
	cmd := exec.Command("stepcheck", "convert", "chat.jsonl.gz")
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, w, &stderr
	if err := cmd.Run(); err == nil || stderr.Len() > 0 {
		t.Errorf("%v, and on standard error: %s", err, &stderr)
	}
}
