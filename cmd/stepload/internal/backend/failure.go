package backend

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"strings"
	"syscall"

	"stepcheck/projector/load/record"
)

// A Failure is the error of a request whose cause a backend knows.
type Failure struct {
	Cause   record.Cause
	Message string
}

func (f *Failure) Error() string { return f.Message }

// Failf returns a [Failure].
func Failf(cause record.Cause, format string, args ...any) error {
	return &Failure{cause, fmt.Sprintf(format, args...)}
}

// Malformed returns the failure for a message that is not in the backend's format.
func Malformed(message []byte) error {
	return Failf(record.Malformed, "unexpected reply: %s", excerpt(message))
}

func errEndless() error {
	return Failf(record.Endless, "the reply goes on far beyond the length asked for")
}

// Explain returns the cause of a request's error, and a short message with no secret in it.
func (c *Config) Explain(err error) (record.Cause, string) {
	var withURL *url.Error
	if errors.As(err, &withURL) {
		err = withURL.Err
	}
	cause, message := causeOf(err), err.Error()
	var op *net.OpError
	if errors.As(err, &op) && op.Err != nil {
		message = op.Err.Error() // without the local port, so that like errors read alike
	}
	switch {
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		message = "the server closed the connection before the reply's end"
	case errors.Is(err, context.DeadlineExceeded):
		message = fmt.Sprintf("no complete reply within %s (--timeout)", c.Timeout)
	}
	return cause, clip(strings.Join(strings.Fields(c.Redact(message)), " "), maxErrorText)
}

func causeOf(err error) record.Cause {
	var failure *Failure
	var timeout net.Error
	var op *net.OpError
	switch {
	case errors.As(err, &failure):
		return failure.Cause
	case errors.Is(err, context.Canceled):
		return record.Interrupted
	case errors.As(err, new(*net.DNSError)):
		return record.Unreachable
	case errors.As(err, &timeout) && timeout.Timeout():
		return record.Timeout
	case errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, windowsRefused):
		return record.Refused
	case errors.Is(err, syscall.EMFILE), errors.Is(err, syscall.ENFILE), errors.Is(err, syscall.EADDRNOTAVAIL):
		return record.Client
	case errors.As(err, &op) && op.Op == "remote error": // an alert, such as for a client certificate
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

const (
	windowsRefused = syscall.Errno(10061)
	maxErrorText   = 300 // bytes
)

// excerpt returns the start of a reply. It is longer than any message that is kept,
// so that a secret is hidden whole before the message is cut.
func excerpt(data []byte) string { return string(data[:min(len(data), 16<<10)]) }

func clip(text string, limit int) string {
	if len(text) > limit {
		text = text[:limit] + "..."
	}
	return strings.ToValidUTF8(text, "")
}
