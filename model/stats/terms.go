package stats

import "stepcheck/model"

// MaxTerms bounds the names that are kept, for a model that makes up new ones as it goes.
const MaxTerms = 64

// Terms sums the seconds of each term of some estimates.
type Terms map[string]float64

// Add adds an estimate's terms, and reports whether it has any.
func (t *Terms) Add(e *model.Estimate) (found bool) {
	for name, seconds := range e.Terms() {
		t.add(name, seconds)
		found = true
	}
	return found
}

// Merge adds other.
func (t *Terms) Merge(other Terms) {
	for name, seconds := range other {
		t.add(name, seconds)
	}
}

func (t *Terms) add(name string, seconds float64) {
	if *t == nil {
		*t = Terms{}
	}
	_, known := (*t)[name]
	if known || len(*t) < MaxTerms {
		(*t)[name] += seconds
	}
}
