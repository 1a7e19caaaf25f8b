package scenario

// How a source's model, price and KV cache carry to a target.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector"
	"stepcheck/projector/perfmodel"
)

// A side is a target with its model: all that the three answers share.
type side struct {
	Spec   model.Spec
	Model  *perfmodel.Projector
	Price  Price
	Margin model.Margin // how far step times may be off; zero where that is not known
	Grade

	notes   human.Notes // how it was treated, where a reader might expect otherwise
	pair    pair        // if the source has a log and the built-in model
	carried float64     // the part of Margin that is the relative error of carrying the model here
}

// A pair is the two sides of a speed-up, each with only as much of the calibration as holds on both.
type pair struct {
	from, to *model.Cost
	transfer model.Transfer
}

// side opens the model for spec, which is what t makes of the source. Close its Model if that has been asked.
func (s *Source) side(t Target, spec model.Spec, warn perfmodel.Warn) (side, error) {
	if len(t.Extra) > 0 {
		spec = spec.WithoutSizes()
	}
	if s.Text {
		spec.RandomTokens = cmp.Or(spec.RandomTokens, model.Some(false))
	}
	family := s.familyFor(t)
	p, err := s.flags.OpenWith(spec, perfmodel.Edits{Extra: t.Extra, Family: family}, warn)
	if err != nil {
		return side{}, err
	}
	to := side{Spec: spec, Model: p, Price: s.priceOf(t)}
	to.notes.AddIf(family != "", "its device states no family, so it is taken to run the kernels of the source's, %s", family)
	untold := p.Untold(s.Spec, spec)
	switch {
	case s.log == nil:
	case untold != "":
		return side{}, fmt.Errorf("the model would never learn of the change, since its template has no {%s}", untold)
	case p.Cost != nil:
		to.pair = s.pair(*p.Deployment)
	}
	s.grade(&to, t)
	return to, nil
}

// familyFor returns the source's family for a target whose device file has none, and else "".
func (s *Source) familyFor(t Target) string {
	source, _ := model.FindDevice(s.Spec.Device)
	target, err := model.FindDevice(t.Device)
	generic := func(d model.Device) bool { return d.Family == "" || d.Family == "generic" }
	if err != nil || s.flags.External() || s.ofTargets != nil || generic(source) || !generic(target) || target.Source() != "" {
		return ""
	}
	return source.Family
}

// priceOf returns the target's own price, or else the source's if it has that very device. A source
// that names no device has the price of any.
func (s *Source) priceOf(t Target) Price {
	sameDevice := len(t.Extra) == 0 && (t.Device == "" || model.NameOneDevice(t.Device, s.Spec.Device))
	if sameDevice || s.Spec.Device == "" && s.log == nil {
		return cmp.Or(t.Price, s.Price)
	}
	return t.Price
}

// pair takes a deployment that has been opened, so that nothing can be wrong with it.
func (s *Source) pair(d model.Deployment) (p pair) {
	p.from = s.cost
	switch {
	case s.ofTargets != nil && s.ofTargets.Fits[0].Device.ID == d.Device.ID: // each side has a fit of its own
		fit := *s.ofTargets
		fit.Fits = []model.DeviceFit{fit.Fits[0]}
		fit.Fits[0].Device = d.Device // whose datasheet may be edited
		p.to, _, _ = fit.Cost(d)
	case s.calibration != nil:
		p.from, p.to, p.transfer, _ = s.calibration.Pair(*s.deployment, d)
	case s.flags.Ideal:
		p.to, _ = model.NewIdealCost(d)
	default:
		p.to, _ = model.NewCost(d)
	}
	return p
}

// times returns the projector of a target's steps. As in a projection, a step takes the source's time
// divided by the pair's speed-up, so what a calibration found and cannot carry does not pass for a gain.
func (s *Source) times(to side) projector.Projector {
	if s.log == nil {
		return to.Model.Projector
	}
	times := scaled{Projector: to.Model.Projector, factor: cmp.Or(s.level, 1)}
	if s.Traffic != nil && (s.Spec.Scheduling != "sync" || to.Spec.Scheduling != "async") { // or the scheduler now works during the step before
		times.pauseS = s.Traffic.Scheduler.PauseS()
	}
	if s.tabulated {
		times.Projector = NewTable(times.Projector)
	}
	if s.calibration == nil {
		return times
	}
	same, transfer, err := s.calibration.Cost(*to.Model.Deployment)
	if err == nil && transfer.Distance == model.SameDeployment {
		times.Projector = same
	} else {
		times.Projector, times.measured, times.modelled = to.pair.to, s.cost, to.pair.from
	}
	return times
}

