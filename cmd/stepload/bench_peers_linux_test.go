package main

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
)

// The job of every client: a closed loop of streamed completions.
const (
	streams     = 256
	benchPrompt = 128
	benchOutput = 256
)

const steploadArgs = "run --url URL --prompt-tokens PROMPT --output-tokens OUTPUT --requests REQUESTS --concurrency STREAMS --fail-on-error"

// A peer is a load generator. In its arguments, words in capitals stand for the job's values.
type peer struct{ name, program, args string }

func peers() []peer {
	const vllmArgs = "bench serve --backend openai --base-url URL --model MODEL --tokenizer TOKENIZER --dataset-name random " +
		"--random-input-len PROMPT --random-output-len OUTPUT --num-prompts REQUESTS --max-concurrency STREAMS --ignore-eos --disable-tqdm"
	return []peer{
		{"vllm-python", cmp.Or(os.Getenv("VLLM"), "vllm"), vllmArgs},
		{"vllm-rust", cmp.Or(os.Getenv("VLLM_RS"), "vllm-rs"), vllmArgs},
		{"guidellm", cmp.Or(os.Getenv("GUIDELLM"), "guidellm"), "run --disable-progress " +
			"--backend kind=openai_http,target=URL,model=MODEL,request_format=/v1/completions " +
			"--tokenizer kind=hf_auto,model=TOKENIZER --data kind=synthetic_text,prompt_tokens=PROMPT,output_tokens=OUTPUT " +
			"--profile kind=concurrent,streams=STREAMS --constraint kind=max_requests,count=REQUESTS"},
	}
}

// BenchmarkTokensPerCPUSecond gives the streamed tokens for each second of a client's CPU, and
// stepload's ratio to each peer ("x-"), in mid-run. The ratios marked "whole" are of the whole
// commands, with their start and their report.
//
// In "backlog" the server is never waited for, so the client's own work sets the cost, and with
// it the most that a core can take. In "paced" every stream gets a token each 20 ms, so each
// costs a wake-up and a read in the kernel; the peer "bare-read" shows that floor.
func BenchmarkTokensPerCPUSecond(b *testing.B) {
	stepload := peer{"stepload", buildStepload(b), steploadArgs}
	compare := func(b *testing.B, j job, turns int, peers []peer) {
		for b.Loop() {
			ours, oursWhole := j.measureTurns(b, stepload, turns)
			b.ReportMetric(ours, "tok/cpu-s")
			for _, p := range peers {
				if _, err := exec.LookPath(p.program); err != nil {
					b.Logf("%s is left out: %v", p.name, err)
					continue
				}
				theirs, theirsWhole := j.measure(b, p)
				b.ReportMetric(ours/theirs, "x-"+p.name)
				b.ReportMetric(oursWhole/theirsWhole, "x-"+p.name+"-whole")
			}
		}
	}
	b.Run("backlog", func(b *testing.B) {
		server := &openAIServer{}
		compare(b, job{server, servePinned(b, server, true), 16 * streams}, 9, peers()) // stepload is done in a second or two
	})
	b.Run("paced", func(b *testing.B) {
		server := &openAIServer{Gap: 20 * time.Millisecond, Stepped: true}
		compare(b, job{server, servePinned(b, server, false), 2 * streams}, 1, append(peers(), peer{"bare-read", self(b), "URL REQUESTS read-loop"}))
	})
}

// BenchmarkBesideAnotherBuild gives the median ratio of stepload's tokens per CPU-second to those
// of the build that $OTHER_STEPLOAD names, over runs that take turns. The job is "backlog".
func BenchmarkBesideAnotherBuild(b *testing.B) {
	const turns = 11
	other := peer{"other", os.Getenv("OTHER_STEPLOAD"), steploadArgs}
	if other.program == "" {
		b.Skip("OTHER_STEPLOAD names no program")
	}
	stepload, server := peer{"stepload", buildStepload(b), steploadArgs}, &openAIServer{}
	j := job{server, servePinned(b, server, true), 16 * streams}
	for b.Loop() {
		var middle, whole []float64
		for range turns {
			ours, oursWhole := j.measure(b, stepload)
			theirs, theirsWhole := j.measure(b, other)
			middle, whole = append(middle, ours/theirs), append(whole, oursWhole/theirsWhole)
		}
		slices.Sort(middle)
		slices.Sort(whole)
		b.ReportMetric(middle[turns/2], "x-other")
		b.ReportMetric(whole[turns/2], "x-other-whole")
	}
}

type job struct {
	server   *openAIServer
	url      string
	requests int
}

// measureTurns returns the rates over several runs together, so that a short job is as
// exposed to a shared machine's changing speed as a long one.
func (j job) measureTurns(b *testing.B, p peer, turns int) (middle, whole float64) {
	var middleCost, wholeCost float64
	for range turns {
		middle, whole = j.measure(b, p)
		middleCost, wholeCost = middleCost+1/middle, wholeCost+1/whole
	}
	return float64(turns) / middleCost, float64(turns) / wholeCost
}

// measure returns a client's tokens per CPU-second over the middle four fifths of the
// tokens, and over the whole command.
func (j job) measure(b *testing.B, p peer) (middle, whole float64) {
	fill := strings.NewReplacer("URL", j.url, "MODEL", openAIModel,
		"TOKENIZER", cmp.Or(os.Getenv("BENCH_TOKENIZER"), "HuggingFaceTB/SmolLM2-135M-Instruct"),
		"PROMPT", strconv.Itoa(benchPrompt), "OUTPUT", strconv.Itoa(benchOutput),
		"REQUESTS", strconv.Itoa(j.requests), "STREAMS", strconv.Itoa(streams))
	args := []string{p.program}
	for _, arg := range strings.Fields(p.args) {
		args = append(args, fill.Replace(arg))
	}
	total := int64(j.requests * benchOutput)
	j.server.Tokens.Store(0)
	c := start(b, []string{"VLLM_TARGET_DEVICE=cpu", "VLLM_NO_USAGE_STATS=1", "VLLM_USE_RUST_BENCH=0"}, args...)
	reach := func(tokens int64) (int64, time.Duration) {
		c.await(b, func() bool { return j.server.Tokens.Load() >= tokens })
		return j.server.Tokens.Load(), c.cpu()
	}
	firstTokens, firstCPU := reach(total / 10)
	lastTokens, lastCPU := reach(total * 9 / 10)
	c.finish(b)
	sent := j.server.Tokens.Load()
	if sent < total*98/100 { // guidellm may cancel its last few requests
		b.Fatalf("%s took %d tokens of %d", p.name, sent, total)
	}
	return float64(lastTokens-firstTokens) / (lastCPU - firstCPU).Seconds(),
		float64(sent) / (c.ProcessState.UserTime() + c.ProcessState.SystemTime()).Seconds()
}

// readLoop asks for the job's tokens, and throws the bytes away as they come.
func readLoop(url, requests string) {
	n, _ := strconv.Atoi(requests)
	body := fmt.Sprintf(`{"prompt":[1],"stream":true,"max_tokens":%d}`, benchOutput*n/streams)
	var all sync.WaitGroup
	for range streams {
		all.Go(func() {
			conn, err := net.Dial("tcp", strings.TrimPrefix(url, "http://"))
			if err != nil {
				return // the benchmark finds tokens missing
			}
			fmt.Fprintf(conn, "POST /v1/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
			for buf := make([]byte, 4096); err == nil; {
				_, err = conn.Read(buf)
			}
		})
	}
	all.Wait()
}
