package load

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"stepcheck/model/document"
	"stepcheck/parse/table"
)

// A role is what a trace's column, or a key of its JSON, means.
type role int

const (
	promptRole role = iota
	outputRole
	timeRole
	hashesRole
	tokenIDsRole
	sessionRole
	delayRole
)

// roles has each one's key in --trace-map, the names that it goes by in public traces, and what
// other names for it look like. A time's name may end in its unit.
var roles = [...]struct {
	key   string
	names []string
	like  *regexp.Regexp
}{
	promptRole: {"prompt", strings.Fields("prompt_tokens ContextTokens Request_tokens input_length num_prefill_tokens input_toks input_tokens input_len prompt_len isl"), nil},
	outputRole: {"output", strings.Fields("output_tokens GeneratedTokens Response_tokens output_length num_decode_tokens output_toks completion_tokens output_len osl"), nil},
	timeRole: {"time", strings.Fields("timestamp arrived_at arrival_time"),
		regexp.MustCompile(`^(t|ts|at|when|sec(ond)?s?|m?s)$|^(time|date|start|sent|schedul|creat|submit|offset|unix|epoch)|arriv|stamp|(date|request)time`)},
	hashesRole:   {"hashes", []string{"hash_ids"}, regexp.MustCompile(`hash|^blocks?(ids)?$|^prefix`)},
	tokenIDsRole: {"token-ids", []string{"input_tok_ids"}, regexp.MustCompile(`^(prompt|input)(token)?ids$`)},
	sessionRole:  {"session", []string{"session_id"}, regexp.MustCompile(`^(session|conv(ersation)?)(id)?$`)},
	delayRole:    {"delay", []string{"delay"}, regexp.MustCompile(`delay|think`)},
}

const (
	mooncakeBlock = 512 // tokens that one of its hash_ids stands for
	smallBlock    = 16  // and one of Bailian's
)

// A traceMap is --trace-map. Its zero fields are left to the file.
type traceMap struct {
	names [len(roles)]string
	unit  string // of the time
	block int
	dates string // dmy or mdy
}

// dateOrders put the year of a slashedDate first.
var (
	slashedDate = regexp.MustCompile(`^(\d\d?)[/-](\d\d?)[/-](\d{4}),?`)
	dateOrders  = map[string]string{"dmy": "$3-$2-$1", "mdy": "$3-$1-$2"}
)

func parseTraceMap(text string) (m traceMap, err error) {
	var keys, given []string
	for _, r := range roles {
		keys = append(keys, r.key)
	}
	for term := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' }) {
		key, value, _ := strings.Cut(term, "=")
		key, value = strings.TrimSpace(key), strings.TrimSpace(value)
		given = append(given, key)
		switch r := slices.Index(keys, key); {
		case slices.Index(given, key) < len(given)-1:
			return m, fmt.Errorf("--trace-map gives %s twice", key)
		case r >= 0 && value != "":
			m.names[r] = value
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
		case r >= 0 || key == "unit":
			return m, fmt.Errorf("--trace-map %s: expected KEY=COLUMN, or a unit of s, ms, us or ns, as in time=arrival,unit=ms", term)
		default:
			return m, fmt.Errorf("--trace-map: %w", document.Unknown("key", key, append(keys, "unit", "block", "dates")))
		}
	}
	return m, nil
}

func (m traceMap) namesOf(r role) []string {
	if m.names[r] != "" {
		return []string{m.names[r]}
	}
	return roles[r].names
}

// columns are where entries with certain keys have each role, or -1.
type columns struct {
	keys  []string
	at    [len(roles)]int
	units [len(roles)]string // that the names state
}

var unitSuffix = regexp.MustCompile(`^(.+?)[\s_(\[-]+(?:in[\s_])?(\pL+)[)\]]?$`)

// cutUnit splits "Timestamp (s)" or "delay_ms". The unit is empty if the name ends in none.
func cutUnit(name string) (base, unit string) {
	part := unitSuffix.FindStringSubmatch(name)
	if part != nil && document.PerSecond(part[2]) > 0 {
		return part[1], part[2]
	}
	return name, ""
}

func (m traceMap) find(e table.Entry) (c columns, err error) {
	c.keys = e.Keys
	bare := table.Entry{Keys: slices.Clone(e.Keys)}
	for i, key := range e.Keys {
		bare.Keys[i], _ = cutUnit(key)
	}
	for r := range role(len(roles)) {
		c.at[r], err = e.Find(m.namesOf(r)...)
		if err == nil && c.at[r] < 0 && (r == timeRole || r == delayRole) {
			c.at[r], err = bare.Find(m.namesOf(r)...)
		}
		if err != nil {
			return c, err
		}
		if c.at[r] >= 0 {
			_, c.units[r] = cutUnit(e.Keys[c.at[r]])
		} else if r <= outputRole {
			return c, fmt.Errorf("none of %.300q is %s; name the column with --trace-map %s=COLUMN", e.Keys, cmp.Or(m.names[r], roles[r].names[0]), roles[r].key)
		}
	}
	return c, nil
}

// unused returns the keys that look as if they had the role, and are not read.
func (c *columns) unused(e table.Entry, r role) (keys []string) {
	like := roles[r].like
	if c.at[r] >= 0 {
		like = nil // only a rival name counts
	}
	for _, i := range e.Like(roles[r].names, like) {
		if !slices.Contains(c.at[:], i) {
			keys = append(keys, e.Keys[i])
		}
	}
	return keys
}

var notTime = regexp.MustCompile(`id$|idx|index|^(n|row|turn)?$|^unnamed|tok|len`)

// possibleTimes returns, for an entry that has no time, the unread keys that hold a number or a date.
func (c *columns) possibleTimes(e table.Entry) (keys []string) {
	for i, key := range e.Keys {
		_, isNumber := document.ParseNumber(strings.ReplaceAll(e.Text(i), ",", "."), '.', "")
		_, isDate := document.ParseDate(e.Text(i))
		if (isNumber || isDate) && c.at[timeRole] < 0 && !slices.Contains(c.at[:], i) && !notTime.MatchString(table.Fold(key)) {
			keys = append(keys, key)
		}
	}
	return keys
}
