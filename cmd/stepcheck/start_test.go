package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math"
	"strings"
	"testing"

	"stepcheck/cmd/internal/cli"
)

type shownServer struct {
	TP          int     `json:"tp"`
	WeightBits  string  `json:"weight_bits"`
	KVBits      int     `json:"kv_bits"`
	Tokens      int     `json:"kv_capacity_tokens"`
	WeightBytes float64 `json:"weight_bytes_per_gpu"`
}

// startLines are those of a Llama 3.1 70B, whose token takes 163,840 values in all.
func startLines(s shownServer, withArguments bool) (lines []string) {
	quantization, cache := map[string]string{"16": "None", "fp8": "fp8"}[s.WeightBits], map[int]string{16: "auto", 8: "fp8"}[s.KVBits]
	if withArguments {
		lines = append(lines, fmt.Sprintf("(APIServer pid=1) INFO 11-03 08:00:00 [utils.py:233] non-default args: {'model': 'meta-llama/Llama-3.1-70B', "+
			"'max_model_len': 16384, 'quantization': '%s', 'tensor_parallel_size': %d, 'kv_cache_dtype': '%s'}", quantization, s.TP, cache))
	}
	lines = append(lines, fmt.Sprintf("(EngineCore pid=2) INFO 11-03 08:00:05 [core.py:105] Initializing a V1 LLM engine (v0.19.0) with config: "+
		"model='meta-llama/Llama-3.1-70B', speculative_config=None, tokenizer='meta-llama/Llama-3.1-70B', skip_tokenizer_init=False, dtype=torch.bfloat16, "+
		"max_seq_len=16384, tensor_parallel_size=%d, pipeline_parallel_size=1, quantization=%s, enforce_eager=False, kv_cache_dtype=%s, device_config=cuda, seed=0",
		s.TP, quantization, cache))
	say := func(who, format string, args ...any) {
		lines = append(lines, fmt.Sprintf("(%s pid=3) INFO 11-03 08:00:30 [a.py:1] ", who)+fmt.Sprintf(format, args...))
	}
	for rank := range s.TP {
		who := fmt.Sprint("Worker_TP", rank)
		if s.TP == 1 {
			who = "EngineCore"
		}
		say(who, "Model loading took %.2f GiB memory and 21.5 seconds", s.WeightBytes/(1<<30))
	}
	say("EngineCore", "Available KV cache memory: %.2f GiB", float64(s.Tokens)*163840*float64(s.KVBits)/8/float64(min(s.TP, 8))/(1<<30))
	say("EngineCore", "GPU KV cache size: %d tokens", s.Tokens)
	return lines
}

func TestStartUpLinesCutAtAnyWidthAreReadRightOrRefused(t *testing.T) {
	read := 0
	for i, want := range []shownServer{{16, "16", 16, 2_400_000, 8.9e9}, {1, "fp8", 8, 320_000, 72.7e9}, {2, "fp8", 16, 480_000, 36.4e9}, {4, "16", 8, 960_000, 35.3e9}} {
		for width := 104; width < 440; width += 11 {
			log := ""
			for _, line := range startLines(want, i%2 == width%2) {
				log += line[:min(len(line), width)] + "\n"
			}
			var out, messages bytes.Buffer
			env := &cli.Env{Args: strings.Fields("stepcheck show - -d h200 --json"), Stdin: strings.NewReader(log), Stdout: &out, Stderr: &messages}
			if program().Run(t.Context(), env) != 0 {
				continue
			}
			read++
			var got shownServer
			err := json.Unmarshal(out.Bytes(), &got)
			if math.Abs(got.WeightBytes/want.WeightBytes-1) < 0.001 {
				got.WeightBytes = want.WeightBytes
			}
			if err != nil || got != want {
				t.Errorf("cut at %d columns: got %+v, want %+v\n%s", width, got, want, log[:2*width])
			}
		}
	}
	if read < 110 {
		t.Errorf("only %d of 124 logs were read", read)
	}
}
