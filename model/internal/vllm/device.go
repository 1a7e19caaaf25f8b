package vllm

import (
	"cmp"
	"math"
	"slices"
	"strings"
)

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

// The kinds of link between devices.
const (
	Switch = "switch"
	PCIe   = "pcie"
	Mesh   = "mesh"
	Torus  = "torus"
)

// A platform is the devices for which vLLM makes the same choices.
type platform int

const (
	olderCUDA platform = iota + 1 // Ampere, Ada and RTX Blackwell
	hopper
	blackwell
	rocm
	tpu
	cpu
)

var platforms = map[string]platform{
	"ampere": olderCUDA, "ampere-gddr": olderCUDA, "ada": olderCUDA, "geforce": olderCUDA, "blackwell-gddr": olderCUDA, "gb10": olderCUDA, "l20": olderCUDA,
	"hopper": hopper, "h20": hopper, "blackwell": blackwell, "cdna": rocm, "cdna4": rocm, "tpu": tpu, "cpu": cpu,
}

func (d Device) on(these ...platform) bool { return slices.Contains(these, platforms[d.Family]) }

// is reports whether the device's name has the word, which is how vLLM tells too.
func (d Device) is(word string) bool {
	return strings.Contains(strings.ToLower(d.ID+" "+d.Name), word)
}

// InNode is how many of some devices share one node. A device that states no node size has one for all.
func (d Device) InNode(devices int) int { return min(devices, cmp.Or(d.NodeSize, devices)) }

// Nodes is how many nodes some devices take.
func (d Device) Nodes(devices int) float64 {
	return math.Ceil(float64(devices) / float64(d.InNode(devices)))
}

// LinkBandwidth is what one of some devices can send to the others in its node, in bytes a second.
func (d Device) LinkBandwidth(devices int) float64 {
	devices, links := max(2, d.InNode(devices)), 1
	switch d.Link {
	case Mesh:
		links = min(devices-1, 7) // boards hold eight devices
	case Torus:
		links = min(devices/2, 4)
	}
	return float64(links) * d.LinkGBs * 1e9
}

// Bandwidth is the peak at which one of some devices sends to the farthest, in bytes a second.
func (d Device) Bandwidth(devices int) float64 {
	if d.Nodes(devices) > 1 {
		return d.NetworkGBs * 1e9
	}
	return d.LinkBandwidth(devices)
}

func (d Device) inRack() bool { return d.NodeSize > 16 && d.on(blackwell) }

// PerHost is how many devices one machine has. A rack's NVLink joins many machines of four.
func (d Device) PerHost() int {
	if d.inRack() {
		return 4
	}
	return cmp.Or(d.NodeSize, 8)
}

// Selector is the variable that gives a server some of a host's devices.
func (d Device) Selector() string {
	others := map[string]string{"battlemage": "ZE_AFFINITY_MASK", "gaudi": "HABANA_VISIBLE_MODULES", "tpu": "TPU_VISIBLE_CHIPS"}
	return cmp.Or(others[d.Family], "CUDA_VISIBLE_DEVICES")
}
