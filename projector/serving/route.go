package serving

import (
	"slices"

	"stepcheck/model"
)

// A Router chooses a replica for each request. It is not safe for concurrent use.
type Router struct {
	Route model.Route

	next, picks int
	sessions    map[int]int

	// The route Prefix does not ask the replicas what they hold: it remembers where it sent each
	// prompt, token by token. When recent is full, it takes the place of older.
	recent, older prefixTree
}

// A sighting says where a part of a prompt was sent.
type sighting struct {
	replicas    []int // in order
	uses, since int   // since counts the router's picks
}

const mostSightings = 1 << 15

// Pick returns an index of inFlight, which has each replica's requests, or a negative number
// for one that is down. It returns -1 if all are. The session is 0 for a request that has none.
func (r *Router) Pick(session int, shared []Part, inFlight []int) int {
	before, ok := r.sessions[session]
	if ok && inFlight[before] >= 0 {
		return before
	}
	picked := r.inTurn(inFlight)
	switch {
	case picked < 0 || len(inFlight) == 1:
	case r.Route == model.Prefix:
		p := newPath(shared, 1)
		picked = r.byPrefix(p, inFlight, picked)
		r.remember(p, picked)
	case r.Route == model.Sticky && session != 0:
		if r.sessions == nil {
			r.sessions = map[int]int{}
		}
		r.sessions[session] = picked
	}
	return picked
}

// inTurn returns the next replica that is up or, for the routes that look at loads, the next of those with the least.
func (r *Router) inTurn(inFlight []int) int {
	byLoad := r.Route == model.LeastLoaded || r.Route == model.Prefix
	picked := -1
	for n := range inFlight {
		i := (r.next + n) % len(inFlight)
		if inFlight[i] >= 0 && (picked < 0 || inFlight[i] < inFlight[picked]) {
			picked = i
		}
		if picked >= 0 && !byLoad {
			break
		}
	}
	r.next = picked + 1
	return picked
}

// byPrefix returns a replica that was sent the longest match and is not too busy, or else the idlest one.
// It takes the first such replica, so that few need to hold a prefix. For a prefix so common
// that this would pile requests up, it takes the least busy of them.
func (r *Router) byPrefix(p path, inFlight []int, idlest int) int {
	matched, last, _ := r.recent.match(p, p.blocks())
	longer, older, _ := r.older.match(p, p.blocks())
	if longer > matched {
		last = older
	}
	if last == nil {
		return idlest
	}
	const settled = 32 // uses, before their share says much
	s := last.sent
	common := s.uses >= settled && 2*len(inFlight)*s.uses > r.picks-s.since
	picked, most := -1, mostInFlight(inFlight)
	for _, i := range s.replicas {
		hasRoom := inFlight[i] >= 0 && inFlight[i] <= most
		if hasRoom && (picked < 0 || common && (i == idlest || inFlight[i] < inFlight[picked])) {
			picked = i
		}
	}
	if picked < 0 {
		return idlest
	}
	return picked
}

// mostInFlight is the bound on imbalance: a quarter over the mean of the replicas that are up, and two more.
func mostInFlight(inFlight []int) int {
	sum, up := 0, 0
	for _, n := range inFlight {
		if n >= 0 {
			sum, up = sum+n, up+1
		}
	}
	return 5*sum/(4*up) + 2
}

func (r *Router) remember(p path, replica int) {
	if r.recent == nil || len(r.recent) >= mostSightings {
		r.older, r.recent = r.recent, prefixTree{}
	}
	matched, last, _ := r.recent.match(p, p.blocks())
	if matched < last.end() {
		last = r.recent.split(last, matched)
		last.sent = &sighting{slices.Clone(last.sent.replicas), last.sent.uses, last.sent.since}
	}
	if matched < p.blocks() {
		last = r.recent.add(last, p, p.blocks())
		last.sent = &sighting{since: r.picks}
	}
	for ; last != nil; last = last.parent {
		last.sent.uses++
		if !slices.Contains(last.sent.replicas, replica) {
			last.sent.replicas = append(last.sent.replicas, replica)
		}
	}
	r.picks++
}
