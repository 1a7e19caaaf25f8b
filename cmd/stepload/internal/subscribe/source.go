package subscribe

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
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
	// read writes a JSON line for each message, or gives the log each page, until ctx ends, it fails or it has no more.
	read func(ctx context.Context, lines io.Writer, log *Log) error
}

// An absentError says that the server is not there, which may change.
type absentError struct{ error }

// Sources checks the addresses. The format, which may be empty, is that of ZMQ sockets.
func Sources(addresses []string, format string) (sources []Source, err error) {
	if !slices.ContainsFunc(addresses, isNoFile) {
		return []Source{savedSource(addresses)}, nil
	}
	for i, address := range addresses {
		var source Source
		switch scheme, rest, _ := strings.Cut(address, "://"); {
		case slices.Contains(addresses[:i], address):
			err = fmt.Errorf("%s is given twice", address)
		case scheme == "ipc" || scheme == "tcp":
			source, err = zmqSource(scheme, rest, format)
		case scheme != "http" && scheme != "https":
			err = fmt.Errorf("%q is no file of saved pages, and should look like ipc://fpm.0 (SGLang), tcp://HOST:20380 (Dynamo) or http://HOST:8000", address)
		case format != "":
			err = errors.New("--format is for ZMQ sockets, not for a URL")
		default:
			source, err = pollSource(address)
		}
		if err != nil {
			return nil, err
		}
		sources = append(sources, source)
	}
	return sources, nil
}

func isNoFile(address string) bool {
	_, err := os.Stat(address)
	return err != nil
}

// keepReading waits for a server that is not there yet, or is starting again.
func (s Source) keepReading(ctx context.Context, lines io.Writer, log *Log) error {
	for said := false; ; {
		began := time.Now()
		err := s.read(ctx, lines, log)
		if err == nil || ctx.Err() != nil {
			return nil
		}
		if !errors.As(err, new(absentError)) {
			return fmt.Errorf("%s: %w", s.name, err)
		}
		if !said || time.Since(began) > 2*handshakeLimit { // or it had been there for a while
			log.Say(fmt.Sprintf("Waiting for %s: %v", s.name, err))
			said = true
		}
		if !backend.Pause(ctx, retryEvery) {
			return nil
		}
	}
}
