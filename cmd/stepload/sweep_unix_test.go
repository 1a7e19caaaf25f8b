//go:build unix

package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

type sweepResults struct {
	Points []struct {
		Name, Status, Error string
		Simulated           bool
		Figures             map[string]float64
	}
	Searches []struct {
		Finished bool
		Met      float64 `json:"highest_rate_met"`
		Missed   float64 `json:"lowest_rate_missed"`
	}
}

const standinServer = `{name: a, command: "server --port {port} --step-log {steps}", stop-timeout: 300ms}`

func (r *rig) sweep(args ...string) *rigJob {
	return r.start("stepload", append([]string{"sweep", "plan.yaml", "--out", "out"}, args...)...)
}

// expectPoints returns sweep.json, whose points must have these names and states.
func (r *rig) expectPoints(want ...string) (all sweepResults) {
	r.Helper()
	r.decode(r.read("out/sweep.json"), &all)
	var got []string
	for _, p := range all.Points {
		got = append(got, p.Name+" "+p.Status)
	}
	if fmt.Sprintf("%q", got) != fmt.Sprintf("%q", want) {
		r.Fatalf("points: got %q, want %q\n%+v", got, want, all)
	}
	return all
}

// expectTokens checks that a point's step log holds just so many tokens.
func (r *rig) expectTokens(point string, want int) {
	r.Helper()
	got := 0
	for line := range strings.Lines(r.read("out/points/" + point + "/steps.jsonl")) {
		var step struct{ Tokens []int }
		r.decode(line, &step)
		for _, n := range step.Tokens {
			got += n
		}
	}
	if got != want {
		r.Errorf("the steps of %s have %d tokens, want %d", point, got, want)
	}
}

func TestSweepFromPlanToCalibration(t *testing.T) {
	r := newRig(t)
	r.write("gpu.yaml", "base: h100-sxm\n")
	r.write("plan.yaml", `
cooldown: 0s
clocks: [default, 1410]
telemetry: nvidia-smi
telemetry-interval: 20ms
servers:
  - name: v
    command: vllm serve MODEL --port {port}
    env: {PYTHONPATH: mine}
    gpus: [0]
    stop-timeout: 300ms
    deployment: {device: gpu.yaml}
workloads:
  - {name: w, requests: 4, warmup: 2, prompt-tokens: 100, output-tokens: 30, rates: [50], concurrencies: [2]}
`)
	stdout, _ := r.sweep().ends(0)
	r.match(stdout, `^point .* TTFT p50 `, `^v/w/concurrency-2-1410mhz +\d`, `^Simulated`)
	all := r.expectPoints("v/w/rate-50 finished", "v/w/concurrency-2 finished", "v/w/rate-50-1410mhz finished", "v/w/concurrency-2-1410mhz finished")
	for _, p := range all.Points {
		r.expectTokens(p.Name, 4*(100+30-1)) // no warm-up, and no other point's
		if samples := r.read("out/points/" + p.Name + "/telemetry.csv"); !strings.Contains(samples, ",0,300,") || strings.Contains(samples, ",1,100,") {
			t.Errorf("%s should have the samples of GPU 0 alone:\n%s", p.Name, samples)
		}
		if !p.Simulated || p.Figures["total_output_tokens"] != 4*30 {
			t.Errorf("%+v", p)
		}
	}
	r.match(r.read("clocks"), `\A-i 0 -lgc 1410,1410\n-i 0 -rgc\n\z`)
	r.match(r.read("out/servers/v/start-1/server.log"), `^GPUs 0, path mine$`)
	if r.read("out/servers/v/start-2/server.log") != "" {
		t.Error("one start of the server should do for all its points")
	}
	r.match(r.read("out/sweep.csv"), `^point,server,clock_mhz,.*,p99_ttft_ms,`, `^v/w/rate-50-1410mhz,v,1410,w,50,,finished,,true,`)
	r.match(r.read("out/plots/sweep-w-ttft.png"), `PNG`)

	stepcheck := filepath.Join(r.dir, "stepcheck")
	if output, err := exec.CommandContext(t.Context(), "go", "build", "-o", stepcheck, "../stepcheck").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	r.start(stepcheck, "calibrate", "--suite", "out/suite.yaml", "--out", "fit.json").ends(0)
	stdout, _ = r.start(stepcheck, "check", "--suite", "out/suite.yaml", "--max-mape", "1").ends(0)
	r.match(stdout, `v/w/concurrency-2-1410mhz`)
}

