package load

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"stepcheck/model/document"
	"stepcheck/model/human"
	"stepcheck/parse/table"
)

// Options are a workload's flags, and its keys in a plan. A zero field takes the default.
type Options struct {
	Requests int           `yaml:"requests,omitempty" group:"Arrivals" short:"n" placeholder:"N" help:"Stop after this many requests (default: 100, or the whole trace)."`
	Duration time.Duration `yaml:"duration,omitempty" group:"Arrivals" placeholder:"D" help:"Stop sending after this long, such as 5m. Requests in flight may finish."`
	Warmup   int           `yaml:"warmup,omitempty" group:"Arrivals" placeholder:"N" help:"First send this many other requests, wait for them, and leave them out of the figures."`

	Rate        float64 `yaml:"rate,omitempty" group:"Arrivals" placeholder:"R" help:"The request rate, in requests a second (default: all at once)."`
	Concurrency int     `yaml:"concurrency,omitempty" group:"Arrivals" short:"c" placeholder:"C" help:"Most requests in flight. Alone it gives a closed loop; with a rate or a trace's times, a cap."`
	Arrival     string  `yaml:"arrival,omitempty" group:"Arrivals" placeholder:"KIND" help:"The arrival process: burst, uniform, poisson, gamma or trace (default: poisson with --rate, else a trace's own times, else burst)."`
	Burstiness  float64 `yaml:"burstiness,omitempty" group:"Arrivals" placeholder:"B" help:"Shape of gamma arrivals: 1 is Poisson, and less is burstier."`
	RampTo      float64 `yaml:"ramp-to,omitempty" group:"Arrivals" placeholder:"R" help:"Move from --rate to this rate over the run."`
	Ramp        string  `yaml:"ramp,omitempty" group:"Arrivals" placeholder:"SHAPE" help:"The shape of that ramp: linear (default) or exponential."`
	Speed       float64 `yaml:"speed,omitempty" group:"Arrivals" placeholder:"X" help:"Play a trace's times this many times faster."`
	Seed        int64   `yaml:"seed,omitempty" group:"Arrivals" placeholder:"N" help:"Seed of the times and lengths."`

	PromptTokens Length `yaml:"prompt-tokens,omitempty" group:"Lengths" placeholder:"LENGTH" help:"Input length in tokens: N, MIN-MAX, exp:MEAN[,MAX] or capped-exp:MEAN,MAX (default: 512)."`
	OutputTokens Length `yaml:"output-tokens,omitempty" group:"Lengths" placeholder:"LENGTH" help:"Output length, in the same forms (default: a trace's or a file's own, else 128)."`
	Trace        string `yaml:"trace,omitempty" group:"Lengths" placeholder:"FILE" help:"Replay the requests of a step log, a public trace (Azure, BurstGPT, Mooncake and others), or a CSV of timestamp,prompt_tokens,output_tokens."`
	TraceMap     string `yaml:"trace-map,omitempty" group:"Lengths" placeholder:"KEY=VALUE,..." help:"Name any other trace's columns, as in prompt=in,output=out,time=t,unit=ms. docs/prompts.md has every key."`
	NumberFormat string `yaml:"number-format,omitempty" group:"Lengths" placeholder:"EXAMPLE" help:"How a table writes 1234.5, where it leaves that ambiguous: 1,234.5 or 1.234,5 or the like."`
	PrefixTokens int    `yaml:"prefix-tokens,omitempty" group:"Lengths" placeholder:"N" help:"Let this many of a prompt's tokens be a prefix that it shares."`
	Prefixes     int    `yaml:"prefixes,omitempty" group:"Lengths" placeholder:"K" help:"How many different prefixes there are (default: 1)."`
	MaxModelLen  int    `yaml:"max-model-len,omitempty" group:"Lengths" placeholder:"N" help:"Most tokens of prompt and output together (default: the model's limit, where known)."`
	Overlong     string `yaml:"overlong,omitempty" group:"Lengths" placeholder:"ACTION" help:"What to do with a request over that limit: clip (default) or skip."`
	SamePrompts  bool   `yaml:"same-prompts,omitempty" group:"Lengths" help:"Send the same prompts on every run with this seed, so that they may hit the prefix cache."`

	Turns Turns `yaml:"turns,omitempty" group:"Conversations" placeholder:"N" help:"Turns in a conversation: N, MIN-MAX or exp:MEAN. Each adds --prompt-tokens to the history. --requests counts turns; --rate and --concurrency count conversations."`
	Think Think `yaml:"think,omitempty" group:"Conversations" placeholder:"D" help:"The pause between a reply and the next turn: 5s, 2s-10s or exp:5s (default: none)."`

	// Rows, if there are any, are the trace, and Trace is only their name.
	Rows []Row `yaml:"-" json:"-" kong:"-"`
	// Primers are the warm-up, unless one is asked for. They are sent to put into the prefix cache what Rows expect there.
	Primers []Row `yaml:"-" json:"-" kong:"-"`

	loaded *trace // by Preload
}

