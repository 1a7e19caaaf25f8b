package cost

// attention is one kind of multi-head or grouped-query attention, in all its layers.
type attention struct {
	kind       int     // its place in the model's list, and in a Work's
	pairFLOPs  float64 // for a query and a key
	keyBytes   float64
	kvHeads    float64
	group      float64 // query heads on one KV head
	narrowKV   float64 // 1 if the cache has 8 bits or fewer
	spreadOver float64 // the most decodes that the cores work on at once; 0 under a window, which evens them out
	peak       float64
}

func newAttention(d *Deployment, kind int, ideal bool) attention {
	a := d.Model.Attention[kind]
	heads := float64(a.Layers * a.Heads / d.TP)
	kvHeads := float64(a.Layers * max(1, a.KVHeads/d.TP))
	o := attention{
		kind: kind, pairFLOPs: 2 * heads * float64(a.KeyDim+a.ValueDim), keyBytes: a.TokenBytes(d.TP, d.KV),
		kvHeads: kvHeads, group: heads / kvHeads, peak: d.attentionPeak(ideal),
	}
	if d.KV.Bits <= 8 {
		o.narrowKV = 1
	}
	if a.Window == 0 {
		o.spreadOver = numbers().HeadsAtOnce * float64(a.Layers) / kvHeads
	}
	return o
}

func (d *Deployment) attentionPeak(ideal bool) float64 {
	if ideal && d.KV.Bits <= 8 {
		return max(d.plainPeak(), d.Device.FP8TFLOPS*1e12)
	}
	return d.plainPeak()
}

func (a *attention) time(w *Work, p *Parameters, perByte float64, t *Time) float64 {
	aw := &w.Attention[a.kind]
	perFLOP := 1 / (a.peak * p[AttentionEfficiency])
	t.count((aw.prefillPairs+aw.decodePairs)*a.pairFLOPs, (aw.prefillKeys+aw.decodeKeys)*a.keyBytes)

	seconds, reads := 0.0, 1.0
	if w.Prefills > 0 {
		pairs := aw.prefillPairs + aw.wastedPairs + p[AttentionRamp]*w.PrefillTokens // each tile of queries starts and ends slowly
		seconds = t.roofline(pairs*a.pairFLOPs*perFLOP, aw.prefillKeys*a.keyBytes*perByte)
		reads += p[MixedRereads] * (a.group - 1)
	}
	// Cores idle while the longest contexts finish, which is as if there were more keys.
	idleKeys := min(p[UnevenContexts]*w.contextDeviation*min(w.decodes(), a.spreadOver), w.contextShortfall)
	keys := aw.decodeKeys + idleKeys
	// The cores, not the memory, bound the reading of a narrow cache: they work on a whole tile of queries.
	pairs := max(aw.decodePairs+idleKeys, a.narrowKV*keys*p[NarrowKVRows]/a.group)
	tail := w.decodes() * a.kvHeads * p[KVTailTime]
	return seconds + t.roofline(pairs*a.pairFLOPs*perFLOP, reads*keys*a.keyBytes*perByte+tail)
}

func (a *attention) leastTime(w *Work, bandwidth float64, t *Time) float64 {
	aw := &w.Attention[a.kind]
	return t.least((aw.prefillPairs+aw.decodePairs)*a.pairFLOPs, a.peak, (aw.prefillKeys+aw.decodeKeys)*a.keyBytes, bandwidth)
}

// mla is one kind of multi-head latent attention, in all its layers. A prefill expands the
// cached vectors to keys and values; a decode attends to the vectors themselves.
type mla struct {
	kind                      int     // its place in the model's list, and in a Work's
	prefillFLOPs, decodeFLOPs float64 // for a query and a key
	expandFLOPs               float64 // for each cached key that a prefill expands
	keyBytes                  float64
	layers                    float64
	peak                      float64
	copies                    copies
	kernelSet
}

