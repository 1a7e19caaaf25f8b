package locust

import (
	"cmp"
	"context"
	_ "embed"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/samber/lo"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/projector/load"
)

// MasterFile is the locustfile that the master runs.
//
//go:embed locustfile.py
var MasterFile string

// A Test is what the master asks of a worker, apart from the number of users.
type Test struct {
	Name    string // the same on every worker, and fit to name a folder
	Worker  int    // no other worker of this master has it, so it can set seeds apart
	Host    string
	Options Options
}

// Options are those of the master file. A zero one leaves the choice to the worker.
type Options struct {
	Backend       string `msgpack:"backend"`
	BestOf        int    `msgpack:"best_of"`
	MaxOutputLen  int    `msgpack:"max_output_len"`
	SaxModel      string `msgpack:"sax_model"`
	UseBeamSearch bool   `msgpack:"use_beam_search"`
	Tokenizer     string `msgpack:"tokenizer"`
	Chart         string `msgpack:"chart"` // "first-token" puts TTFT in Locust's charts
}

// A spawn is the master's order to run so many users. It sends one at each stage of a ramp.
type spawn struct {
	Timestamp   float64        `msgpack:"timestamp"`
	UserClasses map[string]int `msgpack:"user_classes_count"`
	Host        string         `msgpack:"host"`
	StopTimeout float64        `msgpack:"stop_timeout"` // seconds
	Parsed      struct {
		Options `msgpack:",inline"`
		Test    string `msgpack:"stepload_test"`
	} `msgpack:"parsed_options"`
}

// users sums the classes, since the worker has only one kind of user.
func (s spawn) users() int { return max(lo.Sum(lo.Values(s.UserClasses)), 0) }

// classes spreads the users that are alive over the master's classes. Those that are
// still finishing a request are counted under the first.
func (s spawn) classes(alive int) map[string]int {
	counts := map[string]int{}
	names := slices.Sorted(maps.Keys(s.UserClasses))
	for _, name := range names {
		counts[name] = min(s.UserClasses[name], alive)
		alive -= counts[name]
	}
	if len(names) > 0 {
		counts[names[0]] += alive
	}
	return counts
}

var plainName = regexp.MustCompile(`^\w[\w-]{0,63}$`)

// testName is the name that the master file gave the test, or else the one in use,
// or else the master's time.
func (s spawn) testName(current string) string {
	return cmp.Or(plainName.FindString(s.Parsed.Test), current, time.Unix(int64(s.Timestamp), 0).UTC().Format("20060102-150405"))
}

// Settings are a worker's own.
type Settings struct {
	Flags drive.Options
	Env   Options // see [OptionsFromEnv]
	Out   string  // the folder that gets a folder for each test
	Warn  func(format string, args ...any)
}

// DefaultOutput is the output length of ai-on-gke's tasks.py, whose options these are.
const DefaultOutput = 1024

// OptionsFromEnv reads the master file's environment variables, which the users of
// tasks.py set on their workers too.
func OptionsFromEnv(get func(string) string) (o Options, err error) {
	o.Backend, o.SaxModel, o.Tokenizer = get("BACKEND"), get("SAX_MODEL"), get("TOKENIZER")
	for name, field := range map[string]*int{"BEST_OF": &o.BestOf, "MAX_OUTPUT_LEN": &o.MaxOutputLen} {
		*field, err = strconv.Atoi(cmp.Or(get(name), "0"))
		if err != nil {
			return o, fmt.Errorf("the environment variable %s must be a whole number, not %q", name, get(name))
		}
	}
	beam := strings.ToLower(get("USE_BEAM_SEARCH"))
	o.UseBeamSearch = slices.Contains([]string{"true", "yes", "on", "1"}, beam)
	if !o.UseBeamSearch && !slices.Contains([]string{"", "false", "no", "off", "0"}, beam) {
		return o, fmt.Errorf("the environment variable USE_BEAM_SEARCH must be true or false, not %q", beam)
	}
	return o, nil
}

// Check reports the mistakes that no master could put right.
func (s Settings) Check(ctx context.Context) error {
	o, err := s.options(Test{})
	if o.Server.Backend == "" { // it is the master's to choose, so nothing can be held against it
		o.Server = backend.Options{}
	}
	err = cmp.Or(err, o.Check())
	if err != nil {
		return err
	}
	return o.CheckWorkload(ctx, true)
}

// options lays the master's choices over the flags, and those over the environment.
func (s Settings) options(t Test) (o drive.Options, err error) {
	o = s.Flags
	master, env, server := t.Options, s.Env, &o.Server
	server.URLs = lo.CoalesceSliceOrEmpty(strings.Fields(t.Host), server.URLs)
	server.Backend = cmp.Or(master.Backend, server.Backend, env.Backend)
	if server.Backend == "sax" {
		server.Model = cmp.Or(master.SaxModel, server.Model, env.SaxModel)
	}
	if master.BestOf == 1 { // the master file's default
		master.BestOf = 0
	}
	server.BestOf = cmp.Or(master.BestOf, server.BestOf, env.BestOf)
	server.BeamSearch = master.UseBeamSearch || server.BeamSearch || env.UseBeamSearch
	o.Text.Tokenizer = cmp.Or(master.Tokenizer, o.Text.Tokenizer, env.Tokenizer)

	length := master.MaxOutputLen
	if o.Workload.OutputTokens.IsZero() {
		length = cmp.Or(length, env.MaxOutputLen)
	}
	if length != 0 {
		o.Workload.OutputTokens, err = load.ParseLength(strconv.Itoa(length))
		if err != nil {
			return o, fmt.Errorf("max_output_len cannot be %d", length)
		}
	}
	return o, nil
}

func unixNow() float64 { return float64(time.Now().UnixMicro()) / 1e6 }

func orNil[T any](value T, known bool) *T {
	if !known {
		return nil
	}
	return &value
}