// scaled is a projector whose times are multiplied by a factor, and include a pause before the next step.
type scaled struct {
	projector.Projector
	factor, pauseS     float64
	measured, modelled *model.Cost // if not nil, their ratio on the batch is a further factor
}

func (s scaled) Project(ctx context.Context, batch model.Batch) (model.Estimate, error) {
	return s.ProjectWithPeers(ctx, batch, nil)
}

func (s scaled) ProjectWithPeers(ctx context.Context, batch model.Batch, peers []model.Batch) (model.Estimate, error) {
	e, err := projector.Ask(ctx, s.Projector, batch, peers...)
	if s.measured != nil {
		e.Seconds *= s.measured.Price(batch).Seconds / s.modelled.Price(batch).Seconds
	}
	return model.Estimate{Seconds: e.Seconds*s.factor + s.pauseS, Extrapolated: e.Extrapolated}, err
}

// Scaled returns the server with every step's time multiplied by a factor.
func (s Server) Scaled(factor float64) Server {
	s.Projector = scaled{Projector: s.Projector, factor: factor}
	if s.Prefill != nil {
		s.Prefill = new(s.Prefill.Scaled(factor))
	}
	return s
}

// blocksOf returns the size of a target's KV cache, 0 if that is what its weights leave room for, or less if it has none.
// Memory that the source's cache did not get, for reasons that the log does not tell, is missing there too.
func (s *Source) blocksOf(t Target, to side) int {
	had := s.Spec.NumGPUBlocks
	if s.Spec.KVTokens > 0 && s.deployment != nil {
		had = s.deployment.KVCache(s.Spec.BlockSize).Blocks
	}
	switch {
	case to.Spec.BlocksOverride > 0 || had == 0:
		return to.Spec.BlocksOverride
	case to.Spec.NumGPUBlocks+to.Spec.KVTokens > 0: // it is the source's own server
		return had
	case t.MemoryShare > 0 && s.Spec.MemoryShare == 0: // the source's unstated share may be that reason
		return 0
	case s.deployment == nil || to.Model.Deployment == nil:
		return had
	}
	source, target := s.unsized(), to.Model.Deployment
	room, targetRoom := source.KVCache(s.Spec.BlockSize).Blocks, target.KVCache(to.Spec.BlockSize).Blocks
	limited := math.Abs(float64(had)/float64(room)-1) > largeMiss && !s.changesDeployment(t) && t.MemoryShare == 0 && t.BlockSize == 0
	if limited || targetRoom == room {
		return had
	} else if min(room, targetRoom) <= 0 {
		return 0
	}
	missingBytes := float64(source.Memory().CacheBytes) * (1 - float64(had)/float64(room))
	left := 1 - missingBytes/float64(target.Memory().CacheBytes)
	return cmp.Or(int(math.Round(left*float64(targetRoom))), -1)
}

// unsized returns the source's deployment as if the log did not state its sizes.
func (s *Source) unsized() model.Deployment {
	d, _, err := model.NewDeployment(s.deployment.Model, s.deployment.Device, s.Spec.WithoutSizes().WithDefaults())
	if err != nil {
		return *s.deployment
	}
	return d
}

// changesDeployment reports whether a target changes the time that a batch takes.
func (s *Source) changesDeployment(t Target) bool {
	return len(t.Extra) > 0 || len(changes(s.Spec, t.Over(s.Spec), model.DeploymentGroup)) > 0
}

// A Graded is any answer.
type Graded interface{ Graded() Grade }

// Answered returns those that are not withheld.
func Answered[A Graded](all []A) []A {
	return lo.Filter(all, func(a A, _ int) bool { return a.Graded().Evidence != Withheld })
}

// ErrWithheld is the error of a question that has no other answers.
var ErrWithheld = errors.New("every answer is withheld; the report says why")
