package backend

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync/atomic"

	"golang.org/x/net/http/httpguts"

	"stepcheck/model/document"
)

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
