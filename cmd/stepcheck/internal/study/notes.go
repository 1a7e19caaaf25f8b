package study

import (
	"fmt"
	"slices"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/target"
	"stepcheck/report/project"
)

func (s *Study) notef(format string, args ...any) {
	s.Notes = append(s.Notes, fmt.Sprintf(format, args...))
}

// noteTargets tells how the targets were treated. reasons has, for each, why it got less
// of the calibration than the source, or "".
func (s *Study) noteTargets(reasons []string) {
	const mostNamed = 8
	note := func(text string, applies func(i int, d *model.Deployment) bool) {
		which := lo.FilterMap(s.targets, func(t target.Target, i int) (string, bool) { return t.Text, applies(i, s.Targets[i].Deployment) })
		if len(which) > mostNamed {
			which = append(which[:mostNamed-1], fmt.Sprintf("and %d more", len(which)-mostNamed+1))
		}
		if len(which) > 0 {
			s.notef("%s: %s.", text, strings.Join(which, "; "))
		}
	}
	for _, reason := range lo.Compact(lo.Uniq(reasons)) {
		note("Since "+reason+", the defaults stand in on both sides of these speed-ups", func(i int, _ *model.Deployment) bool { return reasons[i] == reason })
	}
	source := s.Source.Deployment
	bases := lo.Map(s.Targets, func(t project.Target, _ int) string { return transferErrorOf(*source, *t.Deployment).basis })
	for _, basis := range lo.Compact(lo.Uniq(bases)) {
		note(basis, func(i int, _ *model.Deployment) bool { return bases[i] == basis })
	}
	note("These devices have no faster arithmetic for the weights' format, so it only saves them bytes", func(_ int, d *model.Deployment) bool {
		narrow := slices.Contains([]string{"fp8", "int8", "nvfp4"}, d.WeightBits)
		return narrow && d.PeakFLOPS() <= 1e12*d.Device.BF16TFLOPS && (d.Device.ID != source.Device.ID || d.WeightBits != source.WeightBits)
	})
	note("All-reduce among more than two PCIe cards varies tenfold between hosts, which the range does not cover", func(_ int, d *model.Deployment) bool {
		return d.Device.Link == "pcie" && d.TP > 2 && (d.TP > source.TP || source.Device.Link != "pcie")
	})
	note("Each engine keeps the source's batches, so these targets serve another load in all; compare tok/s/GPU, or use whatif", func(_ int, d *model.Deployment) bool {
		return d.DP != source.DP || d.PP != source.PP
	})
	note("A decode keeps its tokens, so only the drafter's time changes, and not what speculation gains; use whatif", func(_ int, d *model.Deployment) bool {
		return d.Speculation.Tokens != source.Speculation.Tokens
	})
	note("The source ran without CUDA graphs, and so do these targets, unless they say eager=false", func(i int, d *model.Deployment) bool {
		return d.Eager && !s.targets[i].Eager.Known && d.Device.Family != source.Device.Family
	})
}
