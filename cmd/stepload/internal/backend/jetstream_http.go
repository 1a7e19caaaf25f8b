package backend

import "stepcheck/projector/load/record"

// The HTTP wrapper of JetStream passes on the text of each gRPC message as a JSON object,
// with nothing between them. It drops the token ids, so it gives no counts.
func jetStreamHTTP() Kind {
	return Kind{Name: "jetstream-http", Can: Stream | Unary | ExtraBody, Open: openJetStreamHTTP}
}

func openJetStreamHTTP(c *Config) (Backend, error) {
	fields := func(call Call) Fields {
		return Fields{"prompt": call.Text, "max_tokens": call.OutputTokens, "stream": c.Streaming}
	}
	return &endpoint{c, c.generateRoute("/generate"), c.streamedAs(Objects), fields, listenToJetStreamHTTP},
		c.reserve("prompt", "max_tokens", "stream")
}

func listenToJetStreamHTTP(_ Call, reply *Reply) listener {
	return listener{message: func(data []byte) error {
		var m struct{ Text, Response *string }
		switch err := decode(data, &m, func() bool { return m.Text != nil || m.Response != nil }); {
		case err != nil:
			return err
		case m.Text == nil && reply.streamed: // its time would pass for that of a first token
			return Failf(record.Malformed, "this version of the server does not stream; use --no-stream")
		case m.Text == nil:
			return reply.Output([]byte(*m.Response), 0)
		case *m.Text == "":
			return nil
		}
		return reply.Output([]byte(*m.Text), 0)
	}}
}
