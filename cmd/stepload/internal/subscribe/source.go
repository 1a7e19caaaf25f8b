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
	"maps"
	"net"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/go-zeromq/zmq4"
	"github.com/prometheus/client_golang/api"
	v1 "github.com/prometheus/client_golang/api/prometheus/v1"
	prometheus "github.com/prometheus/common/model"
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

// A history is a stretch of what a Prometheus server has scraped.
type history struct {
	api      v1.API
	selector string // more matchers, each after a comma
}

// History returns the source of the pages that Prometheus has kept of the last while. The
// labels are matchers, such as job=vllm,pod=~"llama.*".
func History(address string, since time.Duration, labels string) (Source, error) {
	parsed, err := url.Parse(address)
	if err != nil || parsed.Host == "" {
		return Source{}, errors.New("--prometheus takes the URL of a Prometheus server, such as http://localhost:9090")
	}
	client, _ := api.NewClient(api.Config{Address: address}) // it only parses the address
	h := history{api: v1.NewAPI(client)}
	h.selector, err = selectorOf(labels)
	return Source{name: parsed.Redacted(), read: func(ctx context.Context, _ io.Writer, log *Log) error {
		log.explain(fmt.Sprintf("Prometheus has no vLLM or SGLang with those labels that had requests in a whole window of %s (--every) in that time", log.Every))
		now := time.Now().Truncate(time.Millisecond)
		return h.copy(ctx, now.Add(-since.Truncate(log.Every)), now, log)
	}}, err
}

var matcher = regexp.MustCompile(`^\s*(\w+)\s*(=~|!~|!=|=)\s*("(?:[^"\\]|\\.)*"|[^,"]*?)\s*(?:,|$)`)

// selectorOf quotes each value anew, so that it stays a value.
func selectorOf(labels string) (selector string, _ error) {
	rest := strings.TrimSuffix(strings.TrimPrefix(strings.TrimSpace(labels), "{"), "}")
	for rest != "" {
		match := matcher.FindStringSubmatch(rest)
		if match == nil {
			return "", fmt.Errorf(`--select takes labels such as job=vllm,pod=~"llama.*", not %q`, rest)
		}
		value, err := strconv.Unquote(match[3])
		if err != nil {
			value = strings.Trim(match[3], `"'`)
		}
		selector, rest = selector+","+match[1]+match[2]+strconv.Quote(value), rest[len(match[0]):]
	}
	return selector, nil
}

// copy asks for a few hundred points at a time, and for fewer where the server refuses so many.
func (h history) copy(ctx context.Context, from, to time.Time, log *Log) error {
	for points := 256; !from.After(to); {
		last := from.Add(time.Duration(points-1) * log.Every)
		pages, err := h.pages(ctx, v1.Range{Start: from, End: lo.Earliest(last, to), Step: log.Every}, log)
		switch refusal, _ := errors.AsType[*v1.Error](err); {
		case refusal != nil && (refusal.Type == v1.ErrClient || refusal.Type == v1.ErrBadResponse):
			return fmt.Errorf("it does not answer as Prometheus's API does (%s); check the URL's path, and any password in it", refusal.Msg)
		case refusal != nil && points > 1:
			points /= 4
			continue
		case err != nil:
			return err
		}
		for _, key := range slices.SortedFunc(maps.Keys(pages), pageKey.compare) {
			err := log.addPage(key.server, pages[key])
			if err != nil {
				return err
			}
		}
		from = last.Add(log.Every)
	}
	return nil
}

type pageKey struct {
	at     prometheus.Time
	server string
}

func (a pageKey) compare(b pageKey) int {
	return cmp.Or(cmp.Compare(a.at, b.at), cmp.Compare(a.server, b.server))
}

// pages returns each server's page at each point of the range, with the time at which it was scraped.
func (h history) pages(ctx context.Context, r v1.Range, log *Log) (map[pageKey]*parse.Page, error) {
	all, always := parse.MetricNames()
	times, err := h.query(ctx, fmt.Sprintf("timestamp({__name__=~%q%s})", always, h.selector), r, log)
	if err != nil || len(times) == 0 {
		return nil, err
	}
	pages := map[pageKey]*parse.Page{}
	for _, stream := range times {
		server := serverOf(stream.Metric)
		for _, point := range stream.Values {
			pages[pageKey{point.Timestamp, server}] = &parse.Page{At: model.Some(float64(point.Value))}
		}
	}
	values, err := h.query(ctx, fmt.Sprintf("{__name__=~%q%s}", all, h.selector), r, log)
	for _, stream := range values {
		server, series := serverOf(stream.Metric), parse.NewSeries(stream.Metric)
		for _, point := range stream.Values {
			page := pages[pageKey{point.Timestamp, server}]
			if page != nil {
				page.Add(&series, float64(point.Value))
			}
		}
	}
	return pages, err
}

func (h history) query(ctx context.Context, query string, r v1.Range, log *Log) (prometheus.Matrix, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	value, warnings, _, err := h.api.QueryRange(ctx, query, r)
	for _, warning := range warnings {
		err = cmp.Or(err, log.Warn(model.Warning{Kind: "Prometheus", Message: "Prometheus: " + warning}))
	}
	matrix, _ := value.(prometheus.Matrix)
	return matrix, err
}

// serverOf names a replica by the labels that Prometheus gives a target.
func serverOf(labels prometheus.Metric) string {
	var parts []string
	for _, name := range []prometheus.LabelName{"cluster", "namespace", "job", "pod", "instance"} {
		parts = append(parts, string(labels[name]))
	}
	return strings.Join(lo.Compact(parts), "/")
}
