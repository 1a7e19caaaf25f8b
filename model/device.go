package model

import (
	"bytes"
	"cmp"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/samber/lo"

	"stepcheck/model/document"
	"stepcheck/model/internal/cost"
	"stepcheck/model/internal/vllm"
)

// A Device is an accelerator's datasheet. Copy one and edit it to study hardware that
// does not exist. Rates are dense, not sparse, and zero where the device has no such unit.
type Device struct {
	ID     string `json:"id" yaml:"id"`
	Name   string `json:"name" yaml:"name"`
	Family string `json:"family" yaml:"family"` // chooses the default efficiencies

	BF16TFLOPS float64 `json:"bf16_tflops" yaml:"bf16_tflops"`
	FP8TFLOPS  float64 `json:"fp8_tflops,omitempty" yaml:"fp8_tflops"`
	INT8TOPS   float64 `json:"int8_tops,omitempty" yaml:"int8_tops"`
	FP4TFLOPS  float64 `json:"fp4_tflops,omitempty" yaml:"fp4_tflops"`

	MemoryGB     float64 `json:"memory_gb" yaml:"memory_gb"`         // that the driver reports, in 2^30 bytes
	BandwidthGBs float64 `json:"bandwidth_gbs" yaml:"bandwidth_gbs"` // in 10^9 bytes a second

	Link    string  `json:"link,omitempty" yaml:"link"`         // "switch", "pcie", "mesh" or "torus"
	LinkGBs float64 `json:"link_gbs,omitempty" yaml:"link_gbs"` // one way; on a mesh or torus, to one neighbour
	Watts   float64 `json:"watts,omitempty" yaml:"watts"`       // the power limit; it does not enter a projection

	// NodeSize is how many devices the link joins: a server's, or an NVLink rack's. With 0 it joins any number.
	NodeSize   int     `json:"node_size,omitempty" yaml:"node_size"`
	NetworkGBs float64 `json:"network_gbs,omitempty" yaml:"network_gbs"` // between nodes, one way, for each device
}

const deviceSchema = "stepcheck.device/1"

//go:embed devices.csv
var deviceTable string

type deviceEntry struct {
	Device
	aliases []string
	source  string
}

var deviceEntries = sync.OnceValue(func() (entries []deviceEntry) {
	for _, line := range strings.Split(strings.TrimSpace(deviceTable), "\n")[1:] {
		cell := strings.Split(strings.TrimSpace(line), ",")
		number := func(i int) float64 {
			n, _ := strconv.ParseFloat(cell[i], 64) // an empty cell is a unit that the device lacks
			return n
		}
		entries = append(entries, deviceEntry{Device{
			ID: cell[0], Name: cell[1], Family: cell[2],
			BF16TFLOPS: number(3), FP8TFLOPS: number(4), INT8TOPS: number(5), FP4TFLOPS: number(6),
			MemoryGB: number(7), BandwidthGBs: number(8), Link: cell[9], LinkGBs: number(10), Watts: number(11),
			NodeSize: int(number(12)), NetworkGBs: number(13),
		}, strings.Split(cell[14], ";"), cell[15]})
	}
	return entries
})

// Devices lists the catalogue.
func Devices() []Device {
	return lo.Map(deviceEntries(), func(e deviceEntry, _ int) Device { return e.Device })
}

var deviceNoise = regexp.MustCompile(`\((r|tm)\)|\b(nvidia|amd|intel|google|geforce|instinct|graphics)\b|[-_\s]`)

// LookupDevice finds a device by its catalogue name, or by its name as the driver prints it.
func LookupDevice(name string) (Device, error) {
	key := func(name string) string { return deviceNoise.ReplaceAllString(strings.ToLower(name), "") }
	entries := deviceEntries()
	i := slices.IndexFunc(entries, func(e deviceEntry) bool { return e.ID == name })
	if i >= 0 { // a search asks for each of its layouts
		return entries[i].Device, nil
	}
	want := key(name)
	var ids []string
	for _, e := range entries {
		if want != "" && slices.ContainsFunc(append([]string{e.ID, e.Name}, e.aliases...), func(n string) bool { return key(n) == want }) {
			return e.Device, nil
		}
		ids = append(ids, e.ID)
	}
	return Device{}, document.Unknown("device", name, ids)
}

