package main

import (
	"cmp"
	"fmt"
	"os/exec"
	"slices"
	"testing"
	"time"

	"stepcheck/model"
	"stepcheck/projector/load/record"
	"stepcheck/testdata/need"
)

func startGRPCIO(t *testing.T) (address string) {
	t.Helper()
	server := exec.CommandContext(t.Context(), need.Python(t, "grpc"), "testdata/jetstream_server.py")
	_, inErr := server.StdinPipe()
	out, outErr := server.StdoutPipe()
	if err := cmp.Or(inErr, outErr, server.Start()); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = server.Wait() })
	var port int
	if _, err := fmt.Fscan(out, &port); err != nil {
		t.Fatal("the server printed no port: ", err)
	}
	return fmt.Sprint("127.0.0.1:", port)
}

func TestJetStreamAgainstGRPCIO(t *testing.T) {
	address := startGRPCIO(t)
	for _, c := range []struct {
		fault, tokenizer string
		cause            record.Cause
		events           []int // the tokens in each
	}{
		{"none", "", "", []int{1, 1, 1, 1, 1, 1, 1}},
		{"none", standInTokenizer(t), "", []int{2, 2, 2, 1}},
		{"full", "", "grpc_resource_exhausted", nil},
		{"old", "", record.Malformed, nil},
		{"error", "", record.ServerError, []int{1}},
		{"die", "", record.Cut, []int{1}},
	} {
		o := options("jetstream", address)
		o.Server.Header, o.Text.Tokenizer = []string{"X-Fault: " + c.fault, fmt.Sprint("X-Prompt-Tokens: ", promptTokens)}, c.tokenizer
		rec := send(t, o)
		var events []int
		for _, event := range rec.Events {
			events = append(events, event.Tokens)
		}
		if rec.Cause != c.cause || !slices.Equal(events, c.events) {
			t.Errorf("%s: got %q (%s) after %v; want %q after %v", c.fault, rec.Cause, rec.Error, events, c.cause, c.events)
		}
		if first := rec.TTFT().Value; c.cause == "" && (first < 20*time.Millisecond || rec.OutputTokens != model.Some(outputTokens)) {
			t.Errorf("the first of %v tokens came after %v", rec.OutputTokens, first)
		}
	}
}
