package scenario

import (
	"cmp"
	"time"

	"stepcheck/model"
	"stepcheck/projector/serving"
)

func (s Server) layout(job Job) serving.Layout {
	layout := serving.Layout{Pool: s.pool(), Route: s.Route, Interpolate: s.Interpolate,
		Seed: uint64(job.Workload.Seed), Log: job.Steps}
	if s.Prefill != nil {
		layout.Prefill, layout.Transfer = new(s.Prefill.pool()), s.transferTime()
	}
	if s.FrontEnd != nil && !job.AtEngine {
		layout.FrontEnd = func(tokens int) time.Duration { return seconds(s.FrontEnd(tokens)) }
	}
	return layout
}

// pool takes it that the engines of a model that the catalogue lacks share experts.
func (s Server) pool() serving.Pool {
	return serving.Pool{Replicas: s.Replicas, Engines: cmp.Or(s.Spec.DP, 1), Lockstep: s.Deployment == nil || s.Deployment.Lockstep(),
		Limits: s.Limits, Projector: s.Projector}
}

// transferTime lets every device send or receive its own part of a prompt's KV cache at once, so
// the side with more bytes on a device sets the time. It is nil if the hardware is not known.
func (s Server) transferTime() func(tokens int) time.Duration {
	from, to := s.Prefill.Deployment, s.Deployment
	if from == nil || to == nil {
		return nil
	}
	bandwidth := to.Device.Bandwidth(s.Devices())
	return func(tokens int) time.Duration {
		prompt := model.Batch{{Context: tokens}}
		return seconds(float64(max(from.KVBytes(prompt), to.KVBytes(prompt))) / bandwidth)
	}
}

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }
