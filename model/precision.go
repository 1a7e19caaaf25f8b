package model

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"stepcheck/model/document"
	"stepcheck/model/internal/arch"
	"stepcheck/model/internal/cost"
)

// setPrecision settles the formats of the activations, the weights and the cache.
func (d *Deployment) setPrecision(spec Spec) (err error) {
	switch dtype := strings.TrimPrefix(strings.ToLower(spec.DType), "torch."); dtype {
	case "", "auto", "bfloat16", "float16", "half", "bf16", "fp16":
		d.ActivationBits = 16
	case "float32", "float", "fp32":
		d.ActivationBits = 32
	default:
		return document.Unknown("dtype", dtype, []string{"bfloat16", "float16", "float32"})
	}
	stated := strings.ToLower(spec.WeightBits)
	// Unquantised weights and activations are of one type, so stating either states both.
	if format, err := arch.ParseFormat(stated); err == nil && format == (arch.Format{}) {
		d.ActivationBits = 16
	} else if stated == "32" {
		d.ActivationBits = 32
	}
	d.WeightBits, err = d.weightFormat(stated)
	if err != nil {
		return err
	}
	format, err := d.statedKVFormat(strings.ToLower(spec.KVBits))
	d.KVBits, d.KVFormat = format.Bits, format.Name
	return err
}

// weightFormat settles a stated width or method against what the checkpoint says.
func (d *Deployment) weightFormat(stated string) (string, error) {
	own, plain := &d.Model.shape.Quantization, strconv.Itoa(d.ActivationBits)
	unstated := slices.Contains([]string{"", "auto", "none"}, stated)
	vague := unstated || arch.IsMethod(stated)
	doubted := d.Model.guessedFormat && arch.HasAnyWidth(stated) // another tool than the namesake's may have quantised it
	switch {
	case vague && own.Unread != nil:
		return "", fmt.Errorf("%s: %w; state the nearest weight bits (-w 16, 8 or 4) to model it as that", d.Model.Name, own.Unread)
	case own.Name() != "" && (vague || own.IsCalled(stated)) && !doubted:
		return own.Name(), nil // the checkpoint is more exact
	case unstated || stated == "32":
		return plain, nil
	case arch.HasAnyWidth(stated):
		return "", fmt.Errorf("the quantisation %q does not tell the weights' width; state the weight bits with -w, or give the checkpoint's config.json", stated)
	}
	format, err := arch.ParseFormat(stated)
	return cmp.Or(format.Name, plain), err
}

func (d *Deployment) statedKVFormat(stated string) (arch.KVFormat, error) {
	m := d.Model.shape
	switch {
	case stated != "" && stated != "auto":
		return arch.ParseKVFormat(stated)
	case m.Quantization.KV8 || slices.ContainsFunc(m.Attention, arch.Attention.Compressed):
		return arch.KVFormat{Bits: 8}, nil
	}
	return arch.KVFormat{Bits: d.ActivationBits}, nil
}

// kvFormat is the named format, unless an edit has given KVBits another width.
func (d Deployment) kvFormat() arch.KVFormat {
	if d.KVFormat != "" {
		named, err := arch.ParseKVFormat(d.KVFormat)
		if err == nil && named.Bits == d.KVBits {
			return named
		}
	}
	return arch.KVFormat{Bits: d.KVBits}
}

// quantization is the checkpoint's own, unless WeightBits names another format.
func (d Deployment) quantization() (arch.Quantization, error) {
	m := d.Model.shape
	switch d.WeightBits {
	case "", m.Quantization.Name():
		return m.Quantization, nil
	case "32":
		return arch.Quantization{}, nil
	}
	format, err := arch.ParseFormat(d.WeightBits)
	return m.Quantize(format), err
}

// PeakFLOPS is the datasheet rate of one device's fastest unit that can multiply by the
// weights. [NewIdealCost] multiplies at that rate.
func (d Deployment) PeakFLOPS() float64 {
	peak := 0.0
	for name := range strings.SplitSeq(d.WeightBits, "+") {
		format, _ := arch.ParseFormat(name) // float32 has no format
		peak = max(peak, cost.PeakFLOPS(cost.Device(d.Device), d.ActivationBits, format))
	}
	return peak
}
