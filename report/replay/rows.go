package replay

import (
	"io"
	"math"
	"slices"
	"strconv"
	"strings"

	"stepcheck/model"
	"stepcheck/model/stats"
	"stepcheck/projector"
	"stepcheck/projector/load/requests"
)

// iterationRows writes iterations.csv.
type iterationRows struct {
	rowFile
	ending                 string // the fields that are the same in every row
	source, bound, segment label
	terms                  termColumns
	parts                  [5]recurring // of the breakdown

	windows bool
	traced  bool
	started bool      // the header is written
	held    []heldRow // until then, the rows of failed projections: the header needs an estimate
}

type heldRow struct {
	text    string
	step    step
	kernels *model.Kernels
}

const (
	iterationsHeader = "iteration,efficiency,projected_s,actual_s,context,tokens,phase,engine,line," +
		"linear_s,attention_s,head_s,communication_s,overhead_s,bound,extrapolated,queue,segment,file,detail,simulated"
	totalsHeader  = ",requests,total_tokens,total_context"
	windowsHeader = "iteration,engine,line,start_s,length_s,running,queue,kv_usage,prompt_tokens,cached_tokens,output_tokens,requests," +
		"preemptions,decoding_s,projected_decoding_s,segment,file,detail,simulated"
	maxHeld = 16
)

// newIterationRows starts the file of a run.
func newIterationRows(w io.Writer, run model.Run) *iterationRows {
	windows := run.Detail == model.DetailWindows
	return &iterationRows{rowFile: newRowFile(w, windowsHeader), windows: windows, started: windows, traced: run.Kernels != nil, // start replaces that header
		ending: textField(string(run.Detail)) + "," + flagField(run.Simulated)}
}

// start writes the header, with a column for each of the first estimate's own terms.
func (f *iterationRows) start(first *model.Estimate) {
	var titles string
	f.terms, titles = newTermColumns(first, iterationsHeader+totalsHeader)
	titles += totalsHeader
	if f.traced {
		titles += kernelsHeader()
	}
	f.buf = append(f.buf[:0], iterationsHeader+titles+"\n"...)
	for _, row := range f.held {
		f.buf = append(f.buf, row.text...)
		f.terms.write(&f.rowFile, &model.Estimate{})
		f.totals(&row.step)
		f.kernels(row.kernels, nil)
		f.buf[len(f.buf)-1] = '\n'
	}
	f.started, f.held = true, nil
}

func flagField(b bool) string {
	if b {
		return "1"
	}
	return "0"
}

// Add writes a step's row. That of a failed projection has no projected figures.
func (f *iterationRows) Add(r *projector.Result, s *entry) error {
	if f.windows {
		return f.addWindow(r, s)
	}
	step, estimate, scored := &r.Step, &r.Estimate, r.Scored()
	if !f.started && (scored || len(f.held) == maxHeld) {
		f.start(estimate)
	}
	begin := len(f.buf)
	f.count(step.Iteration)
	f.numberIf(scored, estimate.Seconds/step.Seconds)
	f.numberIf(scored, estimate.Seconds)
	f.number(step.Seconds)
	f.batch(step.Batch)
	f.raw(s.Phase.String())
	f.count(step.Engine)
	f.count(step.Source.Line)
	if scored {
		f.estimate(estimate)
	} else {
		f.raw(",,,,,,")
	}
	f.numberIf(step.Queue.Known, float64(step.Queue.Value))
	f.raw(f.segment.of(step.Segment))
	f.raw(f.source.of(step.Source.File))
	f.raw(f.ending)
	if !f.started {
		f.held = append(f.held, heldRow{string(f.buf[begin:]), s.step, step.Kernels})
		return nil
	}
	f.terms.write(&f.rowFile, estimate)
	f.totals(&s.step)
	f.kernels(step.Kernels, r.Matches)
	return f.end()
}

func (f *iterationRows) totals(s *step) {
	f.count(s.Requests)
	f.count(s.Tokens)
	f.count(s.Context)
}

