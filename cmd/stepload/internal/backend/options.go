package backend

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/samber/lo"
	"go.yaml.in/yaml/v3"
	"golang.org/x/net/http/httpguts"
	"google.golang.org/grpc"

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

	// Dial, if it is not nil, makes the connections of plain HTTP in the network's place.
	Dial func(ctx context.Context, network, address string) (net.Conn, error) `yaml:"-" kong:"-"`
}

// Servers returns the URL of each replica, or one that is empty.
func (o Options) Servers() []string {
	if o.URL != "" || len(o.URLs) == 0 {
		return []string{o.URL}
	}
	return o.URLs
}

// kind is the zero Kind for a name that is not known.
func (o Options) kind() Kind {
	name := cmp.Or(o.Backend, "openai")
	if o.Backend == "" && slices.ContainsFunc(o.Servers(), isChatURL) {
		name = "openai-chat"
	}
	name = strings.Replace(name, "tensorrt_llm_triton", "triton", 1) // as Google's Locust benchmark calls it
	return lo.FindOrElse(Kinds(), Kind{}, func(k Kind) bool { return k.Name == name })
}

// Check reports an option that is out of range, or that the backend cannot honour.
// It does not look at the URL, and contacts nothing.
func (o Options) Check() error {
	kind := o.kind()
	unfit := func(given bool, needs Capability) bool { return given && !kind.Can.Has(needs) }
	switch {
	case kind.Name == "":
		return document.Unknown("backend", o.Backend, lo.Map(Kinds(), func(k Kind, _ int) string { return k.Name }))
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
	case o.BeamSearch && kind.Can.Has(beamSearch) && o.BestOf < 2:
		return o.cannot("--beam-search: it needs a width of 2 or more from --best-of")
	}
	refused := lo.Keys(lo.PickByValues(map[string]bool{
		"--stream":        unfit(lo.FromPtr(o.Stream), Stream),
		"--no-stream":     unfit(!lo.FromPtrOr(o.Stream, true), Unary),
		"--ignore-eos":    unfit(lo.FromPtr(o.IgnoreEOS), ignoreEOS),
		"--temperature":   unfit(o.Temperature != nil, sampling),
		"--top-p":         unfit(o.TopP != nil, sampling),
		"--top-k":         unfit(o.TopK != nil, sampling),
		"--sampling-seed": unfit(o.SamplingSeed != nil, seed),
		"--best-of":       unfit(o.BestOf > 1 && !o.BeamSearch, bestOf),
		"--beam-search":   unfit(o.BeamSearch, beamSearch),
		"--extra-body":    len(o.ExtraBody) > 0 && kind.Fields == nil,
	}, []bool{true}))
	if len(refused) > 0 {
		return o.cannot(slices.Min(refused))
	}
	return nil
}

func (o Options) searches() bool { return o.BestOf > 1 || o.BeamSearch }

// greedy reports whether --temperature 0 was given, which some servers want said in another way.
func (o Options) greedy() bool { return o.Temperature != nil && *o.Temperature == 0 }

func (o Options) cannot(what string) error {
	return fmt.Errorf("the %s backend cannot honour %s", o.kind().Name, what)
}

// withSampling sets the options that were given, under the names that most servers use.
func (c *Config) withSampling(f Fields) Fields {
	set(f, "temperature", c.Temperature)
	set(f, "top_p", c.TopP)
	set(f, "top_k", c.TopK)
	set(f, "seed", c.SamplingSeed)
	return f
}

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
	*f = lo.Assign(*f, given)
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

// with lays extra over f. Objects are merged member by member, and null removes a member.
func (f Fields) with(extra Fields) Fields {
	for name, value := range extra {
		switch old, inner := asFields(f[name]), asFields(value); {
		case value == nil:
			delete(f, name)
		case old != nil && inner != nil:
			old.with(inner)
		default:
			f[name] = value
		}
	}
	return f
}

// at returns a member, or nil. A dot leads into an object.
func (f Fields) at(path string) (value any) {
	for name := range strings.SplitSeq(path, ".") {
		value, f = f[name], asFields(f[name])
	}
	return value
}

// asFields is nil for a value that is no object.
func asFields(value any) Fields {
	f, ok := value.(Fields)
	if !ok {
		f, _ = value.(map[string]any)
	}
	return f
}

func reservedField(path string) error {
	return fmt.Errorf("--extra-body cannot set %q, on which the measurement depends", path)
}

// A Config is the way to one server: the options, checked and with their defaults settled.
type Config struct {
	Options
	Kind Kind
	Base *url.URL // without user name or password

	Streaming bool // the reply is to be streamed
	FullReply bool // the server is to ignore an end of sequence
	Requests  int  // how many the run will send, or 0 if that is open; set before Open

	endpoint  string      // where requests are posted
	headers   http.Header // the user's, and the API key's
	keyAdvice string      // what to do if the server wants a key, or another one
	secrets   []string
	tls       *tls.Config
	transport transport
	grpc      *grpc.ClientConn
	triton    tritonModel
	// noReuse is set on meeting llama.cpp, which says that it keeps a connection alive and
	// then closes it after a stream. A request sent into that moment would fail.
	noReuse atomic.Bool
}

// Configure checks the options and reads the files and variables that they name. It returns
// a Config for each replica, and contacts nothing. Close each after using it.
func Configure(o Options) (configs []*Config, err error) {
	err = o.Check()
	if err != nil {
		return nil, err
	}
	kind := o.kind()
	for _, o.URL = range o.Servers() {
		c, err := configure(o, kind)
		if err != nil {
			return nil, err
		}
		configs = append(configs, c)
	}
	return configs, nil
}

