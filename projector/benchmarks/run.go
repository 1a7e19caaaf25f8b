package benchmarks

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse/table"
	"stepcheck/projector/load"
	"stepcheck/projector/load/record"
)

// readResult reads a row at its place in a file.
func readResult(row *table.Row, source model.Position, given Given) (Result, error) {
	r := run{Result: Result{Source: source, Labels: labels(row)}}
	err := cmp.Or(columns.Read(row, &r), r.takeCount(), r.takeDrafts(given.Settings.SpeculativeTokens))
	if err != nil {
		return r.Result, err
	}
	r.takeServer(row)
	r.takeArrivals()
	err = r.takeLengths()
	text := r.sample.outputs.tail || !drawn.MatchString(r.lengths) || strings.Contains(r.lengths, "text")
	r.Settings.RandomTokens = cmp.Or(r.Settings.RandomTokens, model.Some(!text))
	return r.Result, err
}

// drawn matches the lengths of random prompts. Any other name is that of a data set of text.
var drawn = regexp.MustCompile(`(?i)^($|fixed|uniform|random|synthetic|(log)?normal)`)

func (r *run) takeServer(row *table.Row) {
	s := &r.Settings
	r.Labels["model"] = cmp.Or(r.Labels["model"], r.Labels["model_id"], r.Labels["config"], s.Model)
	*s = s.RelativeTo(filepath.Dir(r.Source.File))
	if strings.EqualFold(cmp.Or(r.Labels["engine"], "vllm"), "vllm") && s.Server == "" {
		s.ServerVersion = cmp.Or(s.ServerVersion, r.version)
		day, err := time.Parse(time.DateOnly, fmt.Sprintf("%.10s", r.Labels["date"]+"-15")) // of a month alone, its middle
		if err == nil && !release.MatchString(s.ServerVersion) {                            // such as "latest"
			s.ServerVersion = model.ReleaseOn(day)
		}
	}
	if row.IsJSON() {
		r.Labels["concurrency"] = fmt.Sprint(r.Load.Concurrency)
	}
}

var labelSpelling = strings.NewReplacer(" ", "_", "-", "_")

func labels(row *table.Row) map[string]string {
	labels := map[string]string{}
	for _, c := range row.Cells() {
		if !c.IsList() && !c.IsObject() {
			labels[labelSpelling.Replace(strings.ToLower(c.Key()))] = strings.Clone(c.Text())
		}
	}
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
	r.sample.exactRate = l.Rate > 0
}

// unshaped matches data sets whose requests their lengths do not describe.
var unshaped = regexp.MustCompile(`(?i)shared.?prefix|prefix.?rep|image|mmmu|-mm$|mooncake`)

// takeLengths takes each request's lengths if the file has them, or else their distribution, or else their mean.
func (r *run) takeLengths() error {
	if unshaped.MatchString(r.lengths) {
		r.needsTrace = fmt.Sprintf("the data set %s has shared prefixes or images", r.lengths)
	}
	if r.lengths != "" && !strings.HasPrefix(r.lengths, "random") && r.isl == 0 { // SGLang writes these for any data set
		r.random = randomDataset{}
	}
	r.sample.cached, r.isl, r.osl = max(r.sample.cached, r.random.prefix), cmp.Or(r.isl, r.random.input), cmp.Or(r.osl, r.random.output)
	switch t := r.traffic; {
	case len(r.inputLengths)+len(r.outputLengths) > 0:
		return r.takeRequests()
	case r.takeTrace():
	case t != nil && (t.Arrival == "trace" || t.Turns == "trace"):
		r.needsTrace = "it played " + t.Trace
	case t != nil && t.PromptTokens != "" && t.OutputTokens != "":
		return r.takeTraffic(t)
	case r.isl+r.osl > 0:
		return r.takeRange()
	case r.totalInput > 0 && r.totalOutput > 0 && r.Load.Requests > 0:
		return r.takeTotals()
	}
	return nil
}

// takeTraffic takes the requests of a stepload run, which its seed gives again.
func (r *run) takeTraffic(t *record.Traffic) error {
	l := &r.Load
	l.PrefixTokens, l.Prefixes = t.PrefixTokens, t.Prefixes
	err := cmp.Or(l.PromptTokens.UnmarshalText([]byte(t.PromptTokens)), l.OutputTokens.UnmarshalText([]byte(t.OutputTokens)))
	if t.Turns != "" {
		err = cmp.Or(err, l.Turns.UnmarshalText([]byte(t.Turns)))
	}
	if t.Think != "" {
		err = cmp.Or(err, l.Think.UnmarshalText([]byte(t.Think)))
	}
	return err
}

// takeRequests takes the lists of --save-detailed.
func (r *run) takeRequests() error {
	l, n := &r.Load, len(r.inputLengths)
	if len(r.outputLengths) != n || len(r.starts) > 0 && len(r.starts) != n {
		return errors.New("input_lens, output_lens and start_times differ in length")
	}
	for i, prompt := range r.inputLengths {
		row := load.Row{Prompt: prompt, Output: r.outputLengths[i]}
		if min(prompt, row.Output) < 0 || max(prompt, row.Output) > math.MaxInt32 {
			return fmt.Errorf("%d and %d in input_lens and output_lens are not a request's lengths", prompt, row.Output)
		}
		if len(r.starts) > 0 {
			row.At = r.starts[i] - lo.NthOrEmpty(r.waits, i)
		}
		if min(prompt, row.Output) > 0 { // or else it failed
			l.Rows = append(l.Rows, row)
		}
	}
	if len(l.Rows) == 0 {
		return errors.New("output_lens has no request with an output")
	}
	slices.SortStableFunc(l.Rows, func(a, b load.Row) int { return cmp.Compare(a.At, b.At) })
	l.Trace, r.sample.prompts, r.sample.outputs = "input_lens", lengths{}, lengths{}
	if r.hasArrivals() {
		*l, r.sample.exactRate = load.Options{Trace: l.Trace, Rows: l.Rows, Arrival: "trace", Concurrency: l.Concurrency}, false
	}
	return nil
}

