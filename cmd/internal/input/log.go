// Package input opens logs as the command line names them: files or standard input,
// joined, followed or narrowed to some of their steps, with progress and folded warnings.
package input

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"

	"stepcheck/cmd/internal/cli"
	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/model/human"
	"stepcheck/parse"
	"stepcheck/projector"
)

// Flags say how to read a log. A suite has the same keys.
type Flags struct {
	Format   string `group:"Input" yaml:"format,omitempty" placeholder:"NAME" help:"The log's format (default: detected; see 'stepcheck list formats')."`
	Clock    string `group:"Input" yaml:"clock,omitempty" placeholder:"NAME" help:"Which of the log's timers is the actual time (default: the best that it has)."`
	Map      string `group:"Input" yaml:"map,omitempty" placeholder:"KEY=FIELD,..." help:"Read your own CSV or JSON lines: context=FIELD,tokens=FIELD,time_ms=FIELD, or totals such as decodes=FIELD."`
	Pattern  string `group:"Input" yaml:"pattern,omitempty" placeholder:"REGEXP" help:"Read your own text: a pattern with the named groups context, tokens and time_ms."`
	Numbers  string `group:"Input" yaml:"number-format,omitempty" name:"number-format" placeholder:"EXAMPLE" help:"How a table writes 1234.5, where it leaves that ambiguous: 1,234.5 or 1.234,5 or the like."`
	Where    string `group:"Input" yaml:"where,omitempty" placeholder:"KEY=VALUE,..." help:"Use only some steps: step=100..500, time=30s..2m, engine=1, phase=decode, segment=real."`
	Warmup   int    `group:"Input" yaml:"warmup,omitempty" placeholder:"N" help:"Leave out the first N steps of each engine."`
	Contexts string `group:"Profiler traces" yaml:"contexts,omitempty" placeholder:"LOG|N" help:"For marks without contexts: a recorder's log of the same run, or the mean context of a decode."`
	Classes  string `group:"Profiler traces" yaml:"kernel-classes,omitempty" name:"kernel-classes" placeholder:"FILE" help:"Patterns for your own kernels' names, tried before the built-in ones."`
	Strict   bool   `group:"Input" yaml:"strict,omitempty" help:"Make every warning an error."`

	// Given is what the user has said of the deployment. It is no flag of this group.
	Given model.Spec `kong:"-" yaml:"-"`
}

// For returns f for a log of the deployment.
func (f Flags) For(given model.Spec) Flags {
	f.Given = given
	return f
}

// deployment resolves as much as a reader needs. Whoever projects the steps reports what fails here.
func (f Flags) deployment(logged model.Spec) model.Deployment {
	spec := f.Given.Over(logged.WithoutSizes())
	spec.Device = cmp.Or(spec.Device, "h200")                                                              // the layout of the KV cache is the same on any
	spec.Lost = slices.DeleteFunc(slices.Clone(spec.Lost), func(name string) bool { return name != "tp" }) // the reader tries formats for the rest
	d, _, err := model.Resolve(spec)
	if err != nil { // nor does it depend on the weights, whose width the log may not tell
		spec.WeightBits = "16"
		d, _, err = model.Resolve(spec)
	}
	if err != nil {
		return model.Deployment{Speculation: model.Speculation{Tokens: spec.SpeculativeTokens.Value}}
	}
	return d
}

// options returns the reader's.
func (f Flags) options(ctx context.Context, env *cli.Env) (o parse.Options, err error) {
	o = parse.Options{Format: f.Format, Clock: f.Clock, Map: f.Map, Pattern: f.Pattern, NumberFormat: f.Numbers, Deployment: f.deployment}
	if f.Classes != "" {
		o.KernelPatterns, err = document.ReadFile("kernel classes", f.Classes, parse.ReadKernelPatterns)
	}
	if tokens, notNumber := strconv.ParseUint(cmp.Or(f.Contexts, "0"), 10, 26); notNumber == nil {
		o.Context = int(tokens)
		return o, err
	}
	o.ContextLog = func(visit func(*model.Step)) error {
		log, err := Flags{}.Open(ctx, env, f.Contexts)
		if err != nil {
			return fmt.Errorf("--contexts: %w", err)
		}
		return errors.Join(projector.Each(ctx, log, visit), log.Close())
	}
	return o, err
}

