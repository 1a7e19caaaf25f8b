package load

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"stepcheck/model/document"
	"stepcheck/parse/table"
)

// An entry is a row of a trace's file. What its cells mean depends on the rows before it.
type entry struct {
	prompt, output                          int
	session                                 string
	time, hashes, tokenIDs, delay, toolTime table.Cell
}

// traceColumns has the names that public traces use. The first are in the order of mapKeys.
var traceColumns = table.Columns[entry]{
	{Name: "prompt_tokens", Need: true, Read: func(e *entry, c table.Cell) { e.prompt = c.Int(0, maxLength) },
		Also: "ContextTokens Request_tokens input_length num_prefill_tokens input_toks input_tokens input_len prompt_len isl in"},
	{Name: "output_tokens", Need: true, Read: func(e *entry, c table.Cell) { e.output = c.Int(0, maxLength) },
		Also: "GeneratedTokens Response_tokens output_length num_decode_tokens output_toks completion_tokens output_len osl out"},
	{Name: "timestamp", Also: "arrived_at arrival_time t", Timed: true, Read: func(e *entry, c table.Cell) { e.time = c },
		Like: `^(ts|at|when|sec(ond)?s?|m?s)$|^(time|date|start|sent|schedul|creat|submit|offset|unix|epoch|elapsed)|arriv|stamp|(date|request)time`},
	{Name: "hash_ids", Like: `hash|^blocks?(ids)?$|^prefix`, Read: func(e *entry, c table.Cell) { e.hashes = c }},
	{Name: "input_tok_ids", Like: `^(prompt|input)(token)?ids$`, Read: func(e *entry, c table.Cell) { e.tokenIDs = c }},
	{Name: "session_id", Like: `^(session|conv(ersation)?)(id)?$`, Read: func(e *entry, c table.Cell) { e.session = c.Text() }},
	{Name: "delay", Like: `delay|think`, Timed: true, Read: func(e *entry, c table.Cell) { e.delay = c }},
	{Name: "tool_duration", Timed: true, Read: func(e *entry, c table.Cell) { e.toolTime = c }},
	{Name: "hash_id_scope"},
	{Name: nestedColumn, Also: "requests turns"},
}

// nestedColumn is the list in which a conversation holds its requests.
const nestedColumn = "sub_requests"

// mapKeys are what --trace-map calls the columns.
var mapKeys = []string{"prompt", "output", "time", "hashes", "token-ids", "session", "delay"}

// A traceMap is --trace-map. Its zero fields are left to the file.
type traceMap struct {
	columns table.Columns[entry]
	unseen  []string // of the columns that it names
	unit    string   // of the time
	block   int
	dates   string // dmy or mdy
}

// dateOrders put the year of a slashedDate first.
var (
	slashedDate = regexp.MustCompile(`^(\d\d?)[/-](\d\d?)[/-](\d{4}),?`)
	dateOrders  = map[string]string{"dmy": "$3-$2-$1", "mdy": "$3-$1-$2"}
)

func parseTraceMap(text string) (m traceMap, err error) {
	m.columns = slices.Clone(traceColumns)
	var given []string
	for term := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' }) {
		key, value, _ := strings.Cut(term, "=")
		key, value = strings.TrimSpace(key), strings.TrimSpace(value)
		switch i := slices.Index(mapKeys, key); {
		case slices.Contains(given, key):
			return m, fmt.Errorf("--trace-map gives %s twice", key)
		case i >= 0 && value != "":
			m.columns[i].Name, m.columns[i].Also, m.unseen = value, "", append(m.unseen, value)
		case key == "unit" && document.PerSecond(value) > 0:
			m.unit = value
		case key == "dates" && dateOrders[value] != "":
			m.dates = value
		case key == "dates":
			return m, fmt.Errorf("--trace-map %s: expected dmy or mdy", term)
		case key == "block":
			m.block, err = strconv.Atoi(value)
			if err != nil || m.block < 1 || m.block > maxLength {
				return m, fmt.Errorf("--trace-map block=%s: expected the tokens in a block, such as 16", value)
			}
		case i >= 0 || key == "unit":
			return m, fmt.Errorf("--trace-map %s: expected KEY=COLUMN, or a unit of s, ms, us or ns, as in time=arrival,unit=ms", term)
		default:
			return m, fmt.Errorf("--trace-map: %w", document.Unknown("key", key, slices.Concat(mapKeys, []string{"unit", "block", "dates"})))
		}
		given = append(given, key)
	}
	return m, nil
}

// keyOf returns what --trace-map calls the column with that name, or "".
func (m traceMap) keyOf(name string) string {
	for i, key := range mapKeys {
		if m.columns[i].Name == name {
			return key
		}
	}
	return ""
}
