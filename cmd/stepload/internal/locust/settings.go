package locust

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/preflight"
	"stepcheck/projector/load"
)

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
	if err != nil {
		return err
	}
	if o.Server.Backend == "" { // it is the master's to choose, so nothing can be held against it
		o.Server = backend.Options{}
	}
	err = o.Check()
	if err != nil {
		return err
	}
	return preflight.Workload(ctx, o, true)
}

// options lays the master's choices over the flags, and those over the environment.
func (s Settings) options(t Test) (o drive.Options, err error) {
	o = s.Flags
	master, env, server := t.Options, s.Env, &o.Server
	hosts := strings.Fields(t.Host)
	if len(hosts) > 0 {
		server.URLs = hosts
	}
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
