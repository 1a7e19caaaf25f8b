package main

import (
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/projector/load/record"
)

type misbehaviour = func(http.ResponseWriter, *openAIRequest)

const oneToken = `{"choices":[{"text":"a","finish_reason":null}]}`

func replies(status int, body string) misbehaviour {
	return func(w http.ResponseWriter, _ *openAIRequest) {
		if status/100 == 3 {
			w.Header().Set("Location", "/elsewhere")
		}
		w.WriteHeader(status)
		fmt.Fprint(w, body)
	}
}

func repeats(status int, text string) misbehaviour {
	return func(w http.ResponseWriter, _ *openAIRequest) {
		w.WriteHeader(status)
		for block := strings.Repeat(text, 100); ; {
			if _, err := io.WriteString(w, block); err != nil {
				return
			}
		}
	}
}

func stalls(after string) misbehaviour {
	return func(w http.ResponseWriter, r *openAIRequest) {
		if after != "" {
			fmt.Fprint(w, after)
			_ = http.NewResponseController(w).Flush()
		}
		<-r.Context().Done()
	}
}

// dropsConnection writes raw bytes, and then closes the connection or resets it.
func dropsConnection(raw string, reset bool) misbehaviour {
	return func(w http.ResponseWriter, _ *openAIRequest) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		fmt.Fprint(conn, raw)
		if wrapped, ok := conn.(interface{ NetConn() net.Conn }); ok && reset {
			conn = wrapped.NetConn()
		}
		if reset {
			_ = conn.(*net.TCPConn).SetLinger(0)
		}
		_ = conn.Close()
	}
}

// Each case runs over plain HTTP and over TLS, which have different transports.
func TestEveryFaultIsACountedFailure(t *testing.T) {
	const chunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
	for name, c := range map[string]struct {
		answer  misbehaviour
		cause   record.Cause
		message string
	}{
		"429":                {replies(429, `{"error":{"message":"slow down"}}`), "http_429", "HTTP 429: slow down"},
		"500":                {replies(500, ""), "http_500", "HTTP 500"},
		"a proxy's page":     {replies(502, "<html><body>nginx</body></html>"), "http_502", "HTTP 502: Bad Gateway"},
		"wrong path":         {replies(404, `{"detail":"Not Found"}`), "http_404", "Not Found (/v1/completions)"},
		"not streamed":       {replies(200, "{\n \"choices\": []\n}"), record.Malformed, "--no-stream"},
		"redirect":           {replies(307, ""), "http_307", "/elsewhere"},
		"endless 500":        {repeats(500, "x"), "http_500", "xxx"},
		"error under 200":    {replies(200, eventStream(oneToken, `{"error":{"message":"engine died"}}`, "[DONE]")), record.ServerError, "engine died"},
		"flat error":         {replies(200, eventStream(oneToken, `{"object":"error","message":"engine died"}`, "[DONE]")), record.ServerError, "engine died"},
		"error event":        {replies(200, eventStream(oneToken)+"event: error\n"+eventStream(`{"message":"no"}`, "[DONE]")), record.ServerError, "no"},
		"error as the body":  {replies(200, `{"error":"no such model"}`), record.ServerError, "no such model"},
		"aborted":            {replies(200, eventStream(oneToken, `{"choices":[{"text":"","finish_reason":"abort"}]}`, "[DONE]")), record.ServerError, "abort"},
		"ends early":         {replies(200, eventStream(oneToken)), record.Cut, "no finish reason"},
		"ends in a message":  {replies(200, eventStream(oneToken)+`data: {"choi`), record.Cut, "middle"},
		"empty":              {replies(200, ""), record.Cut, "no finish reason"},
		"cut chunk":          {dropsConnection(chunked+"ff\r\ndata: ", false), record.Cut, "closed the connection"},
		"closed":             {dropsConnection("", false), record.Reset, "closed the connection"},
		"reset":              {dropsConnection("", true), record.Reset, ""},
		"reset in a stream":  {dropsConnection(chunked, true), record.Reset, ""},
		"no headers":         {stalls(""), record.Timeout, "--timeout"},
		"stall in a stream":  {stalls(eventStream(oneToken)), record.Timeout, "--timeout"},
		"bad JSON":           {replies(200, eventStream(`{"choices":[{"text":oops}]}`, "[DONE]")), record.Malformed, "oops"},
		"wrong types":        {replies(200, eventStream(`{"choices":"a"}`, "[DONE]")), record.Malformed, "choices"},
		"only DONE":          {replies(200, eventStream("[DONE]")), record.Malformed, "no output"},
		"a web page":         {replies(200, "<html>\n</html>"), record.Malformed, "<html>"},
		"not HTTP":           {dropsConnection("SSH-2.0\r\n", false), record.Malformed, "malformed"},
		"endless headers":    {dropsConnection("HTTP/1.1 200 OK\r\n"+strings.Repeat("A: b\r\n", 50_000), false), record.Malformed, ""},
		"endless tokens":     {repeats(200, eventStream(oneToken)), record.Endless, ""},
		"endless non-tokens": {repeats(200, eventStream("{}")), record.Endless, ""},
		"endless line":       {repeats(200, "data: xxxx"), record.Endless, ""},
		"endless event":      {repeats(200, "data: xxxx\n"), record.Endless, ""},
		"endless comments":   {repeats(200, ": ping\n\n"), record.Endless, ""},
	} {
		t.Run(name, func(t *testing.T) {
			standIn := answering(c.answer)
			o := smallJob(t, standIn)
			o.Server.Model, o.Server.Insecure, o.Workload.Requests = openAIModel, true, 2
			if c.cause == record.Timeout {
				o.Server.Timeout = 50 * time.Millisecond
			}
			for _, o.Server.URL = range []string{o.Server.URL, serveTLS(t, standIn).URL} {
				s, _ := perform(t, o)
				if s.Failed != 2 || s.Failures[0].Count != 2 || s.Failures[0].Cause != c.cause || !strings.Contains(s.Failures[0].Example, c.message) {
					t.Errorf("%s: got %+v", o.Server.URL, s.Failures)
				}
				if s.TTFT.Count()+s.E2EL.Count()+s.OutputTokens.Value > 0 {
					t.Error("a failed request is in the figures")
				}
			}
		})
	}
}

