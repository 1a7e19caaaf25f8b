// Package backend speaks the servers' protocols. Each is a row of [Kinds]. The rest of the package is what they
// share: the options, the HTTP client, the framing of streams, and the [Exchange] that keeps the times.
package backend

import (
	"context"
	"time"

	"github.com/tidwall/gjson"
)

// A Kind is a protocol. Most post JSON to /generate and read JSON, and need only Fields and read.
type Kind struct {
	Name string
	Can  Capability
	// Fields returns the body of a request. It is nil if that is not JSON.
	Fields func(*Config, *Call) Fields
	// Send, if it is not nil, takes the place of posting the body.
	Send func(context.Context, *Config, *Exchange) error

	api      string // the route of an OpenAI backend, which has a faster reader than read
	stream   framing
	read     func(x *Exchange, message gjson.Result) error
	reserved string // the fields that --extra-body must leave alone; a dot leads into an object
	// describe asks the server about itself, and open checks what Can does not express. Either may be nil.
	describe func(context.Context, *Config) (Server, error)
	open     func(context.Context, *Config) error
}

// A Capability is a set of things that a backend can do. An option that needs one
// which the backend lacks is an error before the run.
type Capability uint

// The capabilities.
const (
	Stream      Capability = 1 << iota // can stream its reply
	Unary                              // can give its reply whole
	TokenIDs                           // takes a prompt as token ids
	Chat                               // takes a prompt as messages
	WholeBatch                         // answers only once Config.Requests have all arrived
	NeedsLength                        // must be told the prompt's length
	Overruns                           // extends a reply to the longest of its batch, which is waste and not output
	ignoreEOS                          // can be made to reach the length asked for
	sampling                           // takes a temperature, top-p and top-k
	seed
	bestOf
	beamSearch
)

// Has reports whether c includes all of other.
func (c Capability) Has(other Capability) bool { return c&other == other }

// Kinds returns the table of backends.
func Kinds() []Kind {
	const usual, anyscale = Stream | Unary | sampling | seed, Unary | ignoreEOS | NeedsLength
	return []Kind{
		{Name: "openai", Can: usual | ignoreEOS | TokenIDs, Fields: openAIFields, api: completionsRoute, stream: events,
			describe: describeOpenAI, open: openOpenAI},
		{Name: "openai-chat", Can: usual | ignoreEOS | Chat, Fields: openAIFields, api: chatRoute, stream: events,
			describe: describeOpenAIChat, open: openOpenAI},
		{Name: "vllm", Can: usual | ignoreEOS | bestOf | beamSearch, Fields: vllmFields, read: readVLLM, stream: objects,
			open: openVLLM, reserved: "prompt stream max_tokens n output_kind"},
		{Name: "tgi", Can: usual | bestOf, Fields: tgiFields, read: readTGI, stream: events,
			describe: describeTGI, open: openTGI, reserved: "inputs parameters.max_new_tokens parameters.return_full_text"},
		{Name: "triton", Can: usual | ignoreEOS | bestOf | beamSearch, Fields: tritonFields, stream: events,
			open: openTriton, reserved: "text_input max_tokens sampling_param_max_tokens stream streaming exclude_input_in_output"},
		{Name: "sax", Can: Unary | sampling, Fields: saxFields, read: readSAX,
			open: openSAX, reserved: "query extra_inputs.per_example_max_decode_steps"},
		{Name: "jetstream", Can: Stream | TokenIDs, Send: sendJetStream, open: openJetStream},
		{Name: "jetstream-http", Can: Stream | Unary, Fields: plainFields, read: readJetStreamHTTP, stream: objects, reserved: "prompt max_tokens stream"},
		{Name: "naive-hf", Can: anyscale | WholeBatch | Overruns, Fields: naiveHFFields, read: readEchoed, open: openNaiveHF, reserved: anyscaleReserved},
		{Name: "raygen", Can: anyscale, Fields: anyscaleFields, read: readRayGen, open: openAnyscale, reserved: anyscaleReserved},
		{Name: "fastertransformer", Can: anyscale | Overruns, Fields: anyscaleFields, read: readFasterTransformer, open: openAnyscale, reserved: anyscaleReserved},
	}
}

// Pause sleeps, and is false if ctx has ended by then.
func Pause(ctx context.Context, d time.Duration) bool {
	if d > 0 {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}
