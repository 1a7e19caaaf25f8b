package scenario

import (
	"cmp"
	"fmt"
	"math"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/perfmodel"
)

// Evidence says how far an answer can be relied on.
type Evidence string

// The grades, best first.
const (
	Supported Evidence = "supported" // measurements cover it
	Rough     Evidence = "rough"     // something has no measurement behind it
	Withheld  Evidence = "withheld"  // the input cannot answer, so there are no figures
)

// A Grade is an answer's evidence, with the reasons for any but the best.
type Grade struct {
	Evidence Evidence `json:"evidence"`
	Because  []string `json:"because"`
}

// Graded returns the grade, of whatever embeds it.
func (g Grade) Graded() Grade { return g }

// Sure returns the figure that ranks an answer: a rough one wins only by more than its range.
func (g Grade) Sure(figure, lowEnd float64) float64 {
	if g.Evidence == Rough {
		return lowEnd
	}
	return figure
}

func supported() Grade { return Grade{Supported, []string{}} }

func (g *Grade) doubt(format string, args ...any) {
	g.join(Grade{Rough, []string{fmt.Sprintf(format, args...)}})
}

func (g *Grade) doubtIf(applies bool, format string, args ...any) {
	if applies {
		g.doubt(format, args...)
	}
}

func (g *Grade) withhold(format string, args ...any) {
	g.join(Grade{Withheld, []string{fmt.Sprintf(format, args...)}})
}

// join lowers the grade to that of something which the answer rests on.
func (g *Grade) join(other Grade) {
	switch {
	case other.Evidence == Withheld && g.Evidence != Withheld: // doubts are about figures that nobody gets
		*g = other
	case len(other.Because) > 0 && (g.Evidence != Withheld || other.Evidence == Withheld):
		g.Evidence, g.Because = other.Evidence, lo.Union(g.Because, other.Because)
	}
}

// Relative errors in step times.
const (
	// leastError is what a range allows for at least. docs/whatif.md has the evidence.
	leastError = 0.02
	// windowsError takes its place where a log of windows gives only the model's level.
	windowsError = 0.08
	// sameKernelsError is allowed where a target runs the source's kernels on the source's device, perhaps with
	// other figures in its datasheet. No benchmark measures such a pair, so it is a judgement.
	sameKernelsError = 0.05
	// largeMiss is more than a model that describes the log's deployment is off by.
	largeMiss = 0.15
)

// grade gives a side its margin and its evidence. Without a log, the margin is the model's error on
// deployments that it was not fitted on. With one, it is the model's error on that log and the error of carrying
// it to the target, in quadrature.
func (s *Source) grade(to *side, t Target) {
	to.Grade = supported()
	switch {
	case s.log != nil:
		s.gradeCarrying(to, t)
	case s.flags.External():
		to.doubt("no log shows how far the external model is off")
	case s.flags.Ideal:
		to.doubt("the roofline is a bound that no server reaches")
	default:
		to.Margin = to.Model.Deployment.Margin(model.Size{Tokens: s.Longest})
	}
	to.join(s.Grade)
	for _, thing := range to.Margin.Unmeasured {
		to.doubt("no measurement of %s", thing)
	}
}

func (s *Source) gradeCarrying(to *side, t Target) {
	switch {
	case !s.changesDeployment(t):
	case s.mistaken != "":
		to.withhold("the log is too fast for the deployment as it is stated: %s; give the flags that the server had", s.mistaken)
	case s.flags.External():
		to.doubt("the external model's error is known only on the source")
	default:
		to.Margin = carrying(*s.deployment, *to.Model.Deployment, model.Size{Tokens: s.Longest}, &to.Grade)
		to.carried = to.Margin.Time - 1
	}
	to.doubtIf(to.carried > 0 && s.unreliable != "", "the calibration is unreliable: %s", s.unreliable)
	to.Margin.Time = 1 + math.Hypot(s.offBy, to.carried)
	to.Margin.TTFT = max(to.Margin.TTFT, to.Margin.Time)
}

// carrying returns the margin of a speed-up between two deployments, which is the same in both directions.
func carrying(source, target model.Deployment, size model.Size, g *Grade) model.Margin {
	margin := model.SpeedupMargin(source, target, size)
	alike := target
	alike.Device, alike.Scheduling = source.Device, source.Scheduling
	switch {
	case margin.Time == 1:
		return model.Margin{Time: 1}
	case perfmodel.IsEdit(target.Device, source.Device) && alike.String() == source.String():
		g.doubt("no measurement has checked such a change to a device or its host")
		return model.Margin{Time: 1 + sameKernelsError}
	case target.Device.Link == "pcie" && target.TP > 2 && (target.TP > source.TP || source.Device.Link != "pcie"):
		g.doubt("all-reduce among more than two PCIe cards varies tenfold between hosts")
	}
	return margin
}

// TooClose returns the factor within which the model's error could reverse the order of two servers' speeds.
func TooClose(a, b *Server) float64 {
	if a.Margin.Time == 0 || a.Model.Cost == nil {
		return 1
	}
	margin := func(a, b *Server) float64 {
		return model.SpeedupMargin(*a.Deployment, *b.Deployment, model.Size{}).Time
	}
	return max(margin(a, b), margin(cmp.Or(a.Prefill, a), cmp.Or(b.Prefill, b)))
}

// joinPrefill widens the server's margin and lowers its grade for the replicas that compute its prompts, and says what is not known of the way from them.
func (s *Server) joinPrefill(warn perfmodel.Warn) error {
	prefill := s.Prefill.Margin
	s.Margin.Time, s.Margin.TTFT = max(s.Margin.Time, prefill.Time), max(s.Margin.TTFT, prefill.TTFT)
	s.Margin.Unmeasured = lo.Union(s.Margin.Unmeasured, prefill.Unmeasured)
	s.join(s.Prefill.Grade)
	s.doubt("prefill replicas have been measured for one model only")
	err := s.WarnIfUntold(s.Prefill.Spec, "prefill and decode replicas", warn)
	switch {
	case err != nil:
		return err
	case s.Deployment == nil:
		return warn(model.Warning{Kind: "KV transfer unknown", Message: "the KV cache is taken to reach a decode replica at once, since the model or the device is not known"})
	case s.Deployment.Device.Bandwidth(s.Devices()) == 0:
		return fmt.Errorf("%s states no link or network that could carry the KV cache among %d devices", s.Deployment.Device.ID, s.Devices())
	}
	return nil
}
