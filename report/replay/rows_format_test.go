package replay

import (
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"stepcheck/model"
	_ "stepcheck/testdata/need" // for a fixed seed
)

func TestNumbersAreThoseOfStrconv(t *testing.T) {
	for n := range 10000 { // each half of digits is worked out alone
		if got, want := string(appendCount(nil, n*10001)), strconv.Itoa(n*10001); got != want {
			t.Fatalf("got %s, want %s", got, want)
		}
		if got := string(appendShort([]byte("x"), uint32(n))); got != "x"+strconv.Itoa(n) {
			t.Fatalf("got %s for %d", got, n)
		}
	}
	rapid.Check(t, func(t *rapid.T) {
		n := rapid.IntRange(-9, 2e8).Draw(t, "count")
		if got := string(appendCount([]byte("x"), n)); got != "x"+strconv.Itoa(n) {
			t.Fatalf("got %s", got)
		}
		v := float64(rapid.Int64Range(1e4, 1e12).Draw(t, "nanoseconds")) / 1e9
		want := strings.TrimSuffix(strings.TrimRight(strconv.FormatFloat(v, 'f', 9, 64), "0"), ".")
		if got := string(appendNumber(nil, v)); got != want {
			t.Fatalf("got %s, want %s", got, want)
		}
	})
}

func TestRowsOfWindowsBeginWithTheirHeader(t *testing.T) {
	var text strings.Builder
	rows := newIterationRows(&text, model.Run{Detail: model.DetailWindows})
	err := rows.Flush()
	if err != nil || text.String() != windowsHeader+"\n" {
		t.Errorf("got %q and %v", text.String(), err)
	}
}
