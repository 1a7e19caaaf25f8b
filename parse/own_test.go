package parse_test

import (
	"slices"
	"strings"
	"testing"

	"stepcheck/model"
	"stepcheck/parse"
)

func TestMap(t *testing.T) {
	by := func(spec string) parse.Options { return parse.Options{Map: spec} }
	plain := by("context=c,tokens=t,time_ms=ms")
	checkExamples(t, []example{
		{name: "sample", log: fixture(t, "logs/own.csv"), options: by("context=cached,tokens=scheduled,time_ms=latency,queue=waiting,step=step"),
			steps: "0+2048 @210.5, 2048+1 0+64 @31.25, 2049+1 64+1 @20, 2050+1 @1019.13"},
		{name: "spellings of a list", log: "C,T,MS\n\"[5, 0]\",\"1,64\",20\n6;64,1|1,21\n[],[],1\n", options: plain, steps: "5+1 0+64 @20, 6+1 64+1 @21"},
		{name: "decimal commas", log: "c;t;ms\n5,0;1,64;20,5\n2.048;1;1.021,5\n", options: plain, steps: "5+1 0+64 @20.5, 2048+1 @1021.5"},
		{name: "thousands", log: "c,t,ms\n5,1,20.5\n\"2,048\",\"1,024\",9\n\"2,148\",1,\"1,021\"\n0,\"1,100\",8\n", options: plain,
			steps: "5+1 @20.5, 2048+1024 @9, 2148+1 @1021, 0+1100 @8"},
		{name: "thousands or lists", log: "c;t;ms\n2,148;1,124;9\n5,6;1,1;8\n2,148;1,124;7\n", options: plain, steps: "5+1 6+1 @8, 2+1 148+124 @7", warnings: "damaged step"},
		{name: "spaces, between thousands or items", log: "c;t;ms\n1 500;1 500;20,5\n1 500;1;9\n", options: plain, steps: "1500+1 @9", warnings: "damaged step"},
		{name: "spaces, said to be between thousands", log: "c;t;ms\n1 500;1 500;20,5\n", options: parse.Options{Map: plain.Map, NumberFormat: "1 234,5"}, steps: "1500+1500 @20.5"},
		{name: "spaces, said to be between items", log: "c;t;ms\n1 500;1 500;20\n", options: parse.Options{Map: plain.Map, NumberFormat: "1234.5"}, steps: "1+1 500+500 @20"},
		{name: "spaces, shown to be between items", log: "c,t,ms\n5 0,1 64,8\n512 640,1 128,9\n512 640,1,9\n", options: plain, steps: "5+1 0+64 @8, 512+1 640+128 @9", warnings: "damaged step"},
		{name: "a fraction in a count", log: "c,t,ms\n512.125,1,6\n640,1,6\n", options: plain, steps: "640+1 @6", warnings: "damaged step"},
		{name: "a row named mean", log: "case,c,t,ms\nmin,128,1,5.4\nmean,2048,1,5.6\n", options: plain, steps: "128+1 @5.4", warnings: "damaged step"},
		{name: "units and commas", log: "c;t;ms\n5;1;1,500 ms\n6;1;1,5 ms\n", options: by("context=c,tokens=t,time=ms"), steps: "5+1 @1.5, 6+1 @1.5"},
		{name: "a unit and an ambiguous comma", log: "c,t,ms\n5,1,\"1,500 ms\"\n6,1,2 ms\n", options: by("context=c,tokens=t,time=ms"), steps: "6+1 @2", warnings: "damaged step"},
		{name: "a start in Unix milliseconds", log: "at,c,t,ms\n1772618400000,0,9,20\n", options: by(plain.Map + ",start=at"), steps: "0+9 @20", warnings: "unit"},
		{name: "units", log: "c,t,ms\n5,1,20 ms\n6,1,0.5s\n7,1,9\n", options: by("context=c,tokens=t,time=ms"), steps: "5+1 @20, 6+1 @500", warnings: "damaged step"},
		{name: "an empty time", log: "c,t,ms\n5,1,\n6,1,9\n", options: plain, steps: "6+1 @9", warnings: "step without a time"},
		{name: "no final newline", log: "c,t,ms\n0,5,100\n5,1,31.5\n6,1,20", options: plain, steps: "0+5 @100, 5+1 @31.5, 6+1 @20", warnings: "open end"},
		{name: "no final newline, and every decimal", log: "c,t,ms\n5,1,20.5\n6,1,2.5", options: plain, steps: "5+1 @20.5, 6+1 @2.5", warnings: "open end"},
		{name: "a short last number", log: "c,t,ms\n5,1,20\n6,1,2", options: plain, steps: "5+1 @20, 6+1 @2", warnings: "open end"},
		{name: "a row for each request, unnumbered", log: "c,t,ms\n0,5,90\n5,1,20\n0,70,20\n6,1,9\n70,1,9\n", options: plain,
			steps: "0+5 @90, 5+1 @20, 0+70 @20, 6+1 @9, 70+1 @9", err: "line 6: these look like records of single requests"},
		{name: "steps of one request with equal times", log: "c,t,ms\n0,5,9\n0,5,9\n5,1,9\n6,1,8\n7,1,8\n8,1,9\n9,1,9\n", options: plain,
			steps: "0+5 @9, 0+5 @9, 5+1 @9, 6+1 @8, 7+1 @8, 8+1 @9, 9+1 @9"},
		{name: "a row for each request", log: "n,c,t,ms\n1,5,1,20\n1,6,1,20\n", options: by("context=c,tokens=t,time_ms=ms,step=n"), steps: "5+1 @20, 6+1 @20", err: "step 1 comes twice"},
		{name: "nested, inclusive, in seconds", log: `{"event":"start"}` + "\n" + `{"b":{"seq":[6,64],"new":[1,64]},"t":"0.02","dp":1}` + "\n",
			options: by("context_after=b.seq,tokens=b.new,time_s=t,engine=dp"), steps: "e1 5+1 0+64 @20"},
		{name: "a misspelt field", log: `{"c":[5],"t":[1],"time":20}` + "\n", options: by("context=c,tokens=t,time_ms=tmie"), err: `did you mean "time"`},
		{name: "a misspelt column", log: "c,t,time\n5,1,20\n", options: by("context=c,tokens=t,time_ms=tmie"), err: `did you mean "time"`},
		{name: "one name for two columns", log: "c,t,ms,ms\n5,1,3,5\n", options: plain, err: `two columns are named "ms"`},
		{name: "starts in whole seconds", log: "at,c,t,ms\n2026-03-04T12:00:02Z,0,9,20\n", options: by(plain.Map + ",start=at"), steps: "0+9 @20", warnings: "coarse start"},
		{name: "no field at all", log: `{"a":1,"b":2}`, options: plain, err: "the first has a, b"},
		{name: "a list", log: `[{"c":[5],"t":[1],"ms":20},{"c":[6],"t":[1],"ms":21}]`, options: plain, steps: "5+1 @20, 6+1 @21"},
		{name: "one document", log: "{\n \"c\": [5]\n}\n", options: plain, err: "one object a line"},
		{name: "totals", log: "s,p,pt,pc,d,dc\n0.041,2,1500,0,0,0\n0.019,1,600,256,2,1500\n", steps: "0+750 0+750 @41, 750+1 750+1 256+600 @19",
			options: by("time_s=s,prefills=p,prefill_tokens=pt,prefill_context=pc,decodes=d,decode_context=dc")},
		{name: "totals of speculative decodes", log: `{"d":2,"n":8,"after":208,"ms":9}`, steps: "100+4 100+4 @9",
			options: by("decodes=d,decode_tokens=n,decode_context_after=after,time_ms=ms")},
		{name: "an empty total", log: "d,dc,ms\n2,,9\n1,5,8\n", options: by("decodes=d,decode_context=dc,time_ms=ms"), steps: "5+1 @8", warnings: "damaged step"},
		{name: "half of the totals", options: by("prefills=p,time_ms=ms"), err: "go together"},
		{name: "totals and lists", options: by("decodes=d,context=c,time_ms=ms"), err: "not by both"},
		{name: "an engine that is not mapped", log: "c,t,ms,dp_rank\n5,1,20,0\n", options: plain, steps: "5+1 @20", warnings: "unused key"},
		{name: "a table without --map", log: "ctx;new;Time (ms)\n5;1;20\n", err: `a table with the columns "ctx;new;Time (ms)"`},
		{name: "a misspelt key", options: by("contxt=c"), err: `did you mean "context"`},
		{name: "no time", options: by("context=c,tokens=t"), err: "time is missing"},
		{name: "one field twice", options: by("context=c,tokens=C,time_ms=ms"), err: "context and tokens both name"},
		{name: "two times", options: by("context=c,tokens=t,time_ms=a,time_s=b"), err: "say the same thing"},
	})
	step := mustRead(t, `{"c":[5,9],"t":[3,1],"ms":20,"id":["a b",7],"d":[true,false],"q":4,"at":1500,"part":"x"}`,
		by(plain.Map+",ids=id,decoding=d,queue=q,start_ms=at,segment=part")).steps[0]
	if !slices.Equal(step.IDs, []string{"a b", "7"}) || !step.Batch[0].Decoding || step.Batch[1].Decoding || step.Queue.Value != 4 || step.Start.Value != 1.5 || step.Segment != "x" {
		t.Errorf("the optional fields give %+v", step)
	}
}

