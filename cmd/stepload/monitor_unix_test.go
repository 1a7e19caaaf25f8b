//go:build unix

package main

import (
	"io"
	"math"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"sync"
	"testing"
)

func (r *rig) load(url string, flags ...string) *rigJob {
	return r.start("stepload", append([]string{"run", "--url", url, "--out", "out", "--json", "--prompt-tokens", "10", "--output-tokens", "20"}, flags...)...)
}

func TestRunReportsJoulesPerToken(t *testing.T) {
	r := newRig(t)
	url := r.serve("")
	stdout, stderr := r.load(url, "-n", "16", "-c", "1", "--telemetry", "nvidia-smi", "--telemetry-interval", "600ms").ends(0)
	var got map[string]any
	r.decode(stdout, &got)
	seconds, _ := got["duration"].(float64)
	for key, want := range map[string]float64{
		"mean_power_w": 300 + 100, "energy_j": 400 * seconds, "joules_per_output_token": 400 * seconds / (16 * 20),
		"max_gpu_temp_c": 61, "max_memory_temp_c": 55, "mean_sm_clock_mhz": 1980, "idle_gpus": 1,
	} {
		if v, ok := got[key].(float64); !ok || math.Abs(v/want-1) > 1e-4 {
			t.Errorf("%s: got %v, want %v", key, got[key], want)
		}
	}
	r.match(r.read("out/telemetry.csv"), `^\d{10}\.\d{3},0,300,,61,55,1980,2619,97,43,power-cap$`, `,1,100,,40,,1980,2619,0,0,idle$`)
	r.match(stderr, `energy includes GPUs that were idle throughout \(1\)`)
	stdout, _ = r.start("stepload", "report", "out").ends(0)
	r.match(stdout, `Mean power of all GPUs \(W\) +400`)

	r.load(url, "-n", "1").ends(0)
	if r.read("out/telemetry.csv") != "" {
		t.Error("the earlier run's telemetry lies beside the new run's records")
	}
	stdout, _ = r.start("stepload", "report", "out/earlier").ends(0)
	r.match(stdout, `Mean power of all GPUs \(W\) +400`)
}

func TestRunKeepsMissingReadingsMissing(t *testing.T) {
	r := newRig(t)
	job := r.load(r.serve(""), "--duration", "10m", "-c", "1", "--telemetry", "auto", "--telemetry-interval", "20ms")
	r.untilLoaded("out")
	r.until("the sampler has been restarted", func() bool { return strings.Count(r.read("out/telemetry.csv"), ",47,") >= 3 })
	job.signal(os.Interrupt)
	_ = job.cmd.Wait()
	r.match(r.read("out/telemetry.csv"), `\Atime_s,.*\n([\d.]+,0,,,47,,,,,,\n)+\z`)
	if stdout := job.stdout.String(); !strings.Contains(stdout, "completed") || strings.Contains(stdout, "energy") || strings.Contains(stdout, "power") {
		t.Errorf("figures with no readings behind them:\n%s", stdout)
	}
	if stderr := job.stderr.String(); strings.Count(stderr, "dcgmi stopped (exit status 1)") != 1 {
		t.Errorf("want one warning:\n%s", stderr)
	}
}

func TestSweepExportsLive(t *testing.T) {
	r := newRig(t)
	var mu sync.Mutex
	var sent strings.Builder
	collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, request *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		_, _ = io.Copy(&sent, request.Body)
	}))
	defer collector.Close()
	port := reservePort(t)

	r.env = append(r.env, "APPLICATIONINSIGHTS_CONNECTION_STRING=InstrumentationKey=key-123;IngestionEndpoint="+collector.URL)
	r.write("plan.yaml", "telemetry: nvidia-smi\napp-insights: true\nhost-label: vm7\nprometheus: "+port+
		"\nservers: ["+standinServer+"]\nworkloads: [{name: w, concurrency: 1, duration: 10m, output-tokens: 5}]")
	job := r.sweep()
	r.untilLoaded("out/points/a/w/once")
	var page []byte
	r.until("a request is exported", func() bool {
		if response, err := http.Get("http://127.0.0.1:" + port + "/metrics"); err == nil {
			page, _ = io.ReadAll(response.Body)
			response.Body.Close()
		}
		return strings.Contains(string(page), `gpu="1"`) && regexp.MustCompile(`per_output_token_seconds_count\S* [1-9]`).Match(page) // a late reply is one event
	})
	r.match(string(page), `^stepload_gpu_power_watts{gpu="1",host="vm7"} 100$`, `^stepload_point_info{host="vm7",point="a/w/once"} 1$`)
	stdout, stderr := job.signal(os.Interrupt).ends(2)

	mu.Lock()
	defer mu.Unlock()
	r.match(sent.String(), `"name":"power_vm7"`, `"name":"temp_vm7"`, `"name":"memp_vm7"`, `"name":"latency_vm7"`, `"name":"latency1_vm7"`, `"point":"a/w/once"`)
	if strings.Contains(stdout+stderr, "key-123") {
		t.Error("the key was printed")
	}
}

func TestRunOutlastsACollectorThatHangs(t *testing.T) {
	r := newRig(t)
	collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, request *http.Request) {
		_, _ = io.Copy(io.Discard, request.Body)
		<-request.Context().Done()
	}))
	defer collector.Close()
	r.env = append(r.env, "APPLICATIONINSIGHTS_CONNECTION_STRING=InstrumentationKey=k;IngestionEndpoint="+collector.URL)
	stdout, stderr := r.load(r.serve(""), "-n", "4", "-c", "1", "--app-insights", "--app-insights-interval", "10ms").ends(0)
	r.match(stdout, `"completed": 4,`)
	r.match(stderr, `Application Insights did not take \d+ data points`)
}
