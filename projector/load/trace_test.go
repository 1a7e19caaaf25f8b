package load_test

import (
	"compress/gzip"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"stepcheck/projector/load"
	"stepcheck/testdata/need"
)

func traceFile(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "trace")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func outline(all []load.Request) string {
	var parts []string
	for _, r := range all {
		parts = append(parts, fmt.Sprintf("%v:%d+%d", r.At, r.PromptTokens, r.OutputTokens))
	}
	return strings.Join(parts, " ")
}

func TestTraceFormats(t *testing.T) {
	const timed = "timestamp,prompt_tokens,output_tokens\n10,1,2\n11,300,4\n14,5,6\n20,700,8\n"
	for _, c := range []struct {
		name, text string
		options    load.Options
		want       string
	}{
		{"plain", "prompt_tokens,output_tokens\n5,6\n7,8\n", load.Options{}, "0s:5+6 0s:7+8"},
		{"starts again", "prompt_tokens,output_tokens\n5,6\n7,8\n", load.Options{Requests: 3, Rate: 2, Arrival: "uniform"}, "0s:5+6 500ms:7+8 1s:5+6"},
		{"spreadsheet", "\ufeffMy trace\r\nOutput Tokens;Prompt Tokens\r\n6;1.500,00\r\n;\r\n", load.Options{}, "0s:1500+6"},
		{"azure", "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-01-01 23:59:59.9000001,5,6\r\n2023-01-02 00:00:00.1000000,7,8", load.Options{}, "0s:5+6 199.9999ms:7+8"},
		{"azure with zones", "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-10 00:00:00+00:00,5,6\n2024-05-10T01:00:01.5+01:00,7,8\n", load.Options{}, "0s:5+6 1.5s:7+8"},
		{"burstgpt", "Timestamp,Session ID,Model,Request tokens,Response tokens\n5,,GPT-4,1,2\n6,,GPT-4,9,0\n45,,GPT-4,3,4\n", load.Options{}, "0s:1+2 40s:3+4"},
		{"mooncake", `{"timestamp": 1000, "input_length": 5, "output_length": 6, "hash_ids": [0]}` + "\n\n" + `{"timestamp": 1250, "input_length": 7, "output_length": 8}`, load.Options{}, "0s:5+6 250ms:7+8"},
		{"a unit in the name", "Timestamp (s),prompt_tokens,output_tokens\n0,1,2\n10,3,4\n", load.Options{}, "0s:1+2 10s:3+4"},
		{"another unit in the name", "timestamp_ms,prompt_tokens,output_tokens\n0,1,2\n10,3,4\n", load.Options{}, "0s:1+2 10ms:3+4"},
		{"gzip", zipped(timed), load.Options{Requests: 2}, "0s:1+2 1s:300+4"},
		{"vidur", "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,120,4\n0.4,80,6\n", load.Options{}, "0s:120+4 400ms:80+6"},
		{"llmservingsim", `{"input_toks": 2, "output_toks": 3, "arrival_time_ns": 0, "input_tok_ids": [7, 8]} {"input_toks": 80, "output_toks": 6, "arrival_time_ns": 400000000}`, load.Options{}, "0s:2+3 400ms:80+6"},
		{"bailian", `[{"parent_chat_id": -1, "timestamp": 0.0, "input_length": 64, "output_length": 4, "hash_ids": [0, 1, 2, 3]},
			{"parent_chat_id": 0, "timestamp": 0.4, "input_length": 40, "output_length": 4, "hash_ids": [0, 4, 5]}]`, load.Options{}, "0s:64+4 400ms:40+4"},
		{"guidellm", guidellm, load.Options{TraceMap: "unit=s"}, "0s:40+4 1.25s:50+4"},
		{"mapped", "t,in,out\n0,1,2\n1500,3,4\n", load.Options{TraceMap: "prompt=in, output=out,time=t,unit=us"}, "0s:1+2 1.5ms:3+4"},
		{"a stated format of numbers", "prompt_tokens,output_tokens\n1.000,10\n", load.Options{NumberFormat: "1.234,5"}, "0s:1000+10"},
		{"unsorted", "timestamp,prompt_tokens,output_tokens\n3,1,1\n1,2,2\n", load.Options{}, "0s:2+2 2s:1+1"},
		{"speed", timed, load.Options{Speed: 2, Duration: 3 * time.Second}, "0s:1+2 500ms:300+4 2s:5+6"},
		{"own times end", timed, load.Options{Requests: 9, OutputTokens: load.Fixed(1)}, "0s:1+1 1s:300+1 4s:5+1 10s:700+1"},
		{"closed loop", timed, load.Options{Arrival: "burst", Concurrency: 2, Requests: 2}, "0s:1+2 0s:300+4"},
	} {
		c.options.Trace = traceFile(t, c.text)
		w := open(t, c.options, load.Setup{})
		if got := outline(drain(t, w)); got != c.want || len(w.Warnings()) > 0 {
			t.Errorf("%s: got %s, want %s; %v", c.name, got, c.want, w.Warnings())
		}
	}
	w := open(t, load.Options{Trace: traceFile(t, timed+"21,5,0\n"), MaxModelLen: 100, Overlong: "skip"}, load.Setup{})
	if got := outline(drain(t, w)); got != "0s:1+2 4s:5+6" || w.Changes().Skipped != 2 || w.Changes().Empty != 1 {
		t.Errorf("skipping: got %s, %+v", got, w.Changes())
	}
}

