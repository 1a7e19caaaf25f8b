package subscribe

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/go-zeromq/zmq4"
	"github.com/samber/lo"
	"github.com/vmihailenco/msgpack/v5"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector/load/record"
)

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
	if lo.EveryBy(addresses, isFile) {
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

func isFile(address string) bool {
	_, err := os.Stat(address)
	return err == nil
}

// keepReading waits for a server that is not there yet, or is starting again.
func (s Source) keepReading(ctx context.Context, lines io.Writer, log *Log) error {
	for said := false; ; {
		began := time.Now()
		err := s.read(ctx, lines, log)
		switch absent := errors.As(err, new(absentError)); {
		case err == nil, !absent && ctx.Err() != nil:
			return nil
		case !absent:
			return fmt.Errorf("%s: %w", s.name, err)
		}
		log.explain(fmt.Sprintf("%s: %v", s.name, err))
		if !said || time.Since(began) > 10*time.Second { // or it had been there for a while
			log.Sayf("Waiting for %s: %v", s.name, err)
			said = true
		}
		if !backend.Pause(ctx, 250*time.Millisecond) {
			return nil
		}
	}
}

// listEvery is far below the time in which TensorRT-LLM fills its buffer of 1,000 records.
const listEvery = 200 * time.Millisecond

// pollSource reads a server's /metrics, once more at the end. That of vLLM or SGLang is a page for
// Prometheus. That of trtllm-serve hands out the iteration stats since the last call.
func pollSource(url string) (Source, error) {
	configs, err := backend.Configure(backend.Options{URL: strings.TrimSuffix(strings.TrimRight(url, "/"), "/metrics")})
	if err != nil {
		return Source{}, err
	}
	config := configs[0]
	return Source{name: config.Address(), format: "trtllm-stats", read: func(ctx context.Context, lines io.Writer, log *Log) error {
		defer config.Close()
		for more := true; ; {
			asked := time.Now()
			text, err := config.Get(context.WithoutCancel(ctx), "/metrics")
			pause := log.Every
			switch cause := backend.CauseOf(err); {
			case cause == record.TLS || strings.HasPrefix(string(cause), "http_4"):
				return backend.AdviseOnMetrics(err)
			case err != nil:
				return absentError{err}
			case bytes.HasPrefix(bytes.TrimSpace(text), []byte("[")):
				pause, err = listEvery, copyList(text, lines, log)
			default:
				err = copyPage(text, config.Address(), asked, log)
			}
			if err != nil || !more {
				return err
			}
			more = backend.Pause(ctx, pause-time.Since(asked))
		}
	}}, nil
}

func copyList(text []byte, lines io.Writer, log *Log) error {
	var records []json.RawMessage
	if json.Unmarshal(text, &records) != nil {
		return errors.New("its /metrics is not TensorRT-LLM's list of iteration stats")
	}
	log.explain("TensorRT-LLM lists its steps only with enable_iter_perf_stats: true in its LLM API options, and while it has requests")
	for _, r := range records {
		err := json.NewEncoder(lines).Encode(r)
		if err != nil {
			return err
		}
	}
	return nil
}

func copyPage(text []byte, server string, at time.Time, log *Log) error {
	page, err := parse.ReadPage(text)
	switch {
	case errors.Is(err, parse.ErrNoMetrics):
		return absentError{fmt.Errorf("%w; vLLM has none with --disable-log-stats, and SGLang before its first request", err)}
	case err != nil:
		return fmt.Errorf("its /metrics is not in Prometheus's text format: %w", err)
	}
	log.explain(idle)
	page.At = model.Some(float64(at.UnixMicro()) / 1e6)
	return log.addPage(server, page)
}

// savedSource reads files of saved pages as one.
func savedSource(paths []string) Source {
	return Source{name: paths[0], format: "metrics", read: func(_ context.Context, lines io.Writer, _ *Log) error {
		for _, path := range paths {
			data, err := os.ReadFile(path)
			if err == nil {
				_, err = lines.Write(data)
			}
			if err != nil {
				return err
			}
		}
		return nil
	}}
}

// zmqSource subscribes to the forward-pass metrics of one of SGLang's or Dynamo's engines.
func zmqSource(scheme, address, format string) (Source, error) {
	network := "unix"
	if scheme == "tcp" {
		network = scheme
		host, _, err := net.SplitHostPort(address)
		if err != nil || host == "*" {
			return Source{}, fmt.Errorf("tcp://%s should name the server's host and port, as in tcp://localhost:20380", address)
		}
	}
	return Source{name: scheme + "://" + address, format: format, read: func(ctx context.Context, lines io.Writer, log *Log) error {
		socket, err := backend.DialZMQ(context.WithoutCancel(ctx), network, address, zmq4.Sub, "")
		if errors.Is(err, fs.ErrNotExist) && !strings.HasSuffix(address, ".0") {
			err = fmt.Errorf("%w (SGLang adds the rank to the name, as in ipc://fpm.0)", err)
		}
		if err != nil {
			return absentError{err}
		}
		defer socket.Close()
		defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
		_ = socket.Frames.SendMsg(zmq4.NewMsg([]byte{1})) // subscribes to the empty topic; a failure shows in the reading
		log.explain(idle)
		err = copyMessages(socket, json.NewEncoder(lines))
		return cmp.Or(ctx.Err(), err)
	}}, nil
}

// copyMessages takes messages of three frames: a topic, a number, and a msgpack map that has the number too.
// One that cannot be read, or be written as JSON, leaves a gap that is counted.
func copyMessages(socket *backend.Socket, lines *json.Encoder) error {
	for understood := false; ; understood = true {
		frame, err := socket.Receive()
		var record map[string]any
		switch fits := msgpack.Unmarshal(frame, &record) == nil && record["scheduled_requests"] != nil; {
		case err != nil:
			return absentError{err}
		case !fits && !understood:
			return errors.New("its messages are not forward-pass metrics; is it the socket for KV events?")
		case fits && record["version"] != nil && fmt.Sprint(record["version"]) != "1":
			return fmt.Errorf("its forward-pass metrics have version %v, and stepload reads version 1", record["version"])
		case fits && errors.Is(lines.Encode(record), io.ErrClosedPipe):
			return io.ErrClosedPipe
		}
	}
}
