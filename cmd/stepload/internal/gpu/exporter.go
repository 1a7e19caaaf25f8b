package gpu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"stepcheck/model"
	"stepcheck/parse"
)

// exporterSource scrapes dcgm-exporter.
func exporterSource(address string, period time.Duration) source {
	return source{name: "dcgm-exporter", run: func(ctx context.Context, emit func(parse.Sample)) error {
		tick := time.NewTicker(period)
		defer tick.Stop()
		for {
			samples, err := scrape(ctx, address)
			if err != nil {
				return err
			}
			for _, s := range samples {
				emit(s)
			}
			select {
			case <-ctx.Done():
				return ctx.Err()
			case <-tick.C:
			}
		}
	}}
}

func scrape(ctx context.Context, address string) ([]parse.Sample, error) {
	const maxPage = 16 << 20
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, errors.Unwrap(err) // without the URL, which may hold a password
	}
	if strings.Trim(request.URL.Path, "/") == "" {
		request.URL.Path = "/metrics"
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("it answers %s", response.Status)
	}
	return parseMetrics(io.LimitReader(response.Body, maxPage))
}

// metricLine matches a field's name, its GPU and its value.
var metricLine = regexp.MustCompile(`(?m)^DCGM_FI_DEV_(\w+)\{(?:.*, *)?gpu="(\d{1,9})".*\} +(\S+)`)

// parseMetrics returns a sample for each GPU. A GPU that is shared among pods or MIG
// instances has each of its readings several times over, and they are not added up.
func parseMetrics(page io.Reader) ([]parse.Sample, error) {
	text, err := io.ReadAll(page)
	if err != nil {
		return nil, err
	}
	found := map[int]parse.Sample{}
	for _, metric := range metricLine.FindAllStringSubmatch(string(text), -1) {
		index, _ := strconv.Atoi(metric[2]) // a few digits
		s := found[index]
		s.GPU = index
		v := reading(metric[3])
		if v.Known {
			setField(&s, metric[1], v.Value)
		}
		found[index] = s
	}
	if len(found) == 0 {
		return nil, errors.New("the page has no DCGM_FI_DEV_ metric of any GPU")
	}
	return slices.SortedFunc(maps.Values(found), func(a, b parse.Sample) int { return a.GPU - b.GPU }), nil
}

// setField knows each field by its old name and by that of dcgm-exporter 4.9, which
// changed several units too.
func setField(s *parse.Sample, name string, v float64) {
	switch name {
	case "POWER_USAGE", "BOARD_POWER_WATTS":
		s.Power = model.Some(v)
	case "TOTAL_ENERGY_CONSUMPTION":
		s.Energy = model.Some(v / 1000)
	case "GPU_ENERGY_JOULES_TOTAL":
		s.Energy = model.Some(v)
	case "GPU_TEMP", "GPU_TEMP_CELSIUS":
		s.Temperature = model.Some(v)
	case "MEMORY_TEMP", "MEMORY_TEMP_CELSIUS":
		s.MemoryTemp = memoryTemp(v)
	case "SM_CLOCK":
		s.Clock = model.Some(v)
	case "SM_CLOCK_HERTZ":
		s.Clock = model.Some(v / 1e6)
	case "MEM_CLOCK":
		s.MemoryClock = model.Some(v)
	case "MEMORY_CLOCK_HERTZ":
		s.MemoryClock = model.Some(v / 1e6)
	case "GPU_UTIL":
		s.Utilization = model.Some(v)
	case "GPU_UTIL_RATIO":
		s.Utilization = model.Some(v * 100)
	case "MEM_COPY_UTIL":
		s.MemoryUtil = model.Some(v)
	case "MEMORY_UTIL_RATIO":
		s.MemoryUtil = model.Some(v * 100)
	case "CLOCK_THROTTLE_REASONS", "CLOCKS_EVENT_REASONS":
		s.Throttle = model.Some(parse.Throttle(v))
	}
}
