package backend

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/test/bufconn"

	"stepcheck/projector/load/record"
)

// The clock is virtual and the connection is in memory, so the times hold on a busy machine.
// The stand-in sends its headers and a role at once, and neither may pass for the first token.
func TestTimesAreTheServersDelays(t *testing.T) {
	const ms = time.Millisecond
	synctest.Test(t, func(t *testing.T) {
		listener := bufconn.Listen(1 << 16)
		server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			event := func(after time.Duration, delta string, tokens int) {
				time.Sleep(after)
				fmt.Fprintf(w, `data: {"choices":[{"delta":%s}],"usage":{"completion_tokens":%d}}`+"\n\n", delta, tokens)
				_ = http.NewResponseController(w).Flush()
			}
			event(0, `{"role":"assistant","content":""}`, 0)
			for i, after := range []time.Duration{15 * ms, 5 * ms, 5 * ms} {
				event(after, `{"content":"a"}`, i+1)
			}
			fmt.Fprint(w, "data: [DONE]\n\n")
		})}
		go func() { _ = server.Serve(listener) }()
		defer server.Close()
		dial := func(ctx context.Context, _, _ string) (net.Conn, error) { return listener.DialContext(ctx) }
		config, err := configure(Options{URL: "127.0.0.1/v1/chat/completions", Dial: dial}, Kinds()[1])
		if err != nil {
			t.Fatal(err)
		}
		defer config.Close()

		err = config.Open(t.Context())
		got, _ := config.Prepare(Call{Text: "hello", OutputTokens: 3}, time.Now())
		config.Send(t.Context(), got)
		want := []record.Event{{At: 15 * ms, Tokens: 1}, {At: 20 * ms, Tokens: 1}, {At: 25 * ms, Tokens: 1}}
		if err != nil || got.Cause != "" || !slices.Equal(got.Events, want) || got.End != 25*ms {
			t.Errorf("got %+v, %v", got, err)
		}
	})
}
