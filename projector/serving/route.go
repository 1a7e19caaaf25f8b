package serving

import "stepcheck/model"

// A Router chooses a replica for each request. It is not safe for concurrent use.
type Router struct {
	Route model.Route

	next     int
	sessions map[int]int
}

// Pick returns an index of inFlight, which has each replica's requests, or a negative number
// for one that is down. It returns -1 if all are. The session is 0 for a request that has none.
func (r *Router) Pick(session int, _ []Part, inFlight []int) int {
	before, ok := r.sessions[session]
	if ok && inFlight[before] >= 0 {
		return before
	}
	picked := -1
	for n := range inFlight {
		i := (r.next + n) % len(inFlight)
		if inFlight[i] >= 0 && (picked < 0 || inFlight[i] < inFlight[picked]) {
			picked = i
		}
		if picked >= 0 && r.Route != model.LeastLoaded {
			break
		}
	}
	r.next = picked + 1
	if r.Route == model.Sticky && session != 0 && picked >= 0 {
		if r.sessions == nil {
			r.sessions = map[int]int{}
		}
		r.sessions[session] = picked
	}
	return picked
}