// ReadDevice reads a device from YAML or JSON. Its keys are those of [Device], and "base":
// a catalogue device that supplies the keys that the file leaves out.
func ReadDevice(r io.Reader) (Device, error) {
	var file struct {
		Base   string `yaml:"base"`
		Device `yaml:",inline"`
	}
	data, err := document.ReadAll(r)
	err = cmp.Or(err, document.Decode(bytes.NewReader(data), deviceSchema, &file))
	if err == nil && file.Base != "" {
		base, unknown := LookupDevice(file.Base)
		if unknown != nil {
			return Device{}, fmt.Errorf("base: %w", unknown)
		}
		if file.Link != "" { // the base's node is that of its link
			base.NodeSize, base.NetworkGBs = 0, 0
		}
		file.Device, file.ID, file.Name = base, "", ""
		err = document.Decode(bytes.NewReader(data), deviceSchema, &file)
	}
	d := file.Device
	d.ID, d.Family = cmp.Or(d.ID, d.Name), cmp.Or(d.Family, cost.GenericFamily)
	if d.Link == "" && d.LinkGBs > 0 {
		d.Link = vllm.Switch
	}
	return d, cmp.Or(err, d.validate())
}

func (d Device) validate() error {
	for _, figure := range []struct {
		key      string
		value    float64
		required bool
	}{
		{"bf16_tflops", d.BF16TFLOPS, true}, {"memory_gb", d.MemoryGB, true}, {"bandwidth_gbs", d.BandwidthGBs, true},
		{"fp8_tflops", d.FP8TFLOPS, false}, {"int8_tops", d.INT8TOPS, false}, {"fp4_tflops", d.FP4TFLOPS, false},
		{"link_gbs", d.LinkGBs, false}, {"watts", d.Watts, false},
		{"node_size", float64(d.NodeSize), false}, {"network_gbs", d.NetworkGBs, false},
	} {
		const least, most = 1e-3, 1e8 // outside these, the figure is in the wrong unit
		switch {
		case figure.value == 0 && figure.required:
			return errors.New("the device needs " + figure.key)
		case figure.value != 0 && (figure.value < least || figure.value > most || math.IsNaN(figure.value)):
			return fmt.Errorf("the device's %s is %g; expected a positive number in that unit", figure.key, figure.value)
		}
	}
	links := []string{vllm.Switch, vllm.PCIe, vllm.Mesh, vllm.Torus}
	if d.Link != "" && !slices.Contains(links, d.Link) {
		return document.Unknown("link", d.Link, links)
	}
	_, err := cost.LookupFamily(d.Family)
	return err
}

// Source says where the figures of a catalogue device come from. It is empty for any other.
func (d Device) Source() string {
	entry, _ := lo.Find(deviceEntries(), func(e deviceEntry) bool { return e.Device == d })
	return entry.source
}

// DefaultsSource says what the default efficiencies of the device's family rest on.
func (d Device) DefaultsSource() string {
	switch defaults := cost.Shipped(); {
	case defaults.Measured[d.Family] != nil:
		return "a fit to public measurements of whole steps and requests"
	case defaults.Kernels[d.Family] != nil:
		return "public kernel timings, not checked on whole steps"
	}
	return "estimates, not checked on whole steps"
}

// Bandwidth is the peak at which one of some devices sends to the others, in bytes a second:
// over its link, or over the network if they take several nodes. It is 0 if the device states none.
func (d Device) Bandwidth(devices int) float64 { return vllm.Device(d).Bandwidth(devices) }
