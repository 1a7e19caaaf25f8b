package describe

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/perfmodel"
	"stepcheck/report"
)

// A prediction is the projected time of one batch. What the projector does not say is left out.
type prediction struct {
	Schema     string `json:"schema"`
	Projector  string `json:"projector"`
	Deployment string `json:"deployment,omitempty"`

	Phase    string `json:"phase"`
	Requests int    `json:"requests"`
	Tokens   int    `json:"tokens"`
	Context  int    `json:"context"`

	ProjectedS   float64         `json:"projected_s"`
	Breakdown    model.Breakdown `json:"breakdown,omitzero"`
	FLOPs        float64         `json:"flops,omitzero"`
	Bytes        float64         `json:"bytes,omitzero"`
	Bound        model.Bound     `json:"bound,omitzero"`
	Extrapolated bool            `json:"extrapolated"`

	DraftS  float64 `json:"draft_s,omitzero"` // of ProjectedS, by the uncalibrated model
	Engines int     `json:"engines,omitzero"` // in lockstep, each taken to have this batch

	Warnings []string `json:"warnings"`
}

// Predict shows what a projector made of a batch. Its last line is one that --command can read.
func Predict(by *perfmodel.Projector, batch model.Batch, e model.Estimate, warnings []model.Warning) *report.Document {
	t := batch.Totals()
	p := prediction{
		Schema: "stepcheck.prediction/1", Projector: by.Name, Deployment: by.Subject,
		Phase: t.Phase().String(), Requests: t.Requests(), Tokens: t.Tokens(), Context: t.Context(),
		ProjectedS: e.Seconds, Breakdown: e.Breakdown,
		FLOPs: e.FLOPs, Bytes: e.Bytes, Bound: e.Bound, Extrapolated: e.Extrapolated, Warnings: texts(warnings),
	}
	if by.Cost != nil && by.Deployment.Lockstep() {
		p.Engines = by.Deployment.DP
	}
	if by.Name == "built-in" && by.Deployment.Speculation.Tokens > 0 {
		d := *by.Deployment
		d.Speculation.Method = "ngram" // which drafts on the host
		without, err := model.NewCost(d)
		if err == nil {
			p.DraftS = p.ProjectedS - without.Price(batch).Seconds
		}
	}
	// Fixed notation: iterationParser.pl reads 9.5e-05 as 9.5.
	total := "total time: " + strconv.FormatFloat(p.ProjectedS, 'f', -1, 64)
	return &report.Document{Facts: p.facts(), Sections: []report.Section{{Table: termsOf(e), Note: total, Empty: total}}, Data: p}
}

func (p prediction) facts() (f facts) {
	f.add(true, "projector", "%s", p.Projector)
	f.add(true, "deployment", "%s", p.Deployment)
	f.add(true, "batch", "%s: requests %d, tokens %d, context %d", p.Phase, p.Requests, p.Tokens, p.Context)
	f.add(p.Engines > 0, "engines", "each of %d is taken to have this batch", p.Engines)
	f.add(p.DraftS > 0, "drafter", "%.3f ms of the step", 1e3*p.DraftS)
	f.add(p.FLOPs > 0, "compute", "%.4g TFLOP a device, at %.4g TFLOP/s", p.FLOPs/1e12, p.FLOPs/1e12/p.ProjectedS)
	f.add(p.Bytes > 0, "memory traffic", "%.4g GB a device, at %.0f GB/s", p.Bytes/1e9, p.Bytes/1e9/p.ProjectedS)
	f.add(true, "bound by", "%s", p.Bound)
	f.add(p.Extrapolated, "extrapolated", "the batch lies outside what the projector was fitted on")
	return f
}

func termsOf(e model.Estimate) report.Table {
	var terms []model.Term
	for name, seconds := range e.Terms() {
		terms = append(terms, model.Term{Name: name, Seconds: seconds})
	}
	milliseconds := func(seconds float64) string { return fmt.Sprintf("%.3f ms", 1e3*seconds) }
	return report.NewTable(terms,
		report.Text("", "term", func(t model.Term) string { return t.Name }),
		report.Number("", "time", milliseconds, func(t model.Term) float64 { return t.Seconds }),
		report.Number("", "share", human.Percent, func(t model.Term) float64 { return 100 * t.Seconds / e.Seconds }),
	)
}

// ParseBatch reads the values of --context, --tokens and --decoding, which may be empty.
// Then a request on a context decodes if it has one token, and at most the drafted ones besides.
func ParseBatch(contextList, tokensList, decodingList string, drafted int) (model.Batch, error) {
	contexts, errContext := parseCounts("--context", contextList, 0, maxCount)
	tokens, errTokens := parseCounts("--tokens", tokensList, 1, maxCount)
	decoding, errDecoding := parseCounts("--decoding", decodingList, 0, 1)
	switch err := errors.Join(errContext, errTokens, errDecoding); {
	case err != nil:
		return nil, err
	case len(contexts) != len(tokens) || len(tokens) == 0:
		return nil, fmt.Errorf("--context lists %d and --tokens lists %d; give one of each for every request", len(contexts), len(tokens))
	case len(decoding) > 0 && len(decoding) != len(tokens):
		return nil, fmt.Errorf("--decoding lists %d and --tokens lists %d; give one of each for every request", len(decoding), len(tokens))
	}
	batch := make(model.Batch, len(tokens))
	for i := range batch {
		batch[i] = model.Request{Context: contexts[i], Tokens: tokens[i], Decoding: contexts[i] > 0 && tokens[i] <= 1+drafted}
		if len(decoding) > 0 {
			batch[i].Decoding = decoding[i] == 1
		}
	}
	return batch, nil
}

// Bounds far above real batches, under which no sum overflows.
const (
	maxCount    = 1 << 30
	maxRequests = 1 << 20
)

// parseCounts reads numbers parted by spaces or commas, in which NxV stands for N times V.
func parseCounts(flag, list string, least, most int) ([]int, error) {
	var counts []int
	for _, item := range strings.FieldsFunc(list, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		times, value, repeated := strings.Cut(item, "x")
		if !repeated {
			times, value = "1", item
		}
		n, errTimes := strconv.Atoi(times)
		count, errValue := strconv.Atoi(value)
		switch {
		case errTimes != nil || errValue != nil || n < 1 || count < least || count > most:
			return nil, fmt.Errorf("%s: %q is not a whole number from %d to %d", flag, item, least, most)
		case len(value) > 1 && value[0] == '0': // the end of 2,048
			return nil, fmt.Errorf("%s: %q starts with a zero; a comma parts two requests, so write 2048 without one", flag, value)
		case n > maxRequests-len(counts):
			return nil, fmt.Errorf("%s: over %d requests", flag, maxRequests)
		}
		counts = append(counts, slices.Repeat([]int{count}, n)...)
	}
	return counts, nil
}
