package cost

// Version1 returns the operators and the defaults with which the model is that of the first release.
// A calibration from that release holds only there. Each effect that was added since has a setting that turns it off.
func Version1(d Deployment) (*Operators, Parameters) {
	m := *d.Model
	m.WideQKNorm = false
	d.Model, d.Quantization.Blocks, d.Picks.Graphs = &m, false, d.Picks.Graphs.Within(512)
	d.Family.traits &^= nativeMXFP4 | quantisedReduce | largeGraphs | evenLatency | fusedExperts

	d.kernels = &kernelSet{prefill: 1, decode: 1, read: 1}

	p := d.Family.Priors(d.Sync)
	p[PackedEfficiency], p[ElementwiseEfficiency] = 1, 1
	p[UnevenContexts], p[ExpertPadding], p[LinkRamp], p[NarrowKVRows] = 0, 0, 0, 0
	p[RoutingSkew], p[NarrowExperts], p[ExpandedExperts] = 1e-12, 0.7, 1/1.1
	today := d.Family.Defaults(d.Sync) // the front end is in no step, so no fit to steps depends on it
	p[FrontEndTime], p[FrontEndTokenTime] = today[FrontEndTime], today[FrontEndTokenTime]
	o := New(&d, false)
	o.exchangeByAllReduce(&d)
	return o, p
}

// exchangeByAllReduce puts an all-reduce of every engine's tokens in place of the all-to-all.
func (o *Operators) exchangeByAllReduce(d *Deployment) {
	if o.allToAll.layers == 0 {
		return
	}
	o.host.eagerLaunches -= o.allToAll.launches
	o.allToAll = allToAll{}
	own := o.allReduce.tokenTime
	o.allReduce.add(d, d.Model.Experts.Layers, d.TP*d.DP)
	o.allReduce.tokenTime = own + float64(d.DP)*(o.allReduce.tokenTime-own)
}
