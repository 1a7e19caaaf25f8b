package drive

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load"
	"stepcheck/projector/load/record"
	"stepcheck/projector/serving"
)

const (
	// failuresWhenDown is how many failures in a row, of those that are not the request's
	// own fault, take a replica out of the route. One connection that cannot be made does too.
	failuresWhenDown = 3
	recheckEvery     = time.Second
)

// A replica is one of the servers.
type replica struct {
	index   int
	config  *backend.Config
	backend backend.Backend

	inFlight int
	failures int // in a row
	down     bool
	outage   string // its first
	outages  int
}

// replicas spreads requests over the servers that are up. It is safe for concurrent use.
type replicas struct {
	all  []*replica
	warn func(format string, args ...any)

	life context.Context // of the health checks
	end  context.CancelFunc

	mu     sync.Mutex
	router serving.Router
	loads  []int
}

func newReplicas(configs []*backend.Config, warn func(string, ...any)) *replicas {
	rs := &replicas{warn: warn, router: serving.Router{Route: configs[0].Route}, loads: make([]int, len(configs))}
	rs.life, rs.end = context.WithCancel(context.Background())
	for i, config := range configs {
		rs.all = append(rs.all, &replica{index: i, config: config})
	}
	return rs
}

func (rs *replicas) configs() (configs []*backend.Config) {
	for _, r := range rs.all {
		configs = append(configs, r.config)
	}
	return configs
}

func (rs *replicas) describe(h *record.Header) {
	if len(rs.all) == 1 {
		return
	}
	for _, r := range rs.all {
		h.Replicas = append(h.Replicas, r.config.Address())
	}
	h.URL, h.Route = h.Replicas[0], string(cmp.Or(rs.router.Route, model.RoundRobin))
}

// pick chooses the replica for a request. If all are down, it chooses among them all, so
// that the request is counted as the failure that it is.
func (rs *replicas) pick(request *load.Request, rec *record.Record) *replica {
	if len(rs.all) == 1 {
		return rs.all[0]
	}
	var shared []load.Part
	if rs.router.Route == model.Prefix {
		shared = request.Shared()
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	anyUp := slices.ContainsFunc(rs.all, func(r *replica) bool { return !r.down })
	for i, r := range rs.all {
		rs.loads[i] = r.inFlight
		if r.down && anyUp {
			rs.loads[i] = -1
		}
	}
	r := rs.all[rs.router.Pick(request.Session(), shared, rs.loads)]
	r.inFlight++
	rec.Replica = r.index + 1
	return r
}

// release notes how a request ended.
func (rs *replicas) release(r *replica, rec *record.Record) {
	if len(rs.all) == 1 {
		return
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	r.inFlight--
	if !serversFault(rec.Cause) {
		r.failures = 0
		return
	}
	r.failures++
	if r.down || r.failures < failuresWhenDown && !noConnection(rec.Cause) {
		return
	}
	r.down = true
	r.outages++
	if r.outage == "" {
		r.outage = fmt.Sprintf("replica %d (%s) went down %s into the run (%s)", rec.Replica, r.config.Address(), human.Seconds(rec.End.Seconds()), rec.Error)
		rs.warn("%s; the run goes on", r.outage)
	}
	go rs.awaitRecovery(r)
}

func noConnection(cause record.Cause) bool {
	return cause == record.Refused || cause == record.Unreachable || cause == record.TLS
}

func serversFault(cause record.Cause) bool {
	return cause != "" && cause != record.Interrupted && cause != record.Client && !strings.HasPrefix(string(cause), "http_4")
}

// awaitRecovery puts a replica back once it answers at /health. A server that has no such
// route, or speaks gRPC, answers in its own way.
func (rs *replicas) awaitRecovery(r *replica) {
	for healthy := false; !healthy; {
		if !backend.Pause(rs.life, recheckEvery) {
			return
		}
		ctx, cancel := context.WithTimeout(rs.life, describeLimit)
		_, err := r.config.Fetch(ctx, r.config.RootRoute("/health"), nil)
		var cause record.Cause
		if err != nil {
			cause, _ = r.config.Explain(err)
		}
		healthy = ctx.Err() == nil && (!serversFault(cause) || cause == record.Malformed)
		cancel()
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	r.down, r.failures = false, 0
}

// outages returns a warning for each replica that has been down.
func (rs *replicas) outages() (warnings []model.Warning) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	for _, r := range rs.all {
		if r.outages == 0 {
			continue
		}
		message := r.outage
		if r.outages > 1 {
			message += fmt.Sprintf(", %d times in all", r.outages)
		}
		if r.down {
			message += ", and was down at the end"
		} else {
			message += ", and came back"
		}
		warnings = append(warnings, model.Warning{Kind: "replica_down", Message: message + "; the others took its load meanwhile"})
	}
	return warnings
}

func (rs *replicas) close() {
	rs.end()
	for _, r := range rs.all {
		closer, ok := r.backend.(io.Closer)
		if ok {
			_ = closer.Close() // the measurements are in
		}
		r.config.Close()
	}
}
