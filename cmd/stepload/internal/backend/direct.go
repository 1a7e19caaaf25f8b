package backend

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"net"
	"net/http"
	"sync"
	"time"
)

// A directTransport speaks plain HTTP/1.1 to one server from the goroutine that asks.
// net/http's transport adds two goroutines to each connection: with it, 10,000 open streams
// take 510 MiB instead of 370 (BenchmarkOpenStreams). It is still the one for TLS, proxies and Windows.
type directTransport struct {
	address string
	dial    func(ctx context.Context, network, address string) (net.Conn, error)
	writers sync.Pool // of *bufio.Writer
	aheads  sync.Pool // for each readAhead

	mu   sync.Mutex
	idle []*connection // oldest first
}

func newDirectTransport(host, port string) *directTransport {
	return &directTransport{
		address: net.JoinHostPort(host, cmp.Or(port, "80")),
		dial:    new(net.Dialer).DialContext,
		writers: sync.Pool{New: func() any { return bufio.NewWriterSize(nil, 32<<10) }},
		aheads:  sync.Pool{New: func() any { return new([aheadSize]byte) }},
	}
}

// A connection carries one request at a time.
type connection struct {
	net.Conn
	ahead     readAhead
	limit     io.LimitedReader // under reader, so that the headers cannot go on for ever
	reader    *bufio.Reader
	idleSince time.Time
}

func (t *directTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	c, err := t.connect(request.Context())
	if err != nil {
		return nil, err
	}
	body := &directBody{transport: t, connection: c}
	body.stop = context.AfterFunc(request.Context(), func() { _ = c.Close() })
	// A server may answer, say with 413, and hang up before it has read the whole request.
	writeErr := t.write(c, request)
	request.Body, request.GetBody = nil, nil // the response would keep them for as long as it streams
	response, err := c.readResponse(request)
	if err != nil {
		_ = body.Close()
		return nil, cmp.Or(writeErr, err)
	}
	body.reader, body.keepAlive = response.Body, writeErr == nil && !response.Close && !request.Close
	response.Body = body
	return response, nil
}

func (t *directTransport) write(c *connection, request *http.Request) error {
	w, _ := t.writers.Get().(*bufio.Writer)
	defer t.writers.Put(w)
	w.Reset(c)
	err := request.Write(w)
	if err != nil {
		return cmp.Or(w.Flush(), err) // Flush repeats the network's error, which Write may hide
	}
	return w.Flush()
}

func (c *connection) readResponse(request *http.Request) (*http.Response, error) {
	c.limit.N = maxHeaders
	defer func() { c.limit.N = math.MaxInt64 }()
	_, err := c.reader.Peek(1)
	if err != nil {
		return nil, err // io.EOF, which ReadResponse would report as a reply cut short
	}
	for {
		response, err := http.ReadResponse(c.reader, request)
		if err != nil && c.limit.N == 0 {
			return nil, errors.New("the reply's headers are too long")
		}
		if err != nil || response.StatusCode >= http.StatusOK {
			return response, err
		}
	}
}

// connect returns the newest idle connection that is still open, or a new one.
func (t *directTransport) connect(ctx context.Context) (*connection, error) {
	for c := t.takeIdle(); c != nil; c = t.takeIdle() {
		if c.reader.Buffered()+len(c.ahead.rest) == 0 && isQuiet(c.Conn) {
			return c, nil
		}
		_ = c.Close()
	}
	conn, err := t.dial(ctx, "tcp", t.address)
	if err != nil {
		return nil, err
	}
	c := &connection{Conn: conn, ahead: readAhead{source: conn, pool: &t.aheads}}
	c.limit.R = &c.ahead
	c.reader = bufio.NewReader(&c.limit)
	return c, nil
}

func (t *directTransport) takeIdle() *connection {
	t.mu.Lock()
	defer t.mu.Unlock()
	for len(t.idle) > 0 && time.Since(t.idle[0].idleSince) >= idleLimit {
		go t.idle[0].Close() // off the request's time
		t.idle[0], t.idle = nil, t.idle[1:]
	}
	last := len(t.idle) - 1
	if last < 0 {
		return nil
	}
	c := t.idle[last]
	t.idle[last], t.idle = nil, t.idle[:last]
	return c
}

func (t *directTransport) putIdle(c *connection) {
	t.mu.Lock()
	defer t.mu.Unlock()
	c.idleSince = time.Now()
	t.idle = append(t.idle, c)
}

// CloseIdleConnections is as in [http.Transport].
func (t *directTransport) CloseIdleConnections() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range t.idle {
		_ = c.Close()
	}
	t.idle = nil
}

// A directBody hands its connection back if it was read to the end, and else closes it.
type directBody struct {
	transport  *directTransport
	connection *connection
	reader     io.Reader
	stop       func() bool // false once the request's context has ended
	keepAlive  bool
	ended      bool
}

func (b *directBody) Read(p []byte) (int, error) {
	n, err := b.reader.Read(p)
	b.ended = err != nil && errors.Is(err, io.EOF)
	return n, err
}

// Close must be called once only.
func (b *directBody) Close() error {
	if b.stop() && b.ended && b.keepAlive {
		b.transport.putIdle(b.connection)
		return nil
	}
	return b.connection.Close()
}

const aheadSize = 64 << 10

// A readAhead saves system calls for a reader that has fallen behind, which is when the
// client's CPU matters. It borrows a large buffer only until it has caught up, since there may
// be tens of thousands.
type readAhead struct {
	source io.Reader
	pool   *sync.Pool // of *[aheadSize]byte

	behind   bool // the last read took all that it had room for
	borrowed *[aheadSize]byte
	rest     []byte // of borrowed
}

func (r *readAhead) Read(p []byte) (int, error) {
	if !r.behind && r.borrowed == nil {
		n, err := r.source.Read(p)
		r.behind = n == len(p)
		return n, err
	}
	var err error
	if r.borrowed == nil {
		var n int
		r.borrowed, _ = r.pool.Get().(*[aheadSize]byte)
		n, err = r.source.Read(r.borrowed[:]) // a connection gives data or an error, not both
		r.rest, r.behind = r.borrowed[:n], n == aheadSize
	}
	n := copy(p, r.rest)
	r.rest = r.rest[n:]
	if len(r.rest) == 0 {
		r.pool.Put(r.borrowed)
		r.borrowed, r.rest = nil, nil
	}
	return n, err
}
