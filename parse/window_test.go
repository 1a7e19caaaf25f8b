package parse_test

import (
	"bytes"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse"
)

// statistics returns a line for each ten seconds from 12:00:10, with the text before and after its throughputs.
func statistics(n int, lead, rest string) (log string) {
	for i := 1; i <= n; i++ {
		log += fmt.Sprintf("INFO 03-01 12:%02d:%02d [loggers.py:1] %sAvg prompt throughput: 0.0 tokens/s, Avg generation throughput: 400.0 tokens/s, %s\n", i/6, i%6*10, lead, rest)
	}
	return log
}

func trafficOf(got result) (t model.Traffic) {
	for i := range got.steps {
		t.Add(&got.steps[i])
	}
	return t
}

// Eight requests at 400 tokens a second wait 20 ms for each.
func TestEveryFormOfTheStatisticsLine(t *testing.T) {
	const plain = "Running: 8 reqs, Waiting: 3 reqs, GPU KV cache usage: 25.0%"
	for name, c := range map[string]struct {
		log            string
		windows, queue int
		itl            float64
	}{
		"V0":         {statistics(4, "", "Running: 8 reqs, Swapped: 1 reqs, Pending: 2 reqs, GPU KV cache usage: 25.0%, CPU KV cache usage: 9.0%."), 4, 3, 0.02},
		"0.8":        {statistics(4, "", plain+", Prefix cache hit rate: 0.0%"), 4, 3, 0.02},
		"0.11":       {statistics(4, "Engine 000: ", plain+", Prefix cache hit rate: 5.0%, External prefix cache hit rate: 90.0%, MM cache hit rate: 1.0%"), 4, 3, 0.02},
		"0.35":       {statistics(4, "Engine 000: ", "Running: 8 reqs, Waiting: 3 reqs, Deferred: 1 reqs, Finished: 0 reqs, KV fetch: 1 waiting to start, 0 in progress, 0 completed waiting, Preemptions: 2, CPU KV cache usage: 25.0%"), 4, 3, 0.02},
		"aggregated": {statistics(4, "2 Engines Aggregated: ", "Running: 8 reqs, Waiting: 6 reqs, GPU KV cache usage: 25.0%"), 8, 3, 0.02},
		"engines":    {statistics(4, "Engine 000: ", plain) + statistics(4, "Engine 001: ", plain), 8, 3, 0.02},
		"doubled":    {strings.Repeat(statistics(1, "", plain), 2), 1, 3, 0.02},
		"cut":        {statistics(4, "", plain) + statistics(1, "", "Running: 1"), 4, 3, 0.02},
		"hung":       {statistics(4, "", plain) + strings.ReplaceAll(statistics(9, "", "Running: 1 reqs, Waiting: 0 reqs, GPU KV cache usage: 1.0%"), "400.0", "0.0"), 4, 3, 0.02},
		// 2,400 of 4,000 tokens were drafts, so a step gives 2.5.
		"speculation": {statistics(4, "Engine 000: ", plain+"\nINFO [metrics.py:1] SpecDecoding metrics: Mean acceptance length: 2.50, Accepted throughput: 240.00 tokens/s, "+
			"Drafted throughput: 480.00 tokens/s, Accepted: 2400 tokens, Drafted: 4800 tokens"), 4, 3, 0.05},
	} {
		got := mustRead(t, c.log, parse.Options{})
		traffic, first := trafficOf(got), got.steps[0]
		if len(got.steps) != c.windows || first.Queue.Value != c.queue || first.KVUsage.Value != 0.25 || first.Seconds != 10 || math.Abs(traffic.MeanITL()-c.itl) > 1e-9 {
			t.Errorf("%s: %d windows, ITL %g, the first %+v", name, len(got.steps), traffic.MeanITL(), first)
		}
	}
}

func TestIdleTimeIsNoPartOfAWindow(t *testing.T) {
	busy := statistics(3, "", "Running: 8 reqs, Waiting: 0 reqs, GPU KV cache usage: 25.0%")
	traffic := trafficOf(mustRead(t, busy+strings.ReplaceAll(busy, " 12:", " 15:"), parse.Options{}))
	if traffic.Duration() != 60 || traffic.OutputTokens != 24000 {
		t.Errorf("%g tokens in %g s", traffic.OutputTokens, traffic.Duration())
	}
}

