package backend

import (
	"bytes"
	"errors"
	"slices"
	"testing"
	"time"
)

// Whatever a server answers, a reply has sound counts, or fails for a cause that has a name.
func FuzzReplies(f *testing.F) {
	f.Add([]byte(`data: {"choices":[{"text":"a","logprobs":[-Infinity]}],"usage":{"completion_tokens":1}}` + "\n\ndata: [DONE]\n\n"))
	f.Add([]byte(`data: {"token":{"text":"a"},"generated_text":"a","details":{"generated_tokens":1},"text_output":["a"]}` + "\n\n"))
	f.Add([]byte(`{"text":["hi a"],"num_output_tokens_cf":1}` + "\n" + `{"error":{"message":"no"}}`))
	f.Add([]byte(`[["a",-1.5]]`))
	kinds := append(Kinds(), Kind{read: (&tritonModel{mayEcho: true}).read}, Kind{read: (&tritonModel{cumulative: true}).read})
	kinds = slices.DeleteFunc(kinds, func(k Kind) bool { return k.api == "" && k.read == nil })
	f.Fuzz(func(t *testing.T, body []byte) {
		for i, kind := range kinds {
			for _, kind.stream = range []framing{whole, events, objects} {
				x, _ := (&Config{Streaming: kind.stream != whole}).Prepare(Call{Text: "hi", OutputTokens: 4}, time.Now())
				x.KeepText = true
				err := x.readReply(&kind, bytes.NewReader(body))
				if err != nil && !errors.Is(err, errDone) && !errors.As(err, new(*Failure)) {
					t.Errorf("backend %d: %v has no cause", i, err)
				}
				if min(x.PromptTokens.Value, x.OutputTokens.Value, x.CachedTokens.Value) < 0 || len(x.Answer()) > len(x.Text()) {
					t.Errorf("backend %d: %+v", i, x)
				}
			}
		}
	})
}
