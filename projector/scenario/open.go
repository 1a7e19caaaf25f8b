package scenario

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/perfmodel"
	"stepcheck/projector/target"
)

// An OpenServer is a Server with the performance models that were opened for it. Close it after use.
type OpenServer struct {
	Server
	Model        *perfmodel.Projector
	prefillModel *perfmodel.Projector
}

// Open is NewServer for what a target makes of the given settings, over what a log says of its
// source. It opens the projectors that the flags choose, and any prefill replicas.
func Open(flags perfmodel.Flags, t target.Target, source model.Spec, given model.Spec, warn perfmodel.Warn) (*OpenServer, error) {
	given = t.Over(given)
	err := given.Check()
	if err != nil {
		return nil, err
	}
	if given.PrefillReplicas.Value == 0 && given.PrefillTP+given.PrefillDP > 0 {
		return nil, errors.New("prefill-tp and prefill-dp describe prefill replicas, so give prefill-replicas too")
	}
	s, err := openPool(flags, t, source, given, warn)
	if err != nil || given.PrefillReplicas.Value == 0 {
		return s, err
	}
	t.Spec = model.Spec{TP: given.PrefillTP, DP: cmp.Or(given.PrefillDP, 1), PP: 1, Replicas: given.PrefillReplicas.Value}.Over(given)
	t.Typed = lo.OmitBy(t.Typed, func(key, _ string) bool { return slices.Contains([]string{"tp", "dp", "pp"}, target.Normal(key)) })
	prefill, err := openPool(flags, t, source, t.Spec, warn)
	if err == nil {
		s.Prefill, s.prefillModel = &prefill.Server, prefill.Model
		s.Margin = withPrefill(s.Margin, prefill.Margin)
		err = s.WarnIfUntold(prefill.Spec, "prefill and decode replicas", warn)
	}
	if err == nil && s.Deployment != nil && s.Deployment.Device.Bandwidth(s.Devices()) == 0 {
		err = fmt.Errorf("%s states no link or network that could carry the KV cache among %d devices", s.Deployment.Device.ID, s.Devices())
	}
	if err == nil && s.Deployment == nil {
		err = warn(model.Warning{Kind: "KV transfer unknown", Message: "the KV cache is taken to reach a decode replica at once, since the model or the device is not known"})
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("prefill replicas: %w", err), s.Close())
	}
	return s, nil
}

func openPool(flags perfmodel.Flags, t target.Target, source model.Spec, given model.Spec, warn perfmodel.Warn) (*OpenServer, error) {
	spec := WithBudgets(given.Over(source))
	p, err := flags.OpenTarget(t, spec, func(w model.Warning) error {
		if w.Kind == "does not fit" && given.BlocksOverride == 0 {
			return nil // NewServer has more to say
		}
		return warn(w)
	})
	if err != nil {
		return nil, err
	}
	s, err := NewServer(spec, p.Deployment, p.Projector, given)
	if err == nil && p.Deployment == nil && given.BlocksOverride == 0 {
		err = warn(model.Warning{Kind: "KV capacity unknown", Message: fmt.Sprintf(
			"the KV cache is taken to hold %d tokens, since the model or the device is not known; set it with --num-gpu-blocks-override", s.KVTokens)})
	}
	if err != nil {
		return nil, errors.Join(err, p.Close())
	}
	s.Price = t.Price.Value
	if p.Cost != nil && !flags.Ideal {
		s.Margin = p.Deployment.Margin()
	}
	return &OpenServer{Server: s, Model: p}, nil
}

// WarnIfUntold warns if an external model cannot tell the server's deployment from another. both names the two.
func (s *OpenServer) WarnIfUntold(other model.Spec, both string, warn perfmodel.Warn) error {
	name := s.Model.Untold(s.Spec, other)
	if name == "" {
		return nil
	}
	return warn(model.Warning{Kind: "setting not passed on", Message: fmt.Sprintf(
		"%s differ in %s, but not their steps' times, since the model's template has no {%[2]s}", both, name)})
}

// Close ends an external model's processes.
func (s *OpenServer) Close() error {
	if s.prefillModel == nil {
		return s.Model.Close()
	}
	return errors.Join(s.Model.Close(), s.prefillModel.Close())
}

// String describes the server in two lines.
func (s *OpenServer) String() string {
	what := s.Model.Name
	if s.Deployment != nil {
		what = s.Deployment.String() + "; model: " + what
	}
	return fmt.Sprintf("%s\n%d tokens and %d requests a step, KV cache of %d tokens",
		what, s.Limits.TokenBudget, s.Limits.MaxRequests, s.KVTokens)
}
