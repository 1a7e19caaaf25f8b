package backend

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"time"

	"stepcheck/model"

	"go.yaml.in/yaml/v3"
)

// Options are the flags that say where requests go and what they ask for, and their
// keys in a plan. A zero field takes the default.
type Options struct {
	URL     string        `yaml:"url,omitempty" kong:"-"` // if set, the only server
	URLs    []string      `yaml:"urls,omitempty" group:"Server" name:"url" sep:"none" placeholder:"URL" help:"The server, such as http://localhost:8000. Repeat it for replicas."`
	Route   model.Route   `yaml:"route,omitempty" group:"Server" placeholder:"NAME" help:"How requests are spread over replicas: round-robin (default), least-loaded, sticky or prefix."`
	Backend string        `yaml:"backend,omitempty" group:"Server" placeholder:"NAME" help:"Its protocol: openai (completions, the default), openai-chat, or another from docs/backends.md."`
	Model   string        `yaml:"model,omitempty" group:"Server" short:"m" placeholder:"NAME" help:"The model to ask for (default: the first that the server lists)."`
	Timeout time.Duration `yaml:"timeout,omitempty" group:"Server" placeholder:"D" help:"Fail a request whose reply is not complete after this long (default: 10m)."`

	APIKeyEnv string   `yaml:"api-key-env,omitempty" group:"Server" name:"api-key-env" placeholder:"NAME" help:"The environment variable that holds the API key (default: OPENAI_API_KEY, for OpenAI and loopback only)."`
	Header    []string `yaml:"header,omitempty" group:"Server" short:"H" sep:"none" placeholder:"'NAME: VALUE'" help:"Add a header. May be repeated."`
	CACert    string   `yaml:"ca-cert,omitempty" group:"Server" name:"ca-cert" placeholder:"FILE" help:"Trust the certificates of this PEM file."`
	Cert      string   `yaml:"cert,omitempty" group:"Server" placeholder:"FILE" help:"Present this client certificate (PEM)."`
	Key       string   `yaml:"key,omitempty" group:"Server" placeholder:"FILE" help:"Its private key, if that is in another file."`
	Insecure  bool     `yaml:"insecure,omitempty" group:"Server" help:"Do not check the server's certificate."`

	Stream       *bool    `yaml:"stream,omitempty" group:"Requests" negatable:"" help:"Stream the replies (default: where the backend can)."`
	IgnoreEOS    *bool    `yaml:"ignore-eos,omitempty" group:"Requests" name:"ignore-eos" negatable:"" help:"Go on past an end of sequence, to the length asked for (default: where the backend can)."`
	Temperature  *float64 `yaml:"temperature,omitempty" group:"Requests" placeholder:"T" help:"Sampling temperature (default: 0 for the OpenAI backends)."`
	TopP         *float64 `yaml:"top-p,omitempty" group:"Requests" placeholder:"P" help:"Sample from this share of the probability."`
	TopK         *int     `yaml:"top-k,omitempty" group:"Requests" placeholder:"K" help:"Sample from this many tokens."`
	SamplingSeed *int64   `yaml:"sampling-seed,omitempty" group:"Requests" placeholder:"N" help:"Seed of the server's sampling."`
	BestOf       int      `yaml:"best-of,omitempty" group:"Requests" placeholder:"N" help:"Generate this many sequences, or beams, and return the best. Turns streaming off."`
	BeamSearch   bool     `yaml:"beam-search,omitempty" group:"Requests" help:"Use beam search, as wide as --best-of. Turns streaming off."`
	ExtraBody    Fields   `yaml:"extra-body,omitempty" group:"Requests" placeholder:"JSON" help:"Fields to add to each request's body; null removes one."`
}

const defaultTimeout = 10 * time.Minute

// Check reports an option that is out of range, or that the backend cannot honour.
// It does not look at the URL, and contacts nothing.
func (o Options) Check() error {
	kind, err := o.kind()
	if err != nil {
		return err
	}
	return cmp.Or(o.checkValues(), o.checkAgainst(kind))
}

