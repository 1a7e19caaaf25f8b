package study

import (
	"stepcheck/projector/load/metrics"
	"stepcheck/projector/scenario"
)

// Job returns the log's requests as a job for the simulator. Its figures are of the whole requests, as the measured ones are.
func (s *Source) Job(figures metrics.Options) scenario.Job {
	cut := func(index int) bool { return !s.Traffic.Requests[index%len(s.Traffic.Requests)].Whole() }
	return scenario.Job{Workload: s.Workload, Figures: figures, AtEngine: true, LeaveOut: cut}
}

// Busiest returns the source with only the n requests in a row that arrived in the least time.
func (s *Source) Busiest(n int) *Source {
	all, first := s.Traffic.Requests, 0
	for i := range len(all) - n + 1 {
		if all[i+n-1].At-all[i].At < all[first+n-1].At-all[first].At {
			first = i
		}
	}
	part := *s
	part.Traffic = new(*s.Traffic)
	part.Traffic.Requests = all[first : first+n]
	part.Workload = s.Workload.WithRequests(s.Workload.Trace, part.Traffic.Requests)
	return &part
}
