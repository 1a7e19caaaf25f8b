package sweep

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"stepcheck/testdata/need"
)

// The frozen digests are the first six digits that sha256sum gives for "5m0s", "[0 1]" and
// so on. If they change, no sweep from an earlier release can be resumed.
func TestFrozenMarkerStillMatchesItsPlan(t *testing.T) {
	frozen, err := os.ReadFile(filepath.Join(need.Root(t), "testdata/compat/point-v1.json"))
	if err != nil {
		t.Fatal(err)
	}
	const original = `
servers: [{command: "server --port {port}", env: {A: b}, gpus: [0, 1]}]
workloads: [{duration: 5m, prompt-tokens: 100-900, rates: [1.5]}]`
	for _, c := range []struct{ old, new, err string }{
		{"5m,", "300s, objective: ttft=1s, label: later,", ""},
		{"A: b", "A: c", "another env A;"},
		{"duration: 5m", "requests: 5", "another duration and requests;"},
		{"point/1", "point/2", "newer release"},
		{"}}\n", "", "point.json: unexpected EOF"},
	} {
		p, err := ReadPlan(strings.NewReader(strings.Replace(original, c.old, c.new, 1)))
		if err != nil {
			t.Fatal(err)
		}
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, markerFile), []byte(strings.Replace(string(frozen), c.old, c.new, 1)), 0o666); err != nil {
			t.Fatal(err)
		}
		r, err := readMarker(dir, Point{Server: p.Servers[0], Workload: p.Workloads[0], Load: p.Workloads[0].Listed()[0]})
		if c.err == "" && (err != nil || r.Steps != "steps.jsonl") || c.err != "" && (err == nil || !strings.Contains(err.Error(), c.err)) {
			t.Errorf("%q: got %+v, %v; want %q", c.new, r, err, c.err)
		}
	}
}

func TestAPlanMayGainAKeyAndStillResume(t *testing.T) {
	got := differingKeys(map[string]string{"rate": "a"}, map[string]string{"rate": "b", "api-key-env": "c"})
	if len(got) != 1 || got[0] != "rate" {
		t.Errorf("got %q", got)
	}
}
