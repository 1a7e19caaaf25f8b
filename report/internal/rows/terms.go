package rows

import (
	"slices"
	"strconv"
	"strings"

	"stepcheck/model"
	"stepcheck/model/stats"
)

// termColumns are the columns of a model's own terms, which come last in iterations.csv: one
// for each term of the first estimate, and one that lists any others.
type termColumns []string

// newTermColumns returns the columns for a first estimate, and what they add to the header.
func newTermColumns(e *model.Estimate, header string) (columns termColumns, added string) {
	if e.Breakdown.Total() > 0 {
		return nil, ""
	}
	taken := strings.Split(header, ",")
	for name := range e.Terms() {
		title := name + "_s"
		for slices.Contains(taken, title) {
			title = "term_" + title
		}
		if len(columns) < stats.MaxTerms {
			columns, taken = append(columns, name), append(taken, title)
			added += "," + text(title)
		}
	}
	if columns == nil {
		return nil, ""
	}
	return columns, added + ",more_terms"
}

func (c termColumns) write(f *file, e *model.Estimate) {
	if c == nil {
		return
	}
	values := make([]model.Optional[float64], len(c))
	var more []string
	for name, seconds := range e.Terms() {
		i := slices.Index(c, name)
		if i >= 0 {
			values[i] = model.Some(seconds)
		} else {
			more = append(more, name+"="+strconv.FormatFloat(seconds, 'g', 9, 64))
		}
	}
	for _, v := range values {
		f.numberIf(v.Known, v.Value)
	}
	f.raw(text(strings.Join(more, "; ")))
}
