package scenario

import (
	"cmp"
	"io"
	"os"

	"stepcheck/model"
	"stepcheck/parse"
)

// NewLog starts a step log in the form "jsonl" or "text". Its header names the deployment, and
// says that it is simulated. Flush it at the end.
func (s Server) NewLog(w io.Writer, form string) (*parse.Writer, error) {
	spec := s.Spec
	spec.BlocksOverride, spec.Replicas, spec.Route = 0, 0, ""
	spec.PrefillReplicas, spec.PrefillTP, spec.PrefillDP = model.Optional[int]{}, 0, 0
	spec.Scheduling, spec.TP = cmp.Or(spec.Scheduling, "async"), cmp.Or(spec.TP, 1)
	spec.NumGPUBlocks, spec.BlockSize = s.KVBlocks, s.Limits.BlockSize
	here, err := os.Getwd()
	if err == nil && s.Deployment != nil { // the log may be read from elsewhere
		paths := model.Spec{Model: spec.Model, Device: spec.Device}.RelativeTo(here)
		spec.Model, spec.Device = paths.Model, paths.Device
	}
	return parse.NewWriter(w, model.Run{Simulated: true, Detail: model.DetailRequests, Spec: spec}, form)
}
