package cost

import (
	"bytes"
	_ "embed"
	"encoding/json"
	"maps"
	"slices"
	"sync"

	"github.com/samber/lo"
	"go.yaml.in/yaml/v3"

	"stepcheck/model/document"
)

var (
	//go:embed numbers.yaml
	numbersFile []byte

	// docs/accuracy.md has the command that writes this file.
	//
	//go:embed defaults.json
	defaultsFile []byte
)

// numbersTable is numbers.yaml, which explains each entry.
type numbersTable struct {
	Parameters map[string]ParameterInfo
	Estimates  Factors
	Traits     map[string][]string
	Families   map[string]Family
	Blocks     struct{ Attention, Latent, Recurrent, MLP, Experts, Streams, Drafter block }
	Passes     struct {
		Hidden, Activations, Sampler, Streams, Scan float64
		TopP                                        float64 `yaml:"top_p"`
		SortingTopP                                 float64 `yaml:"sorting_top_p"`
	}
	FP4Slowdown         float64 `yaml:"fp4_slowdown"`
	HeadsAtOnce         float64 `yaml:"heads_at_once"`
	BalancedSkew        float64 `yaml:"balanced_skew"`
	ExpertLoadDeviation float64 `yaml:"expert_load_deviation"`
	Network             struct {
		Latency      float64 `yaml:"latency_s"`
		StageLatency float64 `yaml:"stage_latency_s"`
		Efficiency   float64
	}
	AllGather struct {
		Latency             float64 `yaml:"latency_s"`
		Hop                 float64 `yaml:"hop_s"`
		Split               float64 `yaml:"split_s"`
		Efficiency, Gathers float64
	} `yaml:"all_gather"`
	Exchanges map[string]struct {
		Latency [2]float64 `yaml:"latency_s"`
		GBs     [2]float64
	}
	Modules map[string]kernelSet

	infos [NumParameters]ParameterInfo
}

var numbers = sync.OnceValue(func() *numbersTable {
	var n numbersTable
	decoder := yaml.NewDecoder(bytes.NewReader(numbersFile))
	decoder.KnownFields(true)
	lo.Must0(decoder.Decode(&n)) // every test would fail
	for p, name := range parameterNames {
		n.infos[p] = n.Parameters[name]
	}
	return &n
})

// The families that other code treats apart.
const (
	GenericFamily = "generic"
	CPUFamily     = "cpu"
)

// A Family is devices of one design.
type Family struct {
	Name        string
	Traits      []string // groups that it shares with other families
	Tile        int
	FP8Tile     int     `yaml:"fp8_tile"`
	IdleTiles   float64 `yaml:"idle_tiles"`
	NoGraphs    bool    `yaml:"no_graphs"`    // the host launches every kernel
	NativeMXFP4 bool    `yaml:"native_mxfp4"` // MXFP4 experts multiply in 8 bits, and are not expanded
}

// LookupFamily finds a family. No name is the generic one.
func LookupFamily(name string) (Family, error) {
	name = lo.CoalesceOrEmpty(name, GenericFamily)
	f, ok := numbers().Families[name]
	if !ok {
		return Family{}, document.Unknown("device family", name, slices.Sorted(maps.Keys(numbers().Families)))
	}
	f.Name = name
	return f, nil
}

// ofFamily returns a table's entry for a name, or the one that the family has of its own.
func ofFamily[T any](table map[string]T, name string, f Family) T {
	return lo.ValueOr(table, name+" "+f.Name, table[name])
}

// Defaults is what the fits to public measurements found.
type Defaults struct {
	Schema  string  `json:"schema"`
	Kernels Factors `json:"kernels"` // from timings of single kernels
	Runs    Factors `json:"runs"`    // and on top of those, from steps and benchmarks

	Measured Coverage           `json:"measured"`
	Margins  [NumGrades]Margins `json:"margins"` // by how well the other data sources covered a left-out benchmark
}

// Coverage has the largest sizes that were measured, by family and then by feature.
type Coverage map[string]map[string]Size

// A Size is that of a workload. Zero is unknown.
type Size struct {
	Tokens   int `json:"tokens"`   // of the longest request, prompt and output together
	Requests int `json:"requests"` // the most in one step
}

// A Grade says how well measurements cover a deployment.
type Grade int

// The grades, best first.
const (
	Covered Grade = iota
	NewFeature
	NewFamily
	NumGrades
)

// Held is the share of the left-out benchmarks that each of the [Margins] holds.
const Held = 0.85

// Margins are factors, either way, on two figures and on the speed-ups between deployments under one load.
type Margins struct {
	TPOT          float64 `json:"tpot"`
	TTFT          float64 `json:"ttft"`
	DeviceSpeedup float64 `json:"device_speedup"` // in TPOT, to other kernels: another device or precision
	LayoutSpeedup float64 `json:"layout_speedup"` // to another parallelism alone
	TTFTSpeedup   float64 `json:"ttft_speedup"`   // in TTFT, over all those pairs
}

// Shipped returns the defaults that are built in, which callers must not change.
var Shipped = sync.OnceValue(func() *Defaults {
	var d Defaults
	lo.Must0(json.Unmarshal(defaultsFile, &d))
	return &d
})