// The kinds of arrival.
const (
	burst   = "burst"
	uniform = "uniform"
	poisson = "poisson"
	gamma   = "gamma"
	traced  = "trace"
)

const (
	defaultRequests     = 100
	defaultPromptTokens = 512
	defaultOutputTokens = 128
)

// Check reports what is wrong with the options, as far as that can be told without
// reading a trace.
func (o Options) Check() error {
	if math.IsInf(o.Rate, 1) {
		o.Rate = 0 // the spelling of vllm bench for all at once
	}
	return cmp.Or(o.checkNumbers(), oneOf("--arrival", o.Arrival, burst, uniform, poisson, gamma, traced),
		oneOf("--ramp", o.Ramp, "linear", "exponential"), oneOf("--overlong", o.Overlong, "clip", "skip"), o.checkArrival(), o.checkLengths(), o.checkSize())
}

func (o Options) checkNumbers() error {
	for _, n := range []struct {
		flag  string
		value float64
	}{
		{"requests", float64(o.Requests)}, {"duration", o.Duration.Seconds()}, {"warmup", float64(o.Warmup)},
		{"rate", o.Rate}, {"concurrency", float64(o.Concurrency)}, {"burstiness", o.Burstiness},
		{"ramp-to", o.RampTo}, {"speed", o.Speed}, {"prefix-tokens", float64(o.PrefixTokens)},
		{"prefixes", float64(o.Prefixes)}, {"max-model-len", float64(o.MaxModelLen)},
	} {
		if !(n.value >= 0 && n.value <= math.MaxInt32) {
			return fmt.Errorf("--%s must be from 0 to %d, not %g", n.flag, math.MaxInt32, n.value)
		}
	}
	if o.Concurrency > MostInFlight {
		return fmt.Errorf("--concurrency must be at most %d", MostInFlight)
	}
	return nil
}

func oneOf(flag, name string, known ...string) error {
	if name == "" || slices.Contains(known, name) {
		return nil
	}
	return document.Unknown(flag, name, known)
}

func (o Options) checkArrival() error {
	paced := o.Arrival == uniform || o.Arrival == poisson || o.Arrival == gamma
	switch {
	case paced && o.Rate == 0:
		return fmt.Errorf("--arrival %s needs --rate", o.Arrival)
	case o.Arrival != "" && !paced && o.Rate > 0:
		return fmt.Errorf("--arrival %s takes no --rate", o.Arrival)
	case o.Arrival == gamma && o.Burstiness == 0:
		return errors.New("--arrival gamma needs --burstiness")
	case o.Burstiness > 0 && (o.Rate == 0 || paced && o.Arrival != gamma):
		return errors.New("--burstiness needs --rate and gamma arrivals")
	case o.RampTo > 0 && o.Rate == 0:
		return errors.New("--ramp-to needs --rate, where the ramp starts")
	case o.Ramp != "" && o.RampTo == 0:
		return errors.New("--ramp needs --ramp-to")
	case o.Trace == "" && (o.Arrival == traced || o.Speed > 0):
		return errors.New("--arrival trace and --speed need --trace")
	}
	return nil
}

func (o Options) checkLengths() error {
	_, mapErr := parseTraceMap(o.TraceMap)
	longest := cmp.Or(o.PromptTokens, Fixed(defaultPromptTokens)).high
	switch {
	case mapErr != nil:
		return mapErr
	case o.Trace == "" && o.TraceMap != "":
		return errors.New("--trace-map needs --trace")
	case o.Trace != "" && !o.PromptTokens.IsZero():
		return errors.New("--trace gives the prompts' lengths, so leave out --prompt-tokens")
	case o.Trace != "" && !o.Turns.IsZero():
		return errors.New("--trace gives the conversations, as rows with one session_id, so leave out --turns")
	case o.Prefixes > 0 && o.PrefixTokens == 0:
		return errors.New("--prefixes needs --prefix-tokens")
	case o.Trace == "" && o.PrefixTokens > longest:
		return fmt.Errorf("--prefix-tokens %d is more than the prompt's %d tokens, which include the prefix", o.PrefixTokens, longest)
	case o.MaxModelLen == 1:
		return errors.New("--max-model-len must leave room for a prompt and an output")
	}
	return nil
}

// Scale multiplies the load: the rate, or else the concurrency, or else a trace's speed.
func (o *Options) Scale(factor float64) error {
	switch {
	case o.Rate > 0:
		o.Rate, o.RampTo = o.Rate*factor, o.RampTo*factor
	case o.Concurrency > 0 && o.Speed == 0:
		o.Concurrency = max(1, int(math.Round(float64(o.Concurrency)*factor)))
	case o.Trace != "" && (o.Arrival == "" || o.Arrival == traced):
		o.Speed = cmp.Or(o.Speed, 1) * factor
	default:
		return errors.New("load= multiplies --rate, --concurrency or a trace's speed, and the workload has none")
	}
	return nil
}

