package parse_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"stepcheck/parse"
)

// An example is a log and all that must come of it.
type example struct {
	name, log string
	options   parse.Options
	steps     string // as brief writes them
	warnings  string // their kinds
	err       string // a part of it
}

func checkExamples(t *testing.T, examples []example) {
	t.Helper()
	for _, e := range examples {
		t.Run(e.name, func(t *testing.T) {
			got := read(e.log, e.options)
			if (got.err == nil) != (e.err == "") || !strings.Contains(fmt.Sprint(got.err), e.err) {
				t.Fatalf("error %v, want %q", got.err, e.err)
			}
			if got.brief() != e.steps || got.kinds() != e.warnings {
				t.Errorf("got  %s; %v\nwant %s; %s", got.brief(), got.warnings, e.steps, e.warnings)
			}
		})
	}
}

// block writes the lines of a step of one request, each behind the prefix. An empty time is left out.
func block(prefix string, context int, time string) string {
	lines := fmt.Sprintf("%[1]stotal_requests_num: 1\n%[1]s  request id: a\n%[1]s  context_len: %d\n%[1]s  num_scheduled_token: 1\n", prefix, context)
	if time != "" {
		lines += prefix + "execution time: " + time + "\n"
	}
	return lines
}

func TestScheduler(t *testing.T) {
	const core, tool = "INFO 08-25 10:31:19 [core.py:1] ", "INFO 08-25 10:31:19 [tools.py:2] "
	checkExamples(t, []example{
		{name: "another timer in the process", log: block(core, 5, "") + tool + "execution time: 3 ms\n" + core + "execution time: 20 ms\n", steps: "5+1 @20"},
		{name: "and the step's own is lost", log: block("", 5, "") + "tool execution time: 3 ms\n" + block("", 6, "20 ms"), steps: "6+1 @20", warnings: "step without a time"},
		{name: "a timer with a word of its own", log: block(core, 5, "") + tool + "Model execution time: 20 ms\n", steps: "5+1 @20"},
		{name: "an unknown prefix", log: block("2025-08-25 10:31:19,123 - vllm - INFO - ", 5, "20 ms"), steps: "5+1 @20"},
		{name: "one line", log: "total_requests_num: 1, request id: a, context_len: 5, num_scheduled_token: 1, execution time: 20 ms\n", steps: "5+1 @20"},
		{name: "thousands", log: block("", 5, "1,234.5 ms") + strings.Replace(block("", 6, "9 ms"), ": 6", ": 2,048", 1) + block("", 7, "20 ms"),
			steps: "7+1 @20", warnings: "step without a time, damaged step"},
		{name: "no unit", log: block("", 5, "20 ms") + block("", 6, "21"), steps: "5+1 @20", warnings: "step without a time"},
		{name: "a crash inside the time", log: block("", 5, "3started") + block("", 6, "21 ms"), steps: "6+1 @21", warnings: "step without a time"},
		{name: "times that lag", log: block("", 5, "") + block("", 6, "20 ms") + "execution time: 21 ms\n" + block("", 7, "22 ms"),
			steps: "7+1 @22", warnings: "step without a time, damaged step"},
		{name: "ranks without a tag", log: strings.Repeat(block("", 5, "20 ms"), 2) + strings.Repeat(block("", 6, "21 ms"), 2) + strings.Repeat(block("", 7, "22 ms"), 2),
			steps: "5+1 @20, 5+1 @20, 6+1 @21, 6+1 @21, 7+1 @22, 7+1 @22", warnings: "repeated steps"},
		{name: "only damage", log: block("", 5, "0 ms"), warnings: "impossible time", err: "no steps can be used (0 idle, 1 skipped)"},
		{name: "better than the stock lines beside it", log: iterationLine(0, traffic(1, 1)[0]) + "\n" + block("", 5, "20 ms"), steps: "5+1 @20"},
		{name: "unless they are asked for", log: block("", 5, "20 ms") + iterationLine(0, traffic(1, 1)[0]) + "\n", options: parse.Options{Format: "vllm"}, steps: "0+200 @10.863"},
		{name: "a format that is not there", log: block("", 5, "20 ms"), options: parse.Options{Format: "trtllm"}, err: "nothing in the log is in the trtllm format"},
		{name: "an unknown format", options: parse.Options{Format: "vlm"}, err: `did you mean "vllm"`},
		{name: "an unknown clock", log: block("", 5, "20 ms"), options: parse.Options{Clock: "device"}, err: `unknown clock "device"; choose from execution`},
	})
}