const guidellm = `{"timestamp": 0.0, "input_length": 40, "output_length": 4} {"timestamp": 1.25, "input_length": 50, "output_length": 4}`

func zipped(text string) string {
	var out strings.Builder
	w := gzip.NewWriter(&out)
	fmt.Fprint(w, text)
	_ = w.Close()
	return out.String()
}

func TestWhatIsNotUsedOrNotStatedGetsAWarning(t *testing.T) {
	const lengths = ",prompt_tokens,output_tokens\n"
	for _, c := range [][3]string{
		{guidellm, "0s:40+4 1.25ms:50+4", "--trace-map unit=s"},
		{"timestamp" + lengths + "1772618400000,1,1\n1772618401000,2,2\n", "0s:1+1 1s:2+2", "Unix time in ms"},
		{"timestamp" + lengths + "0,1,1\n500,2,2\n", "0s:1+1 8m20s:2+2", "--trace-map unit=ms"},
		{"start_time" + lengths + "5,1,1\n", "0s:1+1", `"start_time" is not used; to use it, give --trace-map time=`},
		{"id,elapsed" + lengths + "0,5,1,1\n", "0s:1+1", `"elapsed" is not used; to use it, give --trace-map time=`},
		{"id" + lengths + "a,1,1\nmedian,1,1\n", "0s:1+1", "left out line 3"},
		{"timestampp" + lengths + "5,1,1\n", "0s:1+1", `"timestampp" is not used`},
		{"input_length" + lengths + "5,1,1\n", "0s:1+1", `"input_length" is not used`},
		{"block_hashes" + lengths + "[1],1,1\n", "0s:1+1", "--trace-map hashes="},
		{"delay" + lengths + "5,1,1\n", "0s:1+1", "delay is not used"},
		{"id" + lengths + "a,1,1\nTotal,1,1\n", "0s:1+1", "left out line 3"},
		{"timestamp,session_id" + lengths + "0,a,1,1\n1,a,2,2\n", "0s:1+1 1s:2+2", "sent as separate requests"},
	} {
		w := open(t, load.Options{Trace: traceFile(t, c[0])}, load.Setup{})
		if got := outline(drain(t, w)); got != c[1] || len(w.Warnings()) != 1 || !strings.Contains(w.Warnings()[0].Message, c[2]) {
			t.Errorf("%q: got %s and %v", c[0], got, w.Warnings())
		}
	}
}

func TestRowsOfOneSessionAreTurns(t *testing.T) {
	all := play(t, load.Options{Trace: traceFile(t, `
		{"session_id": "s1", "timestamp": 0, "input_length": 40, "output_length": 10}
		{"session_id": "s2", "timestamp": 300, "input_length": 50, "output_length": 10}
		{"session_id": "s1", "delay": 500, "input_length": 20, "output_length": 7}`)})
	second, ok := all[0].Follow(10)
	if outline(all) != "0s:40+10 300ms:50+10" || !ok || second.Think != 500*time.Millisecond || second.PromptTokens != 40+10+20 || second.OutputTokens != 7 {
		t.Errorf("got %s, and then %+v", outline(all), second)
	}
}