// arrival returns the kind of arrival that the options mean.
func (o Options) arrival(traceHasTimes bool) string {
	switch {
	case o.Arrival != "":
		return o.Arrival
	case o.Burstiness > 0:
		return gamma
	case o.Rate > 0:
		return poisson
	case traceHasTimes:
		return traced
	}
	return burst
}

// Limits, far above real use, so that a job which could never finish is refused at once.
const (
	// maxRequests is more than a week of a public cloud's trace. The figures of as many take gigabytes.
	maxRequests = 30_000_000
	// MostInFlight is as many requests as a client, or a simulation, can hold in a few gigabytes.
	MostInFlight = 1_000_000
	// maxOutputTokens would take the largest cluster days, and its simulation weeks.
	maxOutputTokens = 100e9
	// slowRequest is what a request of a closed loop is taken to last, to count them in advance.
	slowRequest = 10 * time.Second

	longestRun     = 5 * 365 * 24 * time.Hour
	longestRunText = "the limit of 5 years"
)

var errManyRequests = fmt.Errorf("the run has more than the limit of %d million requests", maxRequests/1_000_000)

// checkSize refuses a run of too many requests, or one that lasts too long.
func (o Options) checkSize() error {
	requests, lasts := float64(o.Requests), o.Duration.Seconds()
	if lasts > 0 && (o.Rate > 0 || o.Concurrency > 0 && o.Trace == "") {
		perSecond := cmp.Or(max(o.Rate, o.RampTo), float64(o.Concurrency)/slowRequest.Seconds())
		requests = min(cmp.Or(requests, math.Inf(1)), perSecond*lasts*max(o.Turns.average(), 1))
	}
	if lasts == 0 && o.Rate > 0 {
		lasts = cmp.Or(requests, defaultRequests) / max(o.Rate, o.RampTo)
	}
	lasts = max(lasts, o.Think.average().Seconds()*(o.Turns.average()-1))
	switch {
	case max(requests, float64(o.Warmup)) > maxRequests:
		return fmt.Errorf("%w; lower --requests, --warmup, --duration or --rate", errManyRequests)
	case requests*o.OutputTokens.average() > maxOutputTokens:
		return fmt.Errorf("the run has more than the limit of %g billion output tokens; lower --requests or --output-tokens", maxOutputTokens/1e9)
	case requests > MostInFlight && o.Trace == "" && o.Rate == 0 && o.Concurrency == 0:
		return fmt.Errorf("more than %s requests cannot be sent at once; give --rate or --concurrency", human.Count(MostInFlight))
	case lasts > longestRun.Seconds():
		return fmt.Errorf("the run would last longer than %s; see --duration, --rate and --think", longestRunText)
	}
	return nil
}

// A traceMap is --trace-map. Its zero fields are left to the file.
type traceMap struct {
	columns table.Columns[entry]
	unseen  []string // of the columns that it names
	unit    string   // of the time
	block   int
	dates   string // dmy or mdy
}

// dateOrders put the year of a slashedDate first.
var (
	slashedDate = regexp.MustCompile(`^(\d\d?)[/-](\d\d?)[/-](\d{4}),?`)
	dateOrders  = map[string]string{"dmy": "$3-$2-$1", "mdy": "$3-$1-$2"}
)

func parseTraceMap(text string) (m traceMap, err error) {
	m.columns = slices.Clone(traceColumns)
	var given []string
	for term := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' }) {
		key, value, _ := strings.Cut(term, "=")
		key, value = strings.TrimSpace(key), strings.TrimSpace(value)
		switch i := slices.Index(mapKeys, key); {
		case slices.Contains(given, key):
			return m, fmt.Errorf("--trace-map gives %s twice", key)
		case i >= 0 && value != "":
			m.columns[i].Name, m.columns[i].Also, m.unseen = value, "", append(m.unseen, value)
		case key == "unit" && document.PerSecond(value) > 0:
			m.unit = value
		case key == "dates" && dateOrders[value] != "":
			m.dates = value
		case key == "dates":
			return m, fmt.Errorf("--trace-map %s: expected dmy or mdy", term)
		case key == "block":
			m.block, err = strconv.Atoi(value)
			if err != nil || m.block < 1 || m.block > maxLength {
				return m, fmt.Errorf("--trace-map block=%s: expected the tokens in a block, such as 16", value)
			}
		case i >= 0 || key == "unit":
			return m, fmt.Errorf("--trace-map %s: expected KEY=COLUMN, or a unit of s, ms, us or ns, as in time=arrival,unit=ms", term)
		default:
			return m, fmt.Errorf("--trace-map: %w", document.Unknown("key", key, slices.Concat(mapKeys, []string{"unit", "block", "dates"})))
		}
		given = append(given, key)
	}
	return m, nil
}

// keyOf returns what --trace-map calls the column with that name, or "".
func (m traceMap) keyOf(name string) string {
	for i, key := range mapKeys {
		if m.columns[i].Name == name {
			return key
		}
	}
	return ""
}
