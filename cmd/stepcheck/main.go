// Stepcheck validates LLM-inference performance models against the logs of real servers.
package main

import (
	"os"

	"github.com/alecthomas/kong"

	"stepcheck/cmd/internal/cli"
)

type grammar struct {
	Replay    replayCmd    `cmd:"" help:"Score a log against a model, and say where the time went." common:"model device tp calibration worker where follow out json"`
	Compare   compareCmd   `cmd:"" help:"Say how latency changed between two runs, and why." common:"model device tp max-slowdown out json"`
	Whatif    whatifCmd    `cmd:"" help:"Serve a log's own requests again under other settings." common:"to model device tp objective out json"`
	Diagnose  diagnoseCmd  `cmd:"" help:"Say which of a model's terms are wrong, and by what factor." common:"worker command calibration model device tp suite out json"`
	Calibrate calibrateCmd `cmd:"" help:"Fit the built-in model, or your model's knobs, to measured steps." common:"out model device tp suite results fit worker"`
	Check     checkCmd     `cmd:"" help:"Fail when a model's accuracy is over its limits or got worse." common:"model device tp calibration worker suite results max-mape baseline save-baseline json"`
	Project   projectCmd   `cmd:"" help:"Project a log's batches onto other hardware." common:"to price model device tp out json"`
	Plan      planCmd      `cmd:"" help:"Find the best deployment for an SLO and a budget." common:"on gpus rate objective model prompt-tokens output-tokens trace out json"`
	Predict   predictCmd   `cmd:"" help:"Project the time of one batch." common:"context tokens model device tp json"`
	Convert   convertCmd   `cmd:"" help:"Rewrite a log as the native step log or as scheduler text." common:"out as map where"`
	Show      showCmd      `cmd:"" help:"Show a deployment as it was understood." common:"model device tp weight-bits json"`
	List      listCmd      `cmd:"" help:"List the known models, devices or log formats."`
	Legacy    legacyCmd    `cmd:"" help:"Run with the arguments and output of iterationParser.pl."`

	Completion cli.CompletionCmd `cmd:"" help:"Print a shell's completion script."`

	Version kong.VersionFlag `help:"Print the version."`
}

func program() cli.Program {
	return cli.Program{
		Name:        "stepcheck",
		Description: "Replay an inference server's log, step by step, against a performance model.",
		Grammar:     &grammar{Completion: cli.CompletionCmd{Program: "stepcheck"}},
		Names:       cli.CatalogueNames(),
	}
}

func main() { os.Exit(program().Main()) }
