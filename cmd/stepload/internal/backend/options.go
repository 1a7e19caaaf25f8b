package backend

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/samber/lo"
	"go.yaml.in/yaml/v3"
	"golang.org/x/net/http/httpguts"

	"stepcheck/model"
	"stepcheck/model/document"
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
	case o.searches() && lo.FromPtr(o.Stream):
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
		{"--stream", lo.FromPtr(o.Stream), Stream},
		{"--no-stream", o.Stream != nil && !*o.Stream, Unary},
		{"--ignore-eos", lo.FromPtr(o.IgnoreEOS), IgnoreEOS},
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

// A Config is the options, checked and with their defaults settled.
type Config struct {
	Options
	Kind Kind

	Streaming bool // the reply is to be streamed
	FullReply bool // the server is to ignore an end of sequence
	Requests  int  // how many the run will send, or 0 if that is open; set before Open

	Base    *url.URL    // without user name or password
	Headers http.Header // the user's, and the API key's
	TLS     *tls.Config // for an https URL

	transport transport
	// noReuse is set on meeting llama.cpp, which says that it keeps a connection alive and
	// then closes it after a stream. A request sent into that moment would fail.
	noReuse atomic.Bool

	unsentKey   bool // the default key is set, but not for this host
	secrets     []string
	metricsPage string // if it is not at /metrics
}

// Configure checks the options and reads the files and variables that they name. It returns
// a Config for each replica, and contacts nothing. Close each after using it.
func Configure(o Options) (configs []*Config, err error) {
	err = o.Check()
	if err != nil {
		return nil, err
	}
	for _, o.URL = range o.Servers() {
		c, err := configure(o)
		if err != nil {
			return nil, err
		}
		configs = append(configs, c)
	}
	return configs, nil
}

func configure(o Options) (*Config, error) {
	c := &Config{Options: o, Headers: http.Header{}}
	c.Kind, _ = o.kind() // Check has found it
	c.Timeout = cmp.Or(o.Timeout, defaultTimeout)
	c.Streaming = c.Kind.Can.Has(Stream) && !o.searches() && (o.Stream == nil || *o.Stream)
	c.FullReply = c.Kind.Can.Has(IgnoreEOS) && (o.IgnoreEOS == nil || *o.IgnoreEOS)
	return c, c.connect()
}

func (c *Config) connect() error {
	for _, step := range []func() error{c.parseURL, c.readKey, c.parseHeaders, c.loadTLS} {
		err := step()
		if err != nil {
			return err
		}
	}
	c.transport = newTransport(c)
	return nil
}

func (c *Config) readKey() error {
	name := cmp.Or(c.APIKeyEnv, c.Kind.KeyVariable)
	key := strings.TrimSpace(os.Getenv(name))
	switch {
	case c.APIKeyEnv == "" && (key == "" || !isKeysOwnHost(c.Base)):
		c.unsentKey = key != ""
	case key == "":
		// The name is not repeated, since the usual slip is to give the key itself.
		return errors.New("--api-key-env takes the name of an environment variable, and none of that name is set")
	case !httpguts.ValidHeaderFieldValue(key):
		return fmt.Errorf("the API key in %s has a line break or another control character", name)
	case c.Headers.Get("Authorization") == "": // a password in the URL comes first
		c.Headers.Set("Authorization", "Bearer "+key)
		c.secrets = append(c.secrets, key)
	}
	return nil
}

// isKeysOwnHost reports whether OPENAI_API_KEY may go to a server unasked. It is often set
// for another purpose.
func isKeysOwnHost(u *url.URL) bool {
	host := "." + strings.ToLower(u.Hostname())
	return IsLoopback(u) || u.Scheme == "https" && strings.HasSuffix(host, ".api.openai.com")
}

// IsLoopback reports whether a request to u stays on this machine. No proxy is used for one.
func IsLoopback(u *url.URL) bool {
	return u.Hostname() == "localhost" || net.ParseIP(u.Hostname()).IsLoopback()
}

// keyAdvice says what to do about a server that wants a key, or another one.
func (c *Config) keyAdvice() string {
	switch {
	case c.Headers.Get("Authorization") != "":
		return "; check the API key (--api-key-env)"
	case c.unsentKey:
		return fmt.Sprintf("; %s goes to this host only with --api-key-env %[1]s", c.Kind.KeyVariable)
	case c.Kind.Name != "":
		return "; --api-key-env NAME sends the key in that environment variable"
	}
	return ""
}

