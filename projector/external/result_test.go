package external

import (
	"maps"
	"math"
	"testing"
)

// FuzzAnswer checks that a time which is read is usable, and that its terms are finite.
func FuzzAnswer(f *testing.F) {
	f.Add("attention time: 1.5 ms\ntotal time: 2.5e-3 (s), 7 layers\n")
	f.Add("a time: 1e308\na time: 1e308\ntotal time: 1")
	f.Fuzz(func(t *testing.T, output string) {
		found, err := resultReader{}.read(output)
		if err != nil {
			return
		}
		for _, seconds := range found.Terms() {
			if seconds != 0 && !usable(math.Abs(seconds)) {
				t.Errorf("%q gives the terms %v", output, maps.Collect(found.Terms()))
			}
		}
		if !usable(found.Seconds) {
			t.Errorf("%q gives %g s", output, found.Seconds)
		}
	})
}

func TestATermIsReadAsATotalIs(t *testing.T) {
	terms := readTerms([]string{"a time: 1 234.5", "b time: 1 / 2", "c time: 12, ms", "d time: 0750 ms", "e time: nan"})
	if want := map[string]float64{"d": 0.75}; !maps.Equal(terms, want) {
		t.Errorf("got %v, want %v", terms, want)
	}
}