// Each window has 20 requests, 10,000 tokens of prompt throughput and a hit rate of 75%.
func TestLengthsFollowFromAccessLinesAndTheRelease(t *testing.T) {
	access := strings.Repeat(`INFO:     10.0.0.1:4 - "POST /v1/chat/completions HTTP/1.1" 200 OK`+"\n", 20) +
		`INFO:     10.0.0.1:4 - "POST /v1/completions HTTP/1.1" 400 Bad Request` + "\n" + `INFO:     10.0.0.1:4 - "POST /tokenize HTTP/1.1" 200 OK` + "\n"
	lines := statistics(4, "", "Running: 8 reqs, Waiting: 0 reqs, GPU KV cache usage: 25.0%, Prefix cache hit rate: 75.0%")
	lines = strings.ReplaceAll(strings.ReplaceAll(lines, "INFO 03", access+"INFO 03"), "prompt throughput: 0.0", "prompt throughput: 1000.0")
	for release, prompt := range map[string]float64{"0.10.2": 500, "0.25.1": 2000} {
		traffic := trafficOf(mustRead(t, "INFO Initializing a V1 LLM engine (v"+release+") with config: model='m'\n"+lines, parse.Options{}))
		if got := fmt.Sprint(traffic.Rate(), traffic.PromptLength(), traffic.OutputLength(), traffic.HitRate()); got != fmt.Sprint(2, prompt, 200, 0.75) {
			t.Errorf("%s: rate, lengths and hits are %s", release, got)
		}
	}
}

func TestDatesWithoutAYearFollowEachOther(t *testing.T) {
	lines := statistics(3, "", "Running: 8 reqs, Waiting: 0 reqs, GPU KV cache usage: 25.0%")
	for _, dates := range [][]string{{"12-31", "01-01"}, {"02-28", "03-01"}, {"02-28", "02-29", "03-01", "03-02"}} {
		log := ""
		for _, date := range dates {
			log += strings.ReplaceAll(lines, "03-01", date)
		}
		steps := mustRead(t, log, parse.Options{}).steps
		for i := 3; i < 3*len(dates); i += 3 {
			if gap := steps[i].Start.Value - steps[i-3].Start.Value; gap != 24*60*60 {
				t.Errorf("%s: the next day is %g s later", dates, gap)
			}
		}
	}
	start := mustRead(t, lines, parse.Options{}).steps[0].Start.Value
	if sample := (parse.Sample{Time: float64(time.Date(2028, 3, 1, 12, 0, 7, 0, time.UTC).Unix())}); sample.TimeBeside(start) != start+7 {
		t.Errorf("telemetry of the same date is %g s after the log's start", sample.TimeBeside(start)-start)
	}
}

func TestAccidentsOfADefaultLog(t *testing.T) {
	lines := strings.SplitAfter(statistics(9, "", "Running: 8 reqs, Waiting: 0 reqs, GPU KV cache usage: 25.0%"), "\n")
	part := func(from, to int) string { return strings.Join(lines[from:to], "") }
	if got := mustRead(t, part(0, 6)+part(2, 9), parse.Options{}); len(got.steps) != 9 || got.kinds() != "repeated steps" {
		t.Errorf("dumps that overlap give %d windows, and %v", len(got.steps), got.warnings)
	}
	if got := mustRead(t, part(0, 5)+strings.ReplaceAll(part(5, 9), " 12:", " 11:"), parse.Options{}); got.kinds() != "time goes back" {
		t.Errorf("a clock that is put back gives %v", got.warnings)
	}
	busy := lo.Map(lines[:9], func(line string, _ int) string {
		return fmt.Sprintf(strings.Repeat("INFO: 10.0.0.1:%d - \"POST /v1/completions HTTP/1.1\" 200 OK\n", 3), 1, 1, 2) + line
	})
	each := func(change func(string) string) string {
		return strings.Join(lo.Map(slices.Collect(strings.Lines(strings.Join(busy, ""))), func(line string, _ int) string { return change(line) }), "")
	}
	for name, log := range map[string]string{
		"dumps that overlap": strings.Join(slices.Concat(busy[:6], busy[2:]), ""),
		"doubled lines":      each(func(line string) string { return line + line }),
		"one shipment":       each(func(line string) string { return containerTime + " stdout F " + line }),
	} {
		steps := mustRead(t, log, parse.Options{}).steps
		if len(steps) != 9 || slices.ContainsFunc(steps, func(s model.Step) bool { return s.Window.Requests.Value != 3 }) {
			t.Errorf("%s: %d windows, or some without three requests", name, len(steps))
		}
	}
	mixed := ""
	for _, line := range lines {
		mixed += line + strings.Replace(line, "0 [loggers", "4 [loggers", 1)
	}
	if err := read(mixed, parse.Options{}).err; err == nil || !strings.Contains(err.Error(), "mixes servers") {
		t.Errorf("two servers give %v", err)
	}
}

