package subscribe

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"strings"
	"time"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/projector/load/record"
)

const (
	// pollEvery is far below the time in which the server fills its buffer of 1,000 records.
	pollEvery = 200 * time.Millisecond
	// lastPollLimit is how long the end waits for the records that are left.
	lastPollLimit = 5 * time.Second
)

// trtllmSource polls trtllm-serve, whose /metrics hands out the iteration stats since the last call.
func trtllmSource(url string) (Source, error) {
	configs, err := backend.Configure(backend.Options{URL: strings.TrimSuffix(strings.TrimRight(url, "/"), "/metrics")})
	if err != nil {
		return Source{}, err
	}
	config := configs[0]
	return Source{name: config.Address(), format: "trtllm-stats", read: func(ctx context.Context, lines io.Writer) error {
		defer config.Close()
		polling, cancel := context.WithCancel(context.WithoutCancel(ctx))
		defer cancel()
		defer context.AfterFunc(ctx, func() { time.AfterFunc(lastPollLimit, cancel) })()
		for more := true; ; more = backend.Pause(ctx, pollEvery) {
			err := poll(polling, config, json.NewEncoder(lines))
			if err != nil || !more {
				return err
			}
		}
	}}, nil
}

func poll(ctx context.Context, config *backend.Config, lines *json.Encoder) error {
	var records []json.RawMessage
	err := config.Ask(ctx, config.RootRoute("/metrics"), nil, &records)
	if err != nil {
		cause, why := config.Explain(err)
		switch {
		case cause == record.Malformed:
			return errors.New("its /metrics is not TensorRT-LLM's list of iteration stats; for vLLM, see 'stepload recorder'")
		case cause == record.TLS || strings.HasPrefix(string(cause), "http_4"):
			return errors.New(why)
		}
		return absentError{errors.New(why)}
	}
	for _, r := range records {
		err := lines.Encode(r)
		if err != nil {
			return err
		}
	}
	return nil
}
