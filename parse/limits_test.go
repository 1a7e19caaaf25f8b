package parse_test

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"stepcheck/model"
	"stepcheck/parse"
)

// endless repeats a text for ever, and counts the bytes that are taken.
type endless struct {
	text string
	read int
}

func (e *endless) Read(p []byte) (int, error) {
	for i := range p {
		p[i] = e.text[(e.read+i)%len(e.text)]
	}
	e.read += len(p)
	return len(p), nil
}

func TestEndlessInputIsRefused(t *testing.T) {
	table := fpmRows(nil)[0] + "\n"
	for _, c := range []struct{ start, repeat, want string }{
		{"", "x", "line 1: the line is longer than the limit of 8 MiB"},
		{block("", 5, "20 ms"), "x", "line 6: the line is longer"},
		{"", containerTime + " stdout P " + strings.Repeat("x", 4000) + "\n", "the line is longer"},
		{table, "1", "one entry is longer than the limit"},
		{table + `"`, strings.Repeat("1", 99) + "\n", "is a quote left open?"},
	} {
		rest := &endless{text: c.repeat}
		err := readFrom(io.MultiReader(strings.NewReader(c.start), rest), parse.Options{}).err
		if !strings.Contains(fmt.Sprint(err), c.want) || rest.read > 10<<20 {
			t.Errorf("%.20q: error %v after %d bytes, want %q", c.repeat, err, rest.read, c.want)
		}
	}
}

func TestLimits(t *testing.T) {
	const header = `{"schema":"stepcheck.steps/1"}` + "\n"
	many := "[" + strings.Repeat("1,", 1<<16) + "1]"
	var engines, crowded strings.Builder
	for i := range 1025 {
		fmt.Fprintf(&crowded, "Iteration(%d): 0 context requests, 0 context tokens, 60000 generation requests, 60000 generation tokens, iteration elapsed time: 9 ms", i)
		engines.WriteString(block(fmt.Sprintf("(EngineCore_DP%d pid=1) ", i), 5, "20 ms"))
	}
	for _, c := range []struct{ log, want string }{
		{"total_requests_num: 1000000000\n", "1000000000 requests in a step is over the limit of 65536"},
		{"total_requests_num: " + strings.Repeat("9", 99) + "\n", "requests in a step is over the limit"},
		{block("", 2_000_000_000, "20 ms"), "tokens in one request is over the limit of 100000000"},
		{strings.Replace(block("", 5, "20 ms"), "id: a", "id: "+strings.Repeat("a", 2000), 1), "bytes in a request's id"},
		{strings.Repeat("x\r", 200_000), "line 1: the line holds more than the limit of 65536 messages"},
		{crowded.String(), "requests in the steps of one line"},
		{engines.String(), "as an engine's number is over the limit of 1023"},
		{header + `{"context":` + many + `,"tokens":` + many + `,"time_ms":1}`, "more than the limit of 65536 requests"},
		{header + `{"context":[1],"tokens":[1],"time_ms":1,"x":` + strings.Repeat("[", 100_000), "nested deeper than the limit of 64"},
		{fpmRows(nil)[0] + "\n0,0,0,1000000000,5,1.000\n", "requests in a step is over the limit"},
		{strings.Replace(iterationLine(0, traffic(1, 1)[0]), "1 context", "1000000000 context", 1), "requests in a step is over the limit"},
	} {
		if err := read(c.log, parse.Options{}).err; !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("%.40q: error %v, want %q", c.log, err, c.want)
		}
	}
}

func TestErrorsEndTheReading(t *testing.T) {
	broken := errors.New("broken")
	for _, d := range dialects() {
		log := joinLines(d.lines(traffic(1, 3)))
		if got := readFrom(io.MultiReader(strings.NewReader(log), iotest.ErrReader(broken)), d.options); !errors.Is(got.err, broken) {
			t.Errorf("%s: a read error gives %v", d.name, got.err)
		}
	}
	r, err := parse.NewReader(strings.NewReader(block("", 5, "0 ms")+block("", 6, "9 ms")), parse.Options{Warn: func(model.Warning) error { return broken }})
	for i := 0; i < 2 && err == nil; i++ {
		if err := r.Read(new(model.Step)); !errors.Is(err, broken) {
			t.Errorf("Warn's error gives %v", err)
		}
	}
	if err != nil {
		t.Fatal(err)
	}
}

func TestNoAllocationPerStep(t *testing.T) {
	for _, d := range dialects() {
		if d.name != "scheduler" && d.name != "jsonl" {
			continue
		}
		steps := traffic(1, 3000)
		r, err := parse.NewReader(strings.NewReader(joinLines(d.lines(steps))), d.options)
		var step model.Step
		// One id for each new request is all that is allocated, and that rounds down to none.
		allocations := testing.AllocsPerRun(len(steps)-1, func() { err = errors.Join(err, r.Read(&step)) })
		if err != nil || allocations > 0 {
			t.Errorf("%s: %v allocations a step, error %v", d.name, allocations, err)
		}
	}
}
