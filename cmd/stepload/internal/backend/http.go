package backend

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/tidwall/gjson"

	"stepcheck/projector/load/record"
)

const (
	requestIDHeader = "X-Request-Id"

	// idleLimit is below the 5 s after which vLLM and llama.cpp close an idle connection,
	// so that no request is sent into one that is just closing.
	idleLimit = 3 * time.Second
	// drainLimit is how long a body may go on after its last message before the
	// connection is given up instead of used again.
	drainLimit = 100 * time.Millisecond
	// getLimit is how long a server may take to tell of itself, and postLimit to count a text.
	getLimit, postLimit = 10 * time.Second, 30 * time.Second

	maxHeaders   = 256 << 10
	maxErrorBody = 16 << 10
	maxPage      = 64 << 20
)

type transport interface {
	http.RoundTripper
	CloseIdleConnections()
}

// newTransport speaks HTTP/1.1, with a connection for each request in flight. It neither follows
// a redirect nor repeats a request, and every URL given to it must be on the base URL's host.
func newTransport(c *Config) transport {
	proxy, err := http.ProxyFromEnvironment(&http.Request{URL: c.Base})
	direct := &directTransport{address: net.JoinHostPort(c.Base.Hostname(), cmp.Or(c.Base.Port(), "80")), dial: c.Dial,
		writers: sync.Pool{New: func() any { return bufio.NewWriterSize(nil, 32<<10) }}, aheads: sync.Pool{New: func() any { return new([aheadSize]byte) }}}
	switch {
	case c.Dial != nil:
		return direct
	case canGoDirect && c.Base.Scheme == "http" && proxy == nil && err == nil:
		direct.dial = new(net.Dialer).DialContext
		return direct
	}
	return tracedTransport{&http.Transport{
		Proxy:                  http.ProxyFromEnvironment,
		DialContext:            (&net.Dialer{Timeout: c.Timeout}).DialContext,
		TLSClientConfig:        c.tls,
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
	case answered.Load() || CauseOf(err) != record.Malformed:
		return response, err
	case badHandshake.Load():
		return nil, Failf(record.TLS, "%v", err)
	}
	return nil, Failf(record.Reset, "%v", err)
}

// Fetch returns a whole reply from outside the measurement. The address is a URL, or a route such
// as "/health" that a server has beside its API. The error is a [Failure], unless ctx has ended.
func (c *Config) Fetch(ctx context.Context, method, address string, body []byte, limit time.Duration) (data []byte, err error) {
	if strings.HasPrefix(address, "/") {
		address = c.urlAt(strings.TrimSuffix(c.apiPath(), "/v1") + address)
	}
	asking, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	response, err := c.request(asking, method, address, "", body)
	if err == nil {
		defer response.Body.Close()
		data, err = io.ReadAll(io.LimitReader(response.Body, maxPage))
	}
	switch {
	case err == nil:
		return data, nil
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case asking.Err() != nil:
		return nil, Failf(record.Timeout, "no answer in time")
	}
	return nil, c.explain(err)
}

// Get is [Config.Fetch] for a page that a server has at hand.
func (c *Config) Get(ctx context.Context, address string) ([]byte, error) {
	return c.Fetch(ctx, http.MethodGet, address, nil, min(c.Timeout, getLimit))
}

// AdviseOnMetrics adds the usual remedy to an error that says that a server has no /metrics.
func AdviseOnMetrics(err error) error {
	if CauseOf(err) == "http_404" {
		return fmt.Errorf("%w; SGLang needs --enable-metrics", err)
	}
	return err
}

// ask returns a reply in JSON: with GET if the question is nil, and else by posting it.
func (c *Config) ask(ctx context.Context, address string, question Fields) (_ gjson.Result, err error) {
	var data []byte
	if question == nil {
		data, err = c.Get(ctx, address)
	} else {
		data, _ = json.Marshal(question) // it holds only texts, and what was read as JSON or YAML
		data, err = c.Fetch(ctx, http.MethodPost, address, data, min(c.Timeout, postLimit))
	}
	if err == nil && !json.Valid(data) {
		return gjson.Result{}, c.explain(malformed(string(data)))
	}
	return gjson.ParseBytes(data), err
}

// request returns a response with a good status, or an error.
func (c *Config) request(ctx context.Context, method, url, id string, body []byte) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, url, bytes.NewReader(body))
	if err != nil {
		return nil, errors.New("the URL is not valid") // err would quote it, with any key
	}
	request.Header["User-Agent"] = []string{"stepload"}
	if body != nil {
		request.Header["Content-Type"] = []string{"application/json"}
	}
	if id != "" {
		request.Header[requestIDHeader] = []string{id}
	}
	maps.Copy(request.Header, c.headers)
	request.Host, request.Close = cmp.Or(request.Header.Get("Host"), request.Host), c.noReuse.Load()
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

