package whatif

import (
	"bytes"
	"encoding/json"
	"math"
	"slices"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/metrics"
)

// An Outcome is the run as it was measured, or as one server would serve it. Its JSON also has
// the keys of "stepload simulate --json".
type Outcome struct {
	Label      string                `json:"target"`
	Deployment string                `json:"deployment,omitempty"`
	GPUs       int                   `json:"gpus,omitempty"`
	Fits       model.Optional[bool]  `json:"fits,omitzero"`
	Error      string                `json:"error,omitempty"` // why it cannot serve the requests
	Ranges     map[string][2]float64 `json:"ranges,omitempty"`

	summary  json.RawMessage // not the Summary, which holds every request
	figures  map[string]float64
	warnings []model.Warning
	caveat   string
	clipped  int // requests that were shortened to fit

	kvTokens  int
	sizedAnew bool // the target does not state the size of its KV cache
}

func newOutcome(label string, s *metrics.Summary) *Outcome {
	summary, _ := json.Marshal(s) // it leaves out what is not finite
	return &Outcome{Label: label, summary: summary, figures: figuresOf(s), warnings: s.Warnings, clipped: s.Ending.Clipped}
}

// figuresOf returns those of the columns that the summary has.
func figuresOf(s *metrics.Summary) map[string]float64 {
	all := s.Totals()
	for _, latency := range s.Latencies() {
		all = append(all, s.Statistics(latency)...)
	}
	figures := map[string]float64{}
	for _, f := range all {
		if slices.ContainsFunc(columns, func(c column) bool { return c.key == f.Key }) {
			figures[f.Key] = f.Value
		}
	}
	return figures
}

// MarshalJSON joins the outcome's own keys and its summary's in one object.
func (o *Outcome) MarshalJSON() ([]byte, error) {
	type plain Outcome
	own, err := json.Marshal((*plain)(o))
	if err != nil || o.summary == nil {
		return own, err
	}
	return bytes.Join([][]byte{own[:len(own)-1], o.summary[1:]}, []byte(",")), nil
}

// widen makes a figure's range reach value.
func (o *Outcome) widen(key string, value float64) {
	central, known := o.figures[key]
	if !known {
		return
	}
	if o.Ranges == nil {
		o.Ranges = map[string][2]float64{}
	}
	r, has := o.Ranges[key]
	if !has {
		r = [2]float64{central, central}
	}
	o.Ranges[key] = [2]float64{min(r[0], value), max(r[1], value)}
}

// value returns NaN for a figure that the outcome lacks, or that leaves out refused requests.
func (o *Outcome) value(key string) float64 {
	v, known := o.figures[key]
	if !known || o.Error != "" {
		return math.NaN()
	}
	return v
}

// A column is a figure that the report shows.
type column struct {
	key, name string
	format    func(float64) string
	headline  bool // it is shown on the terminal too
}

func milliseconds(ms float64) string { return human.Seconds(ms / 1e3) }

func count(n float64) string {
	if math.IsNaN(n) {
		return human.Missing
	}
	return human.Count(int(math.Round(n)))
}

var columns = []column{
	{"mean_ttft_ms", "mean TTFT", milliseconds, true},
	{"p99_ttft_ms", "p99 TTFT", milliseconds, false},
	{"mean_tpot_ms", "mean TPOT", milliseconds, true},
	{"p99_tpot_ms", "p99 TPOT", milliseconds, false},
	{"mean_itl_ms", "mean ITL", milliseconds, false},
	{"p99_itl_ms", "p99 ITL", milliseconds, true},
	{"mean_e2el_ms", "mean E2EL", milliseconds, true},
	{"p99_e2el_ms", "p99 E2EL", milliseconds, false},
	{"output_throughput", "output tok/s", human.Number, true},
	{"request_goodput", "goodput req/s", human.Number, true},
	{"attainment_pct", "within SLO", human.Percent, true},
	{"steps", "steps", count, false},
	{"preemptions", "preemptions", count, true},
	{"cost_per_million_tokens", "cost/M tok", human.Number, true},
}

func columnOf(key string) column {
	return columns[slices.IndexFunc(columns, func(c column) bool { return c.key == key })]
}

func (c column) of(o *Outcome) string { return c.format(o.value(c.key)) }

func (c column) rangeOf(o *Outcome) string {
	r, has := o.Ranges[c.key]
	if !has {
		return ""
	}
	return c.format(r[0]) + " to " + c.format(r[1])
}
