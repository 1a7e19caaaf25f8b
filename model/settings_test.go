package model_test

import (
	"encoding/json"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"stepcheck/model"
)

// A row is all that a setting needs: its value then reaches the header, a suite and the external model.
func TestASettingHasOneNameEverywhere(t *testing.T) {
	for _, setting := range model.Settings() {
		text := map[model.Kind]string{model.Text: "sticky", model.Switch: "false", model.Count: "3", model.Share: "0.5"}[setting.Kind]
		key, headerKey := model.Placeholder(setting.Name), model.Placeholder(setting.Name)
		if setting.Name == "speculative" {
			text, headerKey = "2", "speculative_tokens"
		}
		var typed, saved model.Spec
		if err := typed.Set(setting.Name, text); err != nil {
			t.Fatal(err)
		}
		header, _ := json.Marshal(typed.Over(model.Spec{}))
		if got := strings.ReplaceAll(string(header), `"`, ""); got != "{"+headerKey+":"+text+"}" {
			t.Errorf("%s in a header: got %s", setting.Name, header)
		}
		if got := typed.Placeholders()[key]; got != text && setting.Group != model.ClusterGroup {
			t.Errorf("{%s} is %q, want %q", key, got, text)
		}
		suite, _ := yaml.Marshal(typed)
		if err := yaml.Unmarshal(suite, &saved); setting.Group == model.DeploymentGroup && saved.Stated()[setting.Name] != text {
			t.Errorf("%s in a suite: got %v, %v", setting.Name, saved.Stated(), err)
		}
	}
}

func TestZeroIsAValueWhereItMeansSomething(t *testing.T) {
	source := model.Spec{TP: 2, PrefillReplicas: model.Some(2), SpeculativeTokens: model.Some(3), SpeculativeMethod: "mtp", Eager: model.Some(true)}
	var target model.Spec
	for name, text := range map[string]string{"prefill-replicas": "0", "speculative": "0", "eager": "no"} {
		if err := target.Set(name, text); err != nil {
			t.Fatal(err)
		}
	}
	got, _ := json.Marshal(target.Over(source))
	if want := `{"tp":2,"eager":false,"speculative_tokens":0,"prefill_replicas":0}`; string(got) != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestNumbersOutOfRangeAreRefused(t *testing.T) {
	for _, bad := range [][2]string{{"tp", "0"}, {"tp", "1.5"}, {"dp", "1e12"}, {"max-model-len", "8.000"}, {"gpu-memory-utilization", "90"}, {"gpu-memory-utilization", "NaN"}} {
		if err := new(model.Spec).Set(bad[0], bad[1]); err == nil {
			t.Errorf("%s=%s was taken", bad[0], bad[1])
		}
	}
	err := model.Spec{BlockSize: -1}.Check()
	if err == nil || !strings.Contains(err.Error(), "--block-size: expected a whole number from 1") {
		t.Errorf("got %v", err)
	}
}
