package backend

import (
	"bytes"
	"errors"
	"testing"
	"time"
)

// Whatever a server answers, a reply has sound counts, or fails for a cause that has a name.
func FuzzReplies(f *testing.F) {
	f.Add([]byte(`data: {"choices":[{"text":"a","logprobs":[-Infinity]}],"usage":{"completion_tokens":1}}` + "\n\ndata: [DONE]\n\n"))
	f.Add([]byte(`data: {"token":{"text":"a"},"generated_text":"a","details":{"generated_tokens":1},"text_output":["a"]}` + "\n\n"))
	f.Add([]byte(`{"text":["hi a"],"num_output_tokens_cf":1}` + "\n" + `{"error":{"message":"no"}}`))
	f.Add([]byte(`[["a",-1.5]]`))
	kinds := []func(Call, *Reply) listener{
		listenToOpenAI, listenToTGI, listenToVLLM, listenToSAX, listenToJetStreamHTTP, tritonReplies{mayEcho: true}.listen, tritonReplies{cumulative: true}.listen,
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		for i, listen := range kinds {
			for _, kind := range []framing{whole, sse, lines, objects} {
				call := Call{Text: "hi", OutputTokens: 4}
				reply := (&Config{Streaming: kind != whole}).NewReply(&call, time.Now(), true)
				err := (&framer{framing: kind, reply: reply, handle: listen(call, reply).message}).read(bytes.NewReader(body))
				if err != nil && !errors.Is(err, errDone) && !errors.As(err, new(*Failure)) {
					t.Errorf("backend %d: %v has no cause", i, err)
				}
				if min(reply.PromptTokens.Value, reply.OutputTokens.Value, reply.CachedTokens.Value) < 0 || len(reply.Answer()) > len(reply.Text()) {
					t.Errorf("backend %d: %+v", i, reply)
				}
			}
		}
	})
}
