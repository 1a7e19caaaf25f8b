// Package legacy calls a model and prints a table as iterationParser.pl does.
package legacy

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"time"

	"stepcheck/cmd/internal/cli"
	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/projector/external"
)

// arguments are what the script puts after the model's program, quoted as it prints them.
const arguments = ` 1 -m {model} -d {device} -g {tp} -w {weight_bits} -v "{values}" -c "{context}" -t "{tokens}"`

// Options are the script's arguments, and what it has built in.
type Options struct {
	Log, Model, GPUs, Bits string
	Device, Values         string

	// Command is the model's program or, if it has a placeholder for the batch, the whole template.
	Command string
	Timeout time.Duration
	Jobs    int
}

// A Script is one run of the script.
type Script struct {
	options Options
	command *external.Command
	shown   string // the template with its settings filled in

	// answers holds, until its row is printed, what the model said of each batch.
	// A batch is known by its first request's address, which no other has meanwhile.
	answers sync.Map

	steps, failed     int
	projected, actual float64 // summed naively, as the script does, so that the last digits agree
}

// New fails if the model could never be called.
func New(o Options) (*Script, error) {
	template := o.Command
	if !strings.Contains(template, "{context") && !strings.Contains(template, "{tokens") {
		template += arguments
	}
	args, err := external.Split(template)
	if err != nil {
		return nil, err
	}
	settings := map[string]string{"model": o.Model, "device": o.Device, "tp": o.GPUs, "weight_bits": o.Bits, "values": o.Values}
	command, err := external.NewCommand(args, external.Options{Settings: settings, Timeout: o.Timeout})
	if err != nil {
		return nil, err
	}
	var pairs []string
	for name, value := range settings {
		pairs = append(pairs, "{"+name+"}", value)
	}
	return &Script{options: o, command: command, shown: strings.NewReplacer(pairs...).Replace(template)}, nil
}

// Run prints the table for the steps of source. If a projection fails it prints the whole
// table all the same, with that step in neither sum, and then returns an error.
func (s *Script) Run(ctx context.Context, env *cli.Env, source projector.Source) error {
	fmt.Fprintf(env.Stdout, "inputFile: %s\nmodel: %s\nIteration,Efficiency,Projected,Actual,Context,Tokens,Command\n", s.options.Log, s.options.Model)
	err := projector.Replay(ctx, source, s, projector.Options{Parallel: s.options.Jobs}, func(r *projector.Result) error {
		return s.row(env, r)
	})
	if err != nil {
		return err
	}
	err = s.total(env.Stdout)
	if err != nil {
		return err
	}
	if s.failed > 0 {
		return fmt.Errorf("the projection failed for %d of %d steps, which the total leaves out", s.failed, s.failed+s.steps)
	}
	return nil
}

// Project calls the model, and keeps its words for the row.
func (s *Script) Project(ctx context.Context, batch model.Batch) (model.Estimate, error) {
	answer, err := s.command.Run(ctx, batch)
	s.answers.Store(&batch[0], answer)
	return model.Estimate{Seconds: answer.Seconds}, err
}

func (s *Script) row(env *cli.Env, r *projector.Result) error {
	stored, _ := s.answers.LoadAndDelete(&r.Step.Batch[0])
	answer, _ := stored.(external.Answer)
	contexts, tokens := lists(r.Step.Batch)
	command := strings.NewReplacer("{context}", contexts, "{tokens}", tokens).Replace(s.shown)

	efficiency, projected := "", "Not found"
	if r.Err == nil {
		efficiency, projected = number(answer.Seconds/r.Step.Seconds), cmp.Or(answer.Text, number(answer.Seconds))
		s.steps++
		s.projected += answer.Seconds
		s.actual += r.Step.Seconds
	}
	fmt.Fprint(env.Stderr, cli.SafeLines(fmt.Sprintf("Calling %s\n%s  Projected iteration time: %s\n", command, answer.Stderr, projected)))
	if r.Err != nil {
		s.failed++
		env.Warnf("%s: %v", r.Step.Source, r.Err)
	}
	// Not CSV: the script quotes nothing.
	_, err := fmt.Fprintf(env.Stdout, "%d,%s,%s,%s,%s,%s,%s\n",
		r.Step.Iteration, efficiency, projected, number(r.Step.Seconds), contexts, tokens, command)
	return err
}

func (s *Script) total(w io.Writer) error {
	if s.steps == 0 {
		return nil
	}
	_, err := fmt.Fprintf(w, "==========================\nTotal,Efficiency,Projected,Actual\n%d,%s,%s,%s\n",
		s.steps, number(s.projected/s.actual), number(s.projected), number(s.actual))
	return err
}

func lists(batch model.Batch) (contexts, tokens string) {
	var c, t []string
	for _, r := range batch {
		c, t = append(c, strconv.Itoa(r.Context)), append(t, strconv.Itoa(r.Tokens))
	}
	return strings.Join(c, " "), strings.Join(t, " ")
}

// number writes v as Perl does.
func number(v float64) string { return strconv.FormatFloat(v, 'g', 15, 64) }
