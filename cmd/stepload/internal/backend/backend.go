// Package backend speaks the servers' protocols. A backend is one file with a
// [Kind], listed in [Kinds]. The rest of the package is what they share: the options,
// the HTTP client, the framing of streams, and the [Reply] that keeps the times.
package backend

import (
	"context"
	"encoding/json"
	"time"

	"stepcheck/model/document"
)

// A Backend sends requests to one server. It is safe for concurrent use. If it is an
// io.Closer, it is closed after the run.
type Backend interface {
	// Prepare does all the work that can be done before the request is due, such as encoding
	// its body. The backend of any replica can send the result.
	Prepare(call Call) (Prepared, error)
	// Send sends one request and reads its reply to the end. It returns soon after ctx
	// ends. A failure is a [Failure], or an error of the network as it came.
	Send(ctx context.Context, request Prepared, reply *Reply) error
}

// Prepared is a request that is ready to send, with no more of its call than Send needs.
type Prepared struct {
	Call
	Body []byte
}

// A Call is one request, in no protocol yet.
type Call struct {
	ID string
	// The prompt: TokenIDs if it is random and the backend can take them, else Text.
	TokenIDs []int32
	Text     string
	Messages []json.RawMessage // if not empty, a [Chat] backend sends these, and not Text

	PromptTokens int // 0 if unknown
	OutputTokens int
	// CacheSalt is set for a text that earlier runs may have sent, and that should not
	// meet theirs in the prefix cache. A backend sends it if it can.
	CacheSalt string
}

// A Kind is an entry in the table of backends.
type Kind struct {
	Name string
	Can  Capability
	// KeyVariable is the environment variable that holds the API key by default, if any; see isKeysOwnHost.
	KeyVariable string
	// Describe asks the server about itself, once, before Open. It may be nil. Its error
	// is only a warning.
	Describe func(ctx context.Context, c *Config) (Server, error)
	// Open checks what Can does not express, and makes the backend. It sends nothing.
	Open func(c *Config) (Backend, error)
}

// A Capability is a set of things that a backend can do. An option that needs one
// which the backend lacks is an error before the run.
type Capability uint

// The capabilities.
const (
	Stream      Capability = 1 << iota // can stream its reply
	Unary                              // can give its reply whole
	TokenIDs                           // takes a prompt as token ids
	IgnoreEOS                          // can be made to reach the length asked for
	Temperature                        // and the next three: takes that sampling option
	TopP
	TopK
	SamplingSeed
	BestOf
	BeamSearch
	Chat      // takes a prompt as messages
	ExtraBody // has a JSON body that --extra-body can add to
	// WholeBatch marks a server that answers only once Config.Requests have all arrived.
	// It cannot be used with a cap, a warm-up or an open count.
	WholeBatch
	NeedsLength // must be told the prompt's length
	// Overruns marks a server that extends a reply to the longest of its batch. What is beyond
	// the length asked for is waste, and is not counted as output.
	Overruns
)

// Has reports whether c includes all of other.
func (c Capability) Has(other Capability) bool { return c&other == other }

// A Server is what a server tells of itself. Zero means that it does not say.
type Server struct {
	Model      string
	MaxLength  int // tokens of prompt and output together
	Vocabulary int
	// PromptOverhead counts the tokens that the server adds to a text, such as a chat template.
	PromptOverhead int
	// TurnOverhead counts those that it adds to each later turn of a chat.
	TurnOverhead int
	Simulated    bool // it is "stepload serve"
}

// Kinds returns the table of backends. The first is the default.
func Kinds() []Kind {
	return []Kind{
		openAICompletions(),
		openAIChat(),
		vllmLegacy(),
		tgi(),
		triton(),
		sax(),
		jetStream(),
		jetStreamHTTP(),
		naiveHF(),
		rayGen(),
		fasterTransformer(),
	}
}

// find returns the backend with that name.
func find(name string) (Kind, error) {
	if name == "tensorrt_llm_triton" { // as Google's Locust benchmark calls it
		name = "triton"
	}
	var names []string
	for _, kind := range Kinds() {
		if kind.Name == name {
			return kind, nil
		}
		names = append(names, kind.Name)
	}
	return Kind{}, document.Unknown("backend", name, names)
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
