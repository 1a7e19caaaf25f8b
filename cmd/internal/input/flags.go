// Package input opens logs as the command line names them: files or standard input,
// joined, followed or narrowed to some of their steps, with progress and folded warnings.
package input

import (
	"cmp"
	"strconv"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/parse"
)

// Flags say how to read a log. A suite has the same keys.
type Flags struct {
	Format  string `group:"Input" yaml:"format,omitempty" placeholder:"NAME" help:"The log's format (default: detected; see 'stepcheck list formats')."`
	Clock   string `group:"Input" yaml:"clock,omitempty" placeholder:"NAME" help:"Which of the log's timers is the actual time (default: the best that it has)."`
	Map     string `group:"Input" yaml:"map,omitempty" placeholder:"KEY=FIELD,..." help:"Read your own CSV or JSON lines: context=FIELD,tokens=FIELD,time_ms=FIELD, or totals such as decodes=FIELD."`
	Pattern string `group:"Input" yaml:"pattern,omitempty" placeholder:"REGEXP" help:"Read your own text: a pattern with the named groups context, tokens and time_ms."`
	Numbers string `group:"Input" yaml:"number-format,omitempty" name:"number-format" placeholder:"EXAMPLE" help:"How a table writes 1234.5, where it leaves that ambiguous: 1,234.5 or 1.234,5 or the like."`
	Where   string `group:"Input" yaml:"where,omitempty" placeholder:"KEY=VALUE,..." help:"Use only some steps: step=100..500, time=30s..2m, engine=1, phase=decode, segment=real."`
	Warmup  int    `group:"Input" yaml:"warmup,omitempty" placeholder:"N" help:"Leave out the first N steps of each engine."`
	Strict  bool   `group:"Input" yaml:"strict,omitempty" help:"Make every warning an error."`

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
	spec := f.Given.Over(logged)
	spec.Device = cmp.Or(spec.Device, "h200") // the layout of the KV cache is the same on any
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

func (f Flags) options(name string) parse.Options {
	return parse.Options{Name: name, Format: f.Format, Clock: f.Clock, Map: f.Map, Pattern: f.Pattern, NumberFormat: f.Numbers, Deployment: f.deployment}
}

// selectors returns the flags that leave steps out, as they were typed.
func (f Flags) selectors() string {
	var words []string
	if f.Warmup > 0 {
		words = append(words, "--warmup", strconv.Itoa(f.Warmup))
	}
	if f.Where != "" {
		words = append(words, "--where", f.Where)
	}
	return human.Quote(words)
}
