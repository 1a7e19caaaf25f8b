package backend

import (
	"github.com/tidwall/gjson"

	"stepcheck/model"
	"stepcheck/projector/load/record"
)

// An openAIStream turns messages into a reply.
type openAIStream struct {
	reply  *Reply
	parser openAIParser
	began  bool // output has come
	// running is set if the first output came with a count, as with continuous usage
	// statistics. Without it, a count on a later event is the total, not that event's.
	running bool
	counted int
	done    bool
}

func (s *openAIStream) event(data []byte) error {
	if string(data) == "[DONE]" {
		s.done = true
		return ErrDone
	}
	m := &s.parser.openAIMessage
	err := s.parser.parse(data)
	if err != nil {
		return err
	}
	s.note(m)
	if !m.choice || m.role && !m.hasOutput() {
		return nil
	}
	if !s.began {
		s.running = m.output.Value > 0
	}
	if s.running && m.output == model.Some(s.counted) && m.hasOutput() && m.finish == "" && len(s.reply.events) == 1 {
		s.running, s.reply.events[0].Tokens = false, 0 // the count stands still, so it is not a running one
	}
	tokens := 0
	if s.running && m.output.Known {
		// The count decides, since a token may have no text, and text may be held back.
		tokens = m.output.Value - s.counted
		if tokens <= 0 {
			return nil
		}
		s.counted += tokens
	} else if !m.hasOutput() {
		return nil
	}
	s.began = true
	return s.reply.Output(s.text(m), tokens)
}

// end judges a stream that has ended without an error.
func (s *openAIStream) end() error {
	switch {
	case s.reply.Finish != "":
	case !s.done:
		return Failf(record.Cut, "the stream ended with no finish reason and no [DONE]")
	case !s.began:
		return Failf(record.Malformed, "the stream held no output and no finish reason")
	}
	if s.began && s.reply.OutputTokens.Value == 0 {
		s.reply.OutputTokens.Known = false // a placeholder, not a count
	}
	return nil
}

func (s *openAIStream) whole(data []byte) error {
	m := &s.parser.openAIMessage
	err := s.parser.parse(data)
	if err != nil {
		return err
	}
	if !m.choice {
		return Malformed(data)
	}
	s.note(m)
	return s.reply.Output(s.text(m), 0)
}

func (s *openAIStream) note(m *openAIMessage) {
	if m.prompt.Value > 0 {
		s.reply.PromptTokens = m.prompt
	}
	if m.output.Known {
		s.reply.OutputTokens = m.output
	}
	if m.cached.Known {
		s.reply.CachedTokens = m.cached
	}
	if m.finish != "" {
		s.reply.Finish = m.finish
	}
}

// text decodes the message's output, but only if the reply keeps it.
func (s *openAIStream) text(m *openAIMessage) []byte {
	if !s.reply.keepText {
		return nil
	}
	unquote := func(text []byte) string { return gjson.Parse(`"` + string(text) + `"`).Str }
	if len(m.reasoning) == 0 {
		return []byte(unquote(m.content))
	}
	reasoning := unquote(m.reasoning)
	s.reply.answerFrom = len(s.reply.text) + len(reasoning)
	return []byte(reasoning + unquote(m.content))
}