func TestEverySpellingOfAStart(t *testing.T) {
	for _, start := range []string{"1772618400.5", "1772618400500", "1772618400500000000", "2026-03-04T11:00:00.500+0100", "2026/03/04 10:00:00.5"} {
		read := mustRead(t, "at,c,t,ms\n"+start+",0,9,20\n", parse.Options{Map: "context=c,tokens=t,time_ms=ms,start=at"})
		if got := read.steps[0].Start.Value; got != 1772618400.5 {
			t.Errorf("%s gives %f", start, got)
		}
	}
	read := mustRead(t, "at,c,t,ms\n2026-03-04 10:00:00.5,0,9,20\n2026-03-04 10:00:01,9,1,20\n", parse.Options{Map: "context=c,tokens=t,time_ms=ms,start=at"})
	if got := read.steps[1].Start.Value; got != 1772618401 {
		t.Errorf("a whole second among fractions gives %f", got)
	}
}

func TestMapGivesTheTranscodedBatches(t *testing.T) {
	options := parse.Options{Map: "context=all_computed_tokens,tokens=chunk_sizes,time_ms=model_run_duration_ms"}
	source := mustRead(t, string(shared(t, "steps/a6000/chunk-2048-3.source.jsonl.gz")), options).steps
	text := mustRead(t, string(shared(t, "steps/a6000/chunk-2048-3.log.gz")), parse.Options{}).steps
	if len(source) != 953 || len(text) != 953 {
		t.Fatalf("%d and %d steps, want 953", len(source), len(text))
	}
	sameSizes := func(a, b model.Request) bool { return a.Context == b.Context && a.Tokens == b.Tokens } // only the text has ids
	for i := range source {
		if d := source[i].Seconds - text[i].Seconds; !slices.EqualFunc(source[i].Batch, text[i].Batch, sameSizes) || max(d, -d) > 0.51e-6 {
			t.Fatalf("step %d is %s and %s", i, brief(source[i]), brief(text[i]))
		}
	}
}

