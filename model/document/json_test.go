package document_test

import (
	"encoding/json"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"stepcheck/model/document"
)

func TestPythonsJSONBecomesValid(t *testing.T) {
	const text = `{"a": NaN, "b": [-Infinity, Infinity], "NaN \" Infinity\\": NaN}`
	const want = `{"a": null, "b": [-1e308, 1e308], "NaN \" Infinity\\": null}`
	got, err := io.ReadAll(document.JSON(iotest.OneByteReader(strings.NewReader(text))))
	if err != nil || string(got) != want || string(document.ValidJSON([]byte(text))) != want {
		t.Errorf("got %s, %v", got, err)
	}
}

// FuzzJSON checks that valid JSON stays as it is, and that it does not matter where reads end.
func FuzzJSON(f *testing.F) {
	f.Add(`{"a": NaN, "b\"\\": [-Infinity, "NaN"]}`)
	f.Fuzz(func(t *testing.T, text string) {
		whole := string(document.ValidJSON([]byte(text)))
		pieces, err := io.ReadAll(document.JSON(iotest.OneByteReader(strings.NewReader(text))))
		if err != nil || string(pieces) != whole || json.Valid([]byte(text)) && whole != text {
			t.Errorf("%q gives %q, and in pieces %q, %v", text, whole, pieces, err)
		}
	})
}
