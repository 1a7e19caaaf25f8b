package cost

import "math"

// The kinds of link between devices.
const (
	LinkSwitch = "switch"
	LinkPCIe   = "pcie"
	LinkMesh   = "mesh"
	LinkTorus  = "torus"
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
	m, devices := d.Model, d.Device.inNode(d.TP)
	if devices == 1 {
		return allReduce{}
	}
	ring, rowBytes := 2*float64(devices-1)/float64(devices), float64(m.Hidden)*d.activationBytes()
	r := allReduce{
		calls: float64(m.Blocks()), doublings: max(0, math.Log2(float64(devices))-1), oneShotRows: max(1, d.Picks.OneShotBytes) / rowBytes, leastShare: 1,
		tokenTime: float64(m.Blocks()) * ring * rowBytes / d.Device.linkBandwidth(devices),
		rowTime:   float64(m.Vocab) * d.activationBytes() * float64(d.TP-1) / float64(d.TP) / d.Device.Bandwidth(d.TP),
	}
	if m.WideQKNorm {
		r.normCalls = float64(m.Layers)
	}
	if d.Device.Link == LinkSwitch { // it may reduce in the network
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

// linkBandwidth is what one device can send to the others of a group, in bytes a second.
func (d *Device) linkBandwidth(devices int) float64 {
	links := 1
	switch d.Link {
	case LinkMesh:
		links = min(devices-1, 7) // boards hold eight devices
	case LinkTorus:
		links = min(devices/2, 4)
	}
	return float64(links) * d.LinkGBs * 1e9
}

// nodes is how many nodes some devices take. A device that states no node size has one for all.
func (d *Device) nodes(devices int) float64 {
	return math.Ceil(float64(devices) / float64(d.inNode(devices)))
}

// inNode is how many of some devices share one node.
func (d *Device) inNode(devices int) int {
	if d.NodeSize == 0 {
		return devices
	}
	return min(devices, d.NodeSize)
}

func (d *Device) networkRate() float64 { return numbers().Network.Efficiency * d.NetworkGBs * 1e9 }

// Bandwidth is the peak at which one of some devices sends to the farthest, in bytes a second.
func (d *Device) Bandwidth(devices int) float64 {
	if d.nodes(devices) > 1 {
		return d.NetworkGBs * 1e9
	}
	return d.linkBandwidth(max(2, devices))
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
	nodes := d.Device.nodes(d.TP)
	if nodes > 1 { // each device reduces its share with its counterparts in the other nodes
		calls := float64(d.Model.Blocks())
		n.latency = calls * 2 * figures.Latency * math.Log2(nodes)
		n.rowTime = calls * 2 * (nodes - 1) / nodes * rowBytes / float64(d.Device.inNode(d.TP)) / d.Device.networkRate()
	}
	// A stage sends the hidden state and the residual, each of its devices a share.
	sent := float64(max(2, d.Model.Streams)) * rowBytes / float64(d.TP)
	for stage := 1; stage < d.PP; stage++ {
		n.latency += figures.StageLatency
		if d.Device.nodes((stage+1)*d.TP) > d.Device.nodes(stage*d.TP) {
			n.latency += figures.Latency
			n.rowTime += sent / d.Device.networkRate()
		} else {
			n.rowTime += sent / (figures.Efficiency * d.Device.linkBandwidth(2))
		}
	}
	return n
}

func (n *network) time(rows float64) float64 { return n.latency + rows*n.rowTime }
