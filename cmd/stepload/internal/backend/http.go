package backend

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync/atomic"
	"time"

	"stepcheck/projector/load/record"
)

const requestIDHeader = "X-Request-Id"

const (
	// idleLimit is below the 5 s after which vLLM and llama.cpp close an idle connection,
	// so that no request is sent into one that is just closing.
	idleLimit = 3 * time.Second
	// drainLimit is how long a body may go on after its last message before the
	// connection is given up instead of used again.
	drainLimit  = 100 * time.Millisecond
	scrapeLimit = 5 * time.Second

	maxHeaders   = 256 << 10
	maxErrorBody = 16 << 10
	maxAskBody   = 64 << 20
)

type transport interface {
	http.RoundTripper
	CloseIdleConnections()
}

// newTransport speaks HTTP/1.1, with a connection for each request in flight. It neither follows
// a redirect nor repeats a request, and every URL given to it must be on the base URL's host.
func newTransport(c *Config) transport {
	proxy, err := http.ProxyFromEnvironment(&http.Request{URL: c.Base})
	if canGoDirect && c.Base.Scheme == "http" && proxy == nil && err == nil {
		return newDirectTransport(c.Base.Hostname(), c.Base.Port())
	}
	return tracedTransport{&http.Transport{
		Proxy:                  http.ProxyFromEnvironment,
		DialContext:            (&net.Dialer{Timeout: c.Timeout}).DialContext,
		TLSClientConfig:        c.TLS,
		TLSHandshakeTimeout:    c.Timeout,
		DisableCompression:     true, // a compressor would hold tokens back
		MaxIdleConnsPerHost:    1 << 20,
		IdleConnTimeout:        idleLimit,
		MaxResponseHeaderBytes: maxHeaders,
	}}
}

// A tracedTransport gives a cause to the errors that net/http gives no type.
type tracedTransport struct{ *http.Transport }

func (t tracedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	var badHandshake, answered atomic.Bool
	response, err := t.Transport.RoundTrip(request.WithContext(httptrace.WithClientTrace(request.Context(), &httptrace.ClientTrace{
		TLSHandshakeDone:     func(_ tls.ConnectionState, err error) { badHandshake.Store(err != nil) },
		GotFirstResponseByte: func() { answered.Store(true) },
	})))
	switch {
	case err == nil || answered.Load() || causeOf(err) != record.Malformed:
		return response, err
	case badHandshake.Load():
		return nil, Failf(record.TLS, "%v", err)
	}
	return nil, Failf(record.Reset, "%v", err)
}

// Close closes the idle connections.
func (c *Config) Close() { c.transport.CloseIdleConnections() }

func (c *Config) urlAt(path string) string {
	u := *c.Base
	u.Path = path
	return u.String()
}

// Ask fetches a JSON reply outside the measurement: with GET if question is nil, else by
// posting it as JSON.
func (c *Config) Ask(ctx context.Context, url string, question, answer any) error {
	var body []byte
	if question != nil {
		var err error
		body, err = json.Marshal(question)
		if err != nil {
			return err
		}
	}
	data, err := c.Fetch(ctx, url, body)
	if err == nil && json.Unmarshal(data, answer) != nil {
		return malformed(string(data))
	}
	return err
}

// Fetch returns a whole reply from outside the measurement: with GET if body is nil.
func (c *Config) Fetch(ctx context.Context, url string, body []byte) ([]byte, error) {
	method := http.MethodGet
	if body != nil {
		method = http.MethodPost
	}
	response, err := c.send(ctx, method, url, "", body)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	return io.ReadAll(io.LimitReader(response.Body, maxAskBody))
}

// send returns a response with a good status, or an error.
func (c *Config) send(ctx context.Context, method, url, id string, body []byte) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, url, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header["User-Agent"] = []string{"stepload"}
	if body != nil {
		request.Header["Content-Type"] = []string{"application/json"}
	}
	if id != "" {
		request.Header[requestIDHeader] = []string{id}
	}
	for name, values := range c.Headers {
		request.Header[name] = values
	}
	request.Host = cmp.Or(request.Header.Get("Host"), request.Host)
	request.Close = c.noReuse.Load()
	response, err := c.transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	if response.Header.Get("Server") == "llama.cpp" {
		c.noReuse.Store(true)
	}
	if response.StatusCode/100 == 2 {
		return response, nil
	}
	defer response.Body.Close()
	return nil, statusFailure(response, request.URL.Path)
}

func statusFailure(response *http.Response, path string) error {
	body, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorBody)) // the status is the news
	if strings.HasPrefix(http.DetectContentType(body), "text/html") {
		body = nil // a proxy's or a framework's page says no more than its status
	}
	code := response.StatusCode
	_, reason, _ := strings.Cut(response.Status, " ")
	message := cmp.Or(errorText(string(body)), response.Header.Get("Location"), reason, http.StatusText(code))
	if code == http.StatusNotFound || code == http.StatusMethodNotAllowed {
		message += " (" + path + ")"
	}
	return Failf(record.HTTPStatus(code), "HTTP %d: %s", code, message)
}

// Lacks reports whether the server says that it has no such route. It does not call the route.
func (c *Config) Lacks(ctx context.Context, route string) bool {
	ctx, cancel := context.WithTimeout(ctx, scrapeLimit)
	defer cancel()
	response, err := c.send(ctx, http.MethodOptions, c.RootRoute(route), "", nil)
	if err == nil {
		_ = response.Body.Close()
	}
	return err != nil && causeOf(err) == record.HTTPStatus(http.StatusNotFound)
}

// Scrape returns the server's page of metrics.
func (c *Config) Scrape(ctx context.Context) ([]byte, error) {
	asking, cancel := context.WithTimeout(ctx, scrapeLimit)
	defer cancel()
	page, err := c.Fetch(asking, cmp.Or(c.metricsPage, c.RootRoute("/metrics")), nil)
	if err != nil && asking.Err() != nil && ctx.Err() == nil {
		err = Failf(record.Timeout, "no answer in time")
	}
	return page, err
}
