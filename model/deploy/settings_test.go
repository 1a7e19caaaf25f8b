package deploy_test

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"stepcheck/model"
	"stepcheck/model/deploy"
)

// A row is all that a setting needs: its value then reaches the header and the external model.
func TestASettingHasOneNameEverywhere(t *testing.T) {
	for name, text := range map[string]string{
		"tp": "2", "dp": "4", "pp": "3", "dtype": "float32", "kv-bits": "fp8", "eager": "false", "max-num-seqs": "64",
	} {
		var typed, saved deploy.Settings
		if err := typed.Set(name, text); err != nil {
			t.Fatal(err)
		}
		if err := yaml.Unmarshal([]byte(name+": "+text), &saved); err != nil || saved.Stated()[name] != text {
			t.Errorf("%s in a suite: got %v, %v", name, saved.Stated(), err)
		}
		key, spec := strings.ReplaceAll(name, "-", "_"), typed.Apply(model.Spec{})
		header, _ := json.Marshal(spec)
		if got := strings.ReplaceAll(string(header), `"`, ""); got != "{"+key+":"+text+"}" {
			t.Errorf("%s in a header: got %s", name, header)
		}
		if got := deploy.Placeholders(spec)[key]; got != text {
			t.Errorf("{%s} is %q, want %q", key, got, text)
		}
	}
}

func TestEveryKeyOfAHeaderIsASetting(t *testing.T) {
	placeholders := deploy.Placeholders(model.Spec{})
	for _, key := range []string{"model", "device", "weight_bits", "expert_parallel", "scheduling", "max_num_batched_tokens"} {
		if _, ok := placeholders[key]; !ok || !slices.Contains(deploy.Keys(), strings.ReplaceAll(key, "_", "-")) {
			t.Errorf("%s is not in the table", key)
		}
	}
}

func TestNumbersOutOfRangeAreRefused(t *testing.T) {
	for _, bad := range [][2]string{{"tp", "0"}, {"tp", "1.5"}, {"dp", "1e12"}, {"gpu-memory-utilization", "90"}, {"gpu-memory-utilization", "NaN"}} {
		if err := new(deploy.Settings).Set(bad[0], bad[1]); err == nil {
			t.Errorf("%s=%s was taken", bad[0], bad[1])
		}
	}
	err := deploy.Settings{Scheduler: deploy.Scheduler{BlockSize: -1}}.Check()
	if err == nil || !strings.Contains(err.Error(), "--block-size must be from 1") {
		t.Errorf("got %v", err)
	}
}