func TestSweepLosesOnlyThePointsOfABadServer(t *testing.T) {
	r := newRig(t)
	r.write("plan.yaml", `
cooldown: 0s
clocks: [default, 9]
servers:
  - {name: deaf, command: "sh -c 'echo $$ >>pids; echo loading; exec sleep 600' {port}", start-timeout: 1s}
  - {name: exits, command: "sh -c 'echo out of memory; exit 7' {port}"}
  - {name: missing, command: "no-such-program {port}"}
  - {name: route, command: "server --port {port}", health: /ready, stop-timeout: 300ms}
  - `+standinServer+`
workloads: [{name: w, requests: 1, output-tokens: 2}]
`)
	stdout, stderr := r.sweep().ends(2)
	var want []string
	for _, server := range []string{"deaf", "exits", "missing", "route"} {
		want = append(want, server+"/w/once failed", server+"/w/once-9mhz failed")
	}
	r.expectPoints(append(want, "a/w/once finished", "a/w/once-9mhz failed")...)
	r.match(stdout, `server deaf did not start: it was not healthy within 1s`, `(?s)exit status 7.*\n    out of memory`,
		`no-such-program.*not found`, `404.*set\s+health`, `cannot lock the clock.*not supported`)
	r.match(stderr, `9 of 10 points failed`)
	if strings.Count(stderr, "Starting server deaf") != 1 || strings.Contains(r.read("out/suite.yaml"), "deaf") {
		t.Errorf("a bad server should be tried once, and be in no suite:\n%s", stderr)
	}
}

// slowPoint has points that take moments, around one whose trace is slow.csv.
const slowPoint = `
cooldown: 0s
clocks: [1410]
servers: [` + standinServer + `]
workloads:
  - {name: first, requests: 2, prompt-tokens: 10, output-tokens: 2}
  - {name: slow, trace: slow.csv}
  - {name: last, requests: 2, prompt-tokens: 10, output-tokens: 2}
`

// slowTrace has two requests, so many seconds apart.
func slowTrace(seconds int) string {
	return fmt.Sprintf("timestamp,prompt_tokens,output_tokens\n0,10,2\n%d,10,2\n", seconds)
}

