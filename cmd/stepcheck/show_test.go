package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/samber/lo"

	"stepcheck/model"
)

// forwardBatches reads the cases of a "vllm bench forward" command, each a list of [N*]Q[@K][c].
func forwardBatches(command string) (batches []model.Batch) {
	number := func(text string, otherwise int) int {
		n, err := strconv.Atoi(text)
		return lo.Ternary(err == nil, n, otherwise)
	}
	for _, text := range regexp.MustCompile(`case\d+=([^' \n]+)`).FindAllStringSubmatch(command, -1) {
		var batch model.Batch
		for _, part := range regexp.MustCompile(`(?:(\d+)\*)?(\d+)(?:@(\d+))?`).FindAllStringSubmatch(text[1], -1) {
			tokens := number(part[2], 0)
			request := model.Request{Tokens: tokens, Context: number(part[3], tokens) - tokens, Decoding: tokens == 1}
			batch = append(batch, slices.Repeat(model.Batch{request}, number(part[1], 1))...)
		}
		batches = append(batches, batch)
	}
	return batches
}

// The device is slower than its datasheet. A calibration from the printed cases alone must find by how much.
func TestForwardCasesCalibrateADeployment(t *testing.T) {
	flags := []string{"-m", "llama-3.1-8b", "-d", "h100-sxm"}
	command := outputOf(t, 0, append([]string{"show", "--forward-cases"}, flags...)...)
	if !strings.HasPrefix(command, "vllm bench forward --model meta-llama/Llama-3.1-8B-Instruct ") {
		t.Fatal(command)
	}
	d, _, err := model.Resolve(model.Spec{Model: "llama-3.1-8b", Device: "h100-sxm"})
	mustWork(t, err)
	d.Device.BandwidthGBs *= 0.8
	d.Device.BF16TFLOPS *= 0.7
	served, err := model.NewCost(d)
	mustWork(t, err)
	d.NoHostTime = true
	replayed, err := model.NewCost(d)
	mustWork(t, err)

	var results []map[string]any
	for _, batch := range forwardBatches(command) {
		if !d.Fits(batch) {
			t.Errorf("%+v does not fit", batch.Totals())
		}
		requests := lo.Map(batch, func(r model.Request, _ int) map[string]int {
			return map[string]int{"query_len": r.Tokens, "kv_len": r.Context + r.Tokens}
		})
		results = append(results, map[string]any{"requests": requests, "median_us": 1e6 * replayed.Price(batch).Seconds})
	}
	forward, calibration := filepath.Join(t.TempDir(), "forward.json"), filepath.Join(t.TempDir(), "c.json")
	mustWork(t, os.WriteFile(forward, lo.Must(json.MarshalIndent(results, "", " ")), 0o600))
	outputOf(t, 0, append([]string{"calibrate", forward, "--out", calibration}, flags...)...)

	for _, r := range []model.Request{{Context: 3000, Tokens: 1, Decoding: true}, {Context: 500, Tokens: 100}} {
		text := outputOf(t, 0, append([]string{"predict", "--calibration", calibration,
			"-c", "24x" + strconv.Itoa(r.Context), "-t", "24x" + strconv.Itoa(r.Tokens)}, flags...)...)
		_, total, _ := strings.Cut(text, "total time: ")
		got, err := strconv.ParseFloat(strings.TrimSpace(total), 64)
		mustWork(t, err)
		between(t, "projected over true", model.Some(got/served.Price(slices.Repeat(model.Batch{r}, 24)).Seconds), 0.96, 1.04)
	}
}
