package rows

import (
	"io"
	"math"

	"stepcheck/model"
	"stepcheck/projector/load/requests"
)

// Requests writes requests.csv.
type Requests struct {
	file
	simulated string
	source    label
}

// NewRequests starts the file.
func NewRequests(w io.Writer, simulated bool) *Requests {
	const header = "id,engine,first_iteration,last_iteration,steps,cached_tokens,prefill_tokens,decode_tokens,restarts," +
		"start_s,prefill_s,decode_s,mean_gap_s,max_gap_s,efficiency,projected_s,actual_s,line,file,simulated," +
		"prompt_tokens,output_tokens,arrival_s,queue_s,ttft_s,tpot_s,e2el_s,own_prefill_s,others_prefill_s,preempted_s"
	return &Requests{file: newFile(w, header), simulated: flag(simulated)}
}

// Add writes a request's row.
func (f *Requests) Add(r *requests.Request) error {
	f.raw(text(r.ID))
	for _, n := range [...]int{r.Engine, r.FirstIteration, r.LastIteration, r.Steps, r.Cached, r.PrefillTokens, r.DecodeTokens, r.Preemptions} {
		f.count(n)
	}
	t, decoded, scored := r.StepTime, r.ITLs > 0, !math.IsNaN(r.ProjectedS)
	f.number(t.Start)
	f.numberIf(t.FirstToken > t.Start, t.FirstToken-t.Start)
	f.numberIf(decoded, t.End-t.FirstToken)
	f.numberIf(decoded, (t.End-t.FirstToken)/float64(r.ITLs))
	f.numberIf(decoded, t.LongestITL)
	f.numberIf(scored, r.ProjectedS/r.ActualS)
	f.numberIf(scored, r.ProjectedS)
	f.number(r.ActualS)
	f.count(r.Source.Line)
	f.raw(f.source.of(r.Source.File))
	f.raw(f.simulated)
	f.count(r.Prompt)
	f.count(r.Output)
	f.numberIf(!r.CutAtStart, r.Arrival)
	for _, seconds := range [...]model.Optional[float64]{r.Queued(), r.TTFT(), r.TPOT(), r.E2EL()} {
		f.numberIf(seconds.Known, seconds.Value)
	}
	f.number(r.PrefillS)
	f.number(r.OthersPrefillS)
	f.number(r.PreemptedS)
	return f.end()
}
