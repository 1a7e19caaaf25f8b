package benchmarks

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/parse/table"
	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/load/record"
)

// A summary is the object of "vllm bench serve --save-result". Stepload's has the same keys, and more.
type summary struct {
	Completed   int     `json:"completed"`
	Failed      int     `json:"failed"`
	Prompts     int     `json:"num_prompts"`
	Concurrency int     `json:"max_concurrency"`
	Rate        number  `json:"request_rate"`
	Burstiness  number  `json:"burstiness"`
	Ramp        string  `json:"ramp_up_strategy"`
	RampFrom    float64 `json:"ramp_up_start_rps"`
	RampTo      float64 `json:"ramp_up_end_rps"`

	InputTokens   float64 `json:"total_input_tokens"`
	OutputTokens  float64 `json:"total_output_tokens"`
	InputLengths  []int   `json:"input_lens"` // with --save-detailed
	OutputLengths []int   `json:"output_lens"`

	TPOT       float64 `json:"mean_tpot_ms"`
	TTFT       float64 `json:"mean_ttft_ms"`
	Throughput float64 `json:"output_throughput"`

	Simulated bool            `json:"simulated"`
	Traffic   *record.Traffic `json:"traffic"`
}

// A number may be in quotes, as vLLM writes "inf".
type number float64

func (n *number) UnmarshalJSON(data []byte) error {
	text := strings.Trim(string(data), `"`)
	x, ok := document.ParseNumber(text, '.', "")
	switch {
	case text == "inf":
		x = math.Inf(1)
	case !ok && text != "null":
		return fmt.Errorf(`request_rate and burstiness are numbers or "inf", not %.40s`, data)
	}
	*n = number(x)
	return nil
}

func (n number) isInfinite() bool { return math.IsInf(float64(n), 1) }

// maxObject is far above the JSON of a long run of "vllm bench serve --save-detailed", in bytes.
const maxObject = 1 << 30

// readJSON reads one object, a list of them, or several as --append-result writes them.
func (f *file) readJSON(source *table.File) (results []Result, err error) {
	objects := source.JSON(maxObject)
	for err == nil {
		var r Result
		r, err = f.next(objects)
		if err == nil {
			results = append(results, r)
			err = checkCount(results)
		}
	}
	if !errors.Is(err, io.EOF) {
		return nil, fmt.Errorf("line %d: %w", objects.Line(), err)
	}
	return results, nil
}

func (f *file) next(objects table.Entries) (Result, error) {
	err := objects.Next()
	if err != nil {
		return Result{}, err
	}
	object, err := objects.Entry()
	if err != nil {
		return Result{}, err
	}
	s, err := summaryOf(object)
	if err != nil {
		return Result{}, err
	}
	r := Result{
		Source:    model.Position{File: f.path, Line: objects.Line()},
		Measured:  Figures{TPOT: positive(s.TPOT), TTFT: positive(s.TTFT), Throughput: positive(s.Throughput)},
		Load:      s.arrivals(),
		Simulated: s.Simulated,
	}
	return r, cmp.Or(r.takeLengths(s), r.takeMetadata(object, f.warnf))
}

func summaryOf(object table.Entry) (s summary, err error) {
	at, err := object.Find("schema")
	if object.Has(at) {
		err = document.CheckSchema(object.Text(at), metrics.Schema)
	}
	if err == nil {
		err = object.DecodeAll(&s)
	}
	return s, cmp.Or(err, s.check())
}

func (s summary) check() error {
	failed := max(s.Failed, s.Prompts-s.Completed)
	switch {
	case s.Completed <= 0:
		return errors.New(`no request is "completed"; results are the JSON of vllm bench serve --save-result, or stepload's summary.json`)
	case failed*100 > s.Completed:
		return fmt.Errorf("%d of its %d requests failed, so its figures are not those of the load that it states", failed, failed+s.Completed)
	}
	return nil
}

func (s summary) arrivals() load.Options {
	t := s.Traffic
	if t != nil {
		return load.Options{
			Arrival: t.Arrival, Rate: t.Rate, Burstiness: t.Burstiness, Ramp: t.Ramp, RampTo: t.RampTo, Speed: t.Speed, Seed: t.Seed,
			Concurrency: t.Concurrency, Requests: s.Completed, Duration: time.Duration(t.Seconds * float64(time.Second)), MaxModelLen: t.MaxLength,
		}
	}
	o := load.Options{Arrival: "burst", Concurrency: s.Concurrency, Requests: s.Completed, Ramp: s.Ramp, RampTo: s.RampTo}
	o.Rate = cmp.Or(s.RampFrom, lo.Ternary(s.Rate.isInfinite(), 0, float64(s.Rate)))
	switch {
	case o.Rate == 0:
	case s.Burstiness == 0 || s.Burstiness == 1:
		o.Arrival = "poisson"
	case s.Burstiness.isInfinite():
		o.Arrival = "uniform"
	default:
		o.Arrival, o.Burstiness = "gamma", float64(s.Burstiness)
	}
	return o
}

// takeLengths takes each request's lengths if the file has them, or else their distribution, or else their mean.
func (r *Result) takeLengths(s summary) error {
	l, t := &r.Load, s.Traffic
	switch {
	case len(s.InputLengths) != len(s.OutputLengths):
		return errors.New("input_lens and output_lens differ in length")
	case len(s.InputLengths) > 0:
		l.Trace = "input_lens"
		for i, prompt := range s.InputLengths {
			if min(prompt, s.OutputLengths[i]) < 0 || max(prompt, s.OutputLengths[i]) > math.MaxInt32 {
				return fmt.Errorf("%d and %d in input_lens and output_lens are not a request's lengths", prompt, s.OutputLengths[i])
			}
			l.Rows = append(l.Rows, load.Row{Prompt: prompt, Output: s.OutputLengths[i]})
		}
	case t != nil && t.Arrival == "trace": // only the trace itself has the times, so --trace must name it
	case t != nil && t.PromptTokens != "" && t.OutputTokens != "":
		return cmp.Or(l.PromptTokens.UnmarshalText([]byte(t.PromptTokens)), l.OutputTokens.UnmarshalText([]byte(t.OutputTokens)))
	case s.InputTokens > 0 && s.OutputTokens > 0:
		mean := func(total float64) []byte { return fmt.Appendf(nil, "%.0f", total/float64(s.Completed)) }
		r.assumed = append(r.assumed, "every request has the mean lengths (vllm bench serve --save-detailed keeps each one's; or give --trace)")
		return cmp.Or(l.PromptTokens.UnmarshalText(mean(s.InputTokens)), l.OutputTokens.UnmarshalText(mean(s.OutputTokens)))
	}
	return nil
}

// takeMetadata reads the pairs of --metadata, which both programs write as text at the top level.
func (r *Result) takeMetadata(object table.Entry, warnf func(string, ...any)) error {
	pairs := newRow()
	pairs.Entry = object.Filter(func(i int) bool {
		isSetting := slices.Contains(model.SettingNames(), strings.ReplaceAll(object.Keys[i], "_", "-"))
		return object.IsText(i) || isSetting && !object.IsList(i) && !object.IsObject(i)
	})
	r.Settings, r.Labels = pairs.settings(), pairs.labels()
	r.Labels["concurrency"] = fmt.Sprint(r.Load.Concurrency)
	pairs.warnOfUnused(warnf)
	return pairs.err
}
