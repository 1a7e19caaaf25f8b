package parse

import (
	"cmp"
	"math"
	"regexp"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
)

// A stepMark is what the name of a step's annotation tells of its batch.
type stepMark struct {
	text            string
	prefill, decode phaseSums
	hasContexts     bool
	countsOnly      bool // it has no tokens
	verifies        bool // its decodes have draft tokens
}

// phaseSums are over a phase's requests, with q a request's scheduled tokens and k those and the cached ones.
type phaseSums struct{ requests, q, k, qq, qk int }

func (m stepMark) requests() int { return m.prefill.requests + m.decode.requests }

var (
	oldestMark = regexp.MustCompile(`^execute_new_(\d{1,9})_cached_(\d{1,9})$`)
	vllmMark   = regexp.MustCompile(`^execute_(?:\d+_)?context_(\d{1,9})\((.*)\)_generation_(\d{1,9})\((.*)\)$`)
	vllmSums   = regexp.MustCompile(`^(?:sq)?(\d{1,9})(?:sk(\d{1,15})sqsq(\d{1,18})sqsk(\d{1,18}))?`)
	sglangMark = regexp.MustCompile(`^step\[(DECODE|(?:TARGET_)?VERIFY|EXTEND|MIXED|IDLE)\b(.*)\]$`) // a drafter's pass is no step
)

func readMark(text string) (m stepMark, isStep bool) {
	m.text = text
	if part := oldestMark.FindStringSubmatch(text); part != nil {
		m.prefill.requests, m.decode.requests, m.countsOnly = wholeNumber(part[1]), wholeNumber(part[2]), true
		return m, true
	}
	if part := vllmMark.FindStringSubmatch(text); part != nil {
		sums := func(requests, text string) phaseSums {
			n := append(lo.Map(vllmSums.FindStringSubmatch(text), func(s string, _ int) int { return wholeNumber(s) }), make([]int, 5)...)
			return phaseSums{wholeNumber(requests), n[1], n[2], n[3], n[4]}
		}
		m.prefill, m.decode, m.hasContexts = sums(part[1], part[2]), sums(part[3], part[4]), strings.Contains(text, "sqsk")
		return m, true
	}
	part := sglangMark.FindStringSubmatch(text)
	if part == nil {
		return m, false
	}
	return sglangStep(text, part[1], part[2]), true
}

// sglangStep reads "bs=2 toks=12 c_sk=20 ...".
func sglangStep(text, mode, fields string) stepMark {
	m, n := stepMark{text: text, verifies: strings.HasSuffix(mode, "VERIFY")}, map[string]int{}
	for field := range strings.FieldsSeq(fields) {
		key, value, _ := strings.Cut(field, "=")
		n[key] = min(wholeNumber(value), math.MaxInt/4)
	}
	switch {
	case mode == "DECODE", m.verifies:
		n["g"], n["g_sq"] = n["bs"], cmp.Or(n["g_sq"], n["toks"])
	case mode == "EXTEND", mode == "MIXED":
		n["c"] = cmp.Or(n["c"], n["bs"]-n["g"])
	}
	m.decode = phaseSums{n["g"], cmp.Or(n["g_sq"], n["g"]), n["g_sk"], n["g_sqsq"], n["g_sqsk"]}
	m.prefill = phaseSums{n["c"], cmp.Or(n["c_sq"], max(0, n["toks"]-m.decode.q)), n["c_sk"], n["c_sqsq"], n["c_sqsk"]}
	m.hasContexts, m.countsOnly = m.prefill.k+m.decode.k > 0, m.prefill.requests > 0 && m.prefill.q <= 0 || m.verifies && n["g_sq"] == 0
	if m.verifies { // its lengths leave out the tokens that are verified
		m.decode.k += m.decode.q
	}
	return m
}

func (s rankStep) describes(logged model.Step) bool {
	t := logged.Batch.Totals()
	return s.requests() == t.Requests() && (s.countsOnly || s.prefill.q+s.decode.q == t.Tokens())
}

// batch returns requests with the mark's sums, or nil if it does not tell the tokens. Where it lacks
// contexts, each decode gets the given one.
func (s rankStep) batch(context, drafts int) model.Batch {
	const padding = 8 // a CUDA graph's, beyond twice the batch
	prefill, decode := s.prefill, s.decode
	if s.countsOnly && s.verifies {
		decode.q = decode.requests * (1 + drafts) * min(drafts, 1)
	} else if s.countsOnly {
		// A request that is not new is a decode, unless the tokens show a prompt's next chunk.
		if prefill.requests == 0 && s.tokens > 2*decode.requests+padding {
			prefill.requests, decode.requests = 1, decode.requests-1
		}
		decode.q, prefill.q = decode.requests, min(prefill.requests, 1)*(s.tokens-decode.requests)
	}
	if !s.hasContexts {
		prefill.k, decode.k = prefill.q, decode.q+decode.requests*max(context, 1)
	}
	if prefill.q < prefill.requests || decode.q < decode.requests || prefill.k < prefill.q || decode.k < decode.q || uint(s.requests()) > maxRequests {
		return nil
	}
	return prefill.prefills(spread(nil, decode.requests, decode.q, decode.k-decode.q, true))
}

// prefills appends one long request and others that are alike, so that the sums of squares, on which
// attention depends, come out as well.
func (s phaseSums) prefills(batch model.Batch) model.Batch {
	n, q, cached := float64(s.requests), float64(s.q), float64(s.k-s.q)
	long := math.Round(q/n + math.Sqrt((n-1)*(float64(s.qq)/n-q*q/(n*n))))
	short := (q - long) / (n - 1)
	if !(n > 1 && long > short && short >= 1) {
		return spread(batch, s.requests, s.q, s.k-s.q, false)
	}
	context := int(min(max(math.Round((float64(s.qk-s.qq)-cached*short)/(long-short)), 0), cached))
	return spread(append(batch, model.Request{Context: context, Tokens: int(long)}), s.requests-1, s.q-int(long), s.k-s.q-context, false)
}