func (o *Operators) newMLA(d *Deployment, kind int, ideal bool) mla {
	a := d.Model.Attention[kind]
	heads := float64(a.Layers * a.Heads / d.TP)
	set := kernelsOf(d, a)
	return mla{
		kernelSet: set, copies: o.newCopies(d, a, set, float64(a.Heads/d.TP*(2*a.KVRank+a.RopeDim))),
		kind: kind, keyBytes: a.TokenBytes(d.TP, d.KV), layers: float64(a.Layers), peak: d.attentionPeak(ideal),
		prefillFLOPs: 2 * heads * float64(a.KeyDim+a.ValueDim),
		decodeFLOPs:  2 * heads * float64(2*a.KVRank+a.RopeDim),
		expandFLOPs:  2 * heads * float64(a.KVRank*(a.KeyDim-a.RopeDim+a.ValueDim)),
	}
}

func (a *mla) time(w *Work, p *Parameters, perByte float64, t *Time) float64 {
	aw := &w.Attention[a.kind]
	expansion := (aw.prefillKeys - w.PrefillTokens) * a.expandFLOPs
	t.count(aw.prefillPairs*a.prefillFLOPs+aw.decodePairs*a.decodeFLOPs+expansion, (aw.prefillKeys+aw.decodeKeys)*a.keyBytes)

	flops := (aw.prefillPairs+aw.wastedPairs)*a.prefillFLOPs + expansion
	seconds := t.roofline(flops/(a.peak*share(p, a.Prefill)), aw.prefillKeys*a.keyBytes*perByte)
	seconds += a.copies.time(w, p, perByte, t)
	tail := w.decodes() * a.layers * p[KVTailTime]
	return seconds + t.roofline(aw.decodePairs*a.decodeFLOPs/(a.peak*share(p, a.Decode)), aw.decodeKeys*a.keyBytes*perByte/min(a.Read, 1/p[KVEfficiency])+tail)
}

func (a *mla) leastTime(w *Work, bandwidth float64, t *Time) float64 {
	aw := &w.Attention[a.kind]
	return t.least(aw.prefillPairs*a.prefillFLOPs+aw.decodePairs*a.decodeFLOPs, a.peak, (aw.prefillKeys+aw.decodeKeys)*a.keyBytes, bandwidth)
}

// recurrent is the linear-attention or Mamba layers. It is zero in a model that has none.
type recurrent struct {
	flops, tokenBytes float64 // for each token
	stateBytes        float64 // read and written for each request
	draftBytes        float64 // written for each drafted token, any of which may be the last one accepted
	peak              float64
}

func newRecurrent(d *Deployment) recurrent {
	r := d.Model.Recurrent
	layers := float64(r.Layers)
	return recurrent{
		flops:      layers * 6 * float64(r.StateValues(d.TP)), // decay, update and read-out
		stateBytes: 2 * r.RequestBytes(d.TP, d.ActivationBits, 0),
		draftBytes: float64(min(1, d.Drafted)) * layers * float64(r.StateValues(d.TP)*r.StateBytes),
		peak:       d.plainPeak(),
		// A chunked scan writes and reads a state every 64 tokens, and passes over its inputs several times.
		tokenBytes: layers * (2*float64(r.StateValues(d.TP))/64 + numbers().Passes.Scan*float64(r.Channels(d.TP))) * d.activationBytes(),
	}
}

func (r *recurrent) time(w *Work, p *Parameters, perByte float64, t *Time) float64 {
	if r.flops == 0 {
		return 0
	}
	flops, bytes := w.Tokens*r.flops, w.Requests*r.stateBytes+w.PrefillTokens*r.tokenBytes
	bytes += (w.Tokens - w.PrefillTokens - w.decodes()) * r.draftBytes
	t.count(flops, bytes)
	return t.roofline(flops/(r.peak*p[AttentionEfficiency]), bytes*perByte)
}

func (r *recurrent) leastTime(w *Work, bandwidth float64, t *Time) float64 {
	return t.least(w.Tokens*r.flops, r.peak, w.Requests*r.stateBytes, bandwidth)
}