func TestRotatedPartsAreJoinedInOrder(t *testing.T) {
	lines := strings.SplitAfter(statistics(3, "", "Running: 8 reqs, Waiting: 0 reqs, GPU KV cache usage: 25.0%"), "\n")
	for _, names := range [][]string{
		{"s.log.10.gz", "s.log.9", "s.log"}, {"s.log-20261101", "s.log-20261102", "s.log"}, {"0.log.20261103-090000.gz", "0.log.20261103-090500", "0.log"}, {"p-9.out", "p-10.out", "p-11.out"},
	} {
		for _, stamped := range []bool{true, strings.HasPrefix(names[0], "p-")} { // names alone order the parts of one log
			dir := t.TempDir()
			for i, name := range names {
				text := strings.Replace(lines[i], "Waiting: 0", fmt.Sprint("Waiting: ", i), 1)
				if !stamped {
					text = text[strings.Index(text, "Avg"):]
				}
				lo.Must0(os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
			}
			files := lo.Must(parse.OpenFiles([]string{dir}, parse.Options{}, func(path string) (io.ReadCloser, string, error) {
				file, err := os.Open(path)
				return file, path, err
			}, false))
			var order []int
			for step := new(model.Step); files.Read(step) == nil; {
				order = append(order, step.Queue.Value)
			}
			if files.Close(); fmt.Sprint(order) != "[0 1 2]" {
				t.Errorf("%s are read in the order %v", names, order)
			}
		}
	}
}

func TestStepsBeatTheStatisticsAmongThem(t *testing.T) {
	idle := strings.ReplaceAll(statistics(9, "", "Running: 0 reqs, Waiting: 0 reqs, GPU KV cache usage: 0.0%"), "400.0", "0.0")
	if got := mustRead(t, idle+joinLines(vllmLines(traffic(1, 3))), parse.Options{}); got.run.Format != "vllm" {
		t.Errorf("the format is %s", got.run.Format)
	}
}

func TestNativeWindowsOpenWholeAndSurviveConversion(t *testing.T) {
	log := fixture(t, "compat/windows-v1.jsonl")
	got := mustRead(t, log, parse.Options{})
	var out bytes.Buffer
	writer, err := parse.NewWriter(&out, got.run, "jsonl")
	for i := 0; i < len(got.steps) && err == nil; i++ {
		err = writer.Write(&got.steps[i])
	}
	if err != nil || writer.Flush() != nil || out.String() != log || !reflect.DeepEqual(got.steps[1].Window.ITL.Buckets, []model.Bucket{{From: 0.01, UpTo: 0.025, Count: 990}}) {
		t.Errorf("%v:\n%s", err, &out)
	}
	mixed := read(log+`{"context":[1],"tokens":[1],"time_ms":5}`+"\n", parse.Options{})
	if mixed.err == nil || !strings.Contains(mixed.err.Error(), "either steps or windows") {
		t.Errorf("a step among windows gives %v", mixed.err)
	}
}

func FuzzStatistics(f *testing.F) {
	f.Add(statistics(3, "2 Engines Aggregated: ", "Running: 8 reqs, Waiting: 6 reqs, Finished: 2 reqs, GPU KV cache usage: 25.0%, Prefix cache hit rate: 5.0%\n"+
		"SpecDecoding metrics: Mean acceptance length: 2.50, Accepted: 2400 tokens, Drafted: 4800 tokens"))
	f.Add(fixture(f, "compat/windows-v1.jsonl"))
	f.Fuzz(func(t *testing.T, log string) {
		for _, step := range read(log, parse.Options{}).steps {
			w := step.Window
			if w == nil {
				continue
			}
			for _, repeat := range w.Mix {
				if !(repeat.Steps > 0 && repeat.Steps < math.MaxFloat64 && w.Decoding >= 0 && w.Busy >= 0) || repeat.Batch[0].Context < 0 {
					t.Fatalf("%+v", w)
				}
			}
		}
	})
}

// Half of a prompt is in the prefix cache, and a connector has half of the rest, so 250 computed tokens are of 1,000.
func TestAConnectorsTokensAreCached(t *testing.T) {
	lines := statistics(3, "", "Running: 8 reqs, Waiting: 0 reqs, Finished: 10 reqs, GPU KV cache usage: 25.0%, Prefix cache hit rate: 50.0%, External prefix cache hit rate: 50.0%")
	traffic := trafficOf(mustRead(t, strings.ReplaceAll(lines, "prompt throughput: 0.0", "prompt throughput: 250.0"), parse.Options{}))
	if traffic.PromptLength() != 1000 || traffic.HitRate() != 0.75 {
		t.Errorf("prompts of %g tokens, with a hit rate of %g", traffic.PromptLength(), traffic.HitRate())
	}
}