func (f *iterationRows) addWindow(r *projector.Result, s *entry) error {
	w := s.Window
	f.count(s.Iteration)
	f.count(s.Engine)
	f.count(s.Source.Line)
	f.number(s.Start)
	f.number(s.Actual)
	f.number(w.Running)
	f.numberIf(s.Queue.Known, float64(s.Queue.Value))
	f.numberIf(s.KVUsage.Known, s.KVUsage.Value)
	f.number(w.PromptTokens)
	f.numberIf(w.CachedTokens.Known, w.CachedTokens.Value)
	f.number(w.OutputTokens)
	f.numberIf(w.Requests.Known, w.Requests.Value)
	f.number(w.Preemptions)
	f.number(w.Decoding)
	f.numberIf(s.Projected > 0, s.Projected)
	f.raw(f.segment.of(r.Step.Segment))
	f.raw(f.source.of(s.Source.File))
	f.raw(f.ending)
	return f.end()
}

func (f *iterationRows) batch(batch model.Batch) {
	buf := f.buf
	for i := range batch {
		n := batch[i].Context
		if uint(n) < 1e4 {
			buf = append(appendShort(buf, uint32(n)), ' ')
		} else {
			buf = append(appendCount(buf, n), ' ')
		}
	}
	buf[len(buf)-1] = ','
	for i := range batch {
		if batch[i].Tokens == 1 { // as nearly all are
			buf = append(buf, "1 "...)
		} else {
			buf = append(appendCount(buf, batch[i].Tokens), ' ')
		}
	}
	buf[len(buf)-1] = ','
	f.buf = buf
}

func (f *iterationRows) estimate(e *model.Estimate) {
	b := &e.Breakdown
	if b.Total() > 0 {
		for i, part := range [...]float64{b.Linear, b.Attention, b.Head, b.Communication, b.Overhead} {
			f.buf = f.parts[i].append(f.buf, part)
		}
	} else {
		f.raw(",,,,")
	}
	f.raw(f.bound.of(string(e.Bound)))
	f.raw(flagField(e.Extrapolated))
}

// Flush writes the rows that are still held.
func (f *iterationRows) Flush() error {
	if !f.started {
		f.start(&model.Estimate{})
	}
	return f.rowFile.Flush()
}

// termColumns are the columns of a model's own terms, which come last in iterations.csv: one
// for each term of the first estimate, and one that lists any others.
type termColumns []string

// newTermColumns returns the columns for a first estimate, and what they add to the header.
func newTermColumns(e *model.Estimate, header string) (columns termColumns, added string) {
	if e.Breakdown.Total() > 0 {
		return nil, ""
	}
	taken := strings.Split(header, ",")
	for name := range e.Terms() {
		title := name + "_s"
		for slices.Contains(taken, title) {
			title = "term_" + title
		}
		if len(columns) < stats.MaxTerms {
			columns, taken = append(columns, name), append(taken, title)
			added += "," + textField(title)
		}
	}
	if columns == nil {
		return nil, ""
	}
	return columns, added + ",more_terms"
}

func (c termColumns) write(f *rowFile, e *model.Estimate) {
	if c == nil {
		return
	}
	values := make([]model.Optional[float64], len(c))
	var more []string
	for name, seconds := range e.Terms() {
		i := slices.Index(c, name)
		if i >= 0 {
			values[i] = model.Some(seconds)
		} else {
			more = append(more, name+"="+strconv.FormatFloat(seconds, 'g', 9, 64))
		}
	}
	for _, v := range values {
		f.numberIf(v.Known, v.Value)
	}
	f.raw(textField(strings.Join(more, "; ")))
}

// requestRows writes requests.csv.
type requestRows struct {
	rowFile
	simulated string
	source    label
}

// newRequestRows starts the file.
func newRequestRows(w io.Writer, simulated bool) *requestRows {
	const header = "id,engine,first_iteration,last_iteration,steps,cached_tokens,prefill_tokens,decode_tokens,restarts," +
		"start_s,prefill_s,decode_s,mean_gap_s,max_gap_s,efficiency,projected_s,actual_s,line,file,simulated," +
		"prompt_tokens,output_tokens,arrival_s,queue_s,ttft_s,tpot_s,e2el_s,own_prefill_s,others_prefill_s,preempted_s"
	return &requestRows{rowFile: newRowFile(w, header), simulated: flagField(simulated)}
}

// Add writes a request's row.
func (f *requestRows) Add(r *requests.Request) error {
	f.raw(textField(r.ID))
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
