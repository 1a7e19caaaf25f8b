package parse_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"testing"

	"stepcheck/model"
	"stepcheck/parse"
)

func readAll(text string) (samples []parse.Sample, err error) {
	r, err := parse.NewTelemetryReader(strings.NewReader(text), "t.csv")
	for err == nil {
		var s parse.Sample
		err = r.Read(&s)
		if err == nil {
			samples = append(samples, s)
		}
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return samples, err
}

func TestFrozenSampleOpensWholeAndIsWrittenAgain(t *testing.T) {
	frozen, err := os.ReadFile("../testdata/compat/telemetry-v1.csv")
	if err != nil {
		t.Fatal(err)
	}
	samples, err := readAll(string(frozen))
	if err != nil || len(samples) != 4 {
		t.Fatal(samples, err)
	}
	some := model.Some[float64]
	want := parse.Sample{
		Time: 1798192469.616, Power: some(612.5), Energy: some(8123456.75), Temperature: some(71), MemoryTemp: some(65),
		Clock: some(1755), MemoryClock: some(2619), Utilization: some(97), MemoryUtil: some(43), Throttle: model.Some[parse.Throttle](0x24),
	}
	if samples[0] != want || samples[2] != (parse.Sample{Time: 1798192470.616}) {
		t.Errorf("got %+v", samples)
	}
	var again bytes.Buffer
	w, err := parse.NewTelemetryWriter(&again)
	for _, s := range samples {
		err = errors.Join(err, w.Write(s))
	}
	if err != nil || again.String() != string(frozen) {
		t.Errorf("%v; wrote\n%s", err, &again)
	}
}

func TestReadsWhatPeopleSave(t *testing.T) {
	want := []parse.Sample{{Time: 10.5, Power: model.Some(300.25), Throttle: model.Some[parse.Throttle](4)}}
	for _, text := range []string{
		"\ufeffTime_s;Power W;throttle;note\r\n10,5;300,25;4;warm\r\n",
		"time_s,power_w,throttle\n1970/01/01 00:00:10.500,300.25,power-cap\nAverage,300.25,\n",
		"throttle, gpu_temp_c, power_w, time_s, energy_j\n0x0000000000000004, [Not Supported], 300.25, 10.5, N/A\n",
	} {
		if got, err := readAll(text); err != nil || !slices.Equal(got, want) {
			t.Errorf("%q: got %+v, %v", text, got, err)
		}
	}
}

func TestErrorsNameTheCause(t *testing.T) {
	for text, want := range map[string]string{
		"":                                    "t.csv is not a telemetry file",
		"time_s,watts\n1,2\n":                 "no column of readings",
		"time_s,power_w\n1,2\n2,hot\n":        "t.csv:3: ",
		"time_s,power_w\n1772618400000,2\n":   "Unix time in ms",
		"time_s,power_w\n,2\n":                "t.csv:2: ",
		"time_s,throttle\n1,power-cup\n":      `t.csv:2: throttle: unknown reason "power-cup"; did you mean "power-cap"?`,
		"time_s,power_w,power_w\n1,200,300\n": "power_w",
	} {
		if _, err := readAll(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func Example() {
	const file = "time_s,gpu,power_w,throttle\n1798192469.6,0,698.2,power-cap\n1798192470.6,0,,idle\n"
	r, err := parse.NewTelemetryReader(strings.NewReader(file), "telemetry.csv")
	if err != nil {
		panic(err)
	}
	var s parse.Sample
	for r.Read(&s) == nil {
		fmt.Println(s.Power.Known, s.Throttle.Value, "-", s.Throttle.Value.Forced())
	}
	// Output:
	// true power-cap - power-cap
	// false idle - none
}

func TestAColumnThatLooksLikeOursGetsAWarning(t *testing.T) {
	r, err := parse.NewTelemetryReader(strings.NewReader("time_s,index,power_w,temperature.gpu,note\n"), "t.csv")
	if err != nil {
		t.Fatal(err)
	}
	got := r.Warnings()
	if len(got) != 2 || !strings.HasPrefix(got[0].Message, `"index"`) || !strings.HasPrefix(got[1].Message, `"temperature.gpu"`) {
		t.Errorf("got %v", got)
	}
}
