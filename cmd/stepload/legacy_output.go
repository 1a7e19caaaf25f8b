package main

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/projector/load"
	"stepcheck/projector/load/metrics"
)

func promptLength(p load.Prompt, _ int) int { return p.Tokens }
func outputLength(p load.Prompt, _ int) int { return p.OutputTokens }

func lengthsAndExit(prompts promptList) string {
	return fmt.Sprintf("prompt_lens=%s\nresponse_lens=%s\nExiting...\n", pyInts(lo.Map(prompts, promptLength)), pyInts(lo.Map(prompts, outputLength)))
}

func (o legacyCmd) opening(prompts promptList) string {
	text, qps := "", o.QPS
	if o.Verbose {
		totals := lo.Map(prompts, func(p load.Prompt, _ int) int { return p.Tokens + p.OutputTokens })
		slices.Sort(totals)
		text = fmt.Sprintf("prompt lens %s\nresponse lens %s\ntotal tokens %s\n",
			pyInts(lo.Map(prompts, promptLength)), pyInts(lo.Map(prompts, outputLength)), pyInts(totals))
	}
	if o.Distribution == "burst" {
		qps = math.Inf(1)
	}
	return text + fmt.Sprintf("Starting with backend=%s, num_prompts=%d, allow_variable_generation_length=%s\ntraffic distribution=%s, qps=%s\n",
		o.Backend, len(prompts), lo.Capitalize(strconv.FormatBool(o.Variable)), o.Distribution, pyFloat(qps))
}

// succeeded returns the good requests in the order in which they ended.
func succeeded(s *metrics.Summary) []metrics.Request {
	good := lo.Filter(s.Requests, func(r metrics.Request, _ int) bool { return r.Cause == "" })
	slices.SortStableFunc(good, func(a, b metrics.Request) int { return cmp.Compare(a.End, b.End) })
	return good
}

func (o legacyCmd) received(s *metrics.Summary) string {
	if !o.Verbose {
		return ""
	}
	var actual, expected []int
	for _, r := range succeeded(s) {
		actual, expected = append(actual, r.OutputTokens.Value), append(expected, r.AskedOutput)
	}
	slices.Sort(actual)
	slices.Sort(expected)
	return fmt.Sprintf("check_len actual %s\ncheck_len expect %s\n", pyInts(actual), pyInts(expected))
}

func (o legacyCmd) resultsLine(s *metrics.Summary) string {
	var latencies, perToken []float64
	for _, r := range succeeded(s) {
		latency := float64((r.End - r.Sent).Microseconds()) / 1e6
		latencies = append(latencies, latency)
		tokens := r.OutputTokens.Value
		if tokens > 0 {
			perToken = append(perToken, latency/float64(tokens))
		}
	}
	line := fmt.Sprintf("backend %s dur_s %.2f tokens_per_s %.2f qps %.2f successful_responses %d prompt_token_count %d response_token_count %d, median_token_latency=%s, median_e2e_latency=%s",
		o.Backend, s.Duration.Seconds(), s.TokenRate().Value, s.RequestRate().Value, s.Completed,
		s.InputTokens.Value, s.OutputTokens.Value, pyFloat(median(perToken)), pyFloat(median(latencies)))
	if o.Latencies {
		line += fmt.Sprintf(" all_e2e_latencies=%s all_per_token_latencies=%s", pyList(latencies, pyFloat), pyList(perToken, pyFloat))
	}
	return line + "\n"
}

func median(values []float64) float64 {
	if len(values) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// prettyTable is laid out as by Python's PrettyTable.
func prettyTable(s *metrics.Summary) string {
	seconds := func(percentile float64) float64 { return s.E2EL.Percentile(percentile) / 1000 }
	rule, heads, cells := "+", "|", "|"
	for _, column := range []struct {
		head  string
		value float64
	}{
		{"Total Time (s)", s.Duration.Seconds()},
		{"Query Time (50%ile)", seconds(50)}, {"Query Time (90%ile)", seconds(90)}, {"Query Time (99%ile)", seconds(99)},
		{"Query/sec", s.RequestRate().Value}, {"Token/sec", s.TokenRate().Value},
	} {
		cell := fmt.Sprintf("%.3f", column.value)
		width := max(len(column.head), len(cell))
		rule += strings.Repeat("-", width+2) + "+"
		heads += fmt.Sprintf(" %*s |", width, column.head)
		cells += fmt.Sprintf(" %*s |", width, cell)
	}
	return strings.Join([]string{rule, heads, rule, cells, rule, ""}, "\n")
}

// pyFloat writes a number that is not negative as Python's repr does.
func pyFloat(x float64) string {
	switch {
	case math.IsNaN(x):
		return "nan"
	case math.IsInf(x, 1):
		return "inf"
	case x != 0 && x < 1e-4 || x >= 1e16:
		return strconv.FormatFloat(x, 'e', -1, 64)
	case x == math.Trunc(x):
		return strconv.FormatFloat(x, 'f', 1, 64)
	}
	return strconv.FormatFloat(x, 'f', -1, 64)
}

func pyInts(values []int) string { return pyList(values, strconv.Itoa) }

func pyList[T any](values []T, format func(T) string) string {
	return "[" + strings.Join(lo.Map(values, func(v T, _ int) string { return format(v) }), ", ") + "]"
}
