package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/samber/lo"
	"google.golang.org/grpc/test/bufconn"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/cmd/stepload/internal/serve"
	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
	"stepcheck/projector/serving"
	"stepcheck/testdata/need"
)

// emulator starts stepload serve on a free port, and returns its URL.
func emulator(t testing.TB, args ...string) string {
	t.Helper()
	server := exec.CommandContext(t.Context(), "stepload", append([]string{"serve", "--port", "0"}, args...)...)
	stdout, err := server.StdoutPipe()
	if err == nil {
		err = server.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = server.Wait() })
	url, err := bufio.NewReader(stdout).ReadString('\n')
	if err != nil {
		t.Fatalf("serve %v printed no URL: %v", args, err)
	}
	return strings.TrimSpace(url)
}

// outputOf runs a program that must succeed.
func outputOf(t testing.TB, program string, args ...string) []byte {
	t.Helper()
	var stderr strings.Builder
	command := exec.CommandContext(t.Context(), program, args...)
	command.Stderr = &stderr
	out, err := command.Output()
	if err != nil {
		t.Fatalf("%s %v: %v\n%s%s", program, args, err, out, &stderr)
	}
	return out
}

// numbersIn returns the numbers at the top of a JSON object.
func numbersIn(t testing.TB, data []byte) map[string]float64 {
	t.Helper()
	var all map[string]any
	if err := json.Unmarshal(data, &all); err != nil {
		t.Fatalf("%v in %s", err, data)
	}
	numbers := map[string]float64{}
	for key, value := range all {
		if n, ok := value.(float64); ok {
			numbers[key] = n
		}
	}
	return numbers
}

func steploadNumbers(t testing.TB, line string, more ...string) map[string]float64 {
	t.Helper()
	return numbersIn(t, outputOf(t, "stepload", append(strings.Fields(line+" --json"), more...)...))
}

func TestOpenAIClientStreamsFromServe(t *testing.T) {
	python := need.Python(t, "openai")
	url := emulator(t, "-m", "llama-3.1-8b", "-d", "h100-sxm", "--max-model-len", "100")
	got := string(outputOf(t, python, "testdata/openai_client.py", url))
	const want = `llama-3.1-8b
completion ' this is not a real' length 3 5
chat ' this is not' length 2 3
whole ' this is' length
BadRequestError NotFoundError
`
	if strings.ReplaceAll(got, "\r", "") != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}

// The clock is virtual and the connections are in memory, so the figures do not hang on the machine that runs the test.
func TestRunAgainstServeAgreesWithSimulate(t *testing.T) {
	const hardware = "model: llama-3.1-8b, device: l4, max-num-batched-tokens: 256"
	for _, workload := range []string{
		"rate: 4, arrival: uniform, requests: 8, prompt-tokens: 1500-2500, output-tokens: 10-30, prefix-tokens: 300",
		"rate: 0.2, requests: 12, turns: 3, think: 1s, prompt-tokens: 100-400, output-tokens: 5", // mostly idle, so the front end shows
	} {
		simulated := steploadNumbers(t, "simulate --no-files --"+strings.NewReplacer(": ", "=", ", ", " --").Replace(hardware+", "+workload))
		var spec model.Spec
		var o drive.Options
		for setting := range strings.SplitSeq(hardware, ", ") {
			name, value, _ := strings.Cut(setting, ": ")
			lo.Must0(spec.Set(name, value))
		}
		lo.Must0(document.Decode(strings.NewReader("{url: 127.0.0.1, "+workload+"}"), "", &o))
		m := lo.Must(scenario.Open(perfmodel.Flags{}, spec, nil))
		synctest.Test(t, func(t *testing.T) {
			listener, server := bufconn.Listen(1<<20), serve.New(lo.Must(serving.NewEngine(m.Limits, m.Projector)), m.FrontEnd, "m", nil)
			go func() { _ = server.Serve(t.Context(), listener) }()
			o.Server.Dial = func(ctx context.Context, _, _ string) (net.Conn, error) { return listener.DialContext(ctx) }
			measured := numbersIn(t, lo.Must(json.Marshal(lo.Must(drive.Run(t.Context(), o, drive.Setup{})))))
			for _, key := range []string{"duration", "total_cached_tokens", "output_throughput", "mean_ttft_ms", "mean_tpot_ms", "mean_e2el_ms", "p99_e2el_ms"} {
				if !(math.Abs(measured[key]/simulated[key]-1) <= 0.005) {
					t.Errorf("%s: %s is %g, and %g in the simulation", workload, key, measured[key], simulated[key])
				}
			}
			if own := serversITL(t, o.Server); !(math.Abs(own/measured["mean_itl_ms"]-1) <= 0.001) {
				t.Errorf("%s: the mean ITL is %g ms at /metrics, and %g ms at the client", workload, own, measured["mean_itl_ms"])
			}
		})
	}
}

