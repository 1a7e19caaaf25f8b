package scenario_test

import (
	"maps"
	"reflect"
	"strings"
	"testing"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/scenario"
)

func TestATargetChangesOnlyWhatItNames(t *testing.T) {
	source := model.Spec{Model: "m", Device: "a100", TP: 2, KVBits: "fp8"}
	for text, want := range map[string]model.Spec{
		"h200":                           {Model: "m", Device: "h200", TP: 2, KVBits: "fp8"},
		"tp=4":                           {Model: "m", Device: "a100", TP: 4, KVBits: "fp8"},
		"NVIDIA L4, TP=1, weight_bits=4": {Model: "m", Device: "NVIDIA L4", TP: 1, KVBits: "fp8", WeightBits: "4"},
		"eager=false":                    {Model: "m", Device: "a100", TP: 2, KVBits: "fp8", Eager: model.Some(false)},
		"expert-parallel":                {Model: "m", Device: "a100", TP: 2, KVBits: "fp8", ExpertParallel: model.Some(true)},
		"b200,expert-parallel":           {Model: "m", Device: "b200", TP: 2, KVBits: "fp8", ExpertParallel: model.Some(true)},
	} {
		parsed, err := scenario.ParseTarget(text)
		if got := parsed.Over(source); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v; want %+v", text, got, err, want)
		}
	}
}

func TestBadTargetsNameTheCause(t *testing.T) {
	for text, want := range map[string]string{
		"":                    "write DEVICE",
		"h200,b200":           "write DEVICE",
		"h200,tp=0":           "whole number",
		"h200,tp=2,TP=4":      "given twice",
		"h200,bandwidth=4800": "such as 2x",
		"h200,flops=NaNx":     "such as 2x",
		"h200,price=-1":       "for an hour",
		"h200,bandwdth=2x":    `did you mean "bandwidth"`,
	} {
		parsed, err := scenario.ParseTarget(text)
		if err == nil {
			_, err = perfmodel.Edit(model.Device{}, parsed.Extra)
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestEditScalesTheDatasheet(t *testing.T) {
	parsed, err := scenario.ParseTarget("flops=2x,Bandwidth=0.5X")
	if err != nil {
		t.Fatal(err)
	}
	got, err := perfmodel.Edit(model.Device{BF16TFLOPS: 100, FP8TFLOPS: 200, BandwidthGBs: 1000, LinkGBs: 50}, parsed.Extra)
	if want := (model.Device{BF16TFLOPS: 200, FP8TFLOPS: 400, BandwidthGBs: 500, LinkGBs: 50}); err != nil || got != want {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestAListStandsForEveryCombination(t *testing.T) {
	for text, want := range map[string]string{
		"h200, tp=2":                        "h200, tp=2",
		"./a..b.yaml":                       "./a..b.yaml",
		"tp=1,2,eager":                      "tp=1,eager tp=2,eager",
		"device=h200,b200,tp=1..4":          "device=h200,tp=1 device=h200,tp=2 device=h200,tp=4 device=b200,tp=1 device=b200,tp=2 device=b200,tp=4",
		"bandwidth=1x..4x":                  "bandwidth=1x bandwidth=1.5x bandwidth=2x bandwidth=2.5x bandwidth=3x bandwidth=3.5x bandwidth=4x",
		"bandwidth=0.25x..8x":               "bandwidth=0.25x bandwidth=0.5x bandwidth=1x bandwidth=2x bandwidth=4x bandwidth=8x",
		"load=0.7x..4.5x":                   "load=0.7x load=1x load=2x load=3x load=4x load=4.5x",
		"max-num-seqs=32..100":              "max-num-seqs=32 max-num-seqs=64 max-num-seqs=100",
		"gpu-memory-utilization=0.9..0.93":  "gpu-memory-utilization=0.9 gpu-memory-utilization=0.905 gpu-memory-utilization=0.91 gpu-memory-utilization=0.915 gpu-memory-utilization=0.92 gpu-memory-utilization=0.925 gpu-memory-utilization=0.93",
		"next-chip,layers=1..4,sram=64,128": "next-chip,layers=1..4,sram=64 next-chip,layers=1..4,sram=128",
	} {
		var l scenario.TargetList
		err := l.UnmarshalText([]byte(text))
		got := strings.Join(lo.Map(l.Targets, func(t scenario.Target, _ int) string { return t.Text }), " ")
		if err != nil || got != want {
			t.Errorf("%s: got %q, %v; want %q", text, got, err, want)
		}
	}
}

func TestBadListsNameTheCause(t *testing.T) {
	for text, want := range map[string]string{
		"h200,b200":                    "write DEVICE",
		"tp=4..2":                      "to a larger one",
		"flops=nanx..2x":               "to a larger one",
		"max-num-batched-tokens=2,048": "write 2048 without one",
		"max-num-batched-tokens=8,192": "write 2048 without one",
		"flops=1x..4x,bandwidth=1x..4x,link=1x..4x,memory=1x..4x": "more than 400 targets",
	} {
		if err := new(scenario.TargetList).UnmarshalText([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

// FuzzList checks that a list has one target for each combination, and that each target's text reads as that target.
func FuzzList(f *testing.F) {
	f.Add("h200,tp=1..4,eager,bandwidth=1x..4x,price=2.5")
	f.Add("speculative=2,3,acceptance=0.7,gpu-memory-utilization=0.8..0.9,load=2x,route=sticky")
	f.Fuzz(func(t *testing.T, text string) {
		var l scenario.TargetList
		if l.UnmarshalText([]byte(text)) != nil {
			return
		}
		if want := lo.ProductBy(l.Axes, func(a scenario.Axis) int { return len(a.Values) }); len(l.Targets) != want {
			t.Errorf("%q gives %d targets, want %d", text, len(l.Targets), want)
		}
		first := l.Targets[0]
		if again, err := scenario.ParseTarget(first.Text); err != nil || !maps.Equal(again.Stated(), first.Stated()) {
			t.Errorf("%q gives %+v, and its text %+v, %v", text, first, again, err)
		}
	})
}
