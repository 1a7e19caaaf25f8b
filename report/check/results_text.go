package check

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"stepcheck/model/human"
	"stepcheck/report/table"
)

// WriteText writes the report for a terminal.
func (r *ResultsReport) WriteText(w io.Writer) error {
	var text strings.Builder
	text.WriteString(human.Wrap("", human.TerminalText(r.verdict())) + "\n")
	tables := []table.Table{r.deviceTable(), r.speedupTable()}
	for _, label := range r.by {
		tables = append(tables, r.labelTable(label))
	}
	for _, t := range tables {
		if len(t.Rows) > 0 {
			text.WriteString(t.String() + "\n")
		}
	}
	_, err := io.WriteString(w, strings.TrimSuffix(text.String(), "\n")+r.conclusion())
	return err
}

func (r *ResultsReport) verdict() string {
	var parts []string
	for _, v := range r.Runs {
		all := v.whole()
		if all.Steps > 0 {
			parts = append(parts, fmt.Sprintf("%s for %s", human.Percent(all.MAPEPct), v.Name))
		}
	}
	if len(parts) == 0 {
		return "No result could be projected."
	}
	text := fmt.Sprintf("On %s, the MAPE is %s.", human.Plural(len(r.Results), "result"), strings.Join(parts, ", "))
	w := r.Winners
	if w.Clear > 0 {
		text += fmt.Sprintf(" The model picks the slower device in %d of %s with a clear winner.", w.Wrong, human.Plural(w.Clear, "pair"))
	}
	return text
}

func errorHeader(first string) []string {
	header := []string{first, "results"}
	for _, f := range figures {
		header = append(header, f.name+" MAPE", "bias")
	}
	return header
}

func errorCells(g Group) []string {
	if g.Steps == 0 {
		return []string{human.Missing, human.Missing}
	}
	return []string{human.Percent(g.MAPEPct), human.Signed(g.BiasPct)}
}

// groupIn returns a figure's accuracy on a device, or on a pair of them.
func (r *ResultsReport) groupIn(name, device string) Group {
	at := slices.IndexFunc(r.Runs, func(v Verdict) bool { return v.Name == name })
	if at < 0 {
		return Group{}
	}
	return r.Runs[at].find(Group{Phase: device})
}

func (r *ResultsReport) deviceTable() table.Table {
	t := table.Table{Header: errorHeader("device")}
	add := func(device string, results int) {
		row := []string{device, human.Count(results)}
		for _, f := range figures {
			row = append(row, errorCells(r.groupIn(f.name, device))...)
		}
		t.Add(row...)
	}
	counts := map[string]int{}
	for _, result := range r.Results {
		counts[result.Device]++
	}
	for device, n := range sorted(counts) {
		add(device, n)
	}
	if len(counts) > 1 {
		add(whole, len(r.Results))
	}
	return t
}

func (r *ResultsReport) speedupTable() table.Table {
	t := table.Table{Header: []string{"speed-up in TPOT", "pairs", "measured", "projected", "MAPE", "bias", "wrong winner"}}
	for _, s := range r.Speedups {
		t.Add(slices.Concat(
			[]string{s.Devices, human.Count(s.Pairs), fmt.Sprintf("%.2fx", s.Measured), fmt.Sprintf("%.2fx", s.Projected)},
			errorCells(r.groupIn(speedupName, s.Devices)),
			[]string{fmt.Sprintf("%d of %d", s.Wrong, s.Clear)})...)
	}
	return t
}

func (r *ResultsReport) labelTable(label string) table.Table {
	t := table.Table{Header: errorHeader(label)}
	for _, e := range r.Errors {
		if e.Label != label {
			continue
		}
		row := []string{e.Value, human.Count(e.Results)}
		for _, f := range figures {
			row = append(row, errorCells(e.Figures[f.key])...)
		}
		t.Add(row...)
	}
	return t
}
