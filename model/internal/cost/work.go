package cost

import "math"

// Work is all that a step's time depends on in its batch, so a fit keeps it in place of the batch.
type Work struct {
	Requests, Prefills    float64
	Tokens, PrefillTokens float64
	Sampled               float64         // rows that reach the head
	Context, Longest      float64         // tokens cached in all; the most of one request, with its new ones
	contextDeviation      float64         // the standard deviation of the decodes' contexts
	contextShortfall      float64         // the keys that the decodes would have more, if each had the longest context
	Attention             []attentionWork // for each of the model's kinds, and the further spans that operators ask for
	Pool                  Pool
}

// A Buffer lets [Measure] work without allocating, for the kinds of attention that models have today.
type Buffer [8]attentionWork

// request has the fields of model.Request.
type request = struct {
	Context, Tokens int
	Decoding        bool
}

// A span is the keys that a kind of attention lets a token see.
type span struct {
	window  int  // 0 for the whole context
	chunked bool // the window is a fixed chunk, not a sliding one
}

// attentionWork is what one head does in one layer.
type attentionWork struct {
	prefillPairs, decodePairs float64 // of a query and a key that it sees
	wastedPairs               float64 // that a prefill's tiles compute and mask
	prefillKeys, decodeKeys   float64 // read from the cache
}

func (w *Work) decodes() float64 { return w.Requests - w.Prefills }

// Measure sums a batch for the operators. The result may point into the buffer.
func Measure[R ~request](o *Operators, batch []R, buffer *Buffer) (w Work) {
	w.Attention = buffer[:0]
	var whole attentionWork
	var decodeTokens, decodeContext, longest int
	var decodePairs, squares int64 // the pairs are doubled
	for i := range batch {
		r := request(batch[i])
		if r.Decoding { // the common case stays in integer registers
			decodeTokens += r.Tokens
			decodeContext += r.Context
			longest = max(longest, r.Context)
			squares += int64(r.Context) * int64(r.Context)
			decodePairs += int64(r.Tokens) * int64(2*r.Context+r.Tokens+1)
			continue
		}
		tokens, context := float64(r.Tokens), float64(r.Context)
		w.Prefills++
		w.PrefillTokens += tokens
		w.Context += context
		w.Longest = max(w.Longest, context+tokens)
		whole.add(r, tokens*context+triangle(r.Tokens), r.Context+r.Tokens)
	}
	whole.decodePairs, whole.decodeKeys = float64(decodePairs)/2, float64(decodeContext+decodeTokens)
	w.Requests, w.Tokens = float64(len(batch)), w.PrefillTokens+float64(decodeTokens)
	w.Sampled = w.Prefills + float64(decodeTokens) // a speculative decode verifies every token
	w.Context += float64(decodeContext)
	w.Longest = max(w.Longest, float64(longest))
	n := w.decodes()
	if n > 1 {
		mean := float64(decodeContext) / n
		w.contextDeviation = math.Sqrt(max(0, float64(squares)/n-mean*mean))
		w.contextShortfall = n*float64(longest) - float64(decodeContext)
	}
	for _, s := range o.spans {
		if s.window == 0 {
			w.Attention = append(w.Attention, whole)
		} else {
			w.Attention = append(w.Attention, measureLocal(batch, s))
		}
	}
	return w
}

func (w *attentionWork) add(r request, pairs float64, keys int) {
	if r.Decoding {
		w.decodePairs += pairs
		w.decodeKeys += float64(keys)
		return
	}
	// The last tile of queries is partly empty, and tiles on the diagonal are partly masked.
	const tile = 128
	tokens := float64(r.Tokens)
	w.wastedPairs += (roundUp(r.Tokens, tile)-tokens)*float64(keys) + tile*tokens
	w.prefillPairs += pairs
	w.prefillKeys += float64(keys)
}

func measureLocal[R ~request](batch []R, s span) (w attentionWork) {
	seen := 0 // by plain decodes in a sliding window, which are most requests
	for i := range batch {
		switch r := request(batch[i]); {
		case s.chunked:
			// A token sees the keys since its chunk began.
			before := r.Context % s.window
			keys := before + r.Tokens
			w.add(r, float64(keys/s.window)*triangle(s.window)+triangle(keys%s.window)-triangle(before), keys)
		case r.Decoding && r.Tokens == 1:
			seen += min(r.Context+1, s.window)
		default:
			// The token at position p, from 1, sees min(p, window) keys.
			growing := max(0, min(r.Tokens, s.window-r.Context))
			pairs := float64(growing*r.Context+(r.Tokens-growing)*s.window) + triangle(growing)
			w.add(r, pairs, min(r.Context, s.window-1)+r.Tokens)
		}
	}
	w.decodePairs += float64(seen)
	w.decodeKeys += float64(seen)
	return w
}

func triangle(n int) float64 { return float64(n) * float64(n+1) / 2 }
