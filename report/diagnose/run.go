package diagnose

import (
	"slices"

	"stepcheck/model"
	"stepcheck/projector"
)

// Blocks is the number of stretches into which each run is cut. Neighbouring steps are near
// copies, so a fit is tested on whole blocks that it did not see.
const Blocks = 10

// A Run is a sample of one log's steps, with a model's estimate of each. It keeps every scored
// step, so give it the results of a replay with a balanced sample.
type Run struct {
	Log        model.Run         // with the deployment as it was named
	Projector  string            // its name
	Deployment *model.Deployment // nil if the built-in model does not know it

	steps           []Step
	logged, sampled [model.NumPhases]int
	seen, failed    int
	seconds         float64
	probes          map[string]point // by workload
}

// A Step is a sampled step.
type Step struct {
	Batch    model.Batch
	Seconds  float64
	Estimate model.Estimate
	Weight   float64 // how many of the log's steps it stands for
	Block    int     // from 0 to Blocks - 1, in order of time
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
		r.steps = append(r.steps, Step{Batch: slices.Clone(step.Batch), Seconds: step.Seconds, Estimate: result.Estimate})
	}
	return nil
}

// Length returns the steps that have been added, sampled or not, and their measured time.
func (r *Run) Length() (steps int, seconds float64) { return r.seen, r.seconds }

// Steps returns the scored steps so far, in log order.
func (r *Run) Steps() []Step {
	steps := slices.Clone(r.steps)
	for i := range steps {
		phase := steps[i].Batch.Totals().Phase()
		steps[i].Weight = float64(r.logged[phase]) / float64(r.sampled[phase])
		steps[i].Block = i * Blocks / len(steps)
	}
	return steps
}

// WithEstimates returns a copy of the run with another estimate for each of its Steps. A step
// whose estimate has no time leaves the sample.
func (r *Run) WithEstimates(estimates []model.Estimate) *Run {
	other := *r
	other.steps, other.probes = nil, nil
	for i, step := range r.steps {
		step.Estimate = estimates[i]
		if step.Estimate.Seconds > 0 {
			other.steps = append(other.steps, step)
		} else {
			other.sampled[step.Batch.Totals().Phase()]--
		}
	}
	return &other
}
