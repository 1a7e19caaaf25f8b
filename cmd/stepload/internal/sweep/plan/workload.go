package plan

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"stepcheck/cmd/stepload/internal/drive"
	"stepcheck/projector/scenario"
)

// A Workload has the keys of stepload run, and the loads to run it at.
type Workload struct {
	Name  string        `yaml:"name"`
	Run   drive.Options `yaml:",inline"`
	Loads Loads         `yaml:",inline"`
}

// Loads are the levels at which a workload is run.
type Loads struct {
	Rates         []float64 `yaml:"rates"`
	Concurrencies []int     `yaml:"concurrencies"`
	Search        *Search   `yaml:"search"`
}

// A Search looks for the highest rate that meets the workload's objective.
type Search struct {
	From      float64 `yaml:"from"`
	To        float64 `yaml:"to"`
	Start     float64 `yaml:"start"`
	Tolerance float64 `yaml:"tolerance"` // percent
}

// Bounds returns the search's limits.
func (s *Search) Bounds() scenario.Bounds {
	return scenario.Bounds{Lowest: s.From, Highest: s.To, Start: s.Start, Tolerance: s.Tolerance / 100}
}

// A Load sets a rate or a concurrency. The zero Load runs a workload as it stands.
type Load struct {
	Rate        float64
	Concurrency int
}

// Listed returns the workload's loads, but for those of its search.
func (w *Workload) Listed() []Load {
	var loads []Load
	for _, rate := range w.Loads.Rates {
		loads = append(loads, Load{Rate: rate})
	}
	for _, concurrency := range w.Loads.Concurrencies {
		loads = append(loads, Load{Concurrency: concurrency})
	}
	if w.Loads.empty() {
		return []Load{{}}
	}
	return loads
}

func (l Loads) empty() bool { return len(l.Rates)+len(l.Concurrencies) == 0 && l.Search == nil }

const (
	defaultAttainment = 90
	defaultTolerance  = 5
)

func (w *Workload) complete(shared Loads) error {
	own := w.Run.Workload
	if w.Loads.empty() && own.Rate == 0 && own.Concurrency == 0 {
		w.Loads = shared
	}
	switch {
	case w.Run.Server.Servers()[0] != "":
		return errors.New("url belongs to a server")
	case own.Rate != 0 && (len(w.Loads.Rates) > 0 || w.Loads.Search != nil):
		return errors.New("give rate, or rates or search, but not both")
	case own.Concurrency != 0 && len(w.Loads.Concurrencies) > 0:
		return errors.New("give concurrency or concurrencies, but not both")
	}
	return cmp.Or(checkLevels("rates", w.Loads.Rates), checkLevels("concurrencies", w.Loads.Concurrencies), w.completeSearch())
}

func checkLevels[T int | float64](key string, levels []T) error {
	for _, level := range levels {
		v := float64(level)
		if v <= 0 || math.IsNaN(v) || math.IsInf(v, 0) {
			return fmt.Errorf("%s must be numbers above zero, not %v", key, level)
		}
	}
	return once(key, levels)
}

func (w *Workload) completeSearch() error {
	s, figures := w.Loads.Search, &w.Run.Figures
	if s == nil {
		return nil
	}
	s.Start, s.Tolerance = cmp.Or(s.Start, math.Sqrt(s.From*s.To)), cmp.Or(s.Tolerance, defaultTolerance)
	figures.Attainment = cmp.Or(figures.Attainment, defaultAttainment)
	switch {
	case figures.Objective.IsZero():
		return errors.New(`search needs an objective, such as "objective: ttft=500ms,tpot=50ms"`)
	case !(0 < s.From && s.From < s.To && s.To <= math.MaxInt32):
		return errors.New(`search needs the lowest and the highest rate to try, as in "search: {from: 1, to: 50}"`)
	case !(s.From <= s.Start && s.Start <= s.To):
		return errors.New("the start of a search must lie between from and to")
	case !(s.Tolerance > 0):
		return errors.New("the tolerance of a search must be above zero")
	}
	return nil
}