// A Log is one run's steps. It is a projector.Source, and is not safe for concurrent use.
type Log struct {
	ctx      context.Context
	flags    Flags
	env      *cli.Env
	warnings *cli.Warnings
	paths    []string
	copies   map[string]*os.File // of input that can be read only once, if there is to be a second pass
	follows  bool                // the last file may gain steps, or a later part
	quiet    bool                // the warnings have been given in an earlier pass
	engines  int                 // that step together; 0 if none do
	files    *parse.Files
	pass
}

// A pass is the state of one reading. A step that the flags leave out is still a peer of the others.
type pass struct {
	*selection
	source          projector.Source // of all steps, with their peers
	admitted        []bool           // for each that has been read from the files, and not yet from source
	ahead           *model.Step      // that seek has read
	steps, selected int
	restarted       *model.Spec    // the server as of that step, if it is not the log's first
	restart         *model.Warning // is given only if steps are selected on both sides of it
	shown           map[int]bool   // the engines, if they step together
	assumed         int            // selected steps with a peer missing
}

// Open opens the paths as the parts of one run, in order; "-" is standard input.
// When ctx ends, Read fails with its error.
func (f Flags) Open(ctx context.Context, env *cli.Env, paths ...string) (*Log, error) {
	return f.start(&Log{ctx: ctx, env: env, paths: paths})
}

// OpenTwice is Open for a command that will call Rewind. It keeps a copy of standard
// input or a pipe in a temporary file.
func (f Flags) OpenTwice(ctx context.Context, env *cli.Env, paths ...string) (*Log, error) {
	return f.start(&Log{ctx: ctx, env: env, paths: paths, copies: map[string]*os.File{}})
}

// Follow opens a file that is still being written. Read waits for more steps, goes on in the
// new file after a rotation, and returns io.EOF once ctx has ended and the file is read.
func (f Flags) Follow(ctx context.Context, env *cli.Env, path string) (*Log, error) {
	return f.start(&Log{ctx: ctx, env: env, paths: []string{path}, follows: true})
}

