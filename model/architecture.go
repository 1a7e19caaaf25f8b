package model

import (
	"cmp"
	"fmt"
	"io"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model/document"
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

// MaxLength is the most tokens of a request that the config states, or 0 if it states none.
func (a Architecture) MaxLength() int { return a.shape.MaxLength }

// Layers describes the model's layers, one line for each kind.
func (a Architecture) Layers() []string {
	var lines []string
	add := func(layers int, format string, args ...any) {
		if layers > 0 {
			lines = append(lines, fmt.Sprintf("%d x ", layers)+fmt.Sprintf(format, args...))
		}
	}
	m := a.shape
	for _, at := range m.Attention {
		add(at.Layers, "%s", describeAttention(at))
	}
	r, e := m.Recurrent, m.Experts
	add(r.Layers, "recurrent: %d heads with a state of %d x %d", r.Heads, r.HeadDim, r.StateDim)
	for _, w := range m.MLP.Widths {
		add(w.Layers, "MLP: %d to %d wide", m.Hidden, w.Width)
	}
	add(len(m.Linears), "linear: in place of a block")
	shared := ""
	if e.SharedWidth > 0 {
		shared = fmt.Sprintf(", and %d shared", e.SharedWidth)
	}
	add(e.Layers, "experts: %d of %d, each %d to %d wide%s", e.TopK, e.Count, e.Hidden, e.Width, shared)
	if m.Streams > 0 {
		add(m.Blocks(), "hyper-connections: %d streams", m.Streams)
	}
	return lines
}

func describeAttention(a arch.Attention) string {
	var b strings.Builder
	switch {
	case a.Compression > 0:
		b.WriteString("compressed ")
	case a.Window > 0:
		b.WriteString("local ")
	}
	if a.Index.TopK > 0 {
		b.WriteString("sparse ")
	}
	if a.Latent() {
		fmt.Fprintf(&b, "latent attention: %d heads on %d cached values", a.Heads, a.CachedValues(1))
	} else {
		fmt.Fprintf(&b, "attention: %d heads of %d on %d KV heads", a.Heads, a.KeyDim, a.KVHeads)
	}
	if a.Chunked {
		fmt.Fprintf(&b, ", in chunks of %d", a.Window)
	} else if a.Window > 0 {
		fmt.Fprintf(&b, ", in a window of %d", a.Window)
	}
	if a.Compression > 0 {
		fmt.Fprintf(&b, " and on one key for %d tokens", a.Compression)
	}
	if a.Index.Heads > 0 {
		fmt.Fprintf(&b, "; an indexer of %d heads picks %d keys", a.Index.Heads, a.Index.TopK)
	} else if a.Index.TopK > 0 {
		fmt.Fprintf(&b, "; an earlier layer's indexer picks %d keys", a.Index.TopK)
	}
	if a.Borrowed {
		b.WriteString("; reads an earlier layer's cache")
	}
	return b.String()
}
