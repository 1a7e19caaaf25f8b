package cost

// draft is the drafter of speculative decoding. After the model it runs over the step's
// tokens, and then once on one token of each request for every further token that it drafts.
type draft struct {
	operators *Operators // nil if nothing drafts on the device
	first     int        // the place of its first span in a Work
	tokens    int
}

func (o *Operators) newDraft(d *Deployment, ideal bool) draft {
	if d.Draft == nil {
		return draft{}
	}
	own := *d
	own.Model, own.Quantization, own.Draft, own.PP = d.Draft, d.Draft.Quantization, nil, 1
	drafter := draft{operators: New(&own, ideal), first: len(o.spans), tokens: d.Drafted}
	drafter.operators.kernels[Other] += numbers().Blocks.Drafter.Other
	o.spans = append(o.spans, drafter.operators.spans...)
	return drafter
}

// passes returns the work of the drafter's first pass, and of each later one, which points into the buffer.
func (d *draft) passes(w *Work, buffer *Buffer) (first, later Work) {
	first = *w
	first.Sampled, first.Attention = w.Requests, w.Attention[d.first:]
	later = Work{Requests: w.Requests, Tokens: w.Requests, Sampled: w.Requests, Context: w.Context + w.Tokens, Attention: buffer[:0]}
	for i, s := range d.operators.spans {
		keys := first.Attention[i].prefillKeys + first.Attention[i].decodeKeys
		if s.window > 0 {
			keys = min(keys, w.Requests*float64(s.window))
		}
		later.Attention = append(later.Attention, attentionWork{decodePairs: keys, decodeKeys: keys})
	}
	return first, later
}

// addTime adds the drafter's time to t, or its least time if p is nil.
func (d *draft) addTime(w *Work, p *Parameters, t *Time) {
	if d.operators == nil {
		return
	}
	var buffer Buffer
	first, later := d.passes(w, &buffer)
	if p == nil {
		t.add(d.operators.LeastTime(&first), 1)
		t.add(d.operators.LeastTime(&later), float64(d.tokens-1))
		return
	}
	t.add(d.operators.deviceTime(&first, p), 1)
	t.add(d.operators.deviceTime(&later, p), float64(d.tokens-1))
}

func (t *Time) add(other Time, times float64) {
	for i, seconds := range other.Terms {
		t.Terms[i] += times * seconds
	}
	t.ComputeBound += times * other.ComputeBound
	t.MemoryBound += times * other.MemoryBound
	t.count(times*other.FLOPs, times*other.Bytes)
}
