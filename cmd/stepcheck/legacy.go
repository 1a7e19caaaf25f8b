package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/internal/input"
	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/projector/external"
)

type legacyCmd struct {
	Log   string `arg:"" help:"The log, or - for standard input."`
	Model string `arg:"" help:"Passed to the model as -m."`
	GPUs  string `arg:"" name:"gpus" help:"Passed as -g."`
	Bits  string `arg:"" help:"Passed as -w."`

	Command string        `default:"python ../llama3/main.py" placeholder:"COMMAND" help:"The model's program (default: ${default}). With {context} and {tokens} in it, the whole command line."`
	Device  string        `short:"d" default:"bmg24" placeholder:"NAME" help:"Passed as -d (default: ${default})."`
	Values  string        `short:"v" default:"0.3 0.8 0.7 0.85" placeholder:"TEXT" help:"Passed as -v (default: ${default})."`
	Timeout time.Duration `default:"10m" placeholder:"D" help:"Kill a call that takes longer (default: ${default})."`
	Jobs    int           `short:"j" default:"1" placeholder:"N" help:"Calls at a time (default: ${default})."`

	Input input.Flags `embed:""`
}

func (legacyCmd) Help() string {
	return `On a clean log, the model is called and the table is printed exactly as by the script. A damaged step is skipped with a warning. A failed projection is left out of both sums, and makes the exit status 2.

Examples:

	stepcheck legacy server.log llama3-70b 4 8 > efficiency.csv
	stepcheck legacy server.log llama3-70b 4 8 --command "python3 model/main.py" --jobs 8`
}

// legacyArguments are what iterationParser.pl puts after the model's program, quoted as it prints them.
const legacyArguments = ` 1 -m {model} -d {device} -g {tp} -w {weight_bits} -v "{values}" -c "{context}" -t "{tokens}"`

// Run prints the whole table even if a projection fails, with that step in neither sum, and then returns an error.
func (c *legacyCmd) Run(ctx context.Context, env *cli.Env) error {
	if c.Jobs < 1 || c.Jobs > 1024 || c.Timeout <= 0 {
		return errors.New("--jobs must be from 1 to 1024, and --timeout must be positive")
	}
	t, err := c.newTable(env)
	if err != nil {
		return fmt.Errorf("the model's command, which --command sets: %w", err)
	}
	log, err := c.Input.Open(ctx, env, c.Log)
	if err != nil {
		return err
	}
	fmt.Fprintf(env.Stdout, "inputFile: %s\nmodel: %s\nIteration,Efficiency,Projected,Actual,Context,Tokens,Command\n", c.Log, c.Model)
	err = projector.Replay(ctx, log, t, projector.Options{Parallel: c.Jobs}, t.row)
	if err == nil {
		err = t.total()
	}
	return errors.Join(err, log.Close())
}

// A legacyTable calls a model and prints its answers as the script does.
type legacyTable struct {
	env      *cli.Env
	command  *external.Command
	template string
	settings map[string]string

	// answers holds, until its row is printed, what the model said of each batch.
	// A batch is known by its first request's address, which no other has meanwhile.
	answers sync.Map

	steps, failed     int
	projected, actual float64 // summed naively, as the script does, so that the last digits agree
}

func (c *legacyCmd) newTable(env *cli.Env) (*legacyTable, error) {
	template := c.Command
	if !strings.Contains(template, "{context") && !strings.Contains(template, "{tokens") {
		template += legacyArguments
	}
	args, err := external.Split(template)
	if err != nil {
		return nil, err
	}
	settings := map[string]string{"model": c.Model, "device": c.Device, "tp": c.GPUs, "weight_bits": c.Bits, "values": c.Values}
	command, err := external.NewCommand(args, external.Options{Settings: settings, Timeout: c.Timeout})
	return &legacyTable{env: env, command: command, template: template, settings: settings}, err
}

// Project calls the model, and keeps its words for the row.
func (t *legacyTable) Project(ctx context.Context, batch model.Batch) (model.Estimate, error) {
	answer, err := t.command.Run(ctx, batch)
	t.answers.Store(&batch[0], answer)
	return answer.Estimate, err
}

func (t *legacyTable) row(r *projector.Result) error {
	stored, _ := t.answers.LoadAndDelete(&r.Step.Batch[0])
	answer, _ := stored.(external.Answer)
	fill := func(text string) string { return external.Fill(text, t.settings, r.Step.Batch) }
	efficiency, projected := "", "Not found"
	if r.Err == nil {
		efficiency, projected = perlNumber(answer.Seconds/r.Step.Seconds), cmp.Or(answer.Text, perlNumber(answer.Seconds))
		t.steps++
		t.projected += answer.Seconds
		t.actual += r.Step.Seconds
	}
	fmt.Fprint(t.env.Stderr, cli.SafeLines(fmt.Sprintf("Calling %s\n%s  Projected iteration time: %s\n", fill(t.template), answer.Stderr, projected)))
	if r.Err != nil {
		t.failed++
		t.env.Warnf("%s: %v", r.Step.Source, r.Err)
	}
	// Not CSV: the script quotes nothing.
	_, err := fmt.Fprintf(t.env.Stdout, "%d,%s,%s,%s,%s\n", r.Step.Iteration, efficiency, projected, perlNumber(r.Step.Seconds), fill("{context},{tokens},"+t.template))
	return err
}

func (t *legacyTable) total() (err error) {
	if t.steps > 0 {
		_, err = fmt.Fprintf(t.env.Stdout, "==========================\nTotal,Efficiency,Projected,Actual\n%d,%s,%s,%s\n",
			t.steps, perlNumber(t.projected/t.actual), perlNumber(t.projected), perlNumber(t.actual))
	}
	if err == nil && t.failed > 0 {
		err = fmt.Errorf("the projection failed for %d of %d steps, which the total leaves out", t.failed, t.failed+t.steps)
	}
	return err
}

// perlNumber writes v as Perl does.
func perlNumber(v float64) string { return strconv.FormatFloat(v, 'g', 15, 64) }
