package load_test

import (
	"context"
	"errors"
	"io"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"gonum.org/v1/gonum/stat"
	"pgregory.net/rapid"

	"stepcheck/projector/load"
	"stepcheck/projector/load/record"
	"stepcheck/projector/serving"
)

type fataler interface {
	Helper()
	Fatal(...any)
}

func open(t fataler, o load.Options, setup load.Setup) *load.Workload {
	t.Helper()
	w, err := load.New(context.Background(), o, setup)
	if err != nil {
		t.Fatal(err)
	}
	return w
}

func drain(t fataler, w *load.Workload) []load.Request {
	t.Helper()
	var all []load.Request
	for {
		r, err := w.Next()
		if errors.Is(err, io.EOF) {
			return all
		} else if err != nil {
			t.Fatal(err)
		}
		all = append(all, r)
	}
}

func play(t fataler, o load.Options) []load.Request {
	t.Helper()
	return drain(t, open(t, o, load.Setup{}))
}

func length(t fataler, text string) load.Length {
	t.Helper()
	l, err := load.ParseLength(text)
	if err != nil {
		t.Fatal(err)
	}
	return l
}

func near(t *testing.T, what string, got, want, tolerance float64) {
	t.Helper()
	if !(math.Abs(got-want) <= tolerance) {
		t.Errorf("%s = %g, want %g within %g", what, got, want, tolerance)
	}
}

func ids(r load.Request) []int32 { return load.TokenIDs(r.Parts(), 0) }

func TestArrivalsHaveTheirRateAndSpread(t *testing.T) {
	for _, c := range []struct {
		options   load.Options
		variation float64 // the gaps' standard deviation over their mean: 1/sqrt(shape)
	}{
		{load.Options{Arrival: "uniform"}, 0},
		{load.Options{}, 1},
		{load.Options{Burstiness: 0.25}, 2},
		{load.Options{Arrival: "gamma", Burstiness: 4}, 0.5},
	} {
		c.options.Rate, c.options.Requests = 50, 40_000
		all := play(t, c.options)
		var gaps []float64
		for i := 1; i < len(all); i++ {
			gaps = append(gaps, (all[i].At - all[i-1].At).Seconds())
		}
		mean, std := stat.MeanStdDev(gaps, nil)
		near(t, "mean gap", mean, 0.02, 0.0006)
		near(t, "variation", std/mean, c.variation, 0.06)
		if all[0].At != 0 || slices.Min(gaps) < 0 {
			t.Errorf("%+v: arrivals start at %v, with a least gap of %g", c.options, all[0].At, slices.Min(gaps))
		}
	}
}

func TestRampsFollowTheIntegralOfTheRate(t *testing.T) {
	for _, c := range []struct {
		shape       string
		from, to    float64
		half, whole float64
	}{
		{"linear", 10, 90, (10 + 50) / 2 * 50, (10 + 90) / 2 * 100},
		{"linear", 90, 10, (90 + 50) / 2 * 50, (90 + 10) / 2 * 100},
		{"exponential", 10, 90, (30 - 10) * 100 / math.Log(9), (90 - 10) * 100 / math.Log(9)},
	} {
		o := load.Options{Arrival: "uniform", Rate: c.from, RampTo: c.to, Ramp: c.shape, Duration: 100 * time.Second}
		all := play(t, o)
		half := slices.IndexFunc(all, func(r load.Request) bool { return r.At >= 50*time.Second })
		near(t, c.shape+" first half", float64(half), c.half, 1)
		near(t, c.shape+" whole", float64(len(all)), c.whole, 1)

		o.Duration, o.Requests = 0, len(all)
		near(t, c.shape+" by count, last time", play(t, o)[len(all)-1].At.Seconds(), 100, 0.2)
	}
}

