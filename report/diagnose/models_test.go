package diagnose_test

import (
	"context"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/samber/lo"
	"gonum.org/v1/gonum/optimize"

	"stepcheck/model"
	"stepcheck/report/diagnose"
)

// A machine is a dense model on one of its devices, in seconds at the datasheet's peaks.
type machine struct {
	weights, head float64 // to read them
	token         float64 // to multiply one by the weights
	cached        float64 // to read one token's keys and values
	pair          float64 // to attend from one token to another
	link          float64 // to all-reduce one token
	hops          float64 // in a step's all-reduces; not a time
}

func newMachine(layers, hidden, heads, mlp, vocabulary, bytes, tp, flops, bandwidth, link float64) machine {
	weights := layers * hidden * (2*(heads+8)*128 + 3*mlp) / tp
	return machine{
		weights: weights * bytes / bandwidth, head: 2 * vocabulary * hidden / tp / bandwidth, token: weights * bytes / flops,
		cached: layers * 2 * 8 * 128 * bytes / tp / bandwidth, pair: layers * 4 * heads * 128 / tp / flops,
		link: 8 * layers * hidden * (tp - 1) / tp / link, hops: 4 * layers * (tp - 1),
	}
}

// A load is a batch, reduced to what the models need.
type load struct{ tokens, requests, cached, pairs, squares float64 }

func loadOf(batch model.Batch) (l load) {
	for _, r := range batch {
		n, context := float64(r.Tokens), float64(r.Context)
		l.tokens += n
		l.requests++
		if r.Decoding {
			l.cached += context + n
		} else {
			l.pairs += n * (context + n/2)
			l.squares += n * n
		}
	}
	return l
}

// The five terms of a design, in order.
const (
	gemm = iota
	kvRead
	prefill
	allReduce
	host
)

// A design is one way to write a five-term model. Its knobs are all near 1.
type design struct {
	name  string
	names [5]string
	terms func(m machine, l load, k []float64) [5]float64
}

const knobs = 7

var designs = []design{
	{"sharp", [5]string{"gemm", "kv_read", "prefill_attention", "all_reduce", "host"}, func(m machine, l load, k []float64) [5]float64 {
		return [5]float64{
			max(1.2*k[0]*(m.weights+m.head), 1.6*k[1]*m.token*l.tokens), 1.3 * k[2] * m.cached * l.cached, 2 * k[3] * m.pair * l.pairs,
			2 * k[4] * m.link * l.tokens, 0.002 * k[5],
		}
	}},
	// Its names say nothing, its roofline is round, and its link and host have two parts each.
	{"smooth", [5]string{"t1", "t2", "t3", "t4", "t5"}, func(m machine, l load, k []float64) [5]float64 {
		return [5]float64{
			math.Hypot(1.2*k[0]*m.weights, 1.6*k[1]*m.token*l.tokens) + 1.2*k[0]*m.head, 1.3 * k[2] * m.cached * l.cached, 2 * k[3] * m.pair * l.pairs,
			k[4] * (2*m.link*l.tokens + 2e-6*m.hops), 0.002*k[5] + 2e-5*k[6]*l.requests,
		}
	}},
	// It multiplies in tiles of 64 tokens, and one efficiency serves all reads and one all arithmetic.
	{"tiled", [5]string{"matmul", "attn_decode", "attn_prefill", "comm", "overhead"}, func(m machine, l load, k []float64) [5]float64 {
		return [5]float64{
			max(1.2*k[0]*m.weights, 1.6*k[1]*m.token*64*math.Ceil(l.tokens/64)), 1.3 * k[2] * m.cached * l.cached, 1.6 * k[1] * m.pair * l.pairs,
			2 * k[4] * m.link * l.tokens, 1.2*k[0]*m.head + 0.001*k[5] + 2e-5*k[6]*l.requests,
		}
	}},
}

