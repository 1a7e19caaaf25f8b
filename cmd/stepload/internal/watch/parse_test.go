package watch

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"stepcheck/parse"
)

// rows returns samples as the telemetry file has them, less their times.
func rows(t *testing.T, samples ...parse.Sample) string {
	var file strings.Builder
	w, err := parse.NewTelemetryWriter(&file)
	file.Reset()
	for _, s := range samples {
		if err == nil {
			err = w.Write(s)
		}
	}
	if err != nil {
		t.Fatal(err)
	}
	return strings.TrimSpace(strings.ReplaceAll(file.String(), "0.000,", ""))
}

func TestProgramsRows(t *testing.T) {
	for _, c := range []struct {
		parse      func(string) (parse.Sample, bool)
		line, want string
	}{
		{parseDCGMI, "GPU 3     312.500   61   55   1980   2619   97   43   36   8123456", "3,312.5,8123.456,61,55,1980,2619,97,43,power-cap sw-thermal"},
		{parseDCGMI, "GPU 0     N/A       61   0    N/A    N/A    0    0    0    81234...", "0,,,61,,,,0,0,none"},
		{parseDCGMI, "GPU 1     312.500        55   1980   2619   97   43   36   8123456", "1,,,,,,,,,"}, // a blank shifts the rest
		{parseDCGMI, "GPU 1", "1,,,,,,,,,"},
		{parseDCGMI, "GPU-I 7   312.500   61   55   1980   2619   97   43   36   8123456", ""},
		{parseDCGMI, "#Entity   POWER TMPTR MMTMP SMCLK MMCLK GPUTL MCUTL DVCCTR TOTEC", ""},
		{parseDCGMI, "ID         W     C     C                                    mJ", ""},
		{parseDCGMI, "GPU is lost", ""},
		{parseSMI, "2, 71.35, 33, 41, 345, 2619, 0, 0, 0x0000000000000001", "2,71.35,,33,41,345,2619,0,0,idle"},
		{parseSMI, "0, [Not Supported], 33, N/A, nan, [Unknown Error], 5, 1, [N/A]", "0,,,33,,,,5,1,"},
		{parseSMI, `Field "temperature.memory" is not a valid field to query.`, ""},
	} {
		got := ""
		if s, ok := c.parse(c.line); ok {
			got = rows(t, s)
		}
		if got != c.want {
			t.Errorf("%q: got %q, want %q", c.line, got, c.want)
		}
	}
}

func TestExporterInBothNamings(t *testing.T) {
	pages := []map[string]string{{
		"POWER_USAGE": "312.5", "TOTAL_ENERGY_CONSUMPTION": "8123000", "GPU_TEMP": "61", "MEMORY_TEMP": "55",
		"SM_CLOCK": "1980", "MEM_CLOCK": "2619", "GPU_UTIL": "75", "MEM_COPY_UTIL": "50", "CLOCK_THROTTLE_REASONS": "4",
	}, {
		"BOARD_POWER_WATTS": "312.5", "GPU_ENERGY_JOULES_TOTAL": "8123", "GPU_TEMP_CELSIUS": "61", "MEMORY_TEMP_CELSIUS": "55",
		"SM_CLOCK_HERTZ": "1.98e+09", "MEMORY_CLOCK_HERTZ": "2619000000", "GPU_UTIL_RATIO": "0.75", "MEMORY_UTIL_RATIO": "0.5", "CLOCKS_EVENT_REASONS": "4",
	}}
	for _, page := range pages {
		exporter := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != "/metrics" {
				return
			}
			fmt.Fprintln(w, "# TYPE DCGM_FI_DEV_MEMORY_TEMP gauge\n"+`DCGM_FI_DEV_MEMORY_TEMP{UUID="GPU-b", vgpu="5", gpu="10"} 9223372036854775794`)
			for name, value := range page {
				for _, pod := range []string{"a", "b"} {
					fmt.Fprintf(w, "DCGM_FI_DEV_%s{gpu=\"2\",modelName=\"NVIDIA H100 80GB HBM3\",pod=%q} %s\n", name, pod, value)
				}
			}
		}))
		defer exporter.Close()
		samples, err := scrape(t.Context(), exporter.URL)
		if got, want := rows(t, samples...), "2,312.5,8123,61,55,1980,2619,75,50,power-cap\n10,,,,,,,,,"; err != nil || got != want {
			t.Errorf("got %q, %v; want %q", got, err, want)
		}
		if _, err := scrape(t.Context(), exporter.URL+"/other"); err == nil {
			t.Error("a page with no metrics passed")
		}
	}
}

// scrape returns the samples of the exporter's first page.
func scrape(ctx context.Context, address string) (samples []parse.Sample, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	err = exporterSource(address, time.Hour).run(ctx, func(s parse.Sample) {
		samples = append(samples, s)
		cancel()
	})
	if errors.Is(err, context.Canceled) {
		err = nil
	}
	return samples, err
}
