package calibrate

import (
	"fmt"
	"math"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model/document"
	"stepcheck/model/internal/cost"
)

// A Parameter is one fitted value. A name that ends in "_s" is a time in seconds.
type Parameter struct {
	Name     string   `json:"name"`
	Kernel   string   `json:"kernel,omitempty"` // that it belongs to, or the kind of link, prompts or scheduling
	Value    float64  `json:"value"`
	Default  float64  `json:"default"`
	Informed bool     `json:"informed"`           // the steps say more about it than its default does
	TiedTo   []string `json:"tied_to,omitempty"`  // parameters that the steps could not tell it from
	AtBound  bool     `json:"at_bound,omitempty"` // the steps ask for a value that is not physical
}

// Check refuses an unknown name, or a value out of its bounds.
func (p Parameter) Check() error {
	info := &cost.ParameterInfo{Least: 0.001, Most: 2}
	known := slices.Index(cost.ParameterNames(), p.Name)
	if known >= 0 {
		info = cost.Parameter(known).Info()
	} else if !slices.Contains(cost.RetiredNames(), p.Name) {
		return document.Unknown("parameter", p.Name, cost.ParameterNames())
	}
	if !(p.Value >= info.Least && p.Value <= info.Most) {
		return fmt.Errorf("%s is %g; it must be from %g to %g", p.Name, p.Value, info.Least, info.Most)
	}
	return nil
}

// A Carrier takes fitted parameters to a deployment.
type Carrier struct {
	Fitted  []Parameter
	Applies func(cost.Owner) bool
	// Relative is for a fit to other formulas, of whose values only the distance from their defaults holds.
	Relative bool
	// NewPrecision says that no fitted run had the deployment's weights. A device that multiplies slowly
	// in one precision does in the other too, so a GEMM efficiency that was not seen follows the one that was.
	NewPrecision bool
}

// To returns the parameters on d, and names the fitted ones that do not apply. A value that was
// fitted to another kernel moves this one's default by as much as it moved from its own.
func (c Carrier) To(d *cost.Deployment) (values cost.Parameters, left []string) {
	values = d.Defaults()
	twin := map[cost.Parameter]cost.Parameter{cost.GEMMEfficiency: cost.NarrowEfficiency, cost.NarrowEfficiency: cost.GEMMEfficiency}
	for p := range cost.NumParameters {
		own, found := lo.Find(c.Fitted, func(f Parameter) bool { return f.Name == p.String() && f.Kernel == d.Kernel(p.Info().Of) })
		moved, informed := c.moved(p)
		other, hasTwin := twin[p]
		switch {
		case !c.Applies(p.Info().Of):
			if slices.ContainsFunc(c.Fitted, func(f Parameter) bool { return f.Name == p.String() }) {
				left = append(left, p.String())
			}
		case hasTwin && c.NewPrecision && !informed:
			moved, _ = c.moved(other)
			values[p] *= moved
		case found && !c.Relative:
			values[p] = own.Value
		default:
			values[p] *= moved
		}
		values[p] = p.Info().Clamp(values[p])
	}
	return values, left
}

// moved is the mean factor by which the measurements moved a parameter from its defaults.
func (c Carrier) moved(p cost.Parameter) (factor float64, informed bool) {
	seen := lo.Filter(c.Fitted, func(f Parameter, _ int) bool { return f.Name == p.String() && f.Informed && f.Default > 0 })
	return math.Exp(lo.MeanBy(seen, func(f Parameter) float64 { return math.Log(f.Value / f.Default) })), len(seen) > 0
}