func TestProcesses(t *testing.T) {
	const rank0, rank1, old, restarted = "(Worker_TP0 pid=1) ", "(Worker_TP1 pid=2) ", "(EngineCore pid=1) ", "(EngineCore pid=2) "
	const ray1, ray2 = "(EngineCore_DP1 pid=1) (RayWorkerWrapper pid=5) ", "(EngineCore_DP1 pid=1) (RayWorkerWrapper pid=6, ip=10.0.0.1) "
	checkExamples(t, []example{
		{name: "rank 1 comes first", log: block(rank1, 5, "21 ms") + block(rank0, 5, "20 ms"), steps: "5+1 @20"},
		{name: "rank 0 is elsewhere", log: block(rank1, 5, "21 ms") + block("(Worker_TP2 pid=3) ", 5, "22 ms"), steps: "5+1 @21"},
		{name: "ranks in two pods", log: block("[pod/a/c] "+rank0, 5, "20 ms") + block("[pod/b/c] "+rank1, 5, "21 ms"), steps: "5+1 @20"},
		{name: "ranks in two pods, the second first", log: block("[pod/b/c] "+rank1, 5, "21 ms") + block("[pod/a/c] "+rank0, 5, "20 ms"), steps: "5+1 @20"},
		{name: "replicas in two pods", log: block("[pod/a/c] "+rank0, 5, "20 ms") + block("[pod/b/c] "+rank0, 9, "21 ms"), steps: "5+1 @20, e1 9+1 @21"},
		{name: "a driver and its worker", log: block("(VllmWorkerProcess pid=2) ", 5, "21 ms") + block("", 5, "20 ms"), steps: "5+1 @20"},
		{name: "ranks restart", log: block(rank0, 5, "20 ms") + block("(Worker_TP1 pid=9) ", 6, "23 ms") + block("(Worker_TP0 pid=8) ", 6, "22 ms"), steps: "5+1 @20, 6+1 @22"},
		{name: "a renamed worker", log: block("(Worker pid=1) "+rank0, 5, "20 ms") + block("(Worker pid=2) "+rank1, 5, "21 ms"), steps: "5+1 @20"},
		{name: "an only worker restarts", log: block("(Worker pid=1) ", 5, "20 ms") + block("(Worker pid=2) ", 6, "21 ms"), steps: "5+1 @20, 6+1 @21"},
		{name: "Ray restarts", log: block(ray1, 5, "20 ms") + banner + block(ray2, 6, "21 ms"), steps: "e1 5+1 @20, e1 6+1 @21"},
		{name: "Ray may have restarted", log: block(ray1, 5, "20 ms") + block(ray2, 6, "21 ms") + block(ray2, 7, "22 ms"), steps: "e1 5+1 @20", warnings: "uneven ranks"},
		{name: "a restart", log: block(old, 5, "") + restarted + "execution time: 9 ms\n" + block(restarted, 6, "21 ms"), steps: "6+1 @21", warnings: "step without a time"},
		{name: "two servers", log: block(old, 5, "20 ms") + block(restarted, 9, "30 ms") + block(old, 6, "21 ms") + block(restarted, 10, "31 ms"),
			steps: "5+1 @20, 9+1 @30, e1 6+1 @21, 10+1 @31", warnings: "several servers"},
		{name: "siblings write at once", log: block("(EngineCore_DP0 pid=1) ", 5, "") + block("(EngineCore_DP1 pid=2) ", 9, "") +
			"(EngineCore_DP0 pid=1) (EngineCore_DP1 pid=2) execution time: 20 ms\nexecution time: 30 ms\n",
			warnings: "step without a time, step without a time", err: "no steps"},
		{name: "Ray", log: block(ray1, 5, "20 ms") + block(ray2, 5, "21 ms") + block(ray1, 6, "") + ray1 + "execution time: 9 ms [repeated 3x across cluster]\n",
			steps: "e1 5+1 @20", warnings: "lines dropped by Ray, step without a time"},
	})
}