func (c *Config) parseURL() error {
	text := strings.TrimSpace(c.URL)
	if text == "" {
		return errors.New("--url is missing; give the server's address, such as http://localhost:8000")
	}
	if !strings.Contains(text, "://") {
		text = "http://" + text
	}
	u, err := url.Parse(text)
	if err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https" {
		return errors.New("--url should look like http://HOST:PORT or https://HOST/PATH")
	}
	if u.User != nil {
		password, _ := u.User.Password()
		request := http.Request{Header: c.Headers}
		request.SetBasicAuth(u.User.Username(), password)
		c.secrets = append(c.secrets, password, strings.TrimPrefix(c.Headers.Get("Authorization"), "Basic "))
	}
	for name, values := range u.Query() {
		if isSecret(name) {
			c.secrets = append(c.secrets, values...)
		}
	}
	u.User, u.Fragment, u.RawPath, u.Path = nil, "", "", strings.TrimRight(u.Path, "/")
	c.Base = u
	return nil
}

func (c *Config) parseHeaders() error {
	given := http.Header{}
	for i, line := range c.Header {
		cut := strings.IndexAny(line, ":=")
		name, value := strings.TrimSpace(line[:max(cut, 0)]), strings.TrimSpace(line[cut+1:])
		if !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(value) {
			return fmt.Errorf("--header number %d should be one line of the form 'Name: value'", i+1)
		}
		name = http.CanonicalHeaderKey(name)
		if name == requestIDHeader || name == "Content-Length" || name == "Transfer-Encoding" {
			return fmt.Errorf("--header cannot set %s, which differs for each request", name)
		}
		if isSecret(name) {
			c.secrets = append(c.secrets, value[strings.LastIndexByte(value, ' ')+1:])
		}
		given.Add(name, value)
		c.Headers[name] = given[name]
	}
	return nil
}

func isSecret(name string) bool {
	for _, word := range []string{"auth", "key", "token", "secret", "cookie", "password", "sig"} {
		if strings.Contains(strings.ToLower(name), word) {
			return true
		}
	}
	return false
}

func (c *Config) loadTLS() error {
	c.TLS = &tls.Config{InsecureSkipVerify: c.Insecure, MinVersion: tls.VersionTLS12} //nolint:gosec // only on request
	if c.CACert != "" {
		pem, err := readPEM(c.CACert)
		if err != nil {
			return fmt.Errorf("--ca-cert: %w", err)
		}
		c.TLS.RootCAs = x509.NewCertPool()
		if !c.TLS.RootCAs.AppendCertsFromPEM(pem) {
			return fmt.Errorf("--ca-cert: %s holds no PEM certificate", c.CACert)
		}
	}
	if c.Cert == "" {
		return nil
	}
	cert, certErr := readPEM(c.Cert)
	key, keyErr := readPEM(cmp.Or(c.Key, c.Cert))
	pair, pairErr := tls.X509KeyPair(cert, key)
	err := cmp.Or(certErr, keyErr, pairErr)
	if err != nil {
		return fmt.Errorf("--cert: %w", err)
	}
	c.TLS.Certificates = []tls.Certificate{pair}
	return nil
}

func readPEM(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(document.Text(f), 16<<20))
}

// Address returns the server's URL in a form that is safe to show and to store.
func (c *Config) Address() string {
	u := *c.Base
	u.RawQuery = ""
	return u.String()
}

// minSecret is the shortest secret that is hidden; hiding "x" would only garble a message.
const minSecret = 4

// Redact hides the API key and the like in a message, since servers echo them in errors.
func (c *Config) Redact(message string) string {
	for _, secret := range c.secrets {
		if len(secret) >= minSecret {
			message = strings.ReplaceAll(message, secret, "[hidden]")
		}
	}
	return message
}

// Keyless returns the Config of a server that is not under load, and is sent no API key.
func Keyless(o Options) (*Config, error) {
	o.Timeout = defaultTimeout
	c := &Config{Options: o, Headers: http.Header{}}
	return c, c.connect()
}

// Exporter is [Keyless] for a server of metrics. A path in the URL is that of its page.
func Exporter(url string) (*Config, error) {
	c, err := Keyless(Options{URL: url})
	if err == nil && c.Base.Path != "" {
		c.metricsPage = c.Base.String()
	}
	return c, err
}