func TestASessionsCallsStateTheirWholePrompts(t *testing.T) {
	w := open(t, load.Options{Trace: traceFile(t, `
		{"arrival_time_ns": 0, "input_toks": 4, "output_toks": 1}
		{"session_id": "s", "arrival_time_ns": 2e9, "sub_requests": [{"input_toks": 40, "output_toks": 10, "tool_duration_ns": 3e8},
			{"input_toks": 70, "output_toks": 5}, {"output_toks": 2, "input_toks": 72}]}`)}, load.Setup{})
	all := drain(t, w)
	second, _ := all[1].Follow(10)
	third, _ := second.Follow(5)
	if outline(all) != "0s:4+1 2s:40+10" || second.Think != 300*time.Millisecond || second.PromptTokens != 70 || third.PromptTokens != 70+5+1 || len(w.Warnings()) != 1 {
		t.Errorf("got %s, and then %+v, %+v and %v", outline(all), second, third, w.Warnings())
	}
}

func TestConversationsThatHoldTheirRequests(t *testing.T) {
	const conversation = `{"id": "a", "block_size": 64, "hash_id_scope": %q, "requests": [{"t": %g, "in": 128, "out": 3, "hash_ids": [1, 2]},
		{"t": 2, "type": "subagent", "requests": [{"t": %g, "in": 64, "out": 4, "hash_ids": [7]}]}, {"t": 7, "in": 200, "out": 5, "hash_ids": [1, 2, 3]}]}`
	for scope, shared := range map[string]int{"local": 0, "global": 128} {
		// The first helper's time counts from the conversation's start, and the second's from its own.
		text := fmt.Sprintf(conversation, scope, 0.0, 2.5) + `{"requests": []}` + fmt.Sprintf(conversation, scope, 1.0, 1.0)
		w := open(t, load.Options{Trace: traceFile(t, text)}, load.Setup{})
		all := drain(t, w)
		if got := outline(all); got != "0s:128+3 1s:128+3 2.5s:64+4 3s:64+4 7s:200+5 7s:200+5" || len(w.Warnings()) > 0 {
			t.Fatalf("got %s and %v", got, w.Warnings())
		}
		if own, other := common(ids(all[0]), ids(all[4])), common(ids(all[0]), ids(all[1])); own != 128 || other != shared {
			t.Errorf("%s: a conversation's turns share %d tokens, and two conversations %d", scope, own, other)
		}
	}
}

func TestAFolderWithAFileForEachConversation(t *testing.T) {
	folder := t.TempDir()
	for i := range 2 {
		text := fmt.Appendf(nil, `{"requests": [{"t": %d, "in": 128, "out": 3}, {"t": 7, "in": 200, "out": 5}]}`, i)
		err := os.WriteFile(filepath.Join(folder, fmt.Sprintf("trace_%04d.json", i)), text, 0o600)
		if err != nil {
			t.Fatal(err)
		}
	}
	if got := outline(play(t, load.Options{Trace: folder})); got != "0s:128+3 1s:128+3 7s:200+5 7s:200+5" {
		t.Errorf("got %s", got)
	}
}

// At a rate, a conversation is what arrives. So is a session whose later rows repeat its first hash, and state their whole prompts.
func TestAnAgentsTurnsFollowEachOther(t *testing.T) {
	for _, text := range []string{
		`{"block_size": 64, "requests": [{"t": 0, "in": 128, "out": 3, "hash_ids": [1, 2]}, {"t": 7, "in": 200, "out": 5, "hash_ids": [1, 2, 3]}]}`,
		`{"session_id": "a", "block_size": 64, "in": 128, "out": 3, "hash_ids": [1, 2]}
		{"session_id": "a", "delay": 7000, "in": 200, "out": 5, "hash_ids": [1, 2, 3]}`,
	} {
		all := play(t, load.Options{Trace: traceFile(t, text), Rate: 1})
		second, _ := all[0].Follow(3)
		if len(all) != 1 || second.Think != 7*time.Second || second.PromptTokens != 200 || second.Adds.Tokens != 200-128-3 || sharedBlocks(all[0], second, 64) != 2 {
			t.Errorf("got %s, and then %+v", outline(all), second)
		}
	}
}

