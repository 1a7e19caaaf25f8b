package subscribe

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"stepcheck/cmd/stepload/internal/backend"
)

const retryEvery = 250 * time.Millisecond

// A Source is a place where a server publishes its steps.
type Source struct {
	name   string // safe to show
	format string // of package parse, or empty for that to tell
	// read writes a JSON line for each message until ctx ends or it fails.
	read func(ctx context.Context, lines io.Writer) error
}

// An absentError says that the server is not there, which may change.
type absentError struct{ error }

// Sources checks the addresses. The format, which may be empty, is that of ZMQ sockets.
func Sources(addresses []string, format string) (sources []Source, err error) {
	for i, address := range addresses {
		var source Source
		switch scheme, rest, _ := strings.Cut(address, "://"); {
		case slices.Contains(addresses[:i], address):
			err = fmt.Errorf("%s is given twice", address)
		case scheme == "ipc" || scheme == "tcp":
			source, err = zmqSource(scheme, rest, format)
		case scheme != "http" && scheme != "https":
			err = fmt.Errorf("%q should look like ipc://fpm.0 (SGLang), tcp://HOST:20380 (Dynamo) or http://HOST:8000 (TensorRT-LLM)", address)
		case len(addresses) > 1 || format != "":
			err = errors.New("one URL gives the steps of all TensorRT-LLM's ranks, so it takes no other address and no --format")
		default:
			source, err = trtllmSource(address)
		}
		if err != nil {
			return nil, err
		}
		sources = append(sources, source)
	}
	return sources, nil
}

// keepReading waits for a server that is not there yet, or is starting again.
func (s Source) keepReading(ctx context.Context, lines io.Writer, say func(string)) error {
	for said := false; ; {
		began := time.Now()
		err := s.read(ctx, lines)
		if ctx.Err() != nil {
			return nil
		}
		if !errors.As(err, new(absentError)) {
			return fmt.Errorf("%s: %w", s.name, err)
		}
		if !said || time.Since(began) > 2*handshakeLimit { // or it had been there for a while
			say(fmt.Sprintf("Waiting for %s: %v", s.name, err))
			said = true
		}
		if !backend.Pause(ctx, retryEvery) {
			return nil
		}
	}
}