// drawnDesign makes each choice that a modeller has at random.
func drawnDesign(random *rand.Rand) design {
	pick := func(among ...float64) float64 { return among[random.IntN(len(among))] }
	corner, tile, headInHost, floor := pick(2, 3, 5, 50), pick(1, 1, 16, 128), pick(0, 0, 1), pick(0, 0, 0.01)
	latency, perRequest, perToken, square := pick(0, 2e-6, 6e-6), pick(0, 2e-5), pick(0, 0, 1e-6), pick(0, 1)
	names := designs[random.IntN(len(designs))].names
	return design{fmt.Sprint(names[0], corner, tile, headInHost, floor, latency, perRequest, perToken, square), names, func(m machine, l load, k []float64) [5]float64 {
		read, multiply := 1.2*k[0]*m.weights, 1.6*k[1]*m.token*tile*math.Ceil(l.tokens/tile)
		head := 1.2 * k[0] * m.head
		return [5]float64{
			read*math.Pow(1+math.Pow(multiply/read, corner), 1/corner) + (1-headInHost)*head,
			1.3*k[2]*m.cached*l.cached + floor*read*min(l.cached, 1), 2 * k[3] * m.pair * (l.pairs + square*l.squares/2),
			k[4] * (2*m.link*l.tokens + latency*m.hops), headInHost*head + 0.0015*k[5] + k[6]*(perRequest*l.requests+perToken*l.tokens),
		}
	}}
}

// index returns the place of a term among the design's, or of a missing one.
func (d design) index(term string) int {
	return max(slices.Index(d.names[:], term), slices.Index(designs[0].names[:], term))
}

// A roofline is a design with its knobs set, and each term multiplied by a planted factor.
type roofline struct {
	design
	machine machine
	knobs   []float64
	planted map[int]float64 // a term at 0 is left out
	total   bool            // it gives no terms
}

func (r roofline) Project(_ context.Context, batch model.Batch) (model.Estimate, error) {
	var e model.Estimate
	var terms []model.Term
	for i, seconds := range r.terms(r.machine, loadOf(batch), r.knobs) {
		factor := lo.ValueOr(r.planted, i, 1)
		e.Seconds += factor * seconds
		if factor > 0 && !r.total {
			terms = append(terms, model.Term{Name: r.names[i], Seconds: factor * seconds})
		}
	}
	return e.WithTerms(terms...), nil
}

// on returns the run as r projects it.
func (r roofline) on(run *diagnose.Run) *diagnose.Run {
	other := *run
	other.Steps = lo.Map(run.Steps, func(s diagnose.Step, _ int) diagnose.Step {
		s.Estimate = lo.Must(r.Project(context.Background(), s.Batch))
		return s
	})
	return &other
}

// tune returns the knobs with the least MAPE on a run, as a modeller would find them: a knob that
// makes little difference stays near 1.
func (d design) tune(m machine, run *diagnose.Run) []float64 {
	steps := run.Steps
	loads := lo.Map(steps, func(s diagnose.Step, _ int) load { return loadOf(s.Batch) })
	least := [knobs]float64{0.9, 0.7, 0.8, 0.55, 0.5} // at the datasheet's peaks
	values := func(x []float64) []float64 {
		return lo.Map(x, func(v float64, i int) float64 { return max(least[i], math.Exp(v)) })
	}
	cost := func(x []float64) (sum float64) {
		k := values(x)
		for i, l := range loads {
			terms := d.terms(m, l, k)
			sum += math.Abs(lo.Sum(terms[:])/steps[i].Seconds-1) / float64(len(steps))
		}
		return sum + 0.001*lo.SumBy(x, func(v float64) float64 { return v * v })
	}
	best := lo.Must(optimize.Minimize(optimize.Problem{Func: cost}, make([]float64, knobs), nil, &optimize.NelderMead{SimplexSize: 0.3}))
	return values(best.X)
}

// named reports whether the suspects are the planted terms and no others, each with its factor in the range.
func (r roofline) named(suspects []diagnose.Suspect) bool {
	lacking := [5]string{"gemm", "kv_read", "prefill_attention", "all_reduce", "host"}
	return len(suspects) == len(r.planted) && lo.EveryBy(slices.Collect(maps.Keys(r.planted)), func(term int) bool {
		return slices.ContainsFunc(suspects, func(s diagnose.Suspect) bool {
			if r.planted[term] == 0 {
				return s.Term == lacking[term] && s.Kind == "missing"
			}
			return s.Term == r.names[term] && s.FactorLow <= r.planted[term] && r.planted[term] <= s.FactorHigh
		})
	})
}
