package report_test

import (
	"io"
	"log"
	"math"
	"os"
	"slices"
	"strings"
	"testing"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report"
)

type target struct {
	name   string
	ttftMS model.Optional[float64]
	ends   *[2]float64
	gpus   int
	caveat string
}

func targetsDocument(targets ...target) *report.Document {
	return &report.Document{
		Title: "Targets", Facts: []report.Fact{{Name: "log", Value: "steps.jsonl"}, {Name: "unknown"}}, Verdict: "h200 is faster.",
		Sections: []report.Section{{File: "targets.csv", Table: report.NewTable(targets,
			report.Text("target", "target", func(t target) string { return t.name }).Caveat(func(t target) string { return t.caveat }),
			report.Number("ttft_ms", "TTFT", human.Millis, func(t target) model.Optional[float64] { return t.ttftMS }).
				Range(func(t target) *[2]float64 { return t.ends }),
			report.Number("gpus", "GPUs", human.Whole, func(t target) int { return t.gpus }).Only(report.OnPage),
			report.Number("cost", "cost", human.Number, func(target) float64 { return math.NaN() }),
		)}},
	}
}

func ExampleDocument() {
	d := targetsDocument(
		target{name: "h200", ttftMS: model.Some(145.0), ends: &[2]float64{130, 160}, gpus: 1},
		target{name: "l4", gpus: 2, caveat: "The weights do not fit."},
	)
	if err := d.WriteText(os.Stdout); err != nil {
		log.Fatal(err)
	}
	if err := d.Sections[0].Table.WriteCSV(os.Stdout); err != nil {
		log.Fatal(err)
	}
	// Output:
	// log  steps.jsonl
	//
	// h200 is faster.
	//
	// target            TTFT
	// h200            145 ms
	//   range  130 to 160 ms
	// l4 [1]               -
	// [1] The weights do not fit.
	// target,ttft_ms,ttft_ms_low,ttft_ms_high,gpus,cost
	// h200,145,130,160,1,
	// l4,,,,2,
}

func rendered(t *testing.T, write func(io.Writer) error) string {
	t.Helper()
	var out strings.Builder
	if err := write(&out); err != nil {
		t.Fatal(err)
	}
	return out.String()
}

func TestUsersTextStaysTextInEveryMedium(t *testing.T) {
	const hostile = "=<b>*a|@b\x1b[2J"
	d := targetsDocument(target{name: hostile, caveat: hostile})
	for _, c := range []struct {
		medium string
		write  func(io.Writer) error
		want   string
	}{
		{"text", d.WriteText, "=<b>*a|@b\ufffd[2J"},
		{"HTML", d.WriteHTML, "=&lt;b&gt;*a|@b\ufffd[2J"},
		{"Markdown", d.WriteMarkdown, `=\<b>\*a\|@&#8203;b` + "\ufffd" + `\[2J`},
		{"CSV", d.Sections[0].Table.WriteCSV, `'=<b>*a|@b\x1b[2J`},
	} {
		got := rendered(t, c.write)
		if !strings.Contains(got, c.want) || strings.Contains(got, "\x1b") {
			t.Errorf("%s lacks %q, or has an escape:\n%s", c.medium, c.want, got)
		}
	}
}

func TestColumnsAlignWhateverTheyHold(t *testing.T) {
	d := report.Document{Sections: []report.Section{{Table: report.NewTable([]string{"日本", "e\u0301", "a\nb"},
		report.Text("", "x", func(s string) string { return s }),
		report.Number("", "n", human.Whole, func(s string) int { return len(s) * len(s) }),
	)}}}
	if got, want := rendered(t, d.WriteText), "x      n\n日本  36\ne\u0301      9\na b    9\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestAWideTableIsFoldedAndLosesNoColumn(t *testing.T) {
	columns := slices.Repeat([]report.Column[int]{report.Number("", "a long heading", human.Whole, func(n int) int { return n })}, 20)
	columns[0] = report.Text("", "run", func(int) string { return "first" })
	text := rendered(t, (&report.Document{Sections: []report.Section{{Table: report.NewTable([]int{7}, columns...)}}}).WriteText)
	for line := range strings.Lines(text) {
		if len(line) > human.Width+1 || strings.Contains(line, "7") && !strings.HasPrefix(line, "first") {
			t.Errorf("too wide, or without its row's name: %q", line)
		}
	}
	if got := strings.Count(text, "7"); got != 19 {
		t.Errorf("%d values, want 19:\n%s", got, text)
	}
}

func TestOnlyThreeNotesStandUnderTheVerdict(t *testing.T) {
	d := targetsDocument(target{name: "row"})
	d.Notes = []string{"first", "second", "third", "fourth"}
	for _, write := range []func(io.Writer) error{d.WriteText, d.WriteHTML, d.WriteMarkdown} {
		text := rendered(t, write)
		before, after, _ := strings.Cut(text[strings.Index(text, d.Verdict):], "row")
		if !strings.Contains(before, "third") || !strings.Contains(after, "fourth") {
			t.Errorf("the table is not between the third note and the fourth:\n%s", text)
		}
	}
}

func TestEachWarningIsInTheJSONOnce(t *testing.T) {
	known, other := model.Warning{Kind: "a", Message: "known"}, model.Warning{Position: model.Position{File: "f", Line: 2}, Message: "other"}
	for _, c := range []struct {
		program string
		data    any
		want    string
	}{
		{"", map[string]any{"n": 1}, `{"n":1,"warnings":["known","f:2:other"]}`},
		{"", map[string]any{"warnings": nil, "z": 1}, `{"warnings":["known","f:2:other"],"z":1}`},
		{"stepload", map[string]any{"warnings": []model.Warning{known}}, `{"warnings":[{"kind":"a","message":"known"},{"file":"f","line":2,"kind":"","message":"other"}]}`},
	} {
		d := report.Document{Program: c.program, Data: c.data, Warnings: []model.Warning{known, other}}
		if got := strings.Join(strings.Fields(rendered(t, d.WriteJSON)), ""); got != c.want {
			t.Errorf("got %s, want %s", got, c.want)
		}
	}
}
