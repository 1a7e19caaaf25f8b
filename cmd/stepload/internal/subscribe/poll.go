package subscribe

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector/load/record"
)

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
			text, err := config.Scrape(context.WithoutCancel(ctx))
			pause := log.Every
			switch {
			case err != nil:
				return scrapeFailure(config, err)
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

func scrapeFailure(config *backend.Config, err error) error {
	cause, why := config.Explain(err)
	switch {
	case cause == record.HTTPStatus(404):
		return fmt.Errorf("%s; SGLang needs --enable-metrics", why)
	case cause == record.TLS || strings.HasPrefix(string(cause), "http_4"):
		return errors.New(why)
	}
	return absentError{errors.New(why)}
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
