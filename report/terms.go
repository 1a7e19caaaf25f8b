package report

import (
	"maps"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/model/stats"
	"stepcheck/report/table"
)

// termsByPhase returns the sums of the phases that have any, and of all; nil if none has.
func termsByPhase(sums [model.NumPhases]stats.Terms) map[string]map[string]float64 {
	byPhase := map[string]map[string]float64{}
	var all stats.Terms
	for phase, terms := range sums {
		if terms != nil {
			byPhase[model.Phase(phase).String()] = terms
			all.Merge(terms)
		}
	}
	if all == nil {
		return nil
	}
	byPhase[allPhases] = all
	return byPhase
}

// termTable has each of a model's own terms as a share of each phase's projected time.
func (s *Summary) termTable() table.Table {
	t := table.Table{Header: []string{"term"}}
	for _, name := range slices.Sorted(maps.Keys(s.Terms[allPhases])) {
		t.Add(name)
	}
	for _, phase := range phaseNames(s.Phases) {
		f := lo.ValueOr(s.Phases, phase, s.Figures)
		t.Header = append(t.Header, phase)
		for i, cells := range t.Rows {
			t.Rows[i] = append(cells, human.Percent(100*s.Terms[phase][cells[0]]/f.ProjectedS))
		}
	}
	return t
}

// termShares returns "gemm 71.2%, kv_read 28.8%".
func (s *Summary) termShares() string {
	var shares []string
	for _, cells := range s.termTable().Rows {
		shares = append(shares, cells[0]+" "+cells[1])
	}
	return strings.Join(shares, ", ")
}
