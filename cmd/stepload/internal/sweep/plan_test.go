package sweep_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"stepcheck/cmd/stepload/internal/sweep"
	"stepcheck/testdata/need"
)

func TestFrozenPlanOpensWhole(t *testing.T) {
	text, err := os.ReadFile(filepath.Join(need.Root(t), "testdata/compat/plan-v1.yaml"))
	if err != nil {
		t.Fatal(err)
	}
	p, err := sweep.ReadPlan(strings.NewReader(string(text)))
	if err != nil {
		t.Fatal(err)
	}
	started, running, chat, capacity := p.Servers[0], p.Servers[1], p.Workloads[0], p.Workloads[1]
	point := sweep.Point{Server: running, Clock: p.Clocks[1], Workload: chat, Load: chat.Listed()[0]}
	run, searched := point.Options(), sweep.Point{Server: running, Workload: capacity}.Options()
	for want, got := range map[string][]any{
		"30s [default 1410 MHz] [sudo -n nvidia-smi] {auto 500ms [0 1] 9464 true 1m0s node-1}":         {p.Cooldown, p.Clocks, p.ClockCommand, p.Monitor},
		"[vllm serve Qwen/Qwen3-32B -tp 2 --port {port} --scheduler-cls stepcheck_recorder.Scheduler]": {started.Command},
		"http://127.0.0.1:{port} map[VLLM_LOGGING_LEVEL:INFO] [2 3] 20m0s 1m0s h100-sxm fp8": {
			started.Client.URL, started.Env, started.GPUs, started.StartTimeout, started.StopTimeout, started.Deployment.Device, started.Deployment.WeightBits,
		},
		"false port rec/steps-*.jsonl [0 1]":                        {*running.Recorder, running.Health, running.StepLog, running.GPUs},
		"[{0.5 0} {2 0} {0 8}] [] {1 64 4 10}":                      {chat.Listed(), capacity.Listed(), *capacity.Loads.Search},
		"running/chat/rate-0.5-1410mhz 0.5 5m0s 10 100-900 exp:200": {point.Name(), run.Workload.Rate, run.Workload.Duration, run.Workload.Warmup, run.Workload.PromptTokens, run.Workload.OutputTokens},
		"http://127.0.0.1:8000 openai-chat qwen [X-Team: perf] 1":   {run.Server.URL, run.Server.Backend, run.Server.Model, run.Server.Header, *run.Server.Temperature},
		"openai ttft=500ms,tpot=50ms 95":                            {searched.Server.Backend, searched.Figures.Objective, searched.Figures.Attainment},
	} {
		if got := strings.TrimSpace(fmt.Sprintln(got...)); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
	_, err = sweep.ReadPlan(strings.NewReader(strings.Replace(string(text), "plan/1", "plan/2\nnew-key: 1", 1)))
	if err == nil || !strings.Contains(err.Error(), "newer release") {
		t.Errorf("a newer plan: %v", err)
	}
}

func TestCommandsGetTheRecorderAndTheirPort(t *testing.T) {
	for server, want := range map[string]string{
		`command: /opt/bin/vllm serve m`:                                     "true :8000",
		`command: numactl -N0 python -m vllm.entrypoints.cli.main --port=81`: "true :81",
		`command: [uv, run, vllm, serve, m, --port, 82]`:                     "true :82",
		`command: vllm serve m, recorder: false`:                             "false :8000",
		`command: vllm serve m --scheduler-cls mine.Own`:                     "false :8000",
		`command: docker run image vllm serve m`:                             "false :8000",
		`command: "./start.sh {port}", recorder: true`:                       "true :{port}",
		`command: "llama-server --port {port}"`:                              "false :{port}",
	} {
		p, err := sweep.ReadPlan(strings.NewReader("workloads: [{}]\nservers: [{" + server + "}]"))
		if err != nil {
			t.Fatal(err)
		}
		s := p.Servers[0]
		added := strings.HasSuffix(strings.Join(s.Command, " "), "--scheduler-cls stepcheck_recorder.Scheduler")
		if got := fmt.Sprint(added, " ", strings.TrimPrefix(s.Client.URL, "http://127.0.0.1")); got != want || added != *s.Recorder {
			t.Errorf("%s: got %s, want %s", server, got, want)
		}
	}
}

func TestMistakes(t *testing.T) {
	server := func(keys string) string { return "workloads: [{}]\nservers: [{" + keys + "}]" }
	workload := func(keys string) string { return "servers: [{command: x}]\nworkloads: [{" + keys + "}]" }
	for text, want := range map[string]string{
		"workloads: [{}]":                                      "it has no servers",
		"servers: [{command: x}]":                              "it has no workloads",
		"servers: [null]\nworkloads: [{}]":                     "is empty",
		workload("") + "\nclocks: [fast]":                      `line 3: expected a clock in MHz`,
		workload("") + "\nclocks: [9, 9 MHz]":                  "clocks has 9 MHz twice",
		workload("") + "\ntelemetry: nvidia":                   `did you mean "nvidia-smi"`,
		workload("") + "\nprometheus: yes":                     "takes a port",
		server("comand: x"):                                    `line 2: unknown key "comand"; did you mean "command"`,
		server("name: a"):                                      "server a: give it a command",
		server("name: ../up, command: x"):                      "will name a folder",
		server("name: a, url: x}, {name: A"):                   `two servers have the name "A"`,
		server("command: x > log"):                             "needs a shell",
		server("command: CUDA_HOME=/a vllm"):                   "set CUDA_HOME under env",
		server("url: x, recorder: true"):                       "running server",
		server("command: x, gpus: [1, 1]"):                     "different indices",
		server("command: x, health: ready"):                    "health takes a path",
		server("command: x --scheduler-cls y, recorder: true"): "would replace",
		workload("objective: ttft=1s,tpot=50ms"):               "so quote it",
		workload("url: x"):                                     "belongs to a server",
		workload("rates: [1, 0]"):                              "above zero",
		workload("rates: [1, 1.0]"):                            "twice",
		workload("rate: 1, rates: [2]"):                        "not both",
		workload("concurrencies: [1.5]"):                       "whole number",
		workload("search: {from: 1, to: 9}"):                   "needs an objective",
		workload("objective: ttft=1s, search: {to: 9}"):        "lowest and the highest",
		workload("arrival: poisson, concurrencies: [4]"):       "point server1/workload1/concurrency-4: --arrival poisson needs --rate",
	} {
		if _, err := sweep.ReadPlan(strings.NewReader(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestAMillionPointsAreRefused(t *testing.T) {
	var thousand []string
	for n := range 1000 {
		thousand = append(thousand, fmt.Sprint(n+1))
	}
	text := fmt.Sprintf("servers: [{command: x}]\nworkloads: [{rates: [%[1]s]}]\nclocks: [%[1]s]", strings.Join(thousand, ","))
	if _, err := sweep.ReadPlan(strings.NewReader(text)); err == nil || !strings.Contains(err.Error(), "1000000 points, and the limit is 10000") {
		t.Errorf("got %v", err)
	}
}
