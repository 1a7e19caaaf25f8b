package main

import (
	"bytes"
	"encoding/json"
	"net"
	"net/http"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"stepcheck/cmd/stepload/internal/backend"
)

// sax follows tools/saxml-on-gke/httpserver/http_server.py of GoogleCloudPlatform/ai-on-gke.
func (s *standIn) sax(mux *http.ServeMux) {
	s.handle(mux, "/generate", func(x *exchange) {
		switch {
		case !x.accept("query", "extra_inputs.per_example_max_decode_steps", 128) || x.field("model") == nil:
			x.reply(http.StatusUnprocessableEntity, object{"detail": []object{{"msg": "field required"}}})
		case x.failed():
			x.reply(http.StatusInternalServerError, object{"detail": troubleText})
		default:
			x.reply(http.StatusOK, [][]any{{x.output(x.MaxTokens), -1.5}, {" a worse sample", -9.0}})
		}
	})
}

// jetStreamHTTP follows inference-servers/jetstream/http-server/http_server.py of the same repository.
func (s *standIn) jetStreamHTTP(mux *http.ServeMux) {
	s.handle(mux, "/generate", func(x *exchange) {
		x.accept("prompt", "max_tokens", 100)
		switch stream := x.field("stream") == true; {
		case !stream && x.failed():
			x.reply(http.StatusInternalServerError, object{"detail": troubleText})
		case !stream:
			x.reply(http.StatusOK, object{"response": x.output(x.MaxTokens)})
		case x.fault == refuses: // the headers are out before the engine is asked
			x.write("")
			x.hangUp()
		default:
			for _, token := range x.generate(x.MaxTokens) {
				chunk, _ := json.MarshalIndent(object{"id": "generate-1", "time_created": 1.5, "text": token}, "", "    ")
				x.write(string(chunk))
			}
			x.endStream(nil)
		}
	})
}

// An orchestrator follows JetStream's core/orchestrator.py.
type orchestrator struct {
	backend.UnimplementedOrchestratorServer
	*standIn
}

func (s *standIn) startJetStream(t testing.TB) {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	backend.RegisterOrchestratorServer(server, orchestrator{standIn: s})
	go func() { _ = server.Serve(fragileListener{listener}) }() // it ends with Stop
	t.Cleanup(server.Stop)
	s.URL = listener.Addr().String()
}

func (o orchestrator) Decode(in *backend.DecodeRequest, out grpc.ServerStreamingServer[backend.DecodeResponse]) error {
	r := understood{Prompt: in.GetTextContent().GetText(), MaxTokens: int(in.GetMaxTokens())}
	r.PromptTokens = countTokens(r.Prompt) + len(in.GetTokenContent().GetTokenIds())
	o.note(r)
	switch o.fault {
	case refuses:
		return status.Error(codes.ResourceExhausted, troubleText)
	case babbles:
		return out.Send(&backend.DecodeResponse{})
	}
	for i, token := range o.generate(r.MaxTokens) {
		sample := &backend.Sample{TokenIds: []int32{int32(i)}}
		if r.Prompt != "" {
			sample.Text = token
		}
		err := out.Send(samples(sample))
		if err != nil {
			return err
		}
	}
	switch o.fault {
	case breaks:
		return status.Error(codes.Unknown, troubleText)
	case hangsUp:
		_ = out.Send(samples(&backend.Sample{Text: lastWords})) // the connection is about to drop
		<-out.Context().Done()
	}
	return nil
}

func samples(all ...*backend.Sample) *backend.DecodeResponse {
	return &backend.DecodeResponse{StreamContent: &backend.Samples{Samples: all}}
}

// lastWords end a fragileConn. gRPC writes in the background, so only the connection can
// tell when the output before a fault is on the wire.
const lastWords = "the connection drops here"

type fragileListener struct{ net.Listener }

func (l fragileListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return fragileConn{conn}, err
}

type fragileConn struct{ net.Conn }

func (c fragileConn) Write(data []byte) (int, error) {
	n, err := c.Conn.Write(data)
	tcp, ok := c.Conn.(*net.TCPConn)
	if ok && bytes.Contains(data, []byte(lastWords)) {
		_ = tcp.CloseWrite() // a full close could reset the connection, and lose the output
	}
	return n, err
}
