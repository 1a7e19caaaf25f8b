package backend

// To generate the gRPC client again, put protoc-gen-go, protoc-gen-go-grpc and a python3 with
// grpcio-tools on PATH, and run go generate.
//go:generate python3 -m grpc_tools.protoc -I. --go_out=paths=source_relative:. --go-grpc_out=paths=source_relative:. jetstream.proto

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"strings"

	"github.com/samber/lo"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"stepcheck/projector/load/record"
)

func openJetStream(_ context.Context, c *Config) (err error) {
	if c.Base.Path != "" {
		return errors.New("the jetstream backend speaks gRPC, and takes --url HOST:PORT with no path; for its HTTP wrapper use --backend jetstream-http")
	}
	security, port := insecure.NewCredentials(), "9000"
	if c.Base.Scheme == "https" {
		security, port = credentials.NewTLS(c.tls), "443"
	}
	c.grpc, err = grpc.NewClient("passthrough:///"+net.JoinHostPort(c.Base.Hostname(), cmp.Or(c.Base.Port(), port)),
		grpc.WithTransportCredentials(security), grpc.WithAuthority(c.headers.Get("Host")),
		grpc.WithUserAgent("stepload"), grpc.WithDisableRetry())
	return err
}

func sendJetStream(ctx context.Context, c *Config, x *Exchange) error {
	request := &DecodeRequest{MaxTokens: int32(x.AskedOutput), Content: &DecodeRequest_TextContent{TextContent: &Text{Text: x.call.Text}}}
	if x.call.TokenIDs != nil { // the server puts a BOS in front, which takes the place of the first token
		request.Content = &DecodeRequest_TokenContent{TokenContent: &Tokens{TokenIds: x.call.TokenIDs[1:]}}
	}
	headers := metadata.Pairs(requestIDHeader, x.ID)
	for name, values := range c.headers {
		headers.Append(name, values...)
	}
	headers.Delete("host")
	stream, err := NewOrchestratorClient(c.grpc).Decode(metadata.NewOutgoingContext(ctx, headers), request)
	if err != nil {
		return grpcFailure(err, false)
	}
	began := false
	for range x.maxMessages {
		message, err := stream.Recv()
		switch {
		case errors.Is(err, io.EOF) && began:
			return nil
		case errors.Is(err, io.EOF):
			return Failf(record.Malformed, "the stream held no sample; the server must be JetStream 0.2.2 or later")
		case err != nil:
			return grpcFailure(err, began)
		}
		x.Arrived()
		sample := lo.FirstOrEmpty(message.GetStreamContent().GetSamples())
		began = began || sample != nil
		if len(sample.GetTokenIds()) > 0 || sample.GetText() != "" {
			err = x.Output(sample.GetText(), len(sample.GetTokenIds()))
		}
		if err != nil {
			return err
		}
	}
	return errEndless
}

// grpcFailure gives a status the cause that the same trouble has over HTTP. grpc-go keeps
// only the text of a network's error, so there is no type to test.
func grpcFailure(err error, began bool) error {
	s := status.Convert(err)
	mentions := func(text string) bool { return s.Code() == codes.Unavailable && strings.Contains(s.Message(), text) }
	cause := record.Cause("grpc_" + lo.SnakeCase(s.Code().String()))
	switch {
	case s.Code() == codes.DeadlineExceeded: // the server may notice a moment before the client
		return context.DeadlineExceeded
	case s.Code() == codes.Canceled, began && (s.Code() == codes.Unavailable || strings.Contains(s.Message(), "RST_STREAM")):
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