func TestXPU(t *testing.T) {
	log := fixture(t, "logs/cases/xpu-trace.log")
	const first, second, third = "0+512 @", ", 512+1 0+64 @", ", 513+1 64+1 @"
	step := func(number, context int) string {
		return fmt.Sprintf("m = 1, step = %d:\n", number) + block("", context, "")
	}
	device := func(number, ms int) string {
		return fmt.Sprintf("step = %d, m = 1, forward device: %d ms\n", number, ms)
	}
	checkExamples(t, []example{
		{name: "forward", log: log, options: parse.Options{Clock: "forward"}, steps: first + "104" + second + "34" + third + "22"},
		{name: "execute-model", log: log, options: parse.Options{Clock: "execute-model"}, steps: first + "105.5" + second + "35.5" + third + "23.5"},
		{name: "no device times", log: strings.ReplaceAll(log, "forward device", "-"), steps: first + "106" + second + "36" + third + "24"},
		{name: "a wrong checksum", log: strings.Replace(log, "token: 64", "token: 6", 1), steps: first + "100" + third + "20", warnings: "damaged step"},
		{name: "numbers start over", log: step(7, 5) + step(0, 6) + device(7, 20) + device(0, 21), steps: "5+1 @20, 6+1 @21"},
		{name: "one number twice", log: step(0, 5) + step(0, 6) + device(0, 20) + step(1, 7) + device(1, 22), steps: "7+1 @22", warnings: "step without a time, step without a time"},
	})
}

func TestTRTLLM(t *testing.T) {
	log := strings.ReplaceAll(fixture(t, "logs/trtllm.log"), "iter = ", "iter = 1") // past the first loop
	lines := strings.SplitAfter(log, "\n")[:3]
	asRank1 := strings.NewReplacer("rank = 0", "rank = 1")
	var same, different string
	for _, line := range lines {
		same += asRank1.Replace(strings.Replace(line, "77.0ms", "99.0ms", 1)) + line
		different += line + asRank1.Replace(strings.ReplaceAll(line, ": 800", ": 700"))
	}
	const older = "iter = %d, global_rank = 0, rank = 0, currank_total_requests = 0/1, elapsed_time = 0.0%[1]ds, timestamp = 2025-06-01 10:00:00, " +
		"num_scheduled_requests: 1, states = {'num_ctx_requests': %d, 'num_ctx_tokens': %d, 'num_generation_tokens': tensor(%d)}\n"
	checkExamples(t, []example{
		{name: "device", log: log, steps: "0+800 @77, 800+1 0+200 @32, 501+1 500+1 @11", warnings: "step without a time, step without a time"},
		{name: "host", log: log, options: parse.Options{Clock: "host"}, steps: "0+800 @78.5, 800+1 0+200 @33.25, 501+1 500+1 @12.5, 300+1 @11.5", warnings: "step without a time"},
		{name: "a lost line", log: lines[0] + lines[2], warnings: "missing step, step without a time, step without a time", err: "no steps"},
		{name: "tensor ranks", log: same, steps: "0+800 @77, 800+1 0+200 @32", warnings: "step without a time"},
		{name: "attention ranks", log: different, steps: "0+800 @77, e1 0+700 @77, 800+1 0+200 @32, e1 700+1 0+200 @32", warnings: "step without a time, step without a time"},
		{name: "a list of contexts", options: parse.Options{Clock: "host"}, steps: "700+1 93+200 @33.25",
			log: strings.Replace(lines[1], "}", ", 'cached_kv_tokens_per_req': [93, 700], 'cached_kv_tokens_cuda_graph_padding': 7}", 1)},
		{name: "an older release", log: fmt.Sprintf(older, 2, 1, 50, 0) + fmt.Sprintf(older, 3, 0, 0, 1), steps: "0+50 @20, 50+1 @30"},
	})
}