func TestPattern(t *testing.T) {
	by := func(pattern string) parse.Options { return parse.Options{Pattern: pattern} }
	checkExamples(t, []example{
		{name: "a group for each request", log: "batch a:5+1 b:0+64 took 20ms\n", steps: "5+1 0+64 @20",
			options: by(`batch(?: (?P<ids>\w):(?P<context>\d+)\+(?P<tokens>\d+))+ took (?P<time>\S+)`)},
		{name: "anchored on the message", log: loggerPrefix + "5 1 20\n", options: by(`^(?<context>\d+) (?<tokens>\d+) (?<time_ms>\d+)$`), steps: "5+1 @20"},
		{name: "with the prefix", log: loggerPrefix + "5 1 20\n", options: by(`core.py:\d+\] (?<context>\d+) (?<tokens>\d+) (?<time_ms>\d+)`), steps: "5+1 @20"},
		{name: "ranks", log: "(Worker_TP1 pid=2) ctx=[5] new=[1] took 21\n(Worker_TP0 pid=1) ctx=[5] new=[1] took 20\n", options: by(ownPattern), steps: "5+1 @20"},
		{name: "closed by its unit", log: "ctx=[5] new=[1] took 20 ms", options: by(ownPattern + " ms"), steps: "5+1 @20"},
		{name: "part of a number", log: "ctx=[5] new=[1] took 1,234.5\nctx=[6] new=[1] took 1e2\nctx=[7] new=[1] took 20, done\n", options: by(ownPattern),
			steps: "7+1 @20", warnings: "damaged step, damaged step"},
		{name: "digits lost to a greedy repeat", log: "5 1 took 31 ms\n", options: by(`(?<context>\d+) (?<tokens>\d+).*(?<time_ms>\d+) ms`),
			warnings: "damaged step", err: `time_ms takes "1", which is only part of a number`},
		{name: "commas between the fields", log: "5,1,20,7\n", options: by(`(?<context>\d+),(?<tokens>\d+),(?<time_ms>\d+),`), steps: "5+1 @20"},
		{name: "no match", log: "hello\n", options: by(ownPattern), err: `no line matches --pattern; the first is "hello"`},
		{name: "no groups", options: by(`(\d+)`), err: "needs named groups"},
		{name: "an unknown group", options: by(`(?<token>\d+)`), err: `did you mean "tokens"`},
		{name: "no pattern", options: by(`(`), err: "--pattern: "},
		{name: "backtracking", log: strings.Repeat("1", 60) + "! x\n", options: by(`^(?<context>(\d+\s?)+)+ (?<tokens>\d)(?<time_ms>\d)`), err: "line 1: --pattern backtracks"},
	})
}
