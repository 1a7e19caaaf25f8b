package diagnose

import (
	"slices"

	"stepcheck/model"
	"stepcheck/projector"
)

// A Run is a sample of one log's steps, with a model's estimate of each. It keeps every scored
// step, so give it the results of a replay with a balanced sample.
type Run struct {
	Log        model.Run         // with the deployment as it was named
	Projector  string            // its name
	Deployment *model.Deployment // nil if the built-in model does not know it
	Terms      projector.TermMap // for a fit of knobs to a profiler's trace
	Steps      []Step            // in log order

	logged, sampled [model.NumPhases]int
	seen, failed    int
	seconds         float64
}

// A Step is a sampled step.
type Step struct {
	Batch    model.Batch
	Seconds  float64
	Kernels  *model.Kernels
	Matches  []projector.Match
	Estimate model.Estimate
}

// Add takes the run's next result. It fits [projector.Replay] as its deliver function.
func (r *Run) Add(result *projector.Result) error {
	step := &result.Step
	phase := step.Batch.Totals().Phase()
	r.logged[phase]++
	r.seen++
	r.seconds += step.Seconds
	switch {
	case result.Err != nil:
		r.failed++
	case result.Scored():
		r.sampled[phase]++
		r.Steps = append(r.Steps, Step{slices.Clone(step.Batch), step.Seconds, step.Kernels, result.Matches, result.Estimate})
	}
	return nil
}

// Weight returns how many of the log's steps a sampled one stands for.
func (r *Run) Weight(s Step) float64 {
	phase := s.Batch.Totals().Phase()
	return float64(r.logged[phase]) / float64(r.sampled[phase])
}

func (r *Run) traced() bool { return r.Log.Kernels != nil }