func serveTLS(t *testing.T, handler http.Handler) *httptest.Server {
	server := httptest.NewUnstartedServer(handler)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(server.Close)
	return server
}

func TestRefusedConnections(t *testing.T) {
	o := smallJob(t, nil)
	o.Server.URL, o.Workload.Requests = closedAddress(t), 3
	if s, _ := perform(t, o); s.Failed != 3 || s.Failures[0].Cause != record.Refused {
		t.Errorf("got %+v", s.Failures)
	}
}

func TestCertificatesAreChecked(t *testing.T) {
	server, o := serveTLS(t, &openAIServer{}), smallJob(t, nil)
	o.Server.URL, o.Server.Model = server.URL, openAIModel
	if s, _ := perform(t, o); s.Failed != 1 || s.Failures[0].Cause != record.TLS {
		t.Errorf("an unknown authority gave %+v", s.Failures)
	}
	o.Server.CACert = filepath.Join(t.TempDir(), "ca.pem")
	if err := os.WriteFile(o.Server.CACert, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600); err != nil {
		t.Fatal(err)
	}
	if s, _ := perform(t, o); s.Completed != 1 {
		t.Errorf("a trusted authority gave %+v", s.Failures)
	}
}

func TestAStreamLeftOpenAfterItsEndSucceeds(t *testing.T) {
	if s, _ := perform(t, smallJob(t, answering(stalls(eventStream(oneToken, "[DONE]"))))); s.Completed != 1 {
		t.Errorf("got %+v", s.Failures)
	}
}

func TestConnectionsAreUsedAgainOnlyWhileOpen(t *testing.T) {
	var connections atomic.Int32
	server := httptest.NewUnstartedServer(&openAIServer{})
	server.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			connections.Add(1)
		}
	}
	server.Start()
	defer server.Close()
	o := smallJob(t, nil)
	o.Server.URL, o.Server.Stream, o.Workload.Requests = server.URL, new(false), 4
	client, err := drive.Open(t.Context(), o, drive.Setup{})
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	for i, want := range []int32{1, 1, 2, 2} {
		if i == 2 {
			server.CloseClientConnections()
			time.Sleep(10 * time.Millisecond) // net/http's transport, on Windows, learns of it in the background
		}
		if r, err := client.NewUser().Do(t.Context()); err != nil || r.Cause != "" || connections.Load() != want {
			t.Fatalf("request %d: %+v, %v on %d connections", i, r, err, connections.Load())
		}
	}
}
