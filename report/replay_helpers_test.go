package report_test

import (
	"bytes"
	"encoding/csv"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"stepcheck/model"
	"stepcheck/projector"
	"stepcheck/report"
	"stepcheck/testdata/need"
)

func testRun() model.Run {
	return model.Run{Name: "run.log", Format: "native", Clock: "step", Detail: model.DetailRequests}
}

// files holds a report's files in memory.
type files map[string]*bytes.Buffer

func (f files) create(name string) (io.Writer, error) {
	f[name] = &bytes.Buffer{}
	return f[name], nil
}

// rows returns a CSV's rows, each by the names in its header.
func (f files) rows(t *testing.T, name string) (rows []map[string]string) {
	t.Helper()
	records, err := csv.NewReader(bytes.NewReader(f[name].Bytes())).ReadAll()
	if err != nil {
		t.Fatalf("%s: %v", name, err)
	}
	for _, record := range records[1:] {
		row := map[string]string{}
		for i, column := range records[0] {
			row[column] = record[i]
		}
		rows = append(rows, row)
	}
	return rows
}

// summarise numbers the results, puts each on a line of its own, and reports on them.
func summarise(t testing.TB, options report.Options, results []projector.Result) *report.Summary {
	t.Helper()
	if options.Run.Name == "" {
		options.Run = testRun()
	}
	builder, err := report.New(options)
	if err != nil {
		t.Fatal(err)
	}
	for i, r := range results {
		r.Step.Iteration, r.Step.Source = i, model.Position{File: options.Run.Name, Line: i + 1}
		if err := builder.Add(&r); err != nil {
			t.Fatal(err)
		}
	}
	summary, err := builder.Finish(options.Run, 0)
	if err != nil {
		t.Fatal(err)
	}
	if options.Create != nil {
		if err := report.OfReplay(summary).WriteFiles(options.Create); err != nil {
			t.Fatal(err)
		}
	}
	return summary
}

// result returns a step whose requests are given as pairs of context and tokens.
func result(projected, actual float64, pairs ...int) projector.Result {
	r := projector.Result{Step: model.Step{Seconds: actual}, Estimate: model.Estimate{Seconds: projected}}
	for pair := range slices.Chunk(pairs, 2) {
		r.Step.Batch = append(r.Step.Batch, model.NewRequest(pair[0], pair[1]))
	}
	return r
}

func withIDs(r projector.Result, ids ...string) projector.Result {
	r.Step.IDs = ids
	return r
}

// steady returns n steps that a model gets right but for 1% of noise: 4 to 19 decodes,
// joined in every tenth step by a prefill of up to the budget of 512 tokens. Their
// number changes just after a prefill only. A thousand steps take about 17 s.
func steady(n int) []projector.Result {
	random := rand.New(rand.NewPCG(1, 2))
	results, decodes, clock := make([]projector.Result, n), 4, 1.7e9
	for i := range results {
		if i%10 == 1 {
			decodes = 4 + random.IntN(16)
		}
		pairs := slices.Repeat([]int{1000, 1}, decodes)
		if i%10 == 0 {
			pairs = append(pairs, 0, min(200+random.IntN(500), 512-decodes))
		}
		r := result(0, 0, pairs...)
		r.Estimate.Seconds = 0.012 + 1e-4*float64(r.Step.Batch.Totals().Tokens())
		r.Step.Seconds, r.Step.Start = r.Estimate.Seconds*(1+0.01*random.NormFloat64()), model.Some(clock)
		results[i], clock = r, clock+0.05
	}
	return results
}

// slow multiplies the time of the chosen steps, and returns the seconds that this adds.
func slow(results []projector.Result, factor float64, chosen func(i int, totals model.Totals) bool) (added float64) {
	for i := range results {
		if step := &results[i].Step; chosen(i, step.Batch.Totals()) {
			added += step.Seconds * (factor - 1)
			step.Seconds *= factor
		}
	}
	return added
}

func near(t testing.TB, what string, got, want, share float64) {
	t.Helper()
	if !(math.Abs(got-want) <= share*math.Abs(want)) {
		t.Errorf("%s = %v, want %v within %g%%", what, got, want, 100*share)
	}
}

func golden(t *testing.T, name, got string) {
	t.Helper()
	path := filepath.Join("testdata", name)
	if *need.Update {
		if err := os.WriteFile(path, []byte(got), 0o666); err != nil {
			t.Fatal(err)
		}
	}
	if want, err := os.ReadFile(path); err != nil || got != string(want) {
		t.Errorf("%s differs (%v); got:\n%s", path, err, got)
	}
}

func deployment(t testing.TB, device string) *model.Deployment {
	t.Helper()
	architecture, errModel := model.LookupModel("llama-3.1-8b")
	card, errDevice := model.LookupDevice(device)
	d, _, err := model.NewDeployment(architecture, card, model.Spec{})
	if errModel != nil || errDevice != nil || err != nil {
		t.Fatal(errModel, errDevice, err)
	}
	return &d
}
