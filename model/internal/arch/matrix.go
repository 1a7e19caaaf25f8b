package arch

import "cmp"

// A Role is the part of the model that a matrix belongs to. Checkpoints quantise by role.
type Role int

// The roles.
const (
	RoleAttention Role = iota
	RoleRecurrent
	RoleMLP
	RoleShared // shared experts
	RoleExpert // routed experts
	RoleRouter // and other small matrices that are never quantised
	RoleHead

	numRoles
)

// A Matrix is one device's share of a weight matrix that recurs in several layers.
type Matrix struct {
	Role    Role
	Layers  int
	Copies  int // in one layer: the experts that the device holds, or 1
	In, Out int
}

// Size is the number of weights in all layers and copies.
func (m Matrix) Size() int64 {
	return int64(m.Layers) * int64(m.Copies) * int64(m.In) * int64(m.Out)
}

// on returns how many routed experts one device holds, and how wide its part of each is.
func (e Experts) on(s Split) (held, width int) {
	if s.ExpertParallel {
		return share(e.Count, s.TP*s.DP), e.Width
	}
	return e.Count, share(e.Width, s.TP*s.DP)
}

// MXFP4Padding is how much larger vLLM stores such experts for its kernels: with the hidden size
// in 256s, and the width on a device in 128s.
func (e Experts) MXFP4Padding(s Split) float64 {
	_, width := e.on(s)
	return float64(share(e.Hidden, 256)*256) / float64(e.Hidden) * float64(share(width, 128)*128) / float64(width)
}

// RotationBytes is the table of sines and cosines, which every device has for every position that the model allows.
// Only a large one counts, such as Llama 4's 2.5 GiB; a usual one is part of what the runtime takes.
func (m *Model) RotationBytes() float64 {
	if len(m.Attention) == 0 {
		return 0
	}
	a := m.Attention[0]
	bytes := 2 * float64(m.MaxLength) * float64(cmp.Or(a.RopeDim, min(a.KeyDim, 128)))
	if bytes < 128<<20 {
		return 0
	}
	return bytes
}

// A Split says how a model is spread over devices.
type Split struct {
	TP             int  // devices that share each dense matrix
	DP             int  // engines, all of whose devices share the routed experts
	ExpertParallel bool // each device holds some experts whole, not a slice of all
}

// Matrices lists what one device multiplies by, the head included.
func (m *Model) Matrices(s Split) []Matrix {
	var all []Matrix
	add := func(role Role, layers, copies int, shapes ...shape) {
		for _, sh := range shapes {
			if min(layers, copies, sh.in, sh.out) > 0 {
				all = append(all, Matrix{role, layers, copies, sh.in, sh.out})
			}
		}
	}
	h, e := m.Hidden, m.Experts
	for _, a := range m.Attention {
		add(RoleAttention, a.Layers, 1, a.shapes(h, s.TP)...)
		add(RoleRouter, a.Layers, 1, a.gateShapes(h)...)
	}
	add(RoleRecurrent, m.Recurrent.Layers, 1, m.Recurrent.shapes(h, s.TP)...)
	for _, w := range m.MLP.Widths {
		add(RoleMLP, w.Layers, 1, feedForward(h, share(w.Width, s.TP), m.MLP.Gated)...)
	}
	for _, l := range m.Linears {
		add(RoleRouter, l.Layers, 1, shape{l.In, l.Out})
	}
	if e.Hidden != h { // into the experts' latent space and back, whole on every device
		add(RoleShared, e.Layers, 1, shape{h, e.Hidden}, shape{e.Hidden, h})
	}
	add(RoleShared, e.Layers, 1, feedForward(h, share(e.SharedWidth, s.TP), e.Gated)...)
	add(RoleRouter, e.Layers, 1, shape{h, e.Count})
	held, width := e.on(s)
	add(RoleExpert, e.Layers, held, feedForward(e.Hidden, width, e.Gated)...)
	return append(all, m.Head(s))
}

