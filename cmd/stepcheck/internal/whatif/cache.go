package whatif

import (
	"fmt"
	"math"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/target"
)

// noteCache says when the source's KV cache is not the size that its settings would give. A target
// whose cache is worked out anew then gains or loses that difference, whatever it changes.
func (q Question) noteCache(a *Answer) error {
	resized := lo.Filter(a.usable(), func(o *Outcome, _ int) bool { return o.sizedAnew && o.kvTokens != a.Source.kvTokens })
	if len(resized) == 0 {
		return nil
	}
	unsized := *q.Source
	unsized.Settings.BlocksOverride = 0
	usual, err := unsized.Open(target.Target{}, ignoreWarning)
	if err != nil {
		return nil //nolint:nilerr // there is no usual size to compare with
	}
	if usual.Deployment != nil && math.Abs(float64(a.Source.kvTokens)/float64(usual.KVTokens)-1) > largeMiss {
		a.Notes = append(a.Notes, fmt.Sprintf("The source's KV cache holds %s tokens, where its settings leave room for %s. "+
			"These targets get all their room, which may explain their change, unless they say num-gpu-blocks-override: %s.",
			human.Count(a.Source.kvTokens), human.Count(usual.KVTokens), labels(resized)))
	}
	return usual.Close()
}

func ignoreWarning(model.Warning) error { return nil }
