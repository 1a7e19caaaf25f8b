package model

import (
	"cmp"
	"math"

	"stepcheck/model/internal/arch"
)

const gib = 1 << 30

// Memory is how a deployment fills one device of its largest pipeline stage, in bytes.
type Memory struct {
	WeightBytes     int64
	EncoderBytes    int64 // of a vision encoder, unless logged weights have it in them
	KVBytesPerToken int64 // while the token is inside every layer's window
	StateBytes      int64 // of recurrent layers, for each request
	CacheBytes      int64 // left for KV and state within the deployment's share of memory; 0 if none is

	// KVCapacity is the tokens that CacheBytes holds in requests of the model's greatest length, as
	// vLLM prints it. With windows or recurrent layers it depends on that length: see [KVCache].
	KVCapacity int

	LoggedWeights, LoggedCache bool // the server's log states them; otherwise they are estimates
}

// loggedSizes is what a server found. It holds for one deployment, and not for an edited copy.
type loggedSizes struct {
	of                      Deployment
	weightBytes, cacheBytes int64
	kvTokens                int
}

func (d *Deployment) keepSizes(spec Spec) {
	if spec.hasSizes() {
		c := d.kvCache(spec.BlockSize, 0)
		blocks := cmp.Or(spec.NumGPUBlocks, d.BlocksFor(spec.KVTokens, c))
		d.logged = &loggedSizes{*d, spec.WeightBytes, int64(blocks) * c.BlockBytes, spec.KVTokens}
	}
}

func (d Deployment) loggedSizes() loggedSizes {
	logged := d.logged
	d.logged = nil
	if logged == nil || logged.of != d {
		return loggedSizes{}
	}
	return *logged
}

// Memory sizes the deployment's weights and cache. It is zero for one that is not valid.
func (d Deployment) Memory() Memory {
	if d.validate() != nil {
		return Memory{}
	}
	logged := d.loggedSizes()
	m := Memory{WeightBytes: cmp.Or(logged.weightBytes, int64(d.weightBytes())), LoggedWeights: logged.weightBytes > 0}
	if !m.LoggedWeights {
		m.EncoderBytes = int64(d.encoderBytes())
	}
	m.KVBytesPerToken, m.StateBytes = int64(d.tokenBytes()*d.stageShare()), int64(d.stateBytes()*d.stageShare())
	m.CacheBytes = cmp.Or(logged.cacheBytes, int64(d.server().CacheBytes(d.MemoryShare, float64(m.WeightBytes+m.EncoderBytes))))
	m.KVCapacity, m.LoggedCache = cmp.Or(logged.kvTokens, d.kvCapacity(m)), logged.kvTokens > 0 || logged.cacheBytes > 0
	return m
}

// Fits reports whether the weights and the batch's cache fit in memory. With no batch it
// asks whether the weights leave any room for a cache. In a loop, compare [Deployment.KVBytes]
// with [Memory.CacheBytes] instead.
func (d Deployment) Fits(b Batch) bool {
	free := d.Memory().CacheBytes
	return free > 0 && d.KVBytes(b) <= free
}

// Weighs reports whether a logged size of the weights is about what the deployment's format gives.
func (d Deployment) Weighs(bytes int64) bool {
	const tolerance = 0.15 // a checkpoint keeps some layers wide
	return d.validate() == nil && math.Abs((d.weightBytes()+d.encoderBytes())/float64(bytes)-1) < tolerance
}

func (d Deployment) encoderBytes() float64 {
	return 2 * float64(d.Model.shape.Vision.Parameters) / float64(d.TP)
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
	m := d.Model.shape
	if d.PP > 1 { // the first stage has the table, and the last the head and the drafter
		return layers*d.stageShare() + max(head, table) + m.RotationBytes()
	}
	return layers + head + table + m.RotationBytes()
}

// weightsOf sizes a model's layers, its head, and its embedding table if that is not the head.
func (d Deployment) weightsOf(m *arch.Model, q *arch.Quantization) (layers, head, table float64) {
	plain := float64(d.ActivationBits) / 8
	layers = float64(m.Vectors) * plain
	for _, matrix := range m.Matrices(d.split()) {
		bytes := float64(matrix.Size()) * q.Bytes(matrix.Role, plain)
		if matrix.Role == arch.RoleExpert && q.Main(arch.RoleExpert).Name == "mxfp4" {
			bytes *= m.Experts.MXFP4Padding(d.split())
		}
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