func TestBlocksOfAnotherSize(t *testing.T) {
	sixteen := strings.Repeat("7,", 16)
	for _, c := range []struct {
		traceMap, first, second string
		shared                  int
	}{
		{"", `"parent_chat_id": -1, "hash_ids": [0, 1]`, `"parent_chat_id": 0, "hash_ids": [0, 2]`, 16},
		{"hashes=h,block=20", `"h": ["a", "b"]`, `"h": ["a", "c"]`, 20},
		{"", `"input_tok_ids": [` + sixteen + `1, 2]`, `"input_tok_ids": [` + sixteen + `2, 1]`, 16},
	} {
		const line = `{"input_length": 32, "output_length": 1, %s}`
		all := play(t, load.Options{Trace: traceFile(t, fmt.Sprintf(line+line, c.first, c.second)), TraceMap: c.traceMap})
		if got := common(ids(all[0]), ids(all[1])); got != c.shared {
			t.Errorf("%s: %d tokens are shared, want %d", c.first, got, c.shared)
		}
	}
}

func TestJobsThatCannotBeDoneAreRefused(t *testing.T) {
	trace := traceFile(t, "prompt_tokens,output_tokens\n1,1\n")
	for _, c := range []struct {
		options load.Options
		want    string
	}{
		{load.Options{Requests: 1e9}, "30 million"},
		{load.Options{Warmup: 1e9}, "30 million"},
		{load.Options{Rate: 1e9, Duration: time.Hour}, "30 million"},
		{load.Options{Concurrency: 1000, Duration: 1000 * time.Hour}, "30 million"},
		{load.Options{Requests: 2e7, OutputTokens: load.Fixed(1e5)}, "100 billion"},
		{load.Options{Rate: 1e-9}, "5 years"},
		{load.Options{Trace: trace, TraceMap: "time=when"}, `unknown column "when"`},
		{load.Options{Trace: trace, TraceMap: "timme=t"}, `did you mean "time"`},
		{load.Options{Trace: trace, TraceMap: "unit=s,unit=ms"}, "unit twice"},
		{load.Options{Trace: trace, TraceMap: "unit=days"}, "a unit of s, ms"},
	} {
		if _, err := load.New(t.Context(), c.options, load.Setup{}); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: got %v, want %q", c.options, err, c.want)
		}
	}
}

// FuzzTrace checks that a trace which is accepted gives requests that can be sent, in order of time.
func FuzzTrace(f *testing.F) {
	f.Add("Timestamp (ms);prompt_tokens;output_tokens;session_id;delay\n1,5;1.200;3;a;\n;2;2;a;7\n")
	f.Add(`{"timestamp": "2024-01-01T00:00:00Z", "input_length": 600, "output_length": 5, "hash_ids": [0, "a"], "input_tok_ids": [1]}` + guidellm)
	f.Add(`{"arrival_time_ns": 5, "sub_requests": [{"input_toks": 40, "output_toks": 10, "tool_duration_ns": 3}, {"input_toks": 70, "output_toks": 5}]}`)
	f.Add(`{"block_size": 64, "requests": [{"t": 0, "in": 128, "out": 3, "hash_ids": [1, 2]}, {"t": 2, "requests": [{"t": 1, "in": 64, "out": 4}]}]}`)
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, text string) {
		path := filepath.Join(dir, "trace")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		w, err := load.New(t.Context(), load.Options{Trace: path, TraceMap: "block=64"}, load.Setup{})
		if err != nil {
			return
		}
		var last time.Duration
		for _, r := range drain(t, w) {
			if r.At < last || r.PromptTokens < 1 || r.OutputTokens < 1 {
				t.Fatalf("%q gives %+v after %v", text, r, last)
			}
			last = r.At
		}
	})
}

func TestADateWithSlashesNeedsItsOrder(t *testing.T) {
	trace := traceFile(t, "timestamp,prompt_tokens,output_tokens\n1/2/2024 11:00:00 PM,2,3\n2/2/2024 11:00:00 PM,2,3\n")
	if _, err := load.New(t.Context(), load.Options{Trace: trace}, load.Setup{}); err == nil || !strings.Contains(err.Error(), "dates=dmy") {
		t.Errorf("without an order: %v", err)
	}
	for order, days := range map[string]float64{"dmy": 1, "mdy": 31} {
		w, err := load.New(t.Context(), load.Options{Trace: trace, TraceMap: "dates=" + order}, load.Setup{})
		if err != nil {
			t.Fatal(err)
		}
		if got := drain(t, w)[1].At; got.Hours() != 24*days {
			t.Errorf("%s: the second request is due at %v", order, got)
		}
	}
}

