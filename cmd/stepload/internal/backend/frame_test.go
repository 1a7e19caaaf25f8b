package backend

import (
	"encoding/json"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	_ "stepcheck/testdata/need" // for a fixed seed
)

// pieces is a body that arrives in reads of the given sizes, in turn.
type pieces struct {
	rest  string
	sizes []int
}

func (p *pieces) Read(b []byte) (int, error) {
	if p.rest == "" {
		return 0, io.EOF
	}
	n := copy(b[:min(len(b), p.sizes[0])], p.rest)
	p.rest, p.sizes = p.rest[n:], append(p.sizes[1:], p.sizes[0])
	return n, nil
}

func TestMessagesDoNotDependOnHowTheBodyArrives(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		kind := rapid.SampledFrom([]framing{events, objects}).Draw(t, "kind")
		wrappers := map[framing][][2]string{
			events:  {{"data: ", "\n\n"}, {"data:", "\r\n\r\n"}, {": ping\n\nevent: message\nid: 1\ndata: ", "\n\n"}},
			objects: {{"", "\n"}, {"", "\x00"}, {"\n", "\r\n"}, {"", ""}, {"\n ", ""}},
		}[kind]
		var want, got []string
		body := &pieces{sizes: rapid.SliceOfN(rapid.IntRange(1, 5000), 1, 5).Draw(t, "sizes")}
		for _, text := range rapid.SliceOfN(rapid.StringOf(rapid.RuneFrom([]rune("a{}[]\"\\\n\x00é"))), 0, 8).Draw(t, "texts") {
			message, _ := json.Marshal(map[string]any{"text": []string{strings.Repeat(text, rapid.SampledFrom([]int{1, 300}).Draw(t, "times"))}})
			around := rapid.SampledFrom(wrappers).Draw(t, "wrapper")
			want, body.rest = append(want, string(message)), body.rest+around[0]+string(message)+around[1]
		}
		x, _ := new(Config).Prepare(Call{}, time.Now())
		err := x.readMessages(body, kind, func(m []byte) error {
			got = append(got, string(m))
			return nil
		})
		if err != nil || !slices.Equal(got, want) {
			t.Fatalf("got %q, %v; want %q", got, err, want)
		}
	})
}
