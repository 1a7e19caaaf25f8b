// Stepload is a load generator for LLM-inference servers, and the companion of stepcheck.
package main

import (
	"os"

	"github.com/alecthomas/kong"

	"stepcheck/cmd/internal/cli"
)

type grammar struct {
	Run        runCmd        `cmd:"" help:"Send a workload to a server and measure it." common:"url backend model rate concurrency requests duration prompt-tokens output-tokens prompts trace objective out json"`
	Report     reportCmd     `cmd:"" help:"Rebuild the figures from request records; merge or compare runs."`
	Sweep      sweepCmd      `cmd:"" help:"Run a plan of servers, clocks, workloads and rates."`
	Recorder   recorderCmd   `cmd:"" help:"Write the scheduler class that makes a stock vLLM log its steps."`
	Subscribe  subscribeCmd  `cmd:"" help:"Log a running server's /metrics or steps, or Prometheus's history." common:"out duration model device tp"`
	Simulate   simulateCmd   `cmd:"" help:"Run a workload on modelled hardware, in virtual time." common:"model device tp rate concurrency requests prompt-tokens output-tokens trace to objective search out json"`
	Serve      serveCmd      `cmd:"" help:"Serve the OpenAI API from modelled hardware, in real time." common:"model device tp port step-log"`
	Worker     workerCmd     `cmd:"" help:"Join a Locust master as a worker." common:"master url backend model prompt-tokens output-tokens prompts out"`
	Locustfile locustfileCmd `cmd:"" help:"Print the file that the Locust master runs."`
	Legacy     legacyCmd     `cmd:"" help:"Run with the flags and output of benchmark_throughput.py."`

	Completion cli.CompletionCmd `cmd:"" help:"Print a shell's completion script."`

	Version kong.VersionFlag `help:"Print the version."`
}

func program() cli.Program {
	return cli.Program{
		Name:        "stepload",
		Description: "Put load on an inference server, and come back with numbers that can be trusted.",
		Grammar:     &grammar{Completion: cli.CompletionCmd{Program: "stepload"}},
		Names:       cli.CatalogueNames(),
	}
}

func main() { os.Exit(program().Main()) }
