package model

import (
	"cmp"
	"fmt"
	"io"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/document"
	"stepcheck/model/human"
	"stepcheck/model/internal/arch"
)

// An Architecture is a language model's shapes, and how its checkpoint is quantised.
// Get one from [LookupModel] or [ReadConfig].
type Architecture struct {
	Name   string
	shape  *arch.Model
	draft  *Architecture
	origin arch.Origin
}

// Models lists the catalogue.
func Models() []Architecture {
	return lo.Map(arch.Names(), func(name string, _ int) Architecture { return lo.Must(LookupModel(name)) })
}

func (a Architecture) from(checkpoint string) Architecture {
	a.origin = arch.Origin{Checkpoint: checkpoint, CheckpointFormat: a.shape.Quantization.Name()}
	return a
}

// LookupModel finds a model in the catalogue, by its name or its Hugging Face id. An id that only
// resembles a known one gets its shapes, but no limit on a request's length.
func LookupModel(name string) (Architecture, error) {
	m, ok := arch.Find(name)
	if !ok {
		return Architecture{}, document.Unknown("model", name, arch.Names())
	}
	return Architecture{Name: m.Name, shape: m.Model, origin: m.Origin}, nil
}

// ReadConfig reads a Hugging Face config.json. quantConfig is the hf_quant_config.json
// beside it, or nil. A model that cannot be modelled is an error that names the feature.
func ReadConfig(name string, config, quantConfig io.Reader) (Architecture, error) {
	data, err := document.ReadAll(config)
	sidecar, sidecarErr := document.ReadAll(cmp.Or[io.Reader](quantConfig, strings.NewReader("")))
	if err != nil || sidecarErr != nil {
		return Architecture{}, cmp.Or(err, sidecarErr)
	}
	shape, err := arch.Read(data, sidecar)
	return Architecture{Name: name, shape: shape}, err
}

// Parameters counts the text model's parameters, and those that one token uses.
func (a Architecture) Parameters() (total, active int64) { return a.shape.Parameters() }

// HasExperts reports whether it is an MoE model.
func (a Architecture) HasExperts() bool { return a.shape.Experts.Layers > 0 }

// MaxLength is the most tokens of a request that the config states, or 0 if it states none.
func (a Architecture) MaxLength() int { return a.shape.MaxLength }

// Layers describes the model's layers, one line for each kind.
func (a Architecture) Layers() []string {
	var lines human.Notes
	m, r, e := a.shape, a.shape.Recurrent, a.shape.Experts
	for _, at := range m.Attention {
		lines.AddIf(true, "%d x %s", at.Layers, describeAttention(at))
	}
	lines.AddIf(r.Layers > 0, "%d x recurrent: %d heads with a state of %d x %d", r.Layers, r.Heads, r.HeadDim, r.StateDim)
	for _, w := range m.MLP.Widths {
		lines.AddIf(true, "%d x MLP: %d to %d wide", w.Layers, m.Hidden, w.Width)
	}
	lines.AddIf(len(m.Linears) > 0, "%d x linear: in place of a block", len(m.Linears))
	lines.AddIf(e.Layers > 0, "%d x experts: %d of %d, each %d to %d wide", e.Layers, e.TopK, e.Count, e.Hidden, e.Width)
	if e.SharedWidth > 0 {
		lines[len(lines)-1] += fmt.Sprintf(", and %d shared", e.SharedWidth)
	}
	lines.AddIf(m.Streams > 0, "%d x hyper-connections: %d streams", m.Blocks(), m.Streams)
	return lines
}

func describeAttention(a arch.Attention) string {
	var parts human.Notes
	x := a.Index
	parts.AddIf(a.Compression > 0, "compressed ")
	parts.AddIf(a.Compression == 0 && a.Window > 0, "local ")
	parts.AddIf(x.TopK > 0, "sparse ")
	parts.AddIf(a.Latent(), "latent attention: %d heads on %d cached values", a.Heads, a.CachedValues(1))
	parts.AddIf(!a.Latent(), "attention: %d heads of %d on %d KV heads", a.Heads, a.KeyDim, a.KVHeads)
	parts.AddIf(a.Chunked, ", in chunks of %d", a.Window)
	parts.AddIf(!a.Chunked && a.Window > 0, ", in a window of %d", a.Window)
	parts.AddIf(a.Compression > 0, " and on one key for %d tokens", a.Compression)
	parts.AddIf(x.Heads > 0, "; an indexer of %d heads picks %d keys", x.Heads, x.TopK)
	parts.AddIf(x.Heads == 0 && x.TopK > 0, "; an earlier layer's indexer picks %d keys", x.TopK)
	parts.AddIf(a.Borrowed, "; reads an earlier layer's cache")
	return strings.Join(parts, "")
}
