package main

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"stepcheck/cmd/internal/cli"
)

type legacyOutcome struct {
	status              int
	stdout, stderr, log string
}

// runLegacy runs the command against a stand-in, with a results file that has a line already.
func runLegacy(t *testing.T, server *standIn, flags string) legacyOutcome {
	t.Helper()
	log := filepath.Join(t.TempDir(), "log")
	if err := os.WriteFile(log, []byte("earlier\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	host, port, _ := strings.Cut(strings.TrimPrefix(server.URL, "http://"), ":")
	args := []string{"stepload", "legacy", "--host", host, "--port", port, "--tokenizer", standInTokenizer(t), "--results_filename", log}
	var stdout, stderr bytes.Buffer
	status := program().Run(t.Context(), &cli.Env{Args: append(args, strings.Fields(flags)...), Stdout: &stdout, Stderr: &stderr})
	logged, _ := os.ReadFile(log)
	return legacyOutcome{status, stdout.String(), stderr.String(), string(logged)}
}

const legacyRandom = " --gen_random_prompts --random_prompt_count 4 --random_prompt_lens_mean 20 --random_prompt_lens_range 0 "

func TestLegacyLineAndTable(t *testing.T) {
	t.Setenv("NAIVE_HF_BS", "2")
	for name, c := range map[string]struct {
		server string
		tokens int // of a reply
	}{
		"vLLM": {"vllm", 10}, "HfTextGenerationInference": {"tgi", 10}, "NaiveHfPipeline": {"naive-hf", 10},
		"RayGen": {"raygen", 9}, "FasterTransformer": {"fastertransformer", 10},
	} {
		got := runLegacy(t, startStandIn(t, c.server, works), "--backend "+name+legacyRandom+"--fixed_max_tokens 10 --log_latencies")
		line := fmt.Sprintf(`backend %s dur_s \d+\.\d\d tokens_per_s (\d+\.\d\d) qps (\d+\.\d\d) successful_responses 4 prompt_token_count 80 response_token_count %d, `+
			`median_token_latency=([\d.]+), median_e2e_latency=([\d.]+) all_e2e_latencies=\[([\d.]+), ([\d.]+), ([\d.]+), ([\d.]+)\] all_per_token_latencies=\[.*\]\n`, name, 4*c.tokens)
		want := regexp.MustCompile(`^Starting with backend=` + name + `, num_prompts=4, allow_variable_generation_length=False\ntraffic distribution=burst, qps=inf\n` + line +
			`\+-{16}(?:\+-{21}){3}\+-{11}\+-{11}\+\n` +
			`\| Total Time \(s\) \| Query Time \(50%ile\) \| Query Time \(90%ile\) \| Query Time \(99%ile\) \| Query/sec \| Token/sec \|\n` +
			`[-+]+\n\| +[\d.]+ \| +(\d+\.\d{3}) (?:\| +\d+\.\d{3} ){4}\|\n[-+]+\n$`)
		match := want.FindStringSubmatch(got.stdout)
		if got.status != 0 || match == nil || !regexp.MustCompile("^earlier\n"+line+"$").MatchString(got.log) {
			t.Fatalf("%s: %+v", name, got)
		}
		var n []float64
		for _, text := range match[1:] {
			number, _ := strconv.ParseFloat(text, 64)
			n = append(n, number)
		}
		latencies := slices.Sorted(slices.Values(n[4:8]))
		median := (latencies[1] + latencies[2]) / 2
		for what, pair := range map[string][2]float64{
			"tokens a request": {n[0] / n[1], float64(20 + c.tokens)}, "median per token": {n[2] * float64(c.tokens), median},
			"median": {n[3], median}, "the table's median": {n[8], median},
		} {
			if max(pair[0]-pair[1], pair[1]-pair[0]) > 0.0006+0.01*pair[1] {
				t.Errorf("%s: %s is %g, want %g", name, what, pair[0], pair[1])
			}
		}
	}
}

func TestLegacySendsAFileAsTheScriptDoes(t *testing.T) {
	path := filepath.Join(t.TempDir(), "prompts")
	if err := os.WriteFile(path, []byte(`"one two"`+"\n"+`"red\n green blue"`+"\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	server := startStandIn(t, "vllm", works)
	got := runLegacy(t, server, "-v --backend vLLM --distribution uniform --qps 50 --fixed_max_tokens 3 --prompts_filename "+path)
	var bodies []string
	for _, r := range server.Requests() {
		bodies = append(bodies, fmt.Sprintf("%q %v", r.Prompt, []any{r.Body["temperature"], r.Body["max_tokens"], r.Body["stream"], len(r.Body)}))
	}
	slices.Sort(bodies)
	if want := []string{`"one two" [0.2 3 false 4]`, `"red\n green blue" [0.2 3 false 4]`}; !slices.Equal(bodies, want) ||
		!strings.Contains(got.stdout, "distribution=uniform, qps=50.0\ncheck_len actual [3, 3]\n") {
		t.Errorf("sent %q; %+v", bodies, got)
	}
}

func TestLegacyLengths(t *testing.T) {
	server := startStandIn(t, "vllm", works)
	const exit = "--backend vLLM --print-generation-lens-and-exit --gen_random_prompts "
	got := runLegacy(t, server, exit+"--random_prompt_count 1 --random_prompt_lens_mean 2000 --fixed_max_tokens 100")
	if want := "truncating long prompt+gen_len prompt_len=2000 gen_len=100\nprompt_lens=[2000]\nresponse_lens=[48]\nExiting...\n"; got.stdout != want {
		t.Errorf("%+v", got)
	}
	for shape, want := range map[string]string{"uniform": "[3 4 5 6 7] [4 5 6]", "exponential": "[3 4 5 6 7] [1 2 3]", "capped_exponential": "[3 4 5 6 7] [1 2 3]"} {
		flags := exit + "--random_prompt_count 200 --random_prompt_lens_mean 5 --random_prompt_lens_range 5 --allow_variable_generation_length " +
			"--variable_response_lens_mean 5 --variable_response_lens_range 3 --variable_response_lens_distribution " + shape
		stdout := runLegacy(t, server, flags).stdout
		var seen []any
		for _, line := range strings.Split(stdout, "\n")[:2] {
			seen = append(seen, slices.Compact(slices.Sorted(slices.Values(regexp.MustCompile(`\d+`).FindAllString(line, -1)))))
		}
		if got := fmt.Sprintf("%v %v", seen...); got != want || stdout != runLegacy(t, server, flags).stdout {
			t.Errorf("%s: drew %s, want %s, and the same each time", shape, got, want)
		}
	}
	if len(server.Requests()) > 0 {
		t.Error("requests were sent")
	}
}

func TestLegacyFailures(t *testing.T) {
	server := startStandIn(t, "tgi", refuses)
	for _, c := range []struct {
		flags  string
		status int
		want   string
	}{
		{legacyRandom + "--fixed_max_tokens 5", 2, troubleText},
		{legacyRandom + "--fixed_max_tokens 5 --fail_on_response_failure", 1, "4 of 4 requests failed"},
		{legacyRandom, 2, "either --allow_variable_generation_length"},
		{"--fixed_max_tokens 5", 2, "either --prompts_filename"},
		{legacyRandom + "--fixed_max_tokens 5 --max-model-len 20", 2, "no room"},
	} {
		got := runLegacy(t, server, "--backend HfTextGenerationInference "+c.flags)
		if got.status != c.status || !strings.Contains(got.stderr, c.want) || got.log != "earlier\n" {
			t.Errorf("%s: %+v", c.flags, got)
		}
	}
}
