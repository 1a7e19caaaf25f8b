package external

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/dlclark/regexp2/v2"
	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
)

const (
	label          = "total time:"
	patternTimeout = 5 * time.Second // for one line
)

var (
	colour = regexp.MustCompile(`\x1b\[[0-9;]*m`)
	// labelled does not match within "subtotal time:" or "sub_total time:".
	labelled = regexp.MustCompile(`(?:^|[^\pL\d_-])` + label + `(.*)`)
	number   = regexp.MustCompile(`^[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?)\b)`)
	// moreDigits is the rest of a number that was not read whole: 1,234.5 or 0:00:01 or 1/2.
	moreDigits = regexp.MustCompile(`^([,.:_'’/*^×+–-]\d|%)`)
	// nextTerm continues a sum or a range, and nextGroup a number with spaces between its thousands.
	nextTerm  = regexp.MustCompile(`^\s*[/*^×+±–-]+\s*[\d.]`)
	nextGroup = regexp.MustCompile(`^[\s\pZ]\d{3}([^\d]|$)`)
	// laterWord is the first word after a number, behind punctuation or other numbers.
	laterWord = regexp.MustCompile(`^[^\pL(\[]*(?:\([^\pL]*\))?\s*[(\[]?(\pL+)(\w*\s*[:=])?`)
	// nextWord is the word after a number, and a sign if it is the label of another figure.
	nextWord = regexp.MustCompile(`^\s*([(\[]?)([\pL\x{FFFD}]+)(\w*\s*[:=])?`)
)

var errTwoReadings = errors.New("can be read in two ways; print one number and its unit")

// A resultReader finds the time in what a model printed. The last line that has one counts.
type resultReader struct {
	pattern *regexp2.Regexp // nil for the usual label
	group   int
	unit    string // the group's name, if it names one
}

func newResultReader(pattern string) (resultReader, error) {
	if pattern == "" {
		return resultReader{}, nil
	}
	re, err := regexp2.Compile(strings.ReplaceAll(pattern, "(?P<", "(?<"))
	if err != nil {
		return resultReader{}, fmt.Errorf("the result pattern is not valid: %w", err)
	}
	re.MatchTimeout = patternTimeout
	if len(re.GetGroupNumbers()) < 2 {
		return resultReader{}, errors.New(`the result pattern needs a group around the time, as in 'latency = (\S+)'`)
	}
	for _, name := range re.GetGroupNames() {
		if document.PerSecond(name) > 0 {
			return resultReader{pattern: re, group: re.GroupNumberFromName(name), unit: name}, nil
		}
	}
	return resultReader{pattern: re, group: re.GetGroupNumbers()[1]}, nil
}

func (r resultReader) read(output string) (Answer, error) {
	output = colour.ReplaceAllString(output, "")
	lines := strings.Split(output, "\n")
	for i, line := range slices.Backward(lines) {
		rest, err := r.fromTime(strings.TrimRight(line, "\r"))
		if err != nil {
			return Answer{}, err
		}
		digits, scale, err := r.parse(strings.TrimSpace(rest))
		seconds, ok := document.ParseNumber(digits, '.', "")
		switch {
		case digits == "":
			continue
		case err != nil:
			return Answer{}, fmt.Errorf("the model's time %.40q %w", strings.TrimSpace(rest), err)
		case !ok || !usable(seconds/scale):
			return Answer{}, fmt.Errorf("the model answered %s; a time must be finite and positive", digits)
		case scale != 1:
			digits = ""
		}
		return Answer{Estimate: withTerms(model.Estimate{Seconds: seconds / scale}, readTerms(lines[:i])), Text: digits}, nil
	}
	missing := fmt.Errorf("the model printed no line with %q and a number", label)
	if r.pattern != nil {
		missing = errors.New("the model printed no line in which the result pattern finds a number")
	}
	return Answer{}, withOutput(missing, "stdout", output)
}

// fromTime returns line from where its time would start, or "". It does not stop at the
// end of a pattern's group, since [\d.]+ would cut 9.5e-05 down to 9.5.
func (r resultReader) fromTime(line string) (string, error) {
	if r.pattern == nil {
		return lo.NthOr(labelled.FindStringSubmatch(line), 1, ""), nil
	}
	runes := []rune(line)
	match, err := r.pattern.FindRunesMatch(runes)
	if err != nil {
		return "", fmt.Errorf("the result pattern took over %v on one line; simplify it", patternTimeout)
	}
	if match == nil || len(match.GroupByNumber(r.group).Captures) == 0 {
		return "", nil
	}
	return string(runes[match.GroupByNumber(r.group).RuneIndex:]), nil
}

