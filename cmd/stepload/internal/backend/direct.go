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
	"slices"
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

// A connection carries one request at a time, and is the body of its response.
type connection struct {
	home      *directTransport
	socket    net.Conn
	ahead     readAhead
	limit     io.LimitedReader // under reader, so that the headers cannot go on for ever
	reader    *bufio.Reader
	idleSince time.Time

	body             io.Reader
	stop             func() bool // false once the request's context has ended
	keepAlive, ended bool
}

func (t *directTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	c, err := t.connect(request.Context())
	if err != nil {
		return nil, err
	}
	c.stop, c.ended = context.AfterFunc(request.Context(), func() { _ = c.socket.Close() }), false
	// A server may answer, say with 413, and hang up before it has read the whole request.
	writeErr := c.write(request)
	request.Body, request.GetBody = nil, nil // the response would keep them for as long as it streams
	response, err := c.readResponse(request)
	if err != nil {
		_ = c.Close()
		return nil, cmp.Or(writeErr, err)
	}
	c.body, c.keepAlive = response.Body, writeErr == nil && !response.Close && !request.Close
	response.Body = c
	return response, nil
}

// connect returns the newest idle connection that is still open, or a new one.
func (t *directTransport) connect(ctx context.Context) (*connection, error) {
	for c := t.takeIdle(); c != nil; c = t.takeIdle() {
		if c.reader.Buffered()+len(c.ahead.rest) == 0 && isQuiet(c.socket) {
			return c, nil
		}
		_ = c.socket.Close()
	}
	socket, err := t.dial(ctx, "tcp", t.address)
	if err != nil {
		return nil, err
	}
	c := &connection{home: t, socket: socket, ahead: readAhead{source: socket, pool: &t.aheads}}
	c.limit.R, c.reader = &c.ahead, bufio.NewReader(&c.limit)
	return c, nil
}

func (t *directTransport) takeIdle() *connection {
	t.mu.Lock()
	defer t.mu.Unlock()
	for len(t.idle) > 0 && time.Since(t.idle[0].idleSince) >= idleLimit {
		go t.idle[0].socket.Close() // off the request's time
		t.idle[0], t.idle = nil, t.idle[1:]
	}
	last := len(t.idle) - 1
	if last < 0 {
		return nil
	}
	c := t.idle[last]
	t.idle = slices.Delete(t.idle, last, last+1)
	return c
}

// CloseIdleConnections is as in [http.Transport].
func (t *directTransport) CloseIdleConnections() {
	for c := t.takeIdle(); c != nil; c = t.takeIdle() {
		_ = c.socket.Close()
	}
}

func (c *connection) write(request *http.Request) error {
	w, _ := c.home.writers.Get().(*bufio.Writer)
	defer c.home.writers.Put(w)
	w.Reset(c.socket)
	err := request.Write(w)
	return cmp.Or(w.Flush(), err) // Flush repeats the network's error, which Write may hide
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

func (c *connection) Read(p []byte) (int, error) {
	n, err := c.body.Read(p)
	c.ended = errors.Is(err, io.EOF)
	return n, err
}

// Close hands the connection back if the body was read to its end. Call it once for each response.
func (c *connection) Close() error {
	if !c.stop() || !c.ended || !c.keepAlive {
		return c.socket.Close()
	}
	c.home.mu.Lock()
	defer c.home.mu.Unlock()
	c.idleSince, c.home.idle = time.Now(), append(c.home.idle, c)
	return nil
}

const aheadSize = 64 << 10

// A readAhead saves system calls for a reader that has fallen behind, and with them a tenth of the client's CPU.
// It borrows a large buffer only until it has caught up, since there may be tens of thousands.
type readAhead struct {
	source io.Reader
	pool   *sync.Pool // of *[aheadSize]byte

	behind   bool // the last read took all that it had room for
	borrowed *[aheadSize]byte
	rest     []byte // of borrowed
}

func (r *readAhead) Read(p []byte) (n int, err error) {
	if r.borrowed == nil && !r.behind {
		n, err = r.source.Read(p)
		r.behind = n == len(p)
		return n, err
	}
	if r.borrowed == nil {
		r.borrowed, _ = r.pool.Get().(*[aheadSize]byte)
		n, err = r.source.Read(r.borrowed[:]) // a connection gives data or an error, not both
		r.rest, r.behind = r.borrowed[:n], n == aheadSize
	}
	n = copy(p, r.rest)
	r.rest = r.rest[n:]
	if len(r.rest) == 0 {
		r.pool.Put(r.borrowed)
		r.borrowed, r.rest = nil, nil
	}
	return n, err
}
