package drive

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load"
	"stepcheck/projector/load/record"
)

// failuresWhenDown is how many failures in a row, of those that are not the request's
// own fault, take a replica out of the route. One connection that cannot be made does too.
const failuresWhenDown = 3

// A replica is one of the servers.
type replica struct {
	*backend.Config
	number int // as in the records: from 1, or 0 if it is the only one
	readings

	// Under Client.routing:
	inFlight int
	failures int // in a row
	down     bool
	outage   string // its first
	outages  int
}

// send chooses a replica for the job, and performs it there.
func (c *Client) send(ctx context.Context, j *job) {
	if len(c.replicas) == 1 {
		c.server.Send(ctx, j.Exchange)
		return
	}
	to := c.pick(&j.request)
	j.Replica = to.number
	to.Send(ctx, j.Exchange)
	c.release(to, j.Record)
}

// pick chooses among all if all are down, so that the request is counted as the failure that it is.
func (c *Client) pick(request *load.Request) *replica {
	var shared []load.Part
	if c.router.Route == model.Prefix {
		shared = request.Shared()
	}
	c.routing.Lock()
	defer c.routing.Unlock()
	anyUp := slices.ContainsFunc(c.replicas, func(r *replica) bool { return !r.down })
	loads := make([]int, len(c.replicas))
	for i, r := range c.replicas {
		loads[i] = r.inFlight
		if r.down && anyUp {
			loads[i] = -1
		}
	}
	r := c.replicas[c.router.Pick(request.Session(), shared, loads)]
	r.inFlight++
	return r
}

// release notes how a request ended.
func (c *Client) release(r *replica, rec *record.Record) {
	c.routing.Lock()
	defer c.routing.Unlock()
	r.inFlight--
	if !serversFault(rec.Cause) {
		r.failures = 0
		return
	}
	r.failures++
	if r.down || r.failures < failuresWhenDown && !slices.Contains([]record.Cause{record.Refused, record.Unreachable, record.TLS}, rec.Cause) {
		return
	}
	r.down, r.outages = true, r.outages+1
	if r.outages == 1 {
		r.outage = fmt.Sprintf("replica %d (%s) went down %s into the run (%s)", r.number, r.Address(), human.Seconds(rec.End.Seconds()), rec.Error)
		c.setup.warn("%s; the run goes on", r.outage)
	}
	go c.awaitRecovery(r)
}

func serversFault(cause record.Cause) bool {
	return cause != "" && cause != record.Interrupted && cause != record.Client && !strings.HasPrefix(string(cause), "http_4")
}

// awaitRecovery puts a replica back once it answers at /health. A server that has no such
// route, or speaks gRPC, answers in its own way.
func (c *Client) awaitRecovery(r *replica) {
	for backend.Pause(c.life, time.Second) {
		_, err := r.Get(c.life, "/health")
		cause := backend.CauseOf(err)
		if c.life.Err() == nil && (!serversFault(cause) || cause == record.Malformed) {
			c.routing.Lock()
			defer c.routing.Unlock()
			r.down, r.failures = false, 0
			return
		}
	}
}

// outages returns a warning for each replica that has been down.
func (c *Client) outages() (warnings model.Warnings) {
	c.routing.Lock()
	defer c.routing.Unlock()
	for _, r := range c.replicas {
		times, now := "", "came back"
		if r.outages > 1 {
			times = fmt.Sprintf(", %d times in all", r.outages)
		}
		if r.down {
			now = "was down at the end"
		}
		warnings.AddIf(r.outages > 0, "replica_down", "%s%s, and %s; the others took its load meanwhile", r.outage, times, now)
	}
	return warnings
}