// Servers returns the URL of each replica, or one that is empty.
func (o Options) Servers() []string {
	if o.URL != "" || len(o.URLs) == 0 {
		return []string{o.URL}
	}
	return o.URLs
}

func (o Options) kind() (Kind, error) {
	if o.Backend == "" && slices.ContainsFunc(o.Servers(), isChatURL) {
		return openAIChat(), nil
	}
	return find(cmp.Or(o.Backend, Kinds()[0].Name))
}

func (o Options) checkValues() error {
	switch {
	case o.Timeout < 0:
		return errors.New("--timeout cannot be negative")
	case o.Temperature != nil && !(*o.Temperature >= 0 && *o.Temperature < math.Inf(1)):
		return errors.New("--temperature must be 0 or more")
	case o.TopP != nil && !(*o.TopP > 0 && *o.TopP <= 1):
		return errors.New("--top-p must be above 0 and at most 1")
	case o.BestOf < 0 || o.BestOf > 1024:
		return errors.New("--best-of must be from 1 to 1024")
	case o.searches() && isOn(o.Stream):
		return errors.New("--best-of and --beam-search cannot stream: the best sequence is known only at the end")
	case o.Key != "" && o.Cert == "":
		return errors.New("--key needs --cert")
	}
	return nil
}

func (o Options) checkAgainst(kind Kind) error {
	for _, option := range []struct {
		flag  string
		given bool
		needs Capability
	}{
		{"--stream", isOn(o.Stream), Stream},
		{"--no-stream", o.Stream != nil && !*o.Stream, Unary},
		{"--ignore-eos", isOn(o.IgnoreEOS), IgnoreEOS},
		{"--temperature", o.Temperature != nil, Temperature},
		{"--top-p", o.TopP != nil, TopP},
		{"--top-k", o.TopK != nil, TopK},
		{"--sampling-seed", o.SamplingSeed != nil, SamplingSeed},
		{"--best-of", o.BestOf > 1 && !o.BeamSearch, BestOf},
		{"--beam-search", o.BeamSearch, BeamSearch},
		{"--extra-body", len(o.ExtraBody) > 0, ExtraBody},
	} {
		if option.given && !kind.Can.Has(option.needs) {
			return fmt.Errorf("the %s backend cannot honour %s", kind.Name, option.flag)
		}
	}
	return nil
}

func (o Options) searches() bool { return o.BestOf > 1 || o.BeamSearch }

func isOn(flag *bool) bool { return flag != nil && *flag }

// Fields are members of a JSON object.
type Fields map[string]any

// UnmarshalText adds the members of a JSON object, keeping numbers as they are written.
func (f *Fields) UnmarshalText(text []byte) error {
	var given map[string]any
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	if decoder.Decode(&given) != nil || given == nil || !errors.Is(decoder.Decode(new(any)), io.EOF) {
		return errors.New(`expected a JSON object, such as '{"min_tokens": 16}'`)
	}
	if *f == nil {
		*f = Fields{}
	}
	maps.Copy(*f, given)
	return nil
}

// UnmarshalYAML reads keys and values, or a JSON object in a string.
func (f *Fields) UnmarshalYAML(node *yaml.Node) error {
	if node.Kind == yaml.ScalarNode {
		return f.UnmarshalText([]byte(node.Value))
	}
	return node.Decode((*map[string]any)(f))
}

// set sets a field to an option's value, if the option was given.
func set[T any](f Fields, name string, option *T) {
	if option != nil {
		f[name] = *option
	}
}

// merged lays extra over base. Objects are merged member by member, and null removes a member.
func merged(base, extra Fields) Fields {
	result := make(Fields, len(base)+len(extra))
	maps.Copy(result, base)
	for name, value := range extra {
		inner, isObject := asFields(value)
		switch old, wasObject := asFields(base[name]); {
		case value == nil:
			delete(result, name)
		case isObject && wasObject:
			result[name] = merged(old, inner)
		default:
			result[name] = value
		}
	}
	return result
}

func asFields(value any) (Fields, bool) {
	m, ok := value.(map[string]any)
	if ok {
		return m, true
	}
	f, ok := value.(Fields)
	return f, ok
}
