package scenario

import (
	"context"

	"stepcheck/model"
	"stepcheck/projector"
)

// Scaled returns the server with every step's time multiplied by a factor.
func (s Server) Scaled(factor float64) Server {
	s.Projector = scaled{s.Projector, factor}
	if s.Prefill != nil {
		s.Prefill = new(s.Prefill.Scaled(factor))
	}
	return s
}

type scaled struct {
	projector.Projector
	factor float64
}

func (s scaled) Project(ctx context.Context, batch model.Batch) (model.Estimate, error) {
	return s.ProjectWithPeers(ctx, batch, nil)
}

func (s scaled) ProjectWithPeers(ctx context.Context, batch model.Batch, peers []model.Batch) (model.Estimate, error) {
	e, err := projector.Ask(ctx, s.Projector, batch, peers...)
	return model.Estimate{Seconds: e.Seconds * s.factor, Extrapolated: e.Extrapolated}, err
}
