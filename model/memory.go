package model

import (
	"stepcheck/model/internal/arch"
)

const gib = 1 << 30

// Memory is how a deployment fills one device of its largest pipeline stage, in bytes.
type Memory struct {
	WeightBytes     int64
	KVBytesPerToken int64 // while the token is inside every layer's window
	StateBytes      int64 // of recurrent layers, for each request
	CacheBytes      int64 // left for KV and state within the deployment's share of memory; 0 if none is

	// KVCapacity is the tokens that CacheBytes holds in requests of the model's greatest length, as
	// vLLM prints it. With windows or recurrent layers it depends on that length: see [KVCache].
	KVCapacity int
}

// Memory sizes the deployment's weights and cache. It is zero for one that is not valid.
func (d Deployment) Memory() Memory {
	if d.validate() != nil {
		return Memory{}
	}
	m := Memory{WeightBytes: int64(d.weightBytes())}
	m.KVBytesPerToken, m.StateBytes = int64(d.tokenBytes()*d.stageShare()), int64(d.stateBytes()*d.stageShare())
	m.CacheBytes = max(0, int64(d.server().UsableBytes(d.MemoryShare))-m.WeightBytes)
	m.KVCapacity = d.kvCapacity(m)
	return m
}

// Fits reports whether the weights and the batch's cache fit in memory. With no batch it
// asks whether the weights leave any room for a cache. In a loop, compare [Deployment.KVBytes]
// with [Memory.CacheBytes] instead.
func (d Deployment) Fits(b Batch) bool {
	free := d.Memory().CacheBytes
	return free > 0 && d.KVBytes(b) <= free
}

func (d Deployment) weightBytes() float64 {
	q, _ := d.quantization() // the deployment is valid
	layers, head, table := d.weightsOf(d.Model.shape, &q)
	drafter := d.drafter()
	if drafter != nil {
		own, ownHead, ownTable := d.weightsOf(drafter, &drafter.Quantization)
		head += own
		if d.Speculation.Method == "draft_model" || drafter.Vocab != d.Model.shape.Vocab { // others use the model's
			head += ownHead + ownTable
		}
	}
	if d.PP > 1 { // the first stage has the table, and the last the head and the drafter
		return layers*d.stageShare() + max(head, table)
	}
	return layers + head + table
}

// weightsOf sizes a model's layers, its head, and its embedding table if that is not the head.
func (d Deployment) weightsOf(m *arch.Model, q *arch.Quantization) (layers, head, table float64) {
	plain := float64(d.ActivationBits) / 8
	layers = float64(m.Vectors) * plain
	for _, matrix := range m.Matrices(d.split()) {
		bytes := float64(matrix.Size()) * q.Bytes(matrix.Role, plain)
		if matrix.Role == arch.RoleHead {
			head = bytes
		} else {
			layers += bytes
		}
	}
	if !m.TiedHead {
		table = float64(m.Head(d.split()).Size()) * plain
	}
	return layers, head, table
}
