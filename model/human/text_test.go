package human_test

import (
	"testing"

	"stepcheck/model/human"
)

func TestCSVText(t *testing.T) {
	for text, guarded := range map[string]bool{"": false, "a=b": false, " ": false, "=1": true, "+1": true, "-x": true, "@a": true, "  =1": true, "\tx": true, "\rx": true} {
		if got := human.CSVText(text); guarded && got != "'"+text || !guarded && got != text {
			t.Errorf("CSVText(%q) = %q", text, got)
		}
	}
}

func TestCSVTextSpellsOutControlCharacters(t *testing.T) {
	if got, want := human.CSVText("a\x1b[2J\x00\nb"), `a\x1b[2J\x00`+"\nb"; got != want {
		t.Errorf("got %q", got)
	}
}