func TestLengths(t *testing.T) {
	tail := math.Exp(-1.5) // of an exponential with mean 200, beyond 300
	for _, c := range []struct {
		text            string
		low, high, mean float64
	}{
		{"77", 77, 77, 77},
		{"10-30", 10, 30, 20},
		{"exp:200,300", 1, 300, 200 * (1 - tail)},
		{"capped-exp:200,300", 1, 300, 200 - 300*tail/(1-tail)},
	} {
		var prompts, outputs []float64
		for _, r := range play(t, load.Options{Requests: 30_000, PromptTokens: length(t, c.text), OutputTokens: length(t, c.text)}) {
			prompts, outputs = append(prompts, float64(r.PromptTokens)), append(outputs, float64(r.OutputTokens))
		}
		for _, drawn := range [][]float64{prompts, outputs} {
			near(t, c.text+" mean", stat.Mean(drawn, nil), c.mean, c.mean/50)
			near(t, c.text+" least", slices.Min(drawn), c.low, 0)
			near(t, c.text+" most", slices.Max(drawn), c.high, 0)
		}
		if c.low < c.high {
			near(t, c.text+" correlation", stat.Correlation(prompts, outputs, nil), 0, 0.03)
		}
		if got := length(t, c.text).String(); got != c.text {
			t.Errorf("%s is written as %s", c.text, got)
		}
	}
	for _, bad := range []string{"", "0", "-5", "9-3", "1.5", "exp:", "exp:nan", "exp:5,0", "capped-exp:200", "normal:5", "99999999"} {
		if _, err := load.ParseLength(bad); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

func TestARepeatKeepsLengthsAndTimesButNotPrompts(t *testing.T) {
	o := load.Options{Rate: 5, Seed: 7, PromptTokens: length(t, "40-90"), OutputTokens: length(t, "exp:20"), PrefixTokens: 20}
	first, second := drain(t, open(t, o, load.Setup{Salt: 1})), drain(t, open(t, o, load.Setup{Salt: 2}))
	for i, a := range first {
		b := second[i]
		if a.At != b.At || a.PromptTokens != b.PromptTokens || a.OutputTokens != b.OutputTokens {
			t.Fatalf("request %d: %+v, then %+v", i, a, b)
		}
		if slices.Equal(ids(a)[:4], ids(b)[:4]) || slices.Equal(ids(a)[20:24], ids(b)[20:24]) {
			t.Fatalf("request %d has the last run's tokens", i)
		}
	}
	o.SamePrompts = true
	first, second = drain(t, open(t, o, load.Setup{Salt: 1})), drain(t, open(t, o, load.Setup{Salt: 2}))
	if !slices.Equal(ids(first[9]), ids(second[9])) {
		t.Error("the prompts differ under SamePrompts")
	}
	o.Seed++
	if play(t, o)[9].At == first[9].At {
		t.Error("the seed does not change the times")
	}
}

func TestWorkersAndWarmupShareOnlyWhatTheyShould(t *testing.T) {
	o := load.Options{Requests: 5, Warmup: 3, Rate: 1, PromptTokens: load.Fixed(40), PrefixTokens: 20}
	w := open(t, o, load.Setup{Salt: 1, Worker: 1})
	warm, one, two := drain(t, w.Warmup()), drain(t, w), drain(t, open(t, o, load.Setup{Salt: 1, Worker: 2}))
	if !slices.Equal(ids(one[1])[:20], ids(two[1])[:20]) || slices.Equal(ids(one[1]), ids(two[1])) || one[1].At == two[1].At {
		t.Error("workers should share the prefix, and nothing else")
	}
	if len(warm) != 3 || warm[2].At != 0 || slices.Equal(ids(warm[0])[:4], ids(one[0])[:4]) {
		t.Errorf("the warm-up should be a burst of 3 with a prefix of its own: %+v", warm)
	}
}

// A simulator's prefix cache must agree with the one of a server that sees the tokens.
func TestSharedBlocksAgreeWithTheTokens(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		block := rapid.IntRange(4, 16).Draw(t, "block")
		o := load.Options{Requests: 6, PromptTokens: length(t, "1-80"), Seed: rapid.Int64().Draw(t, "seed"),
			PrefixTokens: rapid.IntRange(1, 80).Draw(t, "prefix"), Prefixes: rapid.IntRange(1, 3).Draw(t, "prefixes")}
		all := play(t, o)
		for i, a := range all {
			text, _ := load.Words(a.Parts())
			if len(ids(a)) != a.PromptTokens || len(strings.Fields(text)) != a.PromptTokens {
				t.Fatalf("%d ids and %q for %d tokens", len(ids(a)), text, a.PromptTokens)
			}
			for _, b := range all[:i] {
				if got, want := sharedBlocks(a, b, block), common(ids(a), ids(b)); got != min(want, o.PrefixTokens)/block {
					t.Fatalf("%d blocks of %d shared, but %d tokens", got, block, want)
				}
			}
		}
	})
}