func (f Flags) start(l *Log) (*Log, error) {
	if len(l.paths) == 0 {
		return nil, errors.New("name a log, or - for standard input")
	}
	l.flags, l.warnings, l.files = f, l.env.Warnings(f.Strict), &parse.Files{}
	err := l.begin()
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

func (l *Log) begin() error {
	selection, wrong := l.flags.selection()
	options, err := l.flags.options(l.ctx, l.env)
	err = cmp.Or(wrong, Exist(l.paths), err)
	if err != nil {
		return err
	}
	l.pass, options.Warn = pass{selection: selection, shown: map[int]bool{}}, l.warnInFirstPass
	files, err := parse.OpenFiles(l.paths, options, l.open, l.follows)
	l.files = cmp.Or(files, l.files)
	if err != nil || !l.has("time", "step") || l.follows {
		return err
	}
	return l.seek()
}

// seek reads up to the first selected step, so that Run describes the server that ran it.
func (l *Log) seek() error {
	for step := new(model.Step); l.ahead == nil; {
		l.admitted = l.admitted[:0]
		err := l.readAny(step)
		if err != nil {
			return l.end(err)
		}
		run := l.files.Run()
		if l.admitted[0] || !step.Start.Known && max(run.Spec.DP, l.flags.Given.DP) > 1 { // engines may be matched by their order
			l.ahead, l.restarted, l.restart = step, run.Restarted, nil
		}
	}
	return nil
}

// Rewind starts the log over. The second pass repeats no warning.
func (l *Log) Rewind() error {
	if l.copies == nil {
		return errors.New("the log was not opened for a second pass")
	}
	l.files.Close()
	l.quiet = true
	return l.begin()
}

// Run returns what the log says of itself, and what has been idle or skipped so far.
func (l *Log) Run() model.Run {
	run := l.files.Run()
	run.Spec = *cmp.Or(l.restarted, &run.Spec)
	return run
}

// Warn reports a warning about the run, folded with the log's own. Its error is not nil only under --strict.
func (l *Log) Warn(w model.Warning) error { return l.warnings.Add(w) }

func (l *Log) warnInFirstPass(w model.Warning) error {
	if l.quiet {
		return nil
	} else if w.Kind == "another deployment" && w.Line > 0 && l.flags.Where != "" {
		l.restart = new(w)
		return nil
	}
	return l.Warn(w)
}

// MatchEngines makes Read give each step its peers' batches, if the deployment's engines step together.
// Call it before the first Read. At the log's end, it warns of the steps whose peers the log lacks.
func (l *Log) MatchEngines(d *model.Deployment) {
	if d != nil && d.Lockstep() && l.Run().Detail != model.DetailWindows {
		l.engines = d.DP
	}
}

type sourceFunc func(*model.Step) error

func (f sourceFunc) Read(step *model.Step) error { return f(step) }

// Read fills step with the next selected step, and returns io.EOF after the last.
// A log in which nothing is selected ends with an error instead.
func (l *Log) Read(step *model.Step) error {
	if l.source == nil {
		l.source = sourceFunc(l.readAny)
		if l.engines > 0 {
			l.source = projector.Lockstep(l.source, l.engines)
		}
	}
	for admitted := false; !admitted; {
		err := l.source.Read(step)
		if err != nil {
			return l.end(err)
		}
		admitted = l.admitted[0]
		l.admitted = slices.Delete(l.admitted, 0, 1)
		if l.engines > 0 {
			l.shown[step.Engine] = true
		}
	}
	l.selected++
	if len(step.Peers) < l.engines-1 {
		l.assumed++
	}
	if w := l.restart; w != nil {
		l.restart = nil
		return l.Warn(*w)
	}
	return nil
}

// readAny fills step with the next step, and notes whether the flags select it.
func (l *Log) readAny(step *model.Step) error {
	if l.ahead != nil {
		*step, l.ahead = *l.ahead, nil
		return nil
	}
	err := l.files.Read(step)
	if err == nil {
		l.steps, l.admitted = l.steps+1, append(l.admitted, l.admit(step, l.files.Elapsed()))
	}
	return err
}

// end takes the error that ends the reading. At the log's end it says, once, what the flags did not find.
func (l *Log) end(err error) error {
	if !errors.Is(err, io.EOF) {
		return err
	}
	l.files.Close()
	defer l.warnings.Flush()
	name, f := l.Run().Name, l.flags
	if l.selected == 0 {
		var flags []string
		if f.Warmup > 0 {
			flags = append(flags, "--warmup", strconv.Itoa(f.Warmup))
		}
		if f.Where != "" {
			flags = append(flags, "--where", f.Where)
		}
		return fmt.Errorf("%s: %w are left of %d after %s", name, parse.ErrNoSteps, l.steps, human.Quote(flags))
	}
	for _, t := range l.terms {
		if !t.matched && t.key != "phase" {
			err = cmp.Or(l.warnInFirstPass(model.Warning{Kind: "nothing selected", Message: "--where " + t.key + "=" + t.value + " matches no step of " + name}), err)
		}
		t.matched = true
	}
	return cmp.Or(l.warnOfMissingPeers(), err)
}

// warnOfMissingPeers says once what was assumed of the engines that the log does not show.
func (l *Log) warnOfMissingPeers() error {
	cause := fmt.Sprintf("in %d of %d steps, the log does not show what all %d engines did", l.assumed, l.selected, l.engines)
	switch shown := len(l.shown); {
	case l.assumed == 0:
		return nil
	case shown < l.engines:
		cause = fmt.Sprintf("the log has only %d of the %d engines that step together", shown, l.engines)
	case shown > l.engines:
		cause = fmt.Sprintf("the log has %d engines, and does not tell which %d of them step together", shown, l.engines)
	}
	l.assumed = 0
	return l.warnInFirstPass(model.Warning{
		Position: model.Position{File: l.Run().Name}, Kind: "engines assumed alike",
		Message: cause + ": the others are assumed to have had batches alike, so a wait for another's prefill counts as error",
	})
}

// Unselected returns how many usable steps --warmup and --where have left out so far.
func (l *Log) Unselected() int { return l.steps - l.selected }

// Scattered reports whether --where picks steps out from between others.
func (l *Log) Scattered() bool { return l.has("phase") }

// Close releases the files, and says how many warnings were folded. Run still answers after it.
func (l *Log) Close() (err error) {
	l.files.Close()
	l.warnings.Flush()
	for _, file := range l.copies {
		err = errors.Join(err, file.Close())
		_ = os.Remove(file.Name())
	}
	clear(l.copies)
	return err
}
