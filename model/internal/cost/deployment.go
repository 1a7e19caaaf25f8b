package cost

import (
	"stepcheck/model/internal/arch"
	"stepcheck/model/internal/vllm"
)

// A Deployment is what a step's time depends on besides its batch. Package model documents its settings.
type Deployment struct {
	Model        *arch.Model
	Quantization arch.Quantization
	Device       Device
	Family       Family
	arch.Split

	KVBits, ActivationBits  int
	Sync, Eager, NoHostTime bool
	Picks                   vllm.Picks

	KV       arch.KVFormat
	PP       int
	AllToAll string
	Draft    *arch.Model // nil if nothing drafts on the device
	Drafted  int         // tokens for each request

	kernels *kernelSet // in place of the usual ones for latent and sparse attention
}

// A Device has the fields of model.Device, which converts to it.
type Device struct {
	ID, Name, Family                           string
	BF16TFLOPS, FP8TFLOPS, INT8TOPS, FP4TFLOPS float64
	MemoryGB, BandwidthGBs                     float64
	Link                                       string
	LinkGBs, Watts                             float64
	NodeSize                                   int
	NetworkGBs                                 float64
}

// plainPeak is the rate for unquantised values.
func (d *Deployment) plainPeak() float64 {
	return d.Device.BF16TFLOPS * 1e12 * 16 / float64(d.ActivationBits)
}

func (d *Deployment) activationBytes() float64 { return float64(d.ActivationBits) / 8 }
