package model

import (
	"github.com/samber/lo"

	"stepcheck/model/internal/calibrate"
	"stepcheck/model/internal/cost"
)

// A Size is that of a workload: the tokens of its longest request, and the most requests in a step. Zero is unknown.
type Size = cost.Size

// A Margin says how far the truth may be from a figure of the built-in model: from the figure over a factor to the
// figure times it. It comes from the errors on data sources that were left out of the fit of the defaults, and
// that the other sources covered as well as all of them cover this deployment.
type Margin struct {
	Time float64 // the factor for TPOT, throughput, and a sum of steps
	TTFT float64
	Held float64 // the share of the left-out benchmarks that each factor holds

	// Unmeasured names each combination that no measurement of whole steps is behind, such as "fp8 experts on cdna".
	Unmeasured []string
}

// Margin is that of a time on the deployment.
func (d Deployment) Margin(size Size) Margin {
	grade, lacks := d.cover(size)
	m := &cost.Shipped().Margins[grade]
	return Margin{Time: m.TPOT, TTFT: m.TTFT, Held: cost.Held, Unmeasured: lacks}
}

// SpeedupMargin is that of a time on one deployment over the time on another, in either order. Errors that the two
// share cancel, so it is narrower than their margins together; and it is 1 if the two give every batch the same time.
func SpeedupMargin(source, target Deployment, size Size) Margin {
	ofSource, sourceLacks := source.cover(size)
	ofTarget, targetLacks := target.cover(size)
	m := &cost.Shipped().Margins[max(ofSource, ofTarget)]
	margin := Margin{Time: m.DeviceSpeedup, TTFT: m.TTFTSpeedup, Held: cost.Held, Unmeasured: lo.Union(sourceLacks, targetLacks)}
	switch {
	case source.timesAlike(target):
		margin.Time, margin.TTFT = 1, 1
	case source.Device.ID == target.Device.ID && source.plain().SamePrecision(target.plain()):
		margin.Time = m.LayoutSpeedup
	}
	return margin
}

// cover takes no measurement to be behind a device that is not in the catalogue, or is an edited copy.
func (d Deployment) cover(size Size) (cost.Grade, []string) {
	grade, lacks := calibrate.Cover(cost.Shipped().Measured, d.plain(), size)
	listed, err := LookupDevice(d.Device.ID)
	switch {
	case grade == cost.NewFamily, err == nil && listed.timesAlike(d.Device):
		return grade, lacks
	case err == nil:
		return cost.NewFeature, append(lacks, "an edited "+d.Device.ID)
	}
	return cost.NewFeature, append(lacks, lo.CoalesceOrEmpty(d.Device.ID, "this device"))
}

// timesAlike reports whether two deployments give every batch the same time.
func (d Deployment) timesAlike(other Deployment) bool {
	a, b := d.plain(), other.plain()
	return d.Model.Name == other.Model.Name && d.Device.ID == other.Device.ID && d.Device.timesAlike(other.Device) &&
		d.identity() == other.identity() && d.ActivationBits == other.ActivationBits && d.KVFormat == other.KVFormat &&
		a.Sync == b.Sync && a.TopP == b.TopP && a.Picks == b.Picks && a.Kernel(cost.OfAttention) == b.Kernel(cost.OfAttention) &&
		(a.Text == b.Text || a.Model.Experts.Layers == 0)
}
