package serving

import (
	"container/heap"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gammazero/deque"

	"stepcheck/model"
	"stepcheck/projector"
)

// A Pool is replicas that are alike.
type Pool struct {
	Replicas  int  // 0 means 1
	Engines   int  // data-parallel engines in each; 0 means 1
	Lockstep  bool // a replica's engines step together, as they must to share experts
	Limits    Limits
	Projector projector.Projector
}

// A Layout describes a cluster. Only Pool is required.
type Layout struct {
	Pool    Pool
	Prefill *Pool // replicas that compute the prompts, and leave the decoding to Pool
	Route   model.Route

	// FrontEnd gives the time until a prompt of so many tokens reaches an engine's queue. Each replica
	// has one front end, which is busy with one prompt at a time; the delay then passes without a queue.
	FrontEnd func(tokens int) (busy, delay time.Duration)
	// Transfer is the time to copy a prompt's KV cache from a prefill replica, whose engines
	// each send one at a time.
	Transfer func(tokens int) time.Duration

	// Interpolate projects only a few steps of a stretch that differ only in their contexts, and takes the times of
	// the others from a line. For a projector whose time grows with the context, a step is
	// then off by 0.2% at most.
	Interpolate bool
	Seed        uint64 // of the acceptance of speculative tokens

	// Tally is told of all the tokens, many at a time, and not whose they are.
	Tally func(Outputs)
	// Output is told each time that a request gets tokens. Like Log, it makes a cluster
	// several times slower, and changes nothing else.
	Output func(r *Request, at time.Duration, tokens int)
	// Log is told of each step as it begins. Prefill replicas are numbered after the others.
	// The step is valid until Log returns.
	Log func(replica int, step *model.Step) error
}

// Outputs says that some requests each got so many tokens at each of some times.
type Outputs struct {
	Before           time.Duration   // when they last got any; negative if they had none
	At               []time.Duration // valid during the call
	Requests, Tokens int
}

// A Cluster serves requests in virtual time, which starts at the Unix epoch in its logs.
// It is not safe for concurrent use.
type Cluster struct {
	layout   Layout
	serving  *pool
	prefill  *pool // nil if there is none
	groups   agenda
	underway deque.Deque[delivery] // by time

	now      time.Duration
	ended    bool // the steps that end now have done so
	finished []*Request
	logged   model.Step
	counts   Counts
}

// A delivery is a request on its way to a replica.
type delivery struct {
	at      time.Duration
	request *Request
	to      *replica
}

// NewCluster returns an idle cluster at time 0.
func NewCluster(layout Layout) (c *Cluster, err error) {
	c = &Cluster{layout: layout}
	c.serving, err = c.newPool(layout.Pool, 0)
	if err == nil && layout.Prefill != nil {
		c.prefill, err = c.newPool(*layout.Prefill, len(c.serving.replicas))
	}
	return c, err
}

// Now returns the cluster's time.
func (c *Cluster) Now() time.Duration { return c.now }

// Waiting returns the number of requests that are in some queue, or on their way to one.
func (c *Cluster) Waiting() int {
	n := c.underway.Len()
	for _, g := range c.groups {
		for _, e := range g.engines {
			n += e.waiting.Len()
		}
	}
	return n
}

// Add sends a request now, or refuses one that could never be served.
func (c *Cluster) Add(r *Request) error {
	first, err := c.serving, c.serving.limits.check(r)
	if err == nil && c.prefill != nil {
		first, r = c.prefill, &Request{ID: r.ID, Prompt: r.Prompt, Output: 1, Shared: r.Shared, Session: r.Session, whole: r}
		err = first.limits.check(r)
	}
	if err != nil {
		return err
	}
	to, at := first.route(r), c.now
	if c.layout.FrontEnd != nil {
		busy, delay := c.layout.FrontEnd(r.Prompt)
		to.frontEndFree = max(to.frontEndFree, at) + busy
		at = to.frontEndFree + delay
	}
	c.send(r, to, at)
	return nil
}

func (c *Cluster) send(r *Request, to *replica, at time.Duration) {
	i := c.underway.Len()
	for i > 0 && c.underway.At(i-1).at > at {
		i--
	}
	c.underway.Insert(i, delivery{at, r, to})
}

// Advance runs the cluster until a request finishes, and returns all that did at that time; the
// slice is valid until the next call. If none does before until, it stops there and returns none.
//
// A request that is added when Advance has reached until is in time for a step that begins then.
// One that is added after others have finished is not, as a real engine has begun its next step
// before a client hears of the end.
func (c *Cluster) Advance(ctx context.Context, until time.Duration) ([]*Request, error) {
	c.finished = c.finished[:0]
	for turn := 1; len(c.finished) == 0; turn++ {
		next := c.groups[0].due
		var err error
		switch {
		case turn%1024 == 0:
			err = ctx.Err()
		case c.underway.Len() > 0 && c.underway.Front().at <= min(next, until):
			c.deliver()
		case next < until:
			err = c.step(ctx, next)
		case until == never:
			return nil, errors.New("the cluster is idle, so no request will finish")
		default:
			c.moveTo(until)
			return nil, nil
		}
		if err != nil {
			return nil, err
		}
	}
	return c.finished, nil
}

func (c *Cluster) moveTo(t time.Duration) {
	if t > c.now {
		c.now, c.ended = t, false
	}
}

func (c *Cluster) deliver() {
	d := c.underway.PopFront()
	c.moveTo(d.at)
	earliest := c.now
	if c.ended {
		earliest++
	}
	d.request.arrived = c.now
	g := d.to.add(d.request, earliest)
	g.interrupt(c.now, earliest)
	heap.Fix(&c.groups, g.place)
}

