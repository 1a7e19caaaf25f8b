package check

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/human"
)

// movedTerms returns a finding that names the terms whose sums differ from the baseline's,
// the largest change first, or none. Both scores are of the same steps.
func movedTerms(now, then *Score) []Finding {
	if now.Terms == nil || then.Terms == nil || now.whole().Steps != then.whole().Steps {
		return nil
	}
	change := func(name string) float64 { return math.Abs(now.Terms[name] - then.Terms[name]) }
	names := lo.UniqKeys(now.Terms, then.Terms)
	slices.SortFunc(names, func(a, b string) int { return cmp.Or(cmp.Compare(change(b), change(a)), cmp.Compare(a, b)) })
	var moves []string
	for _, name := range names {
		switch is, was := now.Terms[name], then.Terms[name]; {
		case 100*change(name) <= leastMove*math.Abs(was):
		case was == 0:
			moves = append(moves, name+" is new")
		case is == 0:
			moves = append(moves, name+" is gone")
		default:
			moves = append(moves, name+" "+human.Signed(100*(is/was-1)))
		}
	}
	if moves == nil {
		return nil
	}
	return []Finding{now.whole().finding(kindTerms, "%s", strings.Join(moves, ", "))}
}
