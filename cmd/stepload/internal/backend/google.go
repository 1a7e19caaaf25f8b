package backend

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/samber/lo"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"stepcheck/projector/load/record"
)

// The HTTP server in front of SAX takes the prompt as "query", and answers with a list of
// text and score pairs. It neither streams nor counts tokens.
func sax() Kind {
	return Kind{Name: "sax", Can: Unary | Temperature | TopP | TopK | ExtraBody, Open: openSAX}
}

func openSAX(c *Config) (Backend, error) {
	if c.Model == "" {
		return nil, errors.New("the sax backend needs --model, such as /sax/test/llama7b")
	}
	return &endpoint{c, c.generateRoute("/generate"), whole, c.saxFields, listenToSAX},
		c.reserve("query", "extra_inputs.per_example_max_decode_steps")
}

func (c *Config) saxFields(call Call) Fields {
	inputs := Fields{"per_example_max_decode_steps": call.OutputTokens}
	set(inputs, "temperature", c.Temperature)
	set(inputs, "per_example_top_p", c.TopP)
	set(inputs, "per_example_top_k", c.TopK)
	return Fields{"model": c.Model, "query": call.Text, "extra_inputs": inputs}
}

func listenToSAX(_ Call, reply *Reply) listener {
	return listener{message: onJSON(func(m gjson.Result) error {
		text := m.Get("0.0")
		if text.Type != gjson.String {
			return malformed(m.Raw)
		}
		return reply.Output(text.Str, 0)
	})}
}

// To generate the gRPC client again, put protoc-gen-go, protoc-gen-go-grpc and a python3 with
// grpcio-tools on PATH, and run go generate.
//go:generate python3 -m grpc_tools.protoc -I. --go_out=paths=source_relative:. --go-grpc_out=paths=source_relative:. jetstream.proto

// JetStream streams over gRPC, with the ids of each message's tokens. Sampling is set when
// the server starts, not by a request.
func jetStream() Kind { return Kind{Name: "jetstream", Can: Stream | TokenIDs, Open: openJetStream} }

type jetStreamClient struct {
	*grpc.ClientConn
	headers metadata.MD
}

func openJetStream(c *Config) (Backend, error) {
	if c.Base.Path != "" {
		return nil, errors.New("the jetstream backend speaks gRPC, and takes --url HOST:PORT with no path; for its HTTP wrapper use --backend jetstream-http")
	}
	security, port := insecure.NewCredentials(), "9000"
	if c.Base.Scheme == "https" {
		security, port = credentials.NewTLS(c.TLS), "443"
	}
	headers := metadata.MD{}
	for name, values := range c.Headers {
		headers.Append(name, values...)
	}
	headers.Delete("host")
	conn, err := grpc.NewClient("passthrough:///"+net.JoinHostPort(c.Base.Hostname(), cmp.Or(c.Base.Port(), port)),
		grpc.WithTransportCredentials(security), grpc.WithAuthority(c.Headers.Get("Host")),
		grpc.WithUserAgent("stepload"), grpc.WithDisableRetry())
	if err != nil {
		return nil, err
	}
	return &jetStreamClient{conn, headers}, nil
}

func (*jetStreamClient) Prepare(call Call) (Prepared, error) { return Prepared{Call: call}, nil }

func (j *jetStreamClient) Send(ctx context.Context, call Prepared, reply *Reply) error {
	request := &DecodeRequest{MaxTokens: int32(call.OutputTokens)}
	ids := call.TokenIDs
	if ids != nil {
		// The server puts a BOS in front, which takes the place of the first token.
		request.Content = &DecodeRequest_TokenContent{TokenContent: &Tokens{TokenIds: ids[1:]}}
	} else {
		request.Content = &DecodeRequest_TextContent{TextContent: &Text{Text: call.Text}}
	}
	headers := metadata.Join(j.headers, metadata.Pairs(requestIDHeader, call.ID))
	ctx, cancel := context.WithCancel(metadata.NewOutgoingContext(ctx, headers))
	defer cancel()
	stream, err := NewOrchestratorClient(j).Decode(ctx, request)
	if err != nil {
		return grpcFailure(ctx, err, false)
	}
	return readJetStream(ctx, stream, reply)
}

func readJetStream(ctx context.Context, stream grpc.ServerStreamingClient[DecodeResponse], reply *Reply) error {
	began := false
	for range reply.maxMessages {
		message, err := stream.Recv()
		switch {
		case errors.Is(err, io.EOF) && began:
			return nil
		case errors.Is(err, io.EOF):
			return Failf(record.Malformed, "the stream held no sample; the server must be JetStream 0.2.2 or later")
		case err != nil:
			return grpcFailure(ctx, err, began)
		}
		reply.Arrived()
		samples := message.GetStreamContent().GetSamples()
		began = began || len(samples) > 0
		if len(samples) > 0 && (len(samples[0].GetTokenIds()) > 0 || samples[0].GetText() != "") {
			err := reply.Output(samples[0].GetText(), len(samples[0].GetTokenIds()))
			if err != nil {
				return err
			}
		}
	}
	return errEndless()
}

// grpcFailure gives a status the cause that the same trouble has over HTTP. grpc-go keeps
// only the text of a network's error, so there is no type to test.
func grpcFailure(ctx context.Context, err error, began bool) error {
	s := status.Convert(err)
	mentions := func(text string) bool { return s.Code() == codes.Unavailable && strings.Contains(s.Message(), text) }
	cause := record.Cause("grpc_" + lo.SnakeCase(s.Code().String()))
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case s.Code() == codes.DeadlineExceeded: // the server may notice a moment before the client
		return context.DeadlineExceeded
	case began && (s.Code() == codes.Unavailable || strings.Contains(s.Message(), "RST_STREAM")):
		cause = record.Cut
	case began:
		cause = record.ServerError
	case mentions("refused"):
		cause = record.Refused
	case mentions("handshake"):
		cause = record.TLS
	case mentions("while dialing"):
		cause = record.Unreachable
	}
	return Failf(cause, "gRPC %s: %s", s.Code(), s.Message())
}

// The HTTP wrapper of JetStream passes on the text of each gRPC message as a JSON object,
// with nothing between them. It drops the token ids, so it gives no counts.
func jetStreamHTTP() Kind {
	return Kind{Name: "jetstream-http", Can: Stream | Unary | ExtraBody, Open: openJetStreamHTTP}
}

func openJetStreamHTTP(c *Config) (Backend, error) {
	fields := func(call Call) Fields {
		return Fields{"prompt": call.Text, "max_tokens": call.OutputTokens, "stream": c.Streaming}
	}
	return &endpoint{c, c.generateRoute("/generate"), c.streamedAs(objects), fields, listenToJetStreamHTTP},
		c.reserve("prompt", "max_tokens", "stream")
}

func listenToJetStreamHTTP(_ Call, reply *Reply) listener {
	return listener{message: onJSON(func(m gjson.Result) error {
		switch text, whole := m.Get("text"), m.Get("response"); {
		case text.Str != "":
			return reply.Output(text.Str, 0)
		case text.Type == gjson.String:
			return nil
		case whole.Type != gjson.String:
			return malformed(m.Raw)
		case reply.streamed: // its time would pass for that of a first token
			return Failf(record.Malformed, "this version of the server does not stream; use --no-stream")
		default:
			return reply.Output(whole.Str, 0)
		}
	})}
}