// parse returns the number that text starts with, if any, and how many of its unit make a second.
func (r resultReader) parse(text string) (digits string, scale float64, err error) {
	digits = number.FindString(text)
	rest, hasPoint := text[len(digits):], strings.Contains(digits, ".")
	// The digits may be only the start of what the model meant. A pattern may pick a field from a line of others.
	endsField := r.pattern != nil && hasPoint && strings.HasPrefix(rest, ",")
	if !hasPoint && nextGroup.MatchString(rest) || moreDigits.MatchString(rest) && !endsField || r.pattern == nil && nextTerm.MatchString(rest) {
		return digits, 0, errors.New("is not a plain number such as 1234.5")
	}
	scale, err = r.scale(rest)
	return digits, scale, err
}

func usable(seconds float64) bool { return seconds > 0 && seconds < 1e308 } // Python's Infinity is read as that

// scale returns how many of a time's unit make a second, given the text after its number.
func (r resultReader) scale(rest string) (float64, error) {
	if r.unit != "" {
		return document.PerSecond(r.unit), nil
	}
	part := nextWord.FindStringSubmatch(rest)
	if part == nil {
		later := laterWord.FindStringSubmatch(rest)
		if later != nil && r.pattern == nil && later[2] == "" && document.PerSecond(later[1]) > 0 {
			return 0, errTwoReadings // 12, ms
		}
		return 1, nil
	}
	bracketed, word, labelEnd := part[1] != "", part[2], strings.TrimSpace(part[3])
	moreNumbers := number.MatchString(strings.TrimSpace(rest[len(part[0]):]))
	switch scale := document.PerSecond(word); {
	case scale > 0 && len(labelEnd) <= 1 && moreNumbers && r.pattern == nil: // 1 min 30 s, or 0.5 min: 0.1
		return 0, errTwoReadings
	case scale > 0 && len(labelEnd) <= 1:
		return scale, nil
	case strings.ContainsRune(word, utf8.RuneError): // µs in another encoding
	case labelEnd != "", bracketed, r.pattern != nil, slices.Contains(strings.Fields("for on with at of over using"), word):
		return 1, nil
	}
	return 0, errors.New("has an unknown unit; use s, ms, us or ns")
}

// termSlack is the share of the time by which rounded terms may miss it.
const termSlack = 0.01

// termLine matches "kv_read time:" and "kv_read_time:", also behind a logger's prefix.
var termLine = regexp.MustCompile(`([\pL_][\pL\d_ ./+-]*?)[ \t_]+time:\s*(.*)`)

// readTerms adds up, by name, the terms among lines. It starts after any earlier total, and
// passes over what it cannot read: a model's other output must never fail it.
func readTerms(lines []string) map[string]float64 {
	terms := map[string]float64{}
	for _, line := range lines {
		part := termLine.FindStringSubmatch(line)
		switch {
		case part == nil || part[1] == "subtotal" || part[1] == "sub_total":
		case labelled.MatchString(line):
			clear(terms)
		default:
			digits, scale, err := resultReader{}.parse(part[2])
			value, ok := document.ParseNumber(digits, '.', "")
			name := strings.TrimSpace(part[1])
			sum := terms[name] + value/scale
			if ok && err == nil && (sum == 0 || usable(math.Abs(sum))) {
				terms[name] = sum
			}
		}
	}
	return terms
}

// withTerms gives e a model's terms: as its Breakdown if they are the built-in model's and add
// up, and otherwise under their own names, sorted.
func withTerms(e model.Estimate, terms map[string]float64) model.Estimate {
	b := model.Breakdown{
		Linear: terms["linear"], Attention: terms["attention"], Head: terms["head"],
		Communication: terms["communication"], Overhead: terms["overhead"],
	}
	addsUp := func(sum float64) bool { return math.Abs(sum-e.Seconds) <= termSlack*e.Seconds }
	own := lo.Map(slices.Sorted(maps.Keys(terms)), func(name string, _ int) model.Term { return model.Term{Name: name, Seconds: terms[name]} })
	others := len(lo.OmitByKeys(terms, lo.Keys(maps.Collect(b.Terms())))) > 0
	// Other keys beside a whole breakdown are details of it, not further terms.
	if len(terms) == 0 || addsUp(b.Total()) && (!others || !addsUp(lo.SumBy(own, func(t model.Term) float64 { return t.Seconds }))) {
		e.Breakdown = b
		return e
	}
	return e.WithTerms(own...)
}
