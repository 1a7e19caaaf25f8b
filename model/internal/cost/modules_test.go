package cost

import (
	"compress/gzip"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/samber/lo"

	"stepcheck/model/internal/arch"
	"stepcheck/model/internal/vllm"
)

// These tests hold the operators to NVIDIA's timings of vLLM's modules, in ../shared/data/kernels.

func openShared(t *testing.T, name string) *os.File {
	t.Helper()
	if testing.Short() {
		t.Skip("too long for -short")
	}
	f, err := os.Open(filepath.Join("../../../../shared/data", name))
	if errors.Is(err, os.ErrNotExist) {
		t.Skipf("needs ../shared/data/%s", name)
	}
	t.Cleanup(func() { _ = f.Close() })
	return lo.Must(f, err)
}

// A timing is a row of a table.
type timing struct{ header, cells []string }

func (r timing) text(column string) string { return r.cells[slices.Index(r.header, column)] }
func (r timing) count(column string) int   { return lo.Must(strconv.Atoi(r.text(column))) }
func (r timing) latency() float64          { return lo.Must(strconv.ParseFloat(r.text("latency"), 64)) }

func timings(t *testing.T, device, table string) []timing {
	records := lo.Must(csv.NewReader(lo.Must(gzip.NewReader(openShared(t, "kernels/"+device+"/"+table+".csv.gz")))).ReadAll())
	return lo.Map(records[1:], func(cells []string, _ int) timing { return timing{records[0], cells} })
}

func on(device string, m *arch.Model) *Deployment {
	return On(vllm.Server{Model: m, Split: arch.Split{TP: 1, DP: 1}, PP: 1, KV: arch.KVFormat{Bits: 16}, Eager: true, Device: map[string]vllm.Device{
		"h200": {Family: "hopper", BF16TFLOPS: 989.4, FP8TFLOPS: 1979, BandwidthGBs: 4800, Link: vllm.Switch, LinkGBs: 450},
		"b200": {Family: "blackwell", BF16TFLOPS: 2250, FP8TFLOPS: 4500, FP4TFLOPS: 9000, BandwidthGBs: 7700, Link: vllm.Switch, LinkGBs: 900},
	}[device]})
}

// attentionModule returns one attention layer of the row's model, alone, as the row has it on one device.
func attentionModule(t *testing.T, device, table string, r timing) *Deployment {
	name := map[string]string{
		"DeepSeek-V3": "deepseek-v3", "DeepSeek-V3.2": "deepseek-v3.2", "GLM-5": "glm-5-fp8", "MiniMax-M3": "minimax-m3",
	}[filepath.Base(r.text("model"))]
	config := string(lo.Must(io.ReadAll(openShared(t, "configs/"+lo.CoalesceOrEmpty(name, "deepseek-v4-flash")+".json"))))
	config = config[:strings.LastIndex(config, "}")] // later keys beat earlier ones
	if strings.Contains(r.text("model"), "V4-Pro") {
		config += `, "hidden_size": 7168, "num_attention_heads": 128, "q_lora_rank": 1536, "o_groups": 16, "index_topk": 1024`
	}
	whole := lo.Must(arch.Read([]byte(config+`, "quantization_config": null}`), nil))
	a, _ := lo.Find(whole.Attention, func(a arch.Attention) bool {
		return lo.Ternary(strings.Contains(table, "hca"), a.Compression == 128, a.Index.TopK > 0 || strings.HasPrefix(table, "mla"))
	})
	a.Layers, a.Heads = 1, max(a.Heads, r.count("num_heads"))

	d := on(device, &arch.Model{Layers: 1, Hidden: whole.Hidden, Vocab: 1, Attention: []arch.Attention{a}})
	d.TP = a.Heads / r.count("num_heads")
	d.KV = lo.Must(arch.ParseKVFormat(r.text("kv_cache_dtype")))
	d.Quantization = d.Model.Quantize(lo.Must(arch.ParseFormat(strings.TrimSuffix(r.text("gemm_type"), "_block"))))
	d.Quantization.Blocks = r.text("gemm_type") == "fp8_block"
	return d
}

// A timedModule is a row, ready to be projected.
type timedModule struct {
	deployment   *Deployment
	operators    *Operators
	work         Work
	milliseconds float64
}

func timedModules(t *testing.T, device, table string) (modules []timedModule) {
	known := map[string]timedModule{}
	for _, r := range timings(t, device, table+"_module") {
		// One table was timed without CUDA graphs, so its short rows time the host: even one token takes up to 2.3 ms.
		if table == "dsa_context" && r.latency() < 3 {
			continue
		}
		key := r.text("model") + r.text("num_heads") + r.text("kv_cache_dtype") + r.text("gemm_type")
		m, ok := known[key]
		if !ok {
			d := attentionModule(t, device, table, r)
			m = timedModule{deployment: d, operators: New(d, false)}
			known[key] = m
		}
		batch := slices.Repeat([]request{{r.count("step"), r.count("isl"), r.count("isl") == 1}}, r.count("batch_size"))
		m.work, m.milliseconds = Measure(m.operators, batch, new(Buffer)), r.latency()
		modules = append(modules, m)
	}
	return modules
}

// ratio is the projected time over the measured one.
func (m *timedModule) ratio(p *Parameters) float64 {
	t := m.operators.deviceTime(&m.work, p)
	return 1e3 * (t.Total() - t.Terms[Head] - t.Terms[Communication]) / m.milliseconds
}

func checkMedianError(t *testing.T, what string, ratios []float64, limit float64) {
	t.Helper()
	sizes := lo.Map(ratios, func(ratio float64, _ int) float64 { return 100 * math.Abs(ratio-1) })
	slices.Sort(sizes)
	median := sizes[len(sizes)/2]
	t.Logf("| %s | %d | %.1f%% | %.1f%% |", what, len(sizes), median, sizes[len(sizes)*9/10])
	if !(median <= limit) {
		t.Errorf("%s: the median error is %.1f%%, over %g%%", what, median, limit)
	}
}

func TestAttentionModulesMatchTheirTimings(t *testing.T) {
	if *refit {
		printKernelFits(t)
	}
	for _, device := range []string{"h200", "b200"} {
		for table := range strings.FieldsSeq("mla dsa dsv4_csa dsv4_hca msa") {
			for _, phase := range []string{"_context", "_generation"} {
				modules := timedModules(t, device, table+phase)
				p := modules[0].deployment.Defaults()
				checkMedianError(t, device+" "+table+phase, lo.Map(modules, func(m timedModule, _ int) float64 { return m.ratio(&p) }), 15)
			}
		}
	}
}

func TestAllToAllMatchesItsTimings(t *testing.T) {
	for _, device := range []string{"h200", "b200"} {
		for backend, rows := range lo.GroupBy(timings(t, device, "moe_a2a"), func(r timing) string { return r.text("comm_backend") }) {
			checkMedianError(t, fmt.Sprint(device, " ", backend), lo.Map(rows, func(r timing, _ int) float64 {
				d := on(device, &arch.Model{Experts: arch.Experts{Layers: 1, TopK: r.count("topk"), Hidden: r.count("hidden_size")}})
				d.DP, d.Picks.AllToAll = r.count("ep_size"), lo.Ternary(backend == "deepep_ll", vllm.DeepEPLowLatency, vllm.DeepEPHighThroughput)
				a := newAllToAll(d)
				phase := lo.Ternary(r.text("phase") == "dispatch", a.dispatch, a.combine)
				return 1e6 * phase.time(float64(r.count("num_tokens"))) / r.latency()
			}), 15)
		}
	}
}