func TestBadTraces(t *testing.T) {
	const header = "timestamp,prompt_tokens,output_tokens\n"
	for text, want := range map[string]string{
		"":                          "empty",
		header:                      "holds no request",
		"prompt_tokens,x\n1,2\n":    "--trace-map output=COLUMN",
		header + "1,2,3\n2,two,3\n": `line 3: prompt_tokens: "two"`,
		header + "1,-2,3\n":         "line 2: prompt_tokens: -2 is not a whole number from 0",
		header + "1,2\n":            `line 2: the row "1,2" has 2`,
		header + "1/2/24 10:00,2,3": `line 2: timestamp: "1/2/24 10:00"`,
		header + "1,2,3\n2023-01-01 00:00:00,2,3\n": "line 3: timestamp",
		`{"input_length": 5}`:                       `line 1: none of ["input_length"] is output_tokens`,
		header + "0,1,1\n1e18,1,1\n":                "limit of 5 years",
		header + "0,1,1\n,1,1\n":                    "line 3: only some rows have a time",
		`{"requests": [{"t": null, "in": 1, "out": 1}, {"t": 2, "in": 1, "out": 1}]}`: "only some rows have a time",
		header + "0,1.000,1\n": "--number-format",
		`{"input_length": 64, "output_length": 1, "hash_ids": [1,2,3]}`: "hash_ids: 3 for 64 tokens",
	} {
		if _, err := load.New(t.Context(), load.Options{Trace: traceFile(t, text)}, load.Setup{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestMooncakeBlocksAreSharedPrefixes(t *testing.T) {
	var lines string
	for _, blocks := range []string{"0,1,2", "0,1,3", "0,4,2", "5,1,2"} {
		lines += `{"input_length": 1100, "output_length": 1, "hash_ids": [` + blocks + "]}\n"
	}
	all := play(t, load.Options{Trace: traceFile(t, lines), Requests: 5})
	for i, want := range []int{1100, 1024, 512, 0, 0} { // the last is the first row again, on a new lap
		tokens, blocks := common(ids(all[0]), ids(all[i])), sharedBlocks(all[0], all[i], 16)
		if tokens != want || blocks != want/16 {
			t.Errorf("request %d shares %d tokens and %d blocks, want %d tokens", i, tokens, blocks, want)
		}
	}
}

// The expected figures are sums of the files' columns, made with Python.
func TestPublicTraces(t *testing.T) {
	for name, want := range map[string]string{
		"azure_llm_2023_code_2000.csv":     "2000 requests, 3973157+59024 tokens, 853.079347 s",
		"azure_llm_2023_conv_2000.csv":     "2000 requests, 2209565+529807 tokens, 424.259457 s",
		"burstgpt_10.csv":                  "10 requests, 5815+4622 tokens, 530.000000 s",
		"mooncake_conversation_2000.jsonl": "2000 requests, 27441774+704602 tokens, 669.000000 s",
	} {
		all := play(t, load.Options{Trace: need.Shared(t, "data/traces/"+name)})
		prompts, outputs := 0, 0
		for _, r := range all {
			prompts, outputs = prompts+r.PromptTokens, outputs+r.OutputTokens
		}
		if got := fmt.Sprintf("%d requests, %d+%d tokens, %.6f s", len(all), prompts, outputs, all[len(all)-1].At.Seconds()); got != want {
			t.Errorf("%s: got %s, want %s", name, got, want)
		}
	}
}

func TestARecordersFolderIsATrace(t *testing.T) {
	dir := t.TempDir()
	for part := 1; part <= 2; part++ {
		text := fmt.Sprintf(`{"schema": "stepcheck.steps/1"}
			{"ids": ["r%d"], "context": [0], "tokens": [%[1]d0], "time_ms": 10, "start_s": %[1]d}
			{"ids": ["r%[1]d"], "context": [%[1]d0], "tokens": [1], "time_ms": 10, "start_s": %[1]d.01}`+"\n", part)
		if err := os.WriteFile(filepath.Join(dir, fmt.Sprintf("steps.p%06d.jsonl", part)), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	w := open(t, load.Options{Trace: dir}, load.Setup{})
	if got := outline(drain(t, w)); got != "0s:10+2 1s:20+2" || !strings.Contains(fmt.Sprint(w.Warnings()), "from steps.jsonl on, cannot be found") {
		t.Errorf("got %s and %v", got, w.Warnings())
	}
}