// Head is the matrix that yields the logits.
func (m *Model) Head(s Split) Matrix { return Matrix{RoleHead, 1, 1, m.Hidden, share(m.Vocab, s.TP)} }

type shape struct{ in, out int }

func feedForward(hidden, width int, gated bool) []shape {
	if gated {
		return []shape{{hidden, 2 * width}, {width, hidden}}
	}
	return []shape{{hidden, width}, {width, hidden}}
}

// shapes lists a layer's matrices, with the output projection last.
func (a Attention) shapes(hidden, tp int) []shape {
	heads := share(a.Heads, tp)
	query, output := heads*a.KeyDim, shape{heads * a.ValueDim, hidden}
	// The down-projections, and an indexer that chooses for all heads, are whole on every device.
	index := shape{cmp.Or(a.QueryRank, hidden), a.Index.Heads * a.Index.Dim}
	switch {
	case a.Compressed():
		groups := share(a.OutputGroups, tp) * a.OutputRank
		return []shape{{hidden, a.QueryRank + a.KeyDim}, {a.QueryRank, query}, index, {a.Heads * a.ValueDim / a.OutputGroups, groups}, {groups, hidden}}
	case a.Latent():
		down := shape{hidden, a.QueryRank + a.KVRank + a.RopeDim + a.Index.Dim}
		up := shape{a.KVRank, heads * (a.KeyDim - a.RopeDim + a.ValueDim)}
		var gate shape
		if a.Gated {
			gate = shape{hidden, output.in}
		}
		return []shape{down, {cmp.Or(a.QueryRank, hidden), query}, up, index, gate, output}
	case a.Gated:
		query *= 2
	}
	if a.Index.Heads > 0 {
		query += (share(a.Index.Heads, tp) + 1) * a.Index.Dim
	}
	if a.KeysAreValues {
		return []shape{{hidden, query + share(a.KVHeads, tp)*a.KeyDim}, output}
	}
	return []shape{{hidden, query + a.CachedValues(tp)}, output}
}

// gateShapes lists the matrices that weigh an indexer's heads, and that yield the compressors' values and gates.
func (a Attention) gateShapes(hidden int) (shapes []shape) {
	if a.Index.Block == 0 {
		shapes = append(shapes, shape{hidden, a.Index.Heads})
	}
	if a.Compression > 0 && !a.Borrowed {
		shapes = append(shapes, shape{hidden, 2 * a.overlap() * (a.KeyDim + a.Index.Dim)})
	}
	return shapes
}

// shapes lists a layer's matrices, with the output projection last.
func (r Recurrent) shapes(hidden, tp int) []shape {
	heads := share(r.Heads, tp)
	inner := heads * r.HeadDim
	input := shape{hidden, r.Channels(tp) + cmp.Or(r.GateRank, inner) + r.Gates*heads + r.DecayRank}
	return []shape{input, {r.DecayRank, inner}, {r.GateRank, inner}, {inner, hidden}}
}

// Parameters counts the text model's parameters, and those that one token uses:
// all but the routed experts that it skips.
func (m *Model) Parameters() (total, active int64) {
	total = m.Vectors
	if !m.TiedHead {
		total += int64(m.Vocab) * int64(m.Hidden)
	}
	e := m.Experts
	skipped := int64(e.Layers*(e.Count-e.TopK)) * e.Biases
	for _, matrix := range m.Matrices(Split{TP: 1, DP: 1}) {
		total += matrix.Size()
		if matrix.Role == RoleExpert {
			skipped += matrix.Size() / int64(e.Count) * int64(e.Count-e.TopK)
		}
	}
	return total, total - skipped
}

// tooLarge reports whether counts of the model's weights could overflow.
func (m *Model) tooLarge() bool {
	total := 0.0
	for _, x := range m.Matrices(Split{TP: 1, DP: 1}) {
		total += float64(x.Layers) * float64(x.Copies) * float64(x.In) * float64(x.Out)
	}
	return total > 1e15
}
