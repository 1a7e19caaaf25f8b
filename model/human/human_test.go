package human

import (
	"math"
	"strings"
	"testing"
)

func TestNumbers(t *testing.T) {
	for _, c := range [][2]string{
		{Count(-123456), "-123,456"}, {Count(1234567), "1,234,567"}, {Plural(1, "step"), "1 step"},
		{Number(9.996), "10.0"}, {Number(99.96), "100"}, {Number(0.012345), "0.0123"}, {Number(-1234.6), "-1,235"},
		{Seconds(0.9996), "1.00 s"}, {Seconds(0.0123), "12.3 ms"}, {Seconds(85e-6), "85.0 us"}, {Seconds(math.NaN()), "-"},
		{Signed(-0.01), "0.0%"}, {Signed(7.14), "+7.1%"}, {Ratio(0.9241), "0.924"},
		{Wrap("- ", strings.Repeat("x", 94)+" two three"), "- " + strings.Repeat("x", 94) + " two\n  three\n"},
	} {
		if c[0] != c[1] {
			t.Errorf("got %q, want %q", c[0], c[1])
		}
	}
}
