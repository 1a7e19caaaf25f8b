package project

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report/page"
	"stepcheck/report/table"
)

// WriteText writes the summary for a terminal.
func (p *Projection) WriteText(w io.Writer) error {
	var b strings.Builder
	for _, fact := range p.facts() {
		b.WriteString(human.Wrap(fmt.Sprintf("%-11s", fact.Name), human.TerminalText(fact.Value)))
	}
	if p.Simulated {
		b.WriteString(page.SimulatedNote + "\n")
	}
	fmt.Fprintf(&b, "\n%s\n%s\n%s\n", human.Wrap("", human.TerminalText(p.verdict())), p.mainTable(), p.stepTable())
	for _, note := range p.Notes {
		b.WriteString(human.Wrap("note: ", human.TerminalText(note)))
	}
	_, err := io.WriteString(w, b.String())
	return err
}

func (p *Projection) outcomes() []Outcome { return append([]Outcome{p.Source}, p.Targets...) }

func (p *Projection) facts() []page.Fact {
	return []page.Fact{
		{Name: "log", Value: fmt.Sprintf("%s: %s, detail %s, clock %s", p.Log, human.Plural(p.Steps, "step"), p.Detail, p.Clock)},
		{Name: "source", Value: cmp.Or(p.Source.Deployment, fmt.Sprintf("%d x %s", p.Source.TP, cmp.Or(p.Source.Device, "an unnamed device")))},
		{Name: "projector", Value: fmt.Sprintf("%s; off by %s on the source's steps", p.Projector, human.Percent(p.ErrorPct))},
	}
}

func times(factor float64) string { return human.Number(factor) + "x" }

func (o Outcome) speedupRange() string {
	if o.SpeedupLow == o.SpeedupHigh {
		return "exact"
	}
	return human.Number(o.SpeedupLow) + " to " + human.Number(o.SpeedupHigh)
}

func (o Outcome) fits() string {
	switch {
	case !o.Fits.Known:
		return "unknown"
	case o.Fits.Value:
		return "yes"
	case o.Memory.WeightsFit:
		return "no: KV"
	}
	return "no: weights"
}

func (p *Projection) mainTable() table.Table {
	t := table.Table{Header: []string{"target", "tp", "fits", "total", "speed-up", "range", "tok/s/GPU", "bound"}, Left: []int{2, 7}}
	withPrice := slices.ContainsFunc(p.outcomes(), func(o Outcome) bool { return o.Price.Known })
	if withPrice {
		t.Header = append(t.Header, "cost/M tok")
	}
	for _, o := range p.outcomes() {
		row := []string{o.Label, strconv.Itoa(o.TP), o.fits(), human.Seconds(o.TotalS), times(o.Speedup), o.speedupRange(),
			human.Number(o.TokensPerSPerGPU), string(o.Bound.Or(human.Missing))}
		if o.CostPerMillionTokens.Known {
			row = append(row, human.Number(o.CostPerMillionTokens.Value))
		} else if withPrice {
			row = append(row, human.Missing)
		}
		t.Add(row...)
	}
	return t
}

// stepTable has the mean step of each phase, and the gain from doubling each resource.
func (p *Projection) stepTable() table.Table {
	t := table.Table{Header: []string{"target"}}
	phases := p.phaseNames()
	for _, phase := range phases {
		t.Header = append(t.Header, phase+" step")
	}
	if p.Source.Sensitivity != nil {
		t.Header = append(t.Header, "2x FLOP/s", "2x bandwidth", "2x link")
	}
	for _, o := range p.outcomes() {
		row := []string{o.Label}
		for _, phase := range phases {
			row = append(row, human.Seconds(o.Phases[phase].StepS))
		}
		s := o.Sensitivity
		if s != nil && p.Source.Sensitivity != nil {
			row = append(row, times(s.FLOPs), times(s.Bandwidth), times(s.Link))
		}
		t.Add(row...)
	}
	return t
}

func (p *Projection) phaseNames() (names []string) {
	for phase := range model.Phase(model.NumPhases) {
		_, ok := p.Source.Phases[phase.String()]
		if ok {
			names = append(names, phase.String())
		}
	}
	return names
}

func gibibytes(n int64) string { return human.Number(float64(n)/(1<<30)) + " GiB" }