func TestForwardPassMetrics(t *testing.T) {
	trace, table := fixture(t, "logs/fpm.jsonl"), fixture(t, "logs/fpm.csv")
	const mixed = "342+1 341+1 341+1 32+129 32+128 @25"
	const rows = "0+4096 @204.237, " + mixed + ".125, 270+1 270+1 270+1 269+1 269+1 @14.5, 1351+1 1350+1 0+8000 @1310.75"
	checkExamples(t, []example{
		{name: "trace", log: trace, steps: mixed + ", e1 90+1 @12, 350+1 350+1 @14", warnings: "missing step"},
		{name: "sampled", log: strings.ReplaceAll(trace, "full", "sampled"), steps: mixed + ", e1 90+1 @12, 350+1 350+1 @14", warnings: "sampled trace"},
		{name: "table", log: table, steps: rows},
		{name: "from a spreadsheet", log: "Run 7\r\n;;\r\n" + strings.NewReplacer(",", ";", ".", ",", "\n", "\r\n;;;\r\n").Replace(strings.ToUpper(table)), steps: rows},
		{name: "without its last newline", log: strings.TrimSpace(table), steps: rows, warnings: "open end"},
		{name: "without a column", log: strings.Replace(table, "sum_prefill_kv", "kv", 1), err: "is sum_prefill_kv_tokens"},
	})
	got := mustRead(t, trace, parse.Options{})
	if step := got.steps[0]; got.run.Idle != 1 || got.run.Skipped != 2 || step.Queue.Value != 3 || fmt.Sprintf("%.3f", step.Start.Value) != "1782777601.225" {
		t.Errorf("%+v starts with %+v", got.run, step)
	}
	if step := mustRead(t, table, parse.Options{}).steps[1]; step.Segment != "real" || step.Queue.Value != 3 || step.Source.Line != 3 {
		t.Errorf("the second row is %+v", step)
	}
}

func TestNative(t *testing.T) {
	const header, good = `{"schema":"stepcheck.steps/1"}` + "\n", `{"context":[5],"tokens":[1],"time_ms":20}` + "\n"
	var examples []example
	for bad, kind := range map[string]string{
		`{"context":[5,6],"tokens":[1],"time_ms":9}`:               "damaged step",
		`{"ids":["a","b"],"context":[5],"tokens":[1],"time_ms":9}`: "damaged step",
		`{"context":[-5],"tokens":[1],"time_ms":9}`:                "damaged step",
		`{"context":[5],"tokens":[0],"time_ms":9}`:                 "damaged step",
		`{"context":[5.5],"tokens":[1],"time_ms":9}`:               "damaged step",
		`{"tokens":[1],"time_ms":9}`:                               "damaged step",
		`{"context":[5],"tokens":[1],"time_ms":9`:                  "damaged step",
		`what is this`: "damaged step",
		`{"context":[5],"tokens":[1],"time_ms":null}`: "step without a time",
		`{"context":[5],"tokens":[1],"time_ms":NaN}`:  "impossible time",
	} {
		examples = append(examples,
			example{name: bad, log: header + good + bad + "\n" + good, steps: "5+1 @20, 5+1 @20", warnings: kind},
			example{name: "first " + bad, log: header + bad + "\n" + good, steps: "5+1 @20", warnings: kind})
	}
	checkExamples(t, slices.Concat(examples, []example{
		{name: "one file an engine", log: header + good + `{"schema":"stepcheck.steps/1","engine":1}` + "\n" + good, steps: "5+1 @20, e1 5+1 @20"},
		{name: "two clocks", log: header + good + `{"schema":"stepcheck.steps/1","clock":"wall"}` + "\n" + good, steps: "5+1 @20", err: "another clock"},
		{name: "Infinity in a header", log: `{"schema":"stepcheck.steps/1","config":{"time_step_limit":[0.0,Infinity]}}` + "\n" + good, steps: "5+1 @20"},
		{name: "no header", log: good, steps: "5+1 @20", warnings: "no header"},
		{name: "only a header", log: header, err: "has the server had a request?"},
		{name: "a bad header", log: `{"schema":"stepcheck.steps/1","tp":"two"}` + "\n" + good, err: `tp" cannot be a string`},
	}))
}
