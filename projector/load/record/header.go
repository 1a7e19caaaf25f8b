package record

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"stepcheck/model"
	"stepcheck/model/document"
)

// Schema names the format of a records file.
const Schema = "stepload.requests/1"

// A Header says what a run set out to do. It holds no secret.
type Header struct {
	Run string `json:"run"` // see [NewRunID]
	// Test is shared by the workers of one distributed test, whose runs are reported as one.
	Test      string    `json:"test,omitempty"`
	Start     time.Time `json:"start"`
	Version   string    `json:"version,omitempty"`
	Label     string    `json:"label,omitempty"`
	Simulated bool      `json:"simulated,omitempty"`
	// Evidence says how far a simulated run can be relied on, and Because why no further.
	Evidence string   `json:"evidence,omitempty"`
	Because  []string `json:"because,omitempty"`

	Backend string `json:"backend"`
	URL     string `json:"url,omitempty"`
	// Replicas has each server's address, if there are several; URL is then the first.
	Replicas  []string `json:"replicas,omitempty"`
	Route     string   `json:"route,omitempty"`
	Model     string   `json:"model,omitempty"`
	Tokenizer string   `json:"tokenizer,omitempty"`

	Traffic    Traffic    `json:"traffic"`
	Objectives Objectives `json:"objectives,omitzero"`
	// FreeLength is set where a reply may end before the length asked for.
	FreeLength bool              `json:"free_length,omitempty"`
	Metadata   map[string]string `json:"metadata,omitempty"`
}

// Traffic describes a workload.
type Traffic struct {
	Arrival     string  `json:"arrival"`
	Rate        float64 `json:"rate,omitempty"` // requests, or conversations, a second
	Burstiness  float64 `json:"burstiness,omitempty"`
	Ramp        string  `json:"ramp,omitempty"`
	RampTo      float64 `json:"ramp_to,omitempty"`
	Speed       float64 `json:"speed,omitempty"`
	Concurrency int     `json:"concurrency,omitempty"`
	Requests    int     `json:"requests,omitempty"`
	Seconds     float64 `json:"duration_s,omitempty"`

	Trace        string `json:"trace,omitempty"`
	PromptTokens string `json:"prompt_tokens,omitempty"`
	OutputTokens string `json:"output_tokens,omitempty"`
	PrefixTokens int    `json:"prefix_tokens,omitempty"`
	Prefixes     int    `json:"prefixes,omitempty"`
	Turns        string `json:"turns,omitempty"` // set if the requests are turns of conversations
	Think        string `json:"think,omitempty"`
	MaxLength    int    `json:"max_model_len,omitempty"`
	// Shared is set where prompts are meant to meet in the server's prefix cache.
	Shared bool  `json:"shared_prompts,omitempty"`
	Seed   int64 `json:"seed"`
}

// An End holds what is known only once a run is over. A killed run has none.
type End struct {
	Changes
	Interrupted bool `json:"interrupted,omitempty"`
	// Unsent counts requests that were due, but still held back when the time was up.
	Unsent int `json:"unsent,omitempty"`
	// Abandoned counts turns that were not sent because an earlier one had failed.
	Abandoned int `json:"abandoned_turns,omitempty"`
	// ClientCPU is the share of its cores that the client used, in percent; 0 if unknown.
	ClientCPU float64  `json:"client_cpu_pct,omitempty"`
	Figures   []Figure `json:"figures,omitempty"`
	// Warnings are those that the records cannot give again, such as that a replica was down.
	Warnings []model.Warning `json:"warnings,omitempty"`
	Server   []ServerSample  `json:"server_metrics,omitempty"`
}

// A ServerSample is one reading of a server's own metrics. The counts are since the
// measured requests began. What the server does not tell is missing.
type ServerSample struct {
	At      float64 `json:"at_s"` // after the header's Start
	Replica int     `json:"replica,omitempty"`

	KVUsage     model.Optional[float64] `json:"kv_usage,omitzero"` // 0 to 1
	Running     model.Optional[float64] `json:"running,omitzero"`
	Waiting     model.Optional[float64] `json:"waiting,omitzero"`
	Preemptions model.Optional[float64] `json:"preemptions,omitzero"`
	PrefixHits  model.Optional[float64] `json:"prefix_hit_rate,omitzero"` // 0 to 1, of the prompt tokens
	Acceptance  model.Optional[float64] `json:"acceptance_rate,omitzero"` // 0 to 1, of the draft tokens
}

// Changes counts how a workload departed from its source.
type Changes struct {
	Clipped  int `json:"clipped,omitempty"`  // shortened to fit the model
	Skipped  int `json:"skipped,omitempty"`  // left out as too long
	Empty    int `json:"empty,omitempty"`    // trace rows left out for having no prompt or no output
	Repeated int `json:"repeated,omitempty"` // texts that had been sent before
}

// A Figure is a measurement that the records do not give, such as energy.
type Figure struct {
	Key   string  `json:"key"`   // in JSON and CSV: "joules_per_token"
	Label string  `json:"label"` // in the table: "Energy per output token (J)"
	Value float64 `json:"value"`
}

// Virtual reports whether the run was played in virtual time, against no server.
func (h Header) Virtual() bool { return h.Simulated && h.URL == "" }

// Objectives are the limits that a good request keeps. Zero means no limit.
// As text they are "ttft=500ms,tpot=50ms,e2el=10s"; a bare number is in milliseconds.
type Objectives struct {
	TTFT, TPOT, E2EL time.Duration
}

func objectiveNames() []string { return []string{"ttft", "tpot", "e2el"} }

func (o *Objectives) limits() []*time.Duration { return []*time.Duration{&o.TTFT, &o.TPOT, &o.E2EL} }

// IsZero reports whether there is no limit at all.
func (o Objectives) IsZero() bool { return o == Objectives{} }

func (o Objectives) String() string {
	var parts []string
	for i, limit := range o.limits() {
		if *limit > 0 {
			parts = append(parts, objectiveNames()[i]+"="+limit.String())
		}
	}
	return strings.Join(parts, ",")
}

// MarshalText writes what UnmarshalText reads.
func (o Objectives) MarshalText() ([]byte, error) { return []byte(o.String()), nil }

// Keys counts the limits, which tells the command line whether a second --objective replaced one.
func (o Objectives) Keys() int { return strings.Count(o.String(), "=") }

// UnmarshalText adds the limits of text to o, so that a flag may be given several times.
func (o *Objectives) UnmarshalText(text []byte) error {
	for part := range strings.FieldsFuncSeq(string(text), func(r rune) bool { return r == ',' || r == ' ' }) {
		name, value, ok := strings.Cut(strings.Replace(part, ":", "=", 1), "=")
		if !ok {
			return fmt.Errorf("objective %q: expected a name and a limit, such as ttft=500ms", part)
		}
		err := o.set(strings.ToLower(name), value)
		if err != nil {
			return err
		}
	}
	return nil
}

func (o *Objectives) set(name, value string) error {
	for i, known := range objectiveNames() {
		if name != known {
			continue
		}
		limit, err := time.ParseDuration(value)
		ms, notNumber := strconv.ParseFloat(value, 64)
		if notNumber == nil && math.Abs(ms) < 1e12 {
			limit, err = time.Duration(ms*float64(time.Millisecond)), nil
		}
		if err != nil || limit <= 0 {
			return fmt.Errorf("objective %s: expected a time above zero, such as 500ms, found %q", name, value)
		}
		*o.limits()[i] = limit
		return nil
	}
	return document.Unknown("objective", name, objectiveNames())
}
