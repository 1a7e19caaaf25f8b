package cost

import (
	"math"

	"stepcheck/model/internal/arch"
	"stepcheck/model/internal/vllm"
)

// allReduce is a step's all-reduces within a node, and the gathering of its logits. It is zero on one device.
type allReduce struct {
	calls              float64
	normCalls          float64 // of a few values a token
	doublings          float64 // of the devices, beyond two
	oneShotRows        float64 // the most that go to every other device in one exchange
	tokenTime, rowTime float64 // for each token and each sampled row, at the link's peak
	leastShare         float64 // of the time, which no algorithm avoids
}

func newAllReduce(d *Deployment) allReduce {
	m, devices := d.Model, d.Device.InNode(d.TP)
	if devices == 1 {
		return allReduce{}
	}
	ring, rowBytes := 2*float64(devices-1)/float64(devices), float64(m.Hidden)*d.activationBytes()
	r := allReduce{
		calls: float64(m.Blocks()), doublings: max(0, math.Log2(float64(devices))-1), oneShotRows: max(1, d.Picks.OneShotBytes) / rowBytes, leastShare: 1,
		tokenTime: float64(m.Blocks()) * ring * rowBytes / d.Device.LinkBandwidth(devices),
		rowTime:   float64(m.Vocab) * d.activationBytes() * float64(d.TP-1) / float64(d.TP) / d.Device.Bandwidth(d.TP),
	}
	if m.WideQKNorm {
		r.normCalls = float64(m.Layers)
	}
	if d.Device.Link == vllm.Switch { // it may reduce in the network
		r.leastShare = 1 / ring
	}
	return r
}

func (r *allReduce) time(w *Work, rows float64, p *Parameters) float64 {
	if r.calls == 0 {
		return 0
	}
	// A message too large for one exchange waits for another at each doubling of the devices.
	large := min(rows/r.oneShotRows, 100)
	large *= large * large
	large *= large
	latency := (r.calls+r.normCalls)*p[LinkLatency]*(1+r.doublings*p[LinkLatencyGrowth]) + r.calls*(1+r.doublings)*p[LinkRamp]*large/(1+large)
	efficiency := p[LinkEfficiency]
	for doubling := 0.5; doubling < min(r.doublings, 2); doubling++ {
		efficiency *= p[LinkScaling]
	}
	return latency + (rows*r.tokenTime+w.Sampled*r.rowTime)/min(1, efficiency)
}

func (r *allReduce) leastTime(w *Work) float64 { return w.Tokens * r.tokenTime * r.leastShare }

func (d *Deployment) networkRate() float64 {
	return numbers().Network.Efficiency * d.Device.NetworkGBs * 1e9
}

// network is what a step adds to its all-reduces within a node: their part between nodes,
// and the activations that each pipeline stage sends to the next.
type network struct {
	latency, rowTime float64
	waiting          float64 // the share of the stages that hand a step on, and may have to wait for the next
}

func newNetwork(d *Deployment) network {
	n, figures := network{waiting: 1 - 1/float64(d.PP)}, numbers().Network
	rowBytes := float64(d.Model.Hidden) * d.activationBytes()
	nodes := d.Device.Nodes(d.TP)
	if nodes > 1 { // each device reduces its share with its counterparts in the other nodes
		calls := float64(d.Model.Blocks())
		n.latency = calls * 2 * figures.Latency * math.Log2(nodes)
		n.rowTime = calls * 2 * (nodes - 1) / nodes * rowBytes / float64(d.Device.InNode(d.TP)) / d.networkRate()
	}
	// A stage sends the hidden state and the residual, each of its devices a share.
	sent := float64(max(2, d.Model.Streams)) * rowBytes / float64(d.TP)
	for stage := 1; stage < d.PP; stage++ {
		n.latency += figures.StageLatency
		if d.Device.Nodes((stage+1)*d.TP) > d.Device.Nodes(stage*d.TP) {
			n.latency += figures.Latency
			n.rowTime += sent / d.networkRate()
		} else {
			n.rowTime += sent / (figures.Efficiency * d.Device.LinkBandwidth(2))
		}
	}
	return n
}

func (n *network) time(rows float64) float64 { return n.latency + rows*n.rowTime }

// A Pool is the tokens of the data-parallel engines that share the experts in a step.
// The zero Pool is engines whose batches are all alike.
type Pool struct{ Mean, Most float64 }

// pooled is the tokens that an engine sends to the experts on average, and those with their padding.
// Engines that all fit a CUDA graph run the same one; if one does not, none is padded.
func (o *Operators) pooled(w *Work, rows float64) (tokens, padded float64) {
	if w.Pool == (Pool{}) {
		return w.Tokens, rows
	}
	if int(w.Pool.Most) > o.host.graphTokens(w) {
		return w.Pool.Mean, w.Pool.Mean
	}
	largest := *w
	largest.Tokens = w.Pool.Most
	return w.Pool.Mean, o.host.paddedRows(&largest)
}

