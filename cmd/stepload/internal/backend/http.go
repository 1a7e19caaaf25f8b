package backend

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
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
	drainLimit = 100 * time.Millisecond

	maxHeaders   = 256 << 10
	maxErrorBody = 16 << 10
	maxAskBody   = 64 << 20
)

// HTTP is the client that the backends share. It uses HTTP/1.1, with a connection for each
// request in flight, and neither follows a redirect nor repeats a request. Every URL given
// to it must be on the base URL's host.
type HTTP struct {
	config    *Config
	transport transport
	// noReuse is set on meeting llama.cpp, which says that it keeps a connection alive and
	// then closes it after a stream. A request sent into that moment would fail.
	noReuse atomic.Bool
}

type transport interface {
	http.RoundTripper
	CloseIdleConnections()
}

func newHTTP(c *Config) *HTTP {
	proxy, err := http.ProxyFromEnvironment(&http.Request{URL: c.Base})
	if canGoDirect && c.Base.Scheme == "http" && proxy == nil && err == nil {
		return &HTTP{config: c, transport: newDirectTransport(c.Base.Hostname(), c.Base.Port())}
	}
	return &HTTP{config: c, transport: tracedTransport{&http.Transport{
		Proxy:                  http.ProxyFromEnvironment,
		DialContext:            (&net.Dialer{Timeout: c.Timeout}).DialContext,
		TLSClientConfig:        c.TLS,
		TLSHandshakeTimeout:    c.Timeout,
		DisableCompression:     true, // a compressor would hold tokens back
		MaxIdleConnsPerHost:    1 << 20,
		IdleConnTimeout:        idleLimit,
		MaxResponseHeaderBytes: maxHeaders,
	}}}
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
func (h *HTTP) Close() { h.transport.CloseIdleConnections() }

func (c *Config) urlAt(path string) string {
	u := *c.Base
	u.Path = path
	return u.String()
}

// A Post is one request for output.
type Post struct {
	URL, ID string
	Body    []byte
	Framing Framing
	// Headers, if set, sees the headers of a reply with a good status.
	Headers func(http.Header)
}

// Post sends a request, and calls handle for each message of the reply, which is valid
// only during the call. An error status is a [Failure]. A nil result means that handle
// returned [ErrDone] or that the body ended, so the caller must still check that it has
// seen the protocol's end.
func (h *HTTP) Post(ctx context.Context, p Post, reply *Reply, handle func(message []byte) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	f, seeHeaders := framer{framing: p.Framing, reply: reply, handle: handle}, p.Headers // so that p, with its body, can be freed
	response, err := h.send(ctx, p.URL, p.ID, p.Body)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	reply.Arrived()
	if seeHeaders != nil {
		seeHeaders(response.Header)
	}
	err = f.read(response.Body)
	if !errors.Is(err, ErrDone) {
		return err
	}
	defer time.AfterFunc(drainLimit, cancel).Stop()
	_, _ = io.CopyN(io.Discard, response.Body, maxErrorBody) // at worst, the connection is not used again
	return nil
}

// Ask fetches a JSON reply outside the measurement: with GET if question is nil, else by
// posting it as JSON.
func (h *HTTP) Ask(ctx context.Context, url string, question, answer any) error {
	var body []byte
	if question != nil {
		var err error
		body, err = json.Marshal(question)
		if err != nil {
			return err
		}
	}
	data, err := h.Fetch(ctx, url, body)
	if err == nil && json.Unmarshal(data, answer) != nil {
		return Malformed(data)
	}
	return err
}

// Fetch returns a whole reply from outside the measurement: with GET if body is nil.
func (h *HTTP) Fetch(ctx context.Context, url string, body []byte) ([]byte, error) {
	response, err := h.send(ctx, url, "", body)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	return io.ReadAll(io.LimitReader(response.Body, maxAskBody))
}

// send returns a response with a good status, or an error.
func (h *HTTP) send(ctx context.Context, url, id string, body []byte) (*http.Response, error) {
	method := http.MethodGet
	if body != nil {
		method = http.MethodPost
	}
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
	for name, values := range h.config.Headers {
		request.Header[name] = values
	}
	request.Host = cmp.Or(request.Header.Get("Host"), request.Host)
	request.Close = h.noReuse.Load()
	response, err := h.transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	if response.Header.Get("Server") == "llama.cpp" {
		h.noReuse.Store(true)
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
	message := cmp.Or(errorText(body), response.Header.Get("Location"), reason, http.StatusText(code))
	if code == http.StatusNotFound || code == http.StatusMethodNotAllowed {
		message += " (" + path + ")"
	}
	return Failf(record.HTTPStatus(code), "HTTP %d: %s", code, message)
}

// errorText finds the message in the body of an error, in any of the servers' shapes.
func errorText(body []byte) string {
	var text string
	var object map[string]json.RawMessage
	if json.Unmarshal(body, &text) == nil {
		return text
	}
	if json.Unmarshal(body, &object) == nil {
		for _, name := range []string{"error", "message", "detail"} {
			inner, ok := object[name]
			if ok && string(inner) != "null" {
				return errorText(inner)
			}
		}
	}
	return excerpt(bytes.TrimSpace(body))
}

// errorMember returns the message of a JSON object that reports an error.
func errorMember(body []byte) (string, bool) {
	var reply struct {
		Error  any
		Object string
	}
	if json.Unmarshal(body, &reply) != nil || reply.Error == nil && reply.Object != "error" {
		return "", false
	}
	return errorText(body), true
}