// A Failure is the error of a request whose cause is known.
type Failure struct {
	Cause   record.Cause
	Message string
}

func (f *Failure) Error() string { return f.Message }

// Failf returns a [Failure].
func Failf(cause record.Cause, format string, args ...any) error {
	return &Failure{cause, fmt.Sprintf(format, args...)}
}

var errEndless = Failf(record.Endless, "the reply goes on far beyond the length asked for")

// malformed returns the failure for a message that is not in the backend's format.
func malformed(message string) error {
	return Failf(record.Malformed, "unexpected reply: %s", excerpt(message))
}

func serverError(message string) error { return Failf(record.ServerError, "%s", errorText(message)) }

func gaveUp(finish string) error {
	return Failf(record.ServerError, "the server gave up on the request (finish reason %q)", finish)
}

// errorText finds the message in the body of an error, in any of the servers' shapes.
func errorText(body string) string {
	if !json.Valid([]byte(body)) {
		return excerpt(strings.TrimSpace(body))
	}
	value := gjson.Parse(body)
	for _, name := range []string{"error", "message", "detail"} {
		inner := value.Get(name)
		if inner.Type != gjson.Null {
			return errorText(excerpt(inner.Raw))
		}
	}
	return excerpt(value.String())
}

// excerpt returns the start of a reply. It is longer than any message that is kept,
// so that a secret is hidden whole before the message is cut.
func excerpt(text string) string { return text[:min(len(text), 16<<10)] }

func clip(text string, limit int) string {
	if len(text) > limit {
		text = text[:limit] + "..."
	}
	return strings.ToValidUTF8(text, "")
}

// explain gives a request's error its cause, and a short message with no secret in it.
func (c *Config) explain(err error) *Failure {
	cause, message := CauseOf(err), err.Error()
	switch op, _ := errors.AsType[*net.OpError](err); {
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		message = "the server closed the connection before the reply's end"
	case errors.Is(err, context.DeadlineExceeded):
		message = fmt.Sprintf("no complete reply within %s (--timeout)", c.Timeout)
	case op != nil && op.Err != nil:
		message = op.Err.Error() // without the local port, so that like errors read alike
	}
	message = clip(strings.Join(strings.Fields(c.Redact(message)), " "), 300)
	if cause == "http_401" || cause == "http_403" {
		message += c.keyAdvice
	}
	return &Failure{cause, message}
}

// CauseOf is empty for nil.
func CauseOf(err error) record.Cause {
	const windowsRefused = syscall.Errno(10061)
	failure, _ := errors.AsType[*Failure](err)
	timeout, _ := errors.AsType[net.Error](err)
	switch op, _ := errors.AsType[*net.OpError](err); {
	case err == nil:
		return ""
	case failure != nil:
		return failure.Cause
	case errors.Is(err, context.Canceled):
		return record.Interrupted
	case errors.As(err, new(*net.DNSError)):
		return record.Unreachable
	case timeout != nil && timeout.Timeout():
		return record.Timeout
	case errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, windowsRefused):
		return record.Refused
	case errors.Is(err, syscall.EMFILE), errors.Is(err, syscall.ENFILE), errors.Is(err, syscall.EADDRNOTAVAIL):
		return record.Client
	case op != nil && op.Op == "remote error": // an alert, such as for a client certificate
		return record.TLS
	case errors.Is(err, io.ErrUnexpectedEOF):
		return record.Cut
	case op != nil && op.Op == "dial" && !errors.Is(err, syscall.ECONNRESET):
		return record.Unreachable
	case op != nil, errors.Is(err, io.EOF):
		return record.Reset
	}
	return record.Malformed // what is left are net/http's complaints about the reply
}
