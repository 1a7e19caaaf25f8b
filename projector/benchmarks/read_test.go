package benchmarks_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"stepcheck/model"
	"stepcheck/projector/benchmarks"
)

const header = "model,device,isl,osl,concurrency,requests,tpot_ms"

func read(t *testing.T, dir, text string) ([]benchmarks.Result, error) {
	t.Helper()
	path := filepath.Join(dir, "results")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return benchmarks.Read(t.Context(), []string{path}, benchmarks.Given{}, func(model.Warning) error { return nil })
}

func TestResultsThatCannotBePlayedAreRefused(t *testing.T) {
	const object = `{"model_id": "m", "device": "d", "mean_tpot_ms": 8, "completed": 1, `
	for text, want := range map[string]string{
		header + "\nm,d,-16,4,1,2,8":                           "isl: -16 is not a whole number from 0",
		header + "\nm,d,1e9,4,1,2,8":                           "with counts from 1 to 16777216",
		header + "\nm,d,16,4,1,1e9,8":                          "limit of 30 million requests",
		header + ",range_ratio\nm,d,16,4,1,2,8,80":             "at most 1",
		header + "\n" + strings.Repeat("9", 9<<20):             "limit of 8 MiB",
		object + `"input_lens": [-1], "output_lens": [2]}`:     "are not a request's lengths",
		object + `"request_rate": "fast"}`:                     `request_rate: "fast" is not a number`,
		object + `"input_lens": "many"}`:                       `input_lens: it must be a list`,
		object + `"total_input_tokens": 1e18, "output_lens": `: "is the file cut short?",
	} {
		if _, err := read(t, t.TempDir(), text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.100q: got %v, want %q", text, err, want)
		}
	}
}

// FuzzResults checks that a result which is accepted has a load, and no figure that could not have been measured.
func FuzzResults(f *testing.F) {
	f.Add(header + ",range_ratio,tp,ep,kind,speculative,rate,ttft_ms\nm,d,\"1,024\",4,1,2,8.5,0.8,2,2,step,3,,20\n")
	f.Add(`[{"model_id": "m", "device": "d", "tp": "2", "completed": 2, "request_rate": 1, "burstiness": 2, "input_lens": [9, 30], "output_lens": [2, 3], "mean_tpot_ms": 8}]`)
	f.Add(`{"schema": "stepload.summary/1", "model_id": "m", "device": "d", "completed": 2, "total_input_tokens": 9, "total_output_tokens": 4, "mean_ttft_ms": 8, "traffic": {"arrival": "burst"}}`)
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, text string) {
		results, _ := read(t, dir, text)
		for _, r := range results {
			m := r.Measured
			measured := m.TPOT.Known || m.TTFT.Known || m.Throughput.Known
			if !measured || min(m.TPOT.Or(1), m.TTFT.Or(1), m.Throughput.Or(1)) <= 0 || r.Load.Trace == "" && r.Load.PromptTokens.IsZero() {
				t.Errorf("%q gives %+v", text, r)
			}
		}
	})
}