func TestSweepRestartsAServerThatDiesUnderLoad(t *testing.T) {
	r := newRig(t)
	r.write("plan.yaml", slowPoint)
	r.write("slow.csv", slowTrace(600))
	job := r.sweep()
	r.untilLoaded("out/points/a/slow/once-1410mhz")
	if err := syscall.Kill(r.pids()[1], syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	job.ends(2)
	all := r.expectPoints("a/first/once-1410mhz finished", "a/slow/once-1410mhz failed", "a/last/once-1410mhz finished")
	r.match(all.Points[1].Error, `failed under load: it ended \(signal: killed\)`)
	r.expectTokens("a/last/once-1410mhz", 2*11)
	r.match(r.read("out/servers/a/start-2/server.log"), `^Simulating`)
}

func TestSweepResumes(t *testing.T) {
	for signal, status := range map[os.Signal]int{os.Interrupt: 2, os.Kill: -1} {
		t.Run(signal.String(), func(t *testing.T) {
			r := newRig(t)
			r.write("plan.yaml", slowPoint)
			r.write("slow.csv", slowTrace(600))
			job := r.sweep()
			r.untilLoaded("out/points/a/slow/once-1410mhz")
			job.signal(signal).ends(status)
			if signal == os.Kill {
				r.until("the guards have cleaned up", func() bool { return len(r.survivors()) == 0 && strings.Contains(r.read("clocks"), "-rgc") })
			} else {
				r.expectPoints("a/first/once-1410mhz finished", "a/slow/once-1410mhz not run", "a/last/once-1410mhz not run")
			}
			if alive := r.survivors(); len(alive) > 0 || r.read("clocks") != "-lgc 1410,1410\n-rgc\n" {
				t.Fatalf("left %v running, and the clocks after:\n%s", alive, r.read("clocks"))
			}

			first := r.read("out/points/a/first/once-1410mhz/requests.jsonl")
			stdout, _ := r.sweep("--dry-run").ends(0)
			r.match(stdout, `^a/first/\S+ +2 requests +finished`, `^2 of 3 points to run`)
			r.write("out/points/a/slow/once-1410mhz/notes.txt", "mine")
			r.write("slow.csv", slowTrace(0))
			r.sweep().ends(0)
			r.match(r.read("out/points/a/slow/once-1410mhz/notes.txt"), "mine")
			r.expectPoints("a/first/once-1410mhz finished", "a/slow/once-1410mhz finished", "a/last/once-1410mhz finished")
			r.expectTokens("a/slow/once-1410mhz", 2*11)
			if first == "" || r.read("out/points/a/first/once-1410mhz/requests.jsonl") != first {
				t.Error("the finished point was not kept as it was")
			}
		})
	}
}

func TestSweepOnARunningServer(t *testing.T) {
	r := newRig(t)
	url := r.serve("--step-log live.jsonl")
	plan := func(workload string) {
		r.write("plan.yaml", "cooldown: 0s\nservers: [{name: a, url: '"+url+"', step-log: 'live*.jsonl'}]\n"+
			"workloads: [{name: w, requests: 3, output-tokens: 2, "+workload+"}]")
	}
	plan("prompt-tokens: 10")
	r.sweep().ends(0)
	r.expectTokens("a/w/once", 3*11)

	plan("prompt-tokens: 10, objective: e2el=1ms")
	_, stderr := r.sweep().ends(0)
	if good, ok := r.expectPoints("a/w/once finished").Points[0].Figures["attainment_pct"]; !ok || good != 0 || strings.Contains(stderr, "Running") {
		t.Errorf("a new objective should judge the stored records: %v%% good\n%s", good, stderr)
	}

	plan("prompt-tokens: 20")
	_, stderr = r.sweep().ends(2)
	r.match(stderr, `out/points/a/w/once was measured with another prompt-tokens`)
	r.expectTokens("a/w/once", 3*11)

	r.write("plan.yaml", "servers: [{name: b, command: server, url: '"+url+"'}]\nworkloads: [{name: w}]")
	stdout, _ := r.sweep().ends(2)
	r.match(stdout, `another server already listens on 127.0.0.1:`)
}

func TestSweepRefusesAFolderInUse(t *testing.T) {
	r := newRig(t)
	r.write("plan.yaml", "servers: ["+standinServer+"]\nworkloads: [{name: w, rate: 10, duration: 10m, output-tokens: 2}]")
	job := r.sweep()
	r.untilLoaded("out/points/a/w/once")
	_, stderr := r.sweep().ends(2)
	r.match(stderr, `another command is writing to out`)
	job.signal(syscall.SIGTERM).ends(2)
}

func TestSweepSearches(t *testing.T) {
	r := newRig(t)
	r.write("plan.yaml", `
cooldown: 0s
servers: [{name: a, command: "stepload serve -m llama-3.1-8b -d h100-sxm --port {port}"}]
workloads:
  - &easy {name: easy, requests: 2, output-tokens: 2, objective: e2el=5m, search: {from: 25, to: 100}}
  - {<<: *easy, name: hard, objective: e2el=1ms}
`)
	for _, starts := range []int{1, 0} { // the second time, it answers from the stored points
		stdout, stderr := r.sweep().ends(1)
		r.match(stdout, `^  a, easy  even 100 requests a second, the end of the search, meet`, `^  a, hard  even 25 requests a second miss`)
		all := r.expectPoints("a/easy/rate-50 finished", "a/easy/rate-100 finished", "a/hard/rate-25 finished", "a/hard/rate-50 finished")
		if got := fmt.Sprint(all.Searches); got != "[{true 100 0} {true 0 25}]" || strings.Count(stderr, "Starting") != starts {
			t.Errorf("searches %s\n%s", got, stderr)
		}
	}
	r.match(r.read("out/servers/a/start-1/server.log"), `Requests finished: 8,`) // it was given time to end by itself
}

func TestSweepRepeatsTakeTurns(t *testing.T) {
	r := newRig(t)
	url := r.serve("")
	plan := func(repeats int) {
		r.write("plan.yaml", fmt.Sprintf("cooldown: 0s\nrepeats: %d\nservers: [{name: a, url: '%[2]s'}, {name: b, urls: ['%[2]s', '%[2]s']}]\n"+
			"workloads: [{name: w, requests: 2, turns: 2, prompt-tokens: 8, output-tokens: 1}]", repeats, url))
	}
	plan(1)
	r.sweep().ends(0)
	plan(2) // the first repeat is kept
	stdout, stderr := r.sweep().ends(0)
	r.expectPoints("a/w/once finished", "b/w/once finished", "b/w/once-repeat-2 finished", "a/w/once-repeat-2 finished")
	r.match(stderr, `Resuming, with 2 of`)
	r.match(stdout, `^a/w/once +2 `, `^ +b/w/once is .* a/w/once in `)
	r.match(r.read("out/report.html"), `href="points/b/w/once/report.html"`)
}