// step ends the steps that are due at that time, and begins the next ones.
func (c *Cluster) step(ctx context.Context, at time.Duration) error {
	c.now, c.ended = at, true
	for c.groups[0].due == at {
		g := c.groups[0]
		c.finished = g.finish(&c.layout, c.finished)
		err := g.start(ctx, at)
		if err == nil && c.layout.Log != nil {
			err = c.log(g)
		}
		if err != nil {
			return err
		}
		heap.Fix(&c.groups, 0)
	}
	c.finished = slices.DeleteFunc(c.finished, c.leave)
	return nil
}

// leave takes a finished request off its replica, and reports whether it goes on to another.
func (c *Cluster) leave(r *Request) (goesOn bool) {
	if r.whole == nil {
		c.serving.inFlight[r.Replica]--
		return false
	}
	c.prefill.inFlight[r.Replica]--
	link := &c.prefill.replicas[r.Replica].linkFree[r.engine]
	*link = max(*link, c.now)
	if c.layout.Transfer != nil {
		*link += c.layout.Transfer(r.Prompt)
	}
	r.whole.prefilled, r.whole.Cached = true, r.Cached
	c.send(r.whole, c.serving.route(r.whole), *link)
	return true
}

func (c *Cluster) log(g *group) error {
	for i, e := range g.engines {
		if e.inFlight == 0 {
			continue
		}
		e.current().Fill(&c.logged, time.Unix(0, int64(c.now)), &g.replica.prompts)
		c.logged.Engine, c.logged.Arrivals = g.firstEngine+i, c.logged.Arrivals[:0]
		c.logged.Number = model.Optional[int]{Value: g.begun, Known: len(g.engines) > 1}
		for _, r := range e.current().admitted {
			c.logged.Arrivals = append(c.logged.Arrivals, model.Arrival{ID: r.ID, At: float64(r.arrived.Microseconds()) / 1e6})
		}
		err := c.layout.Log(g.replica.number, &c.logged)
		if err != nil {
			return err
		}
	}
	return nil
}

// TakeCounts returns the sums of all the engines, and starts them anew. PeakKVUsage is the highest.
func (c *Cluster) TakeCounts() (sum Counts) {
	sum, c.counts = c.counts, Counts{}
	return sum
}

// A pool is the replicas of a [Pool], and the router in front of them.
type pool struct {
	limits   Limits
	replicas []*replica
	inFlight []int // requests, for each replica
	router   Router
}

// A replica is one server, which spreads its requests over its engines.
type replica struct {
	number   int     // in the cluster
	prompts  Prompts // of its log
	engines  []*scheduler
	groups   []*group        // of each engine
	linkFree []time.Duration // when each engine has sent all the KV caches so far
	balancer Router

	frontEndFree time.Duration
	loads        []int // scratch
}

// newPool numbers the replicas from first, and adds their groups to the cluster's.
func (c *Cluster) newPool(p Pool, first int) (*pool, error) {
	err := p.Limits.validate()
	if err != nil {
		return nil, err
	}
	made := &pool{limits: p.Limits, inFlight: make([]int, max(p.Replicas, 1)), router: Router{Route: c.layout.Route}}
	for i := range made.inFlight {
		made.replicas = append(made.replicas, c.newReplica(p, first+i))
	}
	return made, nil
}

func (c *Cluster) newReplica(p Pool, number int) *replica {
	n, together := max(p.Engines, 1), 1
	if p.Lockstep {
		together = n
	}
	r := &replica{
		number: number, prompts: Prompts{BlockSize: p.Limits.BlockSize}, balancer: Router{Route: model.LeastLoaded},
		linkFree: make([]time.Duration, n), loads: make([]int, n),
	}
	for i := range n {
		r.engines = append(r.engines, newScheduler(p.Limits, c.layout.Seed<<32+uint64(number*n+i), &c.counts))
		if c.layout.Log == nil && c.layout.Output == nil {
			r.engines[i].cohort = newCohort(p.Limits)
		}
	}
	for first := 0; first < n; first += together {
		t := newTimer(r.engines[first:first+together], p.Projector, c.layout.Interpolate)
		g := &group{timer: t, replica: r, firstEngine: first, due: never, number: len(c.groups), place: len(c.groups)}
		c.groups, r.groups = append(c.groups, g), append(r.groups, slices.Repeat([]*group{g}, together)...)
	}
	return r
}

// route chooses a request's replica.
func (p *pool) route(r *Request) *replica {
	r.Replica = p.router.Pick(r.Session, r.Shared, p.inFlight)
	p.inFlight[r.Replica]++
	return p.replicas[r.Replica]
}

// add queues a request on the engine that has the fewest, and returns its group. As in vLLM, one that waits
// counts up to three more as the KV cache goes from half full to full.
func (r *replica) add(request *Request, at time.Duration) *group {
	for i, e := range r.engines {
		waiting, used, g := e.waiting.Len(), e.cache.used, r.groups[i]
		if waiting > 0 && e.inFlight > 0 && g.steps > 1 { // a stretch takes its blocks only at its end
			_, blocks := e.cohort.reach(g.endedBefore(at), e.cache.free())
			used += blocks
		}
		r.loads[i] = (len(e.running)+waiting)*e.limits.Blocks + waiting*max(0, 6*used-3*e.limits.Blocks)
	}
	request.engine = r.balancer.Pick(0, nil, r.loads)
	r.engines[request.engine].add(request)
	return r.groups[request.engine]
}
