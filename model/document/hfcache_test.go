package document_test

import (
	"path/filepath"
	"testing"

	"stepcheck/model/document"
)

func TestEachSettingBeatsThoseBeforeIt(t *testing.T) {
	settings := []struct{ name, value, want string }{
		{"HOME", "/me", "/me/.cache/huggingface/hub"},
		{"XDG_CACHE_HOME", "/xdg", "/xdg/huggingface/hub"},
		{"HF_HOME", "~/hf", "/me/hf/hub"},
		{"HUGGINGFACE_HUB_CACHE", "/old", "/old"},
		{"HF_HUB_CACHE", "/new", "/new"},
	}
	t.Setenv("USERPROFILE", "/me")
	for _, s := range settings {
		t.Setenv(s.name, "")
	}
	for _, s := range settings {
		t.Setenv(s.name, s.value)
		if got := document.HubFolder("org/name"); got != filepath.Join(s.want, "models--org--name") {
			t.Errorf("with %s: got %s", s.name, got)
		}
	}
}
