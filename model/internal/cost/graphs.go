package cost

import "stepcheck/model/internal/vllm"

// graphs is the steps that run in a CUDA graph.
type graphs struct{ vllm.Graphs }

func newGraphs(d *Deployment) graphs {
	if d.Eager || d.Family.has(noGraphs) || d.NoHostTime { // or a graph of each step's own size, with no padding
		return graphs{}
	}
	return graphs{d.Picks.Graphs}
}

// GraphLimits is equal for deployments that run the same steps in graphs.
func GraphLimits(d *Deployment) any { return newGraphs(d) }

// graphTokens is the limit for a step of this kind.
func (g graphs) graphTokens(w *Work) int { return g.Limit(w.Prefills > 0) }

// paddedRows is the size of the CUDA graph that runs the step, or the step's own size.
func (g graphs) paddedRows(w *Work) float64 {
	return max(w.Tokens, float64(g.Padded(int(w.Tokens), w.Prefills > 0)))
}