func common[T comparable](a, b []T) (n int) {
	for n < min(len(a), len(b)) && a[n] == b[n] {
		n++
	}
	return n
}

func TestTokenIDsStayInsideASmallVocabulary(t *testing.T) {
	drawn := load.TokenIDs([]load.Part{{Seed: 1, Tokens: 5000}}, 512)
	if slices.Min(drawn) < 3 || slices.Max(drawn) >= 512 {
		t.Errorf("ids from %d to %d", slices.Min(drawn), slices.Max(drawn))
	}
}

func TestOverlongRequests(t *testing.T) {
	for _, c := range [][4]int{{90, 10, 90, 10}, {500, 10, 90, 10}, {10, 500, 10, 90}, {500, 500, 50, 50}} {
		w := open(t, load.Options{Requests: 1, PromptTokens: load.Fixed(c[0]), OutputTokens: load.Fixed(c[1])}, load.Setup{MaxLength: 100})
		r := drain(t, w)[0]
		if r.PromptTokens != c[2] || r.OutputTokens != c[3] || (w.Changes().Clipped == 1) != (c[0]+c[1] > 100) {
			t.Errorf("%v: got %+v, %+v", c, r, w.Changes())
		}
	}
	w := open(t, load.Options{MaxModelLen: 100, Overlong: "skip"}, load.Setup{})
	if _, err := w.Next(); err == nil || !strings.Contains(err.Error(), "no request fits") {
		t.Errorf("got %v", err)
	}
}

type texts []load.Prompt

func (s *texts) Next() (p load.Prompt, err error) {
	if len(*s) == 0 {
		return p, io.EOF
	}
	p, *s = (*s)[0], (*s)[1:]
	return p, nil
}

func TestTextsAreNeverCut(t *testing.T) {
	source := &texts{{Text: "a", Tokens: 95}, {Text: "b", Tokens: 80, OutputTokens: 30}, {Text: "c", Repeated: true}}
	w := open(t, load.Options{}, load.Setup{Source: source, MaxLength: 100, TextOverhead: 5, DefaultOutput: 7})
	all := drain(t, w)
	if len(all) != 2 || all[0].PromptTokens != 85 || all[0].OutputTokens != 15 || all[1].PromptTokens != 0 || all[1].OutputTokens != 7 {
		t.Errorf("got %+v", all)
	}
	if want := (record.Changes{Clipped: 1, Skipped: 1, Repeated: 1}); w.Changes() != want {
		t.Errorf("got %+v, want %+v", w.Changes(), want)
	}
}

func TestOptionsThatContradict(t *testing.T) {
	for want, o := range map[string]load.Options{
		"--rate must be from 0":          {Rate: math.NaN()},
		"--requests must be from 0":      {Requests: -1},
		`did you mean "poisson"`:         {Arrival: "poison"},
		"--arrival uniform needs --rate": {Arrival: "uniform"},
		"burst takes no --rate":          {Arrival: "burst", Rate: 1},
		"gamma needs --burstiness":       {Arrival: "gamma", Rate: 1},
		"--burstiness needs":             {Arrival: "uniform", Rate: 1, Burstiness: 2},
		"--ramp-to needs --rate":         {RampTo: 1},
		"need --trace":                   {Speed: 2},
		"--duration needs":               {Duration: time.Second},
		"include the prefix":             {PrefixTokens: 600},
		"leave out --prompt-tokens":      {Trace: "t.csv", PromptTokens: load.Fixed(1)},
	} {
		if _, err := load.New(t.Context(), o, load.Setup{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", o, err, want)
		}
	}
}

func sharedBlocks(a, b load.Request, size int) int {
	cache := serving.Prompts{BlockSize: size}
	cache.Add(&serving.Request{Prompt: a.PromptTokens, Shared: a.Shared()})
	return cache.Add(&serving.Request{Prompt: b.PromptTokens, Shared: b.Shared()}).Tokens / size
}