// Keyless returns the Config of a server that is not under load, and is sent no API key.
func Keyless(o Options) (*Config, error) { return configure(o, Kind{}) }

func configure(o Options, kind Kind) (*Config, error) {
	if kind.Send == nil {
		kind.Send = post
	}
	o.Timeout = cmp.Or(o.Timeout, 10*time.Minute)
	c := &Config{Options: o, Kind: kind, headers: http.Header{}}
	c.Streaming = kind.Can.Has(Stream) && !o.searches() && lo.FromPtrOr(o.Stream, true)
	c.FullReply = kind.Can.Has(ignoreEOS) && lo.FromPtrOr(o.IgnoreEOS, true)
	for _, step := range []func() error{c.parseURL, c.parseHeaders, c.readKey, c.loadTLS} {
		err := step()
		if err != nil {
			return nil, err
		}
	}
	c.transport, c.endpoint = newTransport(c), c.generateRoute("/generate")
	return c, nil
}

// Open makes the last checks before the first Prepare. It asks for no output.
func (c *Config) Open(ctx context.Context) error {
	for path := range strings.FieldsSeq(c.Kind.reserved) {
		if c.ExtraBody.at(path) != nil {
			return reservedField(path)
		}
	}
	if c.Kind.open == nil {
		return nil
	}
	return c.Kind.open(ctx, c)
}

// Close closes the idle connections.
func (c *Config) Close() {
	c.transport.CloseIdleConnections()
	if c.grpc != nil {
		_ = c.grpc.Close() // the measurements are in
	}
}

func (c *Config) readKey() error {
	name := c.APIKeyEnv
	if name == "" && c.Kind.api != "" {
		name = "OPENAI_API_KEY"
	}
	switch key := strings.TrimSpace(os.Getenv(name)); {
	case key == "" && c.APIKeyEnv != "":
		// The name is not repeated, since the usual slip is to give the key itself.
		return errors.New("--api-key-env takes the name of an environment variable, and none of that name is set")
	case c.Kind.Name == "":
		return nil
	case c.headers.Get("Authorization") != "": // a header, or a password in the URL, comes first
	case key == "":
		c.keyAdvice = "; --api-key-env NAME sends the key in that environment variable"
	case c.APIKeyEnv == "" && !isKeysOwnHost(c.Base):
		c.keyAdvice = fmt.Sprintf("; %s goes to this host only with --api-key-env %[1]s", name)
	case !httpguts.ValidHeaderFieldValue(key):
		return fmt.Errorf("the API key in %s has a line break or another control character", name)
	default:
		c.headers.Set("Authorization", "Bearer "+key)
		c.secrets = append(c.secrets, key)
	}
	c.keyAdvice = cmp.Or(c.keyAdvice, "; check the API key (--api-key-env)")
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
		request := http.Request{Header: c.headers}
		request.SetBasicAuth(u.User.Username(), password)
		c.secrets = append(c.secrets, password, strings.TrimPrefix(c.headers.Get("Authorization"), "Basic "))
	}
	for name, values := range u.Query() {
		if secretName.MatchString(name) {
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
		if secretName.MatchString(name) {
			c.secrets = append(c.secrets, value[strings.LastIndexByte(value, ' ')+1:])
		}
		given.Add(name, value)
		c.headers[name] = given[name]
	}
	return nil
}

var secretName = regexp.MustCompile(`(?i)auth|key|token|secret|cookie|password|sig`)

func (c *Config) loadTLS() error {
	readText := func(r io.Reader) ([]byte, error) { return io.ReadAll(io.LimitReader(document.Text(r), 16<<20)) }
	c.tls = &tls.Config{InsecureSkipVerify: c.Insecure, MinVersion: tls.VersionTLS12} //nolint:gosec // only on request
	if c.CACert != "" {
		pem, err := document.ReadFile("--ca-cert", c.CACert, readText)
		c.tls.RootCAs = x509.NewCertPool()
		if !c.tls.RootCAs.AppendCertsFromPEM(pem) {
			return cmp.Or(err, fmt.Errorf("--ca-cert: %s holds no PEM certificate", c.CACert))
		}
	}
	if c.Cert == "" {
		return nil
	}
	cert, certErr := document.ReadFile("--cert", c.Cert, readText)
	key, keyErr := document.ReadFile("--key", cmp.Or(c.Key, c.Cert), readText)
	pair, err := tls.X509KeyPair(cert, key)
	if err != nil {
		return cmp.Or(certErr, keyErr, fmt.Errorf("--cert: %w", err))
	}
	c.tls.Certificates = []tls.Certificate{pair}
	return nil
}

// Address returns the server's URL in a form that is safe to show and to store.
func (c *Config) Address() string {
	address, _, _ := strings.Cut(c.Base.String(), "?")
	return address
}

func (c *Config) urlAt(path string) string {
	u := *c.Base
	u.Path = path
	return u.String()
}

// generatePath returns the base URL's path, which may be given with /generate or /generate_stream at its end.
func (c *Config) generatePath() string {
	return strings.TrimSuffix(strings.TrimSuffix(c.Base.Path, "/generate_stream"), "/generate")
}

func (c *Config) generateRoute(route string) string { return c.urlAt(c.generatePath() + route) }

// Redact hides the API key and the like in a message, since servers echo them in errors.
func (c *Config) Redact(message string) string {
	for _, secret := range c.secrets {
		if len(secret) >= 4 { // hiding "x" would only garble a message
			message = strings.ReplaceAll(message, secret, "[hidden]")
		}
	}
	return message
}
