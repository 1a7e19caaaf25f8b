package benchmarks

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"stepcheck/model"
	"stepcheck/parse/table"
	"stepcheck/projector/load"
)

// readResult reads a row at its place in a file.
func readResult(row *table.Row, source model.Position) (Result, error) {
	r := run{Result: Result{Source: source, Labels: labels(row)}}
	err := columns.Read(row, &r)
	if err == nil {
		err = r.takeCount()
	}
	if err != nil {
		return r.Result, err
	}
	s := &r.Settings
	*s = s.RelativeTo(filepath.Dir(source.File))
	s.BlocksOverride = cmp.Or(s.BlocksOverride, r.loggedKVTokens/cmp.Or(s.BlockSize, 16))
	r.takeArrivals()
	if row.IsJSON() {
		r.Labels["concurrency"] = fmt.Sprint(r.Load.Concurrency)
	}
	err = r.takeLengths()
	return r.Result, err
}

var labelSpelling = strings.NewReplacer(" ", "_", "-", "_")

func labels(row *table.Row) map[string]string {
	labels := map[string]string{}
	for _, c := range row.Cells() {
		if !c.IsList() && !c.IsObject() {
			labels[labelSpelling.Replace(strings.ToLower(c.Key()))] = strings.Clone(c.Text())
		}
	}
	labels["model"] = cmp.Or(labels["model"], labels["model_id"], labels["config"])
	return labels
}

func (r *run) takeCount() error {
	completed := r.completed.Or(r.Load.Requests - r.failed)
	failed := max(r.failed, r.Load.Requests-completed)
	switch {
	case r.completed == model.Some(0):
		return errors.New(`no request is "completed"`)
	case failed*100 > completed:
		return fmt.Errorf("%d of its %d requests failed, so its figures are not those of the load that it states", failed, failed+completed)
	}
	r.Load.Requests = completed
	return nil
}

func (r *run) takeArrivals() {
	l := &r.Load
	switch t := r.traffic; {
	case t != nil:
		*l = load.Options{
			Arrival: t.Arrival, Rate: t.Rate, Burstiness: t.Burstiness, Ramp: t.Ramp, RampTo: t.RampTo, Speed: t.Speed, Seed: t.Seed,
			Concurrency: t.Concurrency, Requests: l.Requests, Duration: time.Duration(t.Seconds * float64(time.Second)), MaxModelLen: t.MaxLength,
		}
		return
	case l.Rate == 0 && (r.atOnce || r.completed.Known):
		l.Arrival = "burst"
	case l.Rate == 0, r.burstiness == 1:
	case math.IsInf(r.burstiness, 1):
		l.Arrival = "uniform"
	default:
		l.Burstiness = r.burstiness
	}
	r.sample.exactRate = l.Rate > 0 && l.Ramp == ""
}

// takeLengths takes each request's lengths if the file has them, or else their distribution, or else their mean.
func (r *run) takeLengths() error {
	l, t := &r.Load, r.traffic
	switch {
	case len(r.inputLengths)+len(r.outputLengths) > 0:
		return r.takeRequests()
	case r.takeTrace():
	case t != nil && t.Arrival == "trace": // only the trace itself has the times, so --trace must name it
	case t != nil && t.PromptTokens != "" && t.OutputTokens != "":
		return cmp.Or(l.PromptTokens.UnmarshalText([]byte(t.PromptTokens)), l.OutputTokens.UnmarshalText([]byte(t.OutputTokens)))
	case r.isl+r.osl > 0:
		return r.takeRange()
	case r.totalInput > 0 && r.totalOutput > 0 && l.Requests > 0:
		mean := func(total float64) []byte { return fmt.Appendf(nil, "%.0f", total/float64(l.Requests)) }
		r.assumed = append(r.assumed, "every request has the mean lengths (vllm bench serve --save-detailed keeps each one's; or give --trace)")
		return cmp.Or(l.PromptTokens.UnmarshalText(mean(r.totalInput)), l.OutputTokens.UnmarshalText(mean(r.totalOutput)))
	}
	return nil
}

func (r *run) takeRequests() error {
	if len(r.inputLengths) != len(r.outputLengths) {
		return errors.New("input_lens and output_lens differ in length")
	}
	r.Load.Trace = "input_lens"
	for i, prompt := range r.inputLengths {
		output := r.outputLengths[i]
		if min(prompt, output) < 0 || max(prompt, output) > math.MaxInt32 {
			return fmt.Errorf("%d and %d in input_lens and output_lens are not a request's lengths", prompt, output)
		}
		r.Load.Rows = append(r.Load.Rows, load.Row{Prompt: prompt, Output: output})
	}
	return nil
}

// takeTrace takes the requests from the file that the row names, or that it says are in a folder.
func (r *run) takeTrace() bool {
	l := &r.Load
	_, folder, see := strings.Cut(r.lengths, "; see ")
	if r.trace == "" && see && strings.HasSuffix(folder, "/") {
		r.trace, l.Rate, l.Burstiness = folder+r.Labels["source"]+"-"+r.Labels["source_id"]+".jsonl", 0, 0
	}
	l.Trace = r.trace
	if r.trace != "" && !filepath.IsAbs(r.trace) {
		l.Trace = filepath.Join(filepath.Dir(r.Source.File), r.trace)
	}
	return r.trace != ""
}

// textLengths matches the data sets of real text, and a distribution like theirs.
var textLengths = regexp.MustCompile(`(?i)^(exp|share.?gpt|lmsys|wildchat)`)

// takeRange takes lengths that are uniform from a share of isl and osl up to them, unless they are those of text.
func (r *run) takeRange() error {
	shortest, s := cmp.Or(r.shortest, 1), &r.sample
	prompt, output := float64(r.isl)*(1+shortest)/2, float64(r.osl)*(1+shortest)/2
	r.meanOutput, s.tail = cmp.Or(s.meanOutput, output), textLengths.MatchString(r.lengths)
	if s.tail {
		s.meanPrompt, s.meanOutput = cmp.Or(s.meanPrompt, prompt), r.meanOutput
	} else if shortest == 1 && r.isl > 0 {
		s.cached = max(0, int(s.meanPrompt)-r.isl)
	}
	return cmp.Or(setRange(&r.Load.PromptTokens, float64(r.isl)*shortest, float64(r.isl)), setRange(&r.Load.OutputTokens, float64(r.osl)*shortest, float64(r.osl)))
}

// setRange makes a length uniform between the bounds, unless they are 0.
func setRange(l *load.Length, low, high float64) error {
	if high == 0 {
		return nil
	}
	return l.UnmarshalText(fmt.Appendf(nil, "%.0f-%.0f", max(1, math.Floor(low)), math.Ceil(high)))
}