// allToAll is what every MoE layer exchanges between engines. It is zero without data parallelism.
type allToAll struct {
	layers            float64
	dispatch, combine exchange
	splitTime         float64 // in one layer: of splitting an engine's tokens over its devices, and joining them again
	launches          float64 // that the host makes for all this, outside a CUDA graph
}

// An exchange is one collective of one layer.
type exchange struct {
	latency float64 // in seconds
	rowTime float64 // for each row of an engine
	hidden  bool    // the transfer runs during the latency, which is the host's
}

func newAllToAll(d *Deployment) allToAll {
	e := d.Model.Experts
	if d.DP == 1 || e.Layers == 0 {
		return allToAll{}
	}
	a := allToAll{layers: float64(e.Layers), launches: 6 * float64(e.Layers)}
	switch d.Picks.AllToAll {
	case vllm.DeepEPLowLatency, vllm.DeepEPHighThroughput, vllm.OneSided:
		a.dispatch, a.combine = directExchange(d)
	default:
		a.dispatch, a.combine = allGather(d)
	}
	// vLLM's sequence-parallel MoE pads and cuts an engine's tokens, and ends in NCCL's all-gather.
	// In measured steps that takes about a ring longer than the all-reduce that it replaces.
	if d.ExpertParallel && d.TP > 1 {
		a.splitTime = ringLatency(d.Device.InNode(d.TP)) + numbers().AllGather.Split
		a.launches *= 2
	}
	return a
}

// ringLatency is that of NCCL's all-gather or reduce-scatter in one node, as timed on 2, 4 and 8 devices.
func ringLatency(devices int) float64 {
	return numbers().AllGather.Latency + numbers().AllGather.Hop*float64(devices-1)
}

// allGather is NCCL's all-gather and reduce-scatter. With expert parallelism each of an engine's devices sends
// a share of its tokens to all the others. Without, it sends them all to its counterparts in the other engines.
func allGather(d *Deployment) (dispatch, combine exchange) {
	figures := numbers().AllGather
	devices, group := d.TP*d.DP, d.DP
	if d.ExpertParallel {
		group = devices
	}
	share := float64(d.DP*d.Model.Experts.Hidden) * d.activationBytes() / float64(group) // that one device sends
	combine = exchange{
		latency: ringLatency(d.Device.InNode(group)),
		rowTime: share * float64(group-1) / (figures.Efficiency * d.Device.LinkBandwidth(devices)),
	}
	nodes := d.Device.Nodes(devices)
	if nodes > 1 { // a node's devices share the fetching of what it lacks
		combine.latency += numbers().Network.Latency * math.Log2(nodes)
		combine.rowTime = max(combine.rowTime, share*(nodes-1)/d.networkRate())
	}
	// The routing's weights and ids are gathered with the tokens.
	return exchange{latency: figures.Gathers * combine.latency, rowTime: combine.rowTime * d.dispatchedShare()}, combine
}

// dispatchedShare is the size of a token for the experts against its result's, since it is quantised before it is sent.
func (d *Deployment) dispatchedShare() float64 {
	format := d.Quantization.Main(arch.RoleExpert)
	if d.narrowPeak(format, false) == 0 {
		return 1
	}
	return format.Bits / float64(d.ActivationBits)
}

// directExchange sends tokens only where their experts are. The cores that it is given may limit it more than the link does.
func directExchange(d *Deployment) (dispatch, combine exchange) {
	e, devices := d.Model.Experts, float64(d.TP*d.DP)
	nodes, copies := d.Device.Nodes(d.TP*d.DP), float64(e.TopK)
	remote := copies * (nodes - 1) / nodes
	if d.Picks.AllToAll != vllm.DeepEPLowLatency {
		reached := func(places float64) float64 { return places * (1 - math.Pow(1-1/places, float64(e.TopK))) }
		copies, remote = reached(devices), reached(nodes)*(nodes-1)/nodes
	}
	figures := ofFamily(numbers().Exchanges, d.Picks.AllToAll, d.Family)
	rowBytes := float64(e.Hidden) * d.activationBytes() / float64(d.TP)
	var both [2]exchange
	for i := range both {
		rate := min(figures.GBs[i]*1e9, numbers().Network.Efficiency*d.Device.LinkBandwidth(d.TP*d.DP))
		both[i] = exchange{latency: figures.Latency[i], rowTime: copies * rowBytes / rate, hidden: true}
		if nodes > 1 {
			both[i].latency += numbers().Network.Latency
			both[i].rowTime = max(both[i].rowTime, remote*rowBytes/d.networkRate())
		}
	}
	return both[0], both[1]
}

// time takes the mean rows of an engine.
func (a *allToAll) time(rows float64) float64 {
	return a.layers * (a.dispatch.time(rows) + a.combine.time(rows) + a.splitTime)
}

func (x *exchange) time(rows float64) float64 {
	if x.hidden {
		return overlap(x.latency, rows*x.rowTime)
	}
	return x.latency + rows*x.rowTime
}