// serversITL returns the mean of all that a server's /metrics has counted, in ms.
func serversITL(t *testing.T, o backend.Options) float64 {
	config := lo.Must(backend.Keyless(o))
	defer config.Close()
	page := lo.Must(config.Get(t.Context(), "/metrics"))
	value := func(suffix string) float64 {
		return lo.Must(strconv.ParseFloat(string(regexp.MustCompile(`inter_token_latency_seconds_` + suffix + `\S* (\S+)`).FindSubmatch(page)[1]), 64))
	}
	return 1e3 * value("sum") / value("count")
}

func TestTheRateThatASearchFindsIsTheLimit(t *testing.T) {
	const load = "simulate --no-files -m llama-3.1-8b -d l40s -n 1000 --output-tokens 30 --objective ttft=300ms,tpot=60ms"
	var found struct{ Targets []struct{ Rate float64 } }
	if err := json.Unmarshal(outputOf(t, "stepload", strings.Fields(load+" --search --json")...), &found); err != nil {
		t.Fatal(err)
	}
	rate := found.Targets[0].Rate
	at := steploadNumbers(t, load, "--rate", fmt.Sprint(rate))["attainment_pct"]
	above := steploadNumbers(t, load, "--rate", fmt.Sprint(rate*1.03))["attainment_pct"]
	if at < 90 || above >= 90 {
		t.Errorf("%g%% of requests are good at %g req/s, and %g%% just above", at, rate, above)
	}
}

// The real run is that of ../shared/data/README.md: 6,589 steps in 60.06 s. The calibration
// has not seen it.
func TestSimulateForetellsARealRun(t *testing.T) {
	data, dir := need.Shared(t, "data/steps/b300-dense"), t.TempDir()
	stepcheck := filepath.Join(dir, "stepcheck.exe")
	outputOf(t, need.Program(t, "go"), "build", "-o", stepcheck, "../stepcheck")
	suite, calibration := filepath.Join(dir, "suite.yaml"), filepath.Join(dir, "calibration.json")
	runs := "runs:\n"
	for tp := 1; tp <= 2; tp++ {
		runs += fmt.Sprintf("- {log: %q, model: qwen3-32b, device: b300, tp: %d}\n", filepath.Join(data, fmt.Sprintf("tp%d.csv", tp)), tp)
	}
	if err := os.WriteFile(suite, []byte(runs), 0o600); err != nil {
		t.Fatal(err)
	}
	outputOf(t, stepcheck, "calibrate", "--suite", suite, "--out", calibration)

	got := steploadNumbers(t, "simulate --concurrency 32 --max-num-batched-tokens 8192 -m qwen3-32b -d b300 -g 4",
		"--trace", filepath.Join(data, "tp4.requests.csv"), "--calibration", calibration, "--out", dir)
	t.Logf("%g steps in %g s", got["steps"], got["duration"])
	if math.Abs(got["steps"]/6589-1) > 0.01 || math.Abs(got["duration"]/60.06-1) > 0.04 {
		t.Error("want 6,589 steps within 1%, and 60.06 s within 4%")
	}

	// The log names its deployment, and proves nothing: the model that made it scores 100%.
	replay := outputOf(t, stepcheck, "replay", filepath.Join(dir, "steps.jsonl"), "--calibration", calibration, "--no-files", "--json")
	figures := numbersIn(t, replay)
	if figures["steps"] != got["steps"] || math.Abs(figures["efficiency"]-1) > 1e-4 || !strings.Contains(string(replay), `"simulated": true`) {
		t.Errorf("the replay of the step log gave %s", replay)
	}
}

// In GPT-2's vocabulary each of these words is one token. The second prompt shares two
// blocks of two with the first, and the third is the first again, less its last block.
func TestSimulateFindsThePrefixesOfTexts(t *testing.T) {
	vocabulary, prompts := need.Tool(t, "tokenizers/gpt2.json"), filepath.Join(t.TempDir(), "prompts.txt")
	if err := os.WriteFile(prompts, []byte("one two three four five six\none two three four five ten\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	got := steploadNumbers(t, "simulate --no-files -m llama-3.1-8b -d l4 -n 3 --block-size 2", "--prompts", prompts, "--tokenizer", vocabulary)
	if got["total_input_tokens"] != 18 || got["total_cached_tokens"] != 8 {
		t.Errorf("%g tokens in, of which %g cached; want 18 and 8", got["total_input_tokens"], got["total_cached_tokens"])
	}
}
