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
	r, err := parse.NewTelemetryReader(strings.NewReader(text), "t.csv", "")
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
	r, err := parse.NewTelemetryReader(strings.NewReader(file), "telemetry.csv", "")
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
	r, err := parse.NewTelemetryReader(strings.NewReader("time_s,device_id,power_w,core_temp,note\n"), "t.csv", "")
	if err != nil {
		t.Fatal(err)
	}
	got := r.Warnings()
	if len(got) != 2 || !strings.HasPrefix(got[0].Message, `"device_id"`) || !strings.HasPrefix(got[1].Message, `"core_temp"`) {
		t.Errorf("got %v", got)
	}
}

var vendorFiles = []string{
	"timestamp, index, power.draw [W], power.limit [W], temperature.gpu, temperature.memory, clocks.current.graphics [MHz], clocks.current.sm [MHz], utilization.gpu [%]\n" +
		"2026/11/03 08:00:50.000, 0, 1 W, 700.00 W, 1, N/A, 1 MHz, 1 MHz, [N/A]\n" +
		"2026/11/03 08:00:50.000, 1, 400.25 W, 700.00 W, 55, 60, 1 MHz, 1980 MHz, 97 %\n2026/11/03 08:00:51.000, 0, 4",
	"timestamp, uuid, power.draw.instant [W], temperature.gpu, temperature.memory, clocks.current.sm [MHz], utilization.gpu [%]\n" +
		"2026/11/03 08:00:50.000, GPU-a, 1, 1, 1, 1, 1\n2026/11/03 08:00:50.000, GPU-b, 400.25, 55, 60, 1980, 97\n",
	"'CTRL' + 'C' to stop watching output:\ntimestamp,gpu,gfx_activity,vcn_activity,socket_power,throttle_status,gfx_0_clk,gfx_0_min_clk,gfx_1_clk,edge,hotspot,mem\r\n" +
		"1793692850,1,97,\"['N/A', 'N/A']\",400.25,N/A,1980,500,1,N/A,55,60\r\n",
	"timestamp,gpu,xcp,power_usage,hotspot_temperature,memory_temperature,gfx_clk,gfx,mem\n1793692850000,1,0,400.25 W,55 °C,60,1980,97,N/A\n",
}

func TestTheVendorsOwnFiles(t *testing.T) {
	some := model.Some[float64]
	want := parse.Sample{Time: 1793692850, GPU: 1, Power: some(400.25), Temperature: some(55), MemoryTemp: some(60), Clock: some(1980), Utilization: some(97)}
	for _, text := range vendorFiles {
		got, err := readAll(text)
		if err != nil || got[len(got)-1] != want {
			t.Fatalf("%q: got %+v, %v", text, got, err)
		}
		r, _ := parse.NewTelemetryReader(strings.NewReader(text), "t.csv", "")
		if len(r.Warnings()) > 0 {
			t.Errorf("%q: %v", text, r.Warnings())
		}
	}
	got, err := readAll("timestamp, clocks_event_reasons.sw_power_cap, clocks_throttle_reasons.hw_slowdown\n5, Active, Not Active\n")
	if err != nil || got[0].Throttle.Value.String() != "power-cap" {
		t.Errorf("got %+v, %v", got, err)
	}
}

// FuzzTelemetry checks that what is read is written and read again as it was.
func FuzzTelemetry(f *testing.F) {
	for _, text := range vendorFiles {
		f.Add(text)
	}
	f.Add("time_s;gpu;power_w;throttle\n10,5;1;1.300,25;power-cap 0x200\n")
	f.Fuzz(func(t *testing.T, text string) {
		samples, _ := readAll(text)
		var file bytes.Buffer
		w, _ := parse.NewTelemetryWriter(&file)
		for _, s := range samples {
			_ = w.Write(s)
		}
		again, err := readAll(file.String())
		if err != nil || !slices.EqualFunc(samples, again, func(a, b parse.Sample) bool { a.Time = b.Time; return a == b }) {
			t.Errorf("%q gives %+v, and then %+v, %v", text, samples, again, err)
		}
	})
}
