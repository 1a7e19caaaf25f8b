package parse_test

import (
	"bytes"
	"fmt"
	"math"
	"strings"
	"testing"
	"testing/iotest"

	"stepcheck/model"
	"stepcheck/parse"
)

// FuzzFormats reads a log in the format that a number picks.
func FuzzFormats(f *testing.F) {
	options := []parse.Options{{Map: "time_ms=t,prefills=p,prefill_tokens=pt,prefill_context=pc,decodes=d,decode_context=dc"}, {}}
	f.Add("t,p,pt,pc,d,dc\n41,2,1500,0,0,0\n19,1,600,256,2,1500\n", uint8(0))
	f.Add(`{"t":19,"p":1,"pt":600,"pc":256,"d":2,"dc":1500}`, uint8(0))
	f.Add(sglangMsgpack(f), uint8(1))
	f.Add(fixture(f, "logs/trtllm-stats.json"), uint8(1))
	f.Add(fixture(f, "logs/vllm-forward.json"), uint8(1))
	f.Add(fixture(f, "compat/trace-steps-v1.jsonl"), uint8(1))
	for _, d := range dialects() {
		f.Add(joinLines(d.write(traffic(1, 4))), uint8(len(options)))
		f.Add(joinLines(d.lines(traffic(2, 9))), uint8(len(options)))
		d.options.Format = d.name
		options = append(options, d.options)
	}
	f.Fuzz(func(t *testing.T, log string, variant uint8) {
		o := options[int(variant)%len(options)]
		got := read(log, o)
		checkInvariants(t, got)
		// The fast path needs whole lines in the buffer, so it must agree with a reading that never has them.
		if slow := readFrom(iotest.OneByteReader(strings.NewReader(log)), o); slow.brief() != got.brief() && got.err == nil {
			t.Fatalf("%s, but a byte at a time %s", got.brief(), slow.brief())
		}
	})
}

// FuzzStartup has the start-up lines resolved to a deployment, as the commands do.
func FuzzStartup(f *testing.F) {
	steps := joinLines(vllmLines(traffic(1, 3)))
	f.Add(startOf("google/gemma-3-27b-it", 50, 460_675) + steps)
	f.Add("non-default args: {'model': 'x/Qwen3-8B-GPTQ-4bit-0731', 'te\nInitializing a V1 LLM engine (v0.10.1) with config: model='x\n" +
		"(Worker_PP1_TP1 pid=3) INFO 11-03 08:00:30 [a.py:1] Model loading took 7.12 GiB\nAvailable KV cache memory: 31.8 GiB\nGPU KV cache size: 1,192,160 tokens\n" + steps)
	f.Add(startupLines + startOf("qwen3.6-35b-a3b", 74, 3_366_051) + "Setting attention block size to 1072 tokens\n" +
		"Maximum concurrency for 262,144 tokens per request: 12.84x\n" + steps)
	f.Add("server_args=ServerArgs(model_path='qwen3-8b', tp_size=4, dp_size=2, enable_dp_attention=True, speculative_algorithm='EAGLE')\n" +
		"Load weight end. mem usage=7.56 GB.\nmax_total_num_tokens=185897\n" + steps)
	f.Fuzz(func(t *testing.T, log string) { checkInvariants(t, read(log, onH200())) })
}

// FuzzParts joins two parts in any formats, behind any prefixes.
func FuzzParts(f *testing.F) {
	for _, d := range dialects() {
		lines := d.lines(traffic(1, 3))
		f.Add(d.part(lines, 0, len(lines)-1), d.part(lines, 2, len(lines)))
		f.Add("pod-a "+strings.Join(lines, "\npod-a "), " 1: "+strings.Join(lines, "\n 1: "))
	}
	f.Fuzz(func(t *testing.T, first, second string) {
		checkInvariants(t, readParts(parse.Options{}, first, second))
	})
}

// FuzzWrappers leaves the format to be detected from the content.
func FuzzWrappers(f *testing.F) {
	lines := dialects()[0].lines(traffic(1, 1))
	for _, wrap := range lineWrappers() {
		log := ""
		for _, line := range lines {
			log += wrap(line)
		}
		f.Add(log)
	}
	f.Add(startupLines + "Iteration(0): 1 context requests, 9 context tokens, 0 generation requests, 0 generation tokens, iteration elapsed time: 5 ms\n")
	f.Fuzz(func(t *testing.T, log string) { checkInvariants(t, read(log, parse.Options{})) })
}

// checkInvariants holds any input to the promises of model.Step, and to a round trip through both written forms.
func checkInvariants(t *testing.T, got result) {
	t.Helper()
	skipped := 0
	for _, n := range got.run.SkippedFor {
		skipped += n
	}
	if skipped != got.run.Skipped || skipped > 0 && len(got.warnings) == 0 {
		t.Fatalf("%+v has warnings %v", got.run, got.warnings)
	}
	for i, step := range got.steps {
		sound := step.Iteration == i && step.Seconds > 0 && !math.IsInf(step.Seconds, 0) && step.Source.Line > 0 && step.Engine >= 0 &&
			len(step.Batch) > 0 && (len(step.IDs) == 0 || len(step.IDs) == len(step.Batch)) && step.Queue.Value >= 0
		for _, r := range step.Batch {
			sound = sound && r.Tokens > 0 && r.Context >= 0
		}
		if !sound {
			t.Fatalf("unsound step %+v", step)
		}
	}
	for _, form := range []string{"jsonl", "text"} {
		fits := form == "jsonl" || got.run.Kernels == nil && got.run.Detail != model.DetailWindows
		if fits && len(got.steps) > 0 && len(got.steps[0].Batch) < 1000 {
			back := mustRead(t, written(t, got.run, form, got.steps[:1]), parse.Options{})
			if fmt.Sprint(back.steps[0].Batch) != fmt.Sprint(got.steps[0].Batch) || back.steps[0].Engine != got.steps[0].Engine {
				t.Fatalf("%+v came back from %s as %+v", got.steps[0], form, back.steps[0])
			}
		}
	}
}

func written(t testing.TB, run model.Run, form string, steps []model.Step) string {
	t.Helper()
	var b bytes.Buffer
	w, err := parse.NewWriter(&b, run, form)
	for i := 0; err == nil && i < len(steps); i++ {
		err = w.Write(&steps[i])
	}
	if err != nil || w.Flush() != nil {
		t.Fatal(err)
	}
	return b.String()
}
