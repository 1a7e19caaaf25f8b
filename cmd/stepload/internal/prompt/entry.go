package prompt

import (
	"cmp"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"stepcheck/model/document"
	"stepcheck/parse/table"
)

// maxOutput is far above any model's limit.
const maxOutput = 1 << 24

// An entry is one prompt of a file.
type entry struct {
	exchange
	messages     []json.RawMessage // the prompt, if it is to be sent as chat messages
	later        []exchange        // the user's further turns
	outputTokens int
}

// An exchange is what a user says, and the reply if the file has one.
type exchange struct{ text, reply string }

// The names that a prompt's parts go by, in JSON objects and CSV headers.
var (
	textKeys   = strings.Fields(table.Bare + " text text_input inputs question conversations conversation messages turns instruction")
	outputKeys = strings.Fields("output_tokens max_tokens output_len output_length max_completion_tokens max_new_tokens max_output_tokens")
	// Beside an instruction, as in Alpaca and Dolly.
	inputKeys = []string{"input", "context"}
	replyKeys = []string{"output", "response"}
	// Objects whose keys count as the entry's own, as in OpenAI's batches and TGI's requests.
	wrapperKeys = []string{"body", "parameters", "sampling_params"}

	likeText   = regexp.MustCompile(`^(system(prompt|message)?|tools|history|images?)$`)
	likeOutput = regexp.MustCompile(`^(max|num|n|expected)?(out(put)?|completion|new|gen(erated)?|decode|response)(len(gth)?|tok(en)?s?)|^max(len|tok)|^(osl|n(um)?predict)$`)
)

// A fieldReader reads the prompts of a table or of JSON.
type fieldReader struct {
	table.Entries
	turns bool // conversations are to be played turn by turn
	warn  func(format string, args ...any)

	keys                       []string // of the last entry
	text, output, input, reply int      // where it has those
}

func (f *fieldReader) entry() (e entry, err error) {
	fields, err := f.Entry()
	fields = fields.Unwrap(wrapperKeys...)
	if err == nil && (f.keys == nil || !slices.Equal(fields.Keys, f.keys)) {
		err = f.findKeys(fields)
	}
	switch {
	case err != nil:
	case fields.IsList(f.text) || isConversation(fields.Keys[f.text]):
		e, err = f.conversation(fields)
	case fields.IsObject(f.text):
		err = fmt.Errorf("%q must be a string", fields.Keys[f.text])
	default:
		e.exchange = exchange{fields.Text(f.text), fields.Text(f.reply)}
		input := fields.Text(f.input)
		if input != "" {
			e.text += "\n\n" + input
		}
		err = document.CheckText([]byte(strings.ReplaceAll(e.text, "\x00", ""))) // JSON may spell out a NUL
	}
	if err == nil && fields.Has(f.output) {
		e.outputTokens, err = fields.Count(f.output, 1, maxOutput)
	}
	return e, err
}

func isConversation(key string) bool {
	return slices.Contains([]string{"conversations", "conversation", "messages", "turns"}, table.Fold(key))
}

func (f *fieldReader) findKeys(fields table.Entry) (err error) {
	find := func(names []string) int {
		i, twice := fields.Find(names...)
		err = cmp.Or(err, twice)
		return i
	}
	f.keys, f.text, f.output, f.input, f.reply = fields.Keys, find(textKeys), find(outputKeys), -1, -1
	if f.text < 0 {
		return cmp.Or(err, fmt.Errorf(`no prompt among the keys %.300q; name it "prompt"`, fields.Keys))
	}
	if table.Fold(fields.Keys[f.text]) == "instruction" {
		f.input, f.reply = find(inputKeys), find(replyKeys)
	}
	for _, i := range fields.Like(textKeys, likeText) {
		if i != f.text && i != f.input {
			f.warn("%.40q is not sent; the prompt is %q", fields.Keys[i], fields.Keys[f.text])
		}
	}
	for _, i := range fields.Like(outputKeys, likeOutput) {
		if i != f.output && i != f.reply {
			f.warn("%.40q is not used; an output's length is the first of %s", fields.Keys[i], strings.Join(outputKeys, ", "))
		}
	}
	return err
}