// hasArrivals reports whether the rows' times are when the requests were due. In a closed loop, one starts
// when another ends, and so its start follows from the server's speed.
func (r *run) hasArrivals() bool {
	l := r.Load
	span := l.Rows[len(l.Rows)-1].At - l.Rows[0].At
	if len(r.waits) > 0 && l.Concurrency > 0 && l.Rate == 0 {
		return span > slices.Max(r.waits)
	}
	return span > 0 && (l.Concurrency == 0 || l.Rate > 0 || r.mostInFlight > 0 && r.mostInFlight < l.Concurrency)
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

// takeRange takes lengths that are uniform about isl and osl, unless they are those of text.
func (r *run) takeRange() error {
	low, high := r.bounds()
	s, isl, osl := &r.sample, float64(r.isl), float64(r.osl)
	if textLengths.MatchString(r.lengths) {
		s.prompts = lengths{cmp.Or(s.prompts.mean, isl*(low+high)/2), true}
		s.outputs = lengths{cmp.Or(s.outputs.mean, osl*(low+high)/2), true}
	} else if low == high && r.isl > 0 {
		s.cached = max(s.cached, int(s.prompts.mean)-r.isl)
	}
	if r.Load.Requests > 0 {
		s.prompts.mean = cmp.Or(s.prompts.mean, r.totalInput/float64(r.Load.Requests))
		s.outputs.mean = cmp.Or(s.outputs.mean, r.totalOutput/float64(r.Load.Requests))
	}
	r.meanOutput = cmp.Or(s.outputs.mean, osl*(low+high)/2)
	prefix := float64(r.random.prefix)
	return cmp.Or(setRange(&r.Load.PromptTokens, prefix+isl*low, prefix+isl*high), setRange(&r.Load.OutputTokens, osl*low, osl*high))
}

// bounds returns the shortest and the longest length, as shares of the stated one. vLLM's
// random_range_ratio is the spread to either side. SGLang's is our range_ratio, as vLLM's was while it could be 1.
func (r *run) bounds() (low, high float64) {
	ratio := r.random.ratio.Value
	_, bySGLang := r.Labels["total_output_tokens_retokenized"]
	switch {
	case !r.random.ratio.Known || r.shortest > 0:
		return cmp.Or(r.shortest, 1), 1
	case ratio == 1, bySGLang, r.Settings.Server == "sglang", strings.HasPrefix(r.Labels["backend"], "sglang"):
		return ratio, 1
	}
	return 1 - ratio, 1 + ratio
}

// takeTotals takes the mean lengths. A total that does not divide by the requests shows that they vary, and
// that matters: outputs of one length end together, so that a closed loop's prompts come in waves.
func (r *run) takeTotals() error {
	n, s := float64(r.Load.Requests), &r.sample
	prompt, output := r.totalInput/n, r.totalOutput/n
	text, spread := textLengths.MatchString(r.lengths), 0.0
	if output != math.Trunc(output) {
		spread = r.spreadOf(output)
		text, spread = text || spread >= 1, min(spread, 1)
		s.outputs = lengths{output, text}
	}
	err := setRange(&r.Load.OutputTokens, output*(1-spread), output*(1+spread))
	assumed := "every request has the mean lengths"
	if spread > 0 {
		assumed = "lengths vary about their means as the latencies suggest"
	}
	r.assumed = append(r.assumed, assumed+" (vllm bench serve --save-detailed keeps each one's; or give --trace)")
	if prompt == math.Trunc(prompt) {
		spread = 0
	} else {
		s.prompts = lengths{prompt, text}
	}
	r.meanOutput = output
	return cmp.Or(err, setRange(&r.Load.PromptTokens, prompt*(1-spread), prompt*(1+spread)))
}

// spreadOf returns how far uniform outputs lie to either side of their mean, as a share of it. A
// request takes TTFT + TPOT x its output, so the variance of E2EL that those two leave is the outputs'.
func (r *run) spreadOf(mean float64) float64 {
	const usual, least = 1.0 / 9, 0.05 // the usual is that of a range from 0.8 to 1
	if r.stdE2EL == 0 || !r.Measured.TPOT.Known {
		return usual
	}
	left := r.stdE2EL*r.stdE2EL - r.stdTTFT*r.stdTTFT - mean*mean*r.stdTPOT*r.stdTPOT
	return max(least, math.Sqrt(3*max(left, 0))/r.Measured.TPOT.Value/mean)
}

// setRange makes a length uniform between the bounds, unless they are 0.
func setRange(l *load.Length, low, high float64) error {
	const slack = 1e-9 // 8000 x 1.2 is a little over 9600
	if high == 0 {
		return nil
	}
	return l.UnmarshalText(fmt.Appendf(nil, "%.0f-%.0f", max(1, math.Floor(low+slack)), math.Ceil(high-slack)))
}
