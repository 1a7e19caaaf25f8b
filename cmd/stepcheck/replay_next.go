package main

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/samber/lo"
	"go.yaml.in/yaml/v3"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/cmd/internal/suite"
)

// whatIfCommand returns the whatif command for a run, less its targets.
func whatIfCommand(run suite.Run, followed bool) string {
	run.PerfModel.Ideal = false // whatif needs real times
	return nextCommand("whatif", run, followed)
}

// diagnoseCommand returns the diagnose command for a run with an external model, or "".
func diagnoseCommand(run suite.Run, followed bool) string {
	return lo.Ternary(run.PerfModel.External(), nextCommand("diagnose", run, followed), "")
}

// nextCommand returns the command line of a verb that reads the run's log as replay did. It is
// empty for standard input, which cannot be read again.
func nextCommand(verb string, run suite.Run, followed bool) string {
	if slices.Contains(run.Log, "-") {
		return ""
	}
	logs := cli.Quote(run.Log)
	prefix := input.PartsPrefix(run.Log)
	switch {
	case prefix != "" && (followed || len(run.Log) > 1):
		logs = cli.Quote([]string{prefix}) + ".*jsonl --join" // the parts that there are by then
	case len(run.Log) > 1:
		logs += " --join"
	}
	run.Sample = 0 // the verb decides how many steps it needs
	return strings.TrimSpace("stepcheck " + verb + " " + logs + " " + cli.Quote(flagWords(run.Flags)))
}

// flagWords returns the flags as they are typed. Their keys in a suite are their names.
func flagWords(flags suite.Flags) (words []string) {
	var values map[string]any
	text, _ := yaml.Marshal(flags) // plain values, which cannot fail
	_ = yaml.Unmarshal(text, &values)
	text, _ = yaml.Marshal(flags.Deploy)
	_ = yaml.Unmarshal(text, &values)
	for _, name := range slices.Sorted(maps.Keys(values)) {
		switch value := values[name].(type) {
		case bool:
			words = append(words, map[bool]string{true: "--", false: "--no-"}[value]+name)
		case map[string]any:
			for _, key := range slices.Sorted(maps.Keys(value)) {
				words = append(words, "--"+name, fmt.Sprint(key, "=", value[key]))
			}
		default:
			words = append(words, "--"+name, fmt.Sprint(value))
		}
	}
	return words
}
