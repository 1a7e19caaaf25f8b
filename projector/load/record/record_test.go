package record_test

import (
	"bytes"
	"errors"
	"io"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	_ "stepcheck/testdata/need" // for a fixed seed

	"stepcheck/model"
	"stepcheck/projector/load/record"
)

func sample(t testing.TB) string {
	data, err := os.ReadFile("../../../testdata/compat/requests-v1.jsonl")
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func read(text string) (*record.Reader, []*record.Record, error) {
	reader, err := record.NewReader(strings.NewReader(text))
	var all []*record.Record
	for err == nil {
		var r *record.Record
		r, err = reader.Read()
		if err == nil {
			all = append(all, r)
		} else if errors.Is(err, io.EOF) {
			return reader, all, nil
		}
	}
	return reader, all, err
}

func write(h record.Header, all []*record.Record, end record.End) (string, error) {
	var out bytes.Buffer
	w, err := record.NewWriter(&out, h)
	for _, r := range all {
		err = errors.Join(err, w.Write(r))
	}
	err = errors.Join(err, w.End(end))
	return out.String(), err
}

// The sample has every key, so writing it back unchanged shows that none was dropped.
func TestVersion1OpensWhole(t *testing.T) {
	reader, all, err := read(sample(t))
	if err != nil {
		t.Fatal(err)
	}
	if again, err := write(reader.Header, all, *reader.End); err != nil || again != sample(t) {
		t.Errorf("written back as\n%s%v", again, err)
	}
}

func TestRecordsSurviveTheFile(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var now time.Duration
		later := func() time.Duration {
			now += time.Duration(rapid.Int64Range(0, 1e11).Draw(t, "step"))
			return now
		}
		count := func() model.Optional[int] {
			n := rapid.IntRange(-1, 3).Draw(t, "count")
			return model.Optional[int]{Value: max(n, 0), Known: n >= 0}
		}
		r := &record.Record{ID: "x", Scheduled: later(), Sent: later(), PromptTokens: count(), OutputTokens: count(), CachedTokens: count(),
			AskedPrompt: count().Value, AskedOutput: count().Value, Error: rapid.String().Draw(t, "error")}
		r.Held = r.Sent - r.Scheduled
		for range count().Value {
			r.Events = append(r.Events, record.Event{At: later(), Tokens: count().Value})
		}
		r.End = later()
		r.Truncate()
		text, _ := write(record.Header{}, []*record.Record{r}, record.End{})
		if _, all, err := read(text); err != nil || !reflect.DeepEqual(all[0], r) {
			t.Fatalf("%+v came back as %+v, %v from\n%s", r, all, err, text)
		}
	})
}

func TestAFileCutAnywhereKeepsItsWholeLines(t *testing.T) {
	text := sample(t)
	for n := strings.IndexByte(text, '\n'); n < len(text)-1; n++ {
		reader, all, err := read(text[:n])
		whole := strings.Count(text[:n+1], "\n") - 1
		if torn := text[n] != '\n' && text[n-1] != '\n'; err != nil || len(all) != whole || reader.Torn != torn || reader.End != nil {
			t.Fatalf("cut at %d: %d records, want %d; %v", n, len(all), whole, err)
		}
	}
}

func TestBadFiles(t *testing.T) {
	edit := func(old, with string) string { return strings.Replace(sample(t), old, with, 1) }
	for text, want := range map[string]string{
		"\n":                              "empty",
		"a,b\n":                           "not a file of request records",
		edit("requests/1", "requests/2"):  "from a newer release",
		edit(`"warmup":true`, `"warmup"`): "line 2: not a request record",
		edit(`"sent_us":0,`, ""):          "line 2: a request record needs",
		edit("[1,1,2]", "[1]"):            "line 3: 1 event_tokens for 3",
		edit("1120000", "1020000"):        "line 3: the times are out of order",
		edit(`"cached_tokens":8`, `"cached_tokens":-8`): "line 3: -8 is not a count",
		sample(t) + sample(t):                           "line 7: a second run begins",
	} {
		if _, _, err := read(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestObjectives(t *testing.T) {
	var o record.Objectives
	if err := errors.Join(o.UnmarshalText([]byte("TTFT:500, tpot=0.05s")), o.UnmarshalText([]byte("e2el=1m"))); err != nil {
		t.Fatal(err)
	}
	if want := (record.Objectives{TTFT: 500 * time.Millisecond, TPOT: 50 * time.Millisecond, E2EL: time.Minute}); o != want {
		t.Errorf("got %v, want %v", o, want)
	}
	for _, bad := range []string{"ttft", "ttft=0", "ttft=-1s", "ttft=nan", "ttft=soon", "itl=5"} {
		if o.UnmarshalText([]byte(bad)) == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

func TestAnEndlessLineIsRefused(t *testing.T) {
	if _, _, err := read(strings.Repeat("x", 65<<20)); err == nil || !strings.Contains(err.Error(), "limit of 64 MiB") {
		t.Errorf("got %v", err)
	}
}
