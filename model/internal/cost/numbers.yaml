# The numbers of the built-in model that no fit writes, each with its source. defaults.json has the fitted ones.

# A parameter's default is its start, times the factors of each group that a deployment is in: the
# estimates below, and the two fits in defaults.json. Width is the standard deviation of its logarithm
# before a fit. Stored calibrations are checked against this table, so a bound may only widen.
# Starts are round figures from the kernel timings that NVIDIA publishes with aiconfigurator, unless a comment says otherwise.
parameters:
  gemm_efficiency: {of: device, start: 0.75, least: 0.1, most: 1.05, width: 0.15}
  narrow_gemm_efficiency: {of: gemm, start: 0.55, least: 0.1, most: 1.05, width: 0.2}
  weight_only_rows: {of: device, start: 64, least: 16, most: 4096, width: 0.4} # Marlin's tile of rows
  memory_efficiency: {of: device, start: 0.85, least: 0.2, most: 1, width: 0.07}
  packed_efficiency: {of: gemm, start: 0.97, least: 0.3, most: 1.1, width: 0.1}
  quantisers: {of: gemm, start: 1.5, least: 0.1, most: 8, width: 0.6} # two, less what torch.compile fuses
  elementwise_efficiency: {of: device, start: 0.8, least: 0.2, most: 1.5, width: 0.25} # estimate
  kernel_s: {of: device, start: 3.5e-6, least: 0.25e-6, most: 200e-6, width: 0.3}
  attention_efficiency: {of: attention, start: 0.6, least: 0.05, most: 1, width: 0.3}
  attention_ramp: {of: attention, start: 300, least: 1, most: 8192, width: 0.3}
  kv_efficiency: {of: attention, start: 0.89, least: 0.1, most: 1, width: 0.15}
  kv_tail_s: {of: attention, start: 0.03e-6, least: 0.001e-6, most: 20e-6, width: 0.8}
  mixed_rereads: {of: attention, start: 0.02, least: 0.001, most: 2, width: 1} # estimate: none to speak of
  uneven_contexts: {of: attention, start: 0.3, least: 0.01, most: 4, width: 0.8} # LLMServingSim's skew tables
  narrow_kv_rows: {of: attention, start: 8, least: 1, most: 512, width: 0.6}
  expert_efficiency: {of: experts, start: 0.42, least: 0.02, most: 1, width: 0.3}
  expert_memory_efficiency: {of: experts, start: 1, least: 0.1, most: 1.2, width: 0.12}
  expert_padding: {of: experts, start: 12, least: 0.1, most: 256, width: 0.5}
  expert_ramp: {of: experts, start: 200, least: 1, most: 8192, width: 0.6}
  expert_kernels: {of: experts, start: 7, least: 2, most: 40, width: 0.3} # top-k, sort, gather, two GEMMs, activation, sum
  expert_launches: {of: experts, start: 15, least: 1, most: 100, width: 0.6} # of Triton's; an estimate for the others
  routing_spread: {of: routing, start: 0.92, least: 0.3, most: 1, width: 0.06} # estimate
  routing_skew: {of: routing, start: 0.8, least: 0.01, most: 8, width: 0.6} # estimate
  link_latency_s: {of: link, start: 5e-6, least: 1e-6, most: 500e-6, width: 0.3}
  link_latency_growth: {of: link, start: 0.3, least: 0.01, most: 20, width: 0.8}
  link_ramp_s: {of: link, start: 2e-6, least: 0.1e-6, most: 500e-6, width: 0.6}
  link_efficiency: {of: link, start: 0.55, least: 0.02, most: 1, width: 0.3}
  link_scaling: {of: link, start: 1, least: 0.2, most: 1.5, width: 0.2}
  stage_stall: {of: host, start: 0.2, least: 0.001, most: 2, width: 1} # estimate
  host_s: {of: scheduling, start: 1.2e-3, least: 50e-6, most: 50e-3, width: 0.6} # estimates, here and below
  request_s: {of: scheduling, start: 20e-6, least: 0.5e-6, most: 2e-3, width: 0.8}
  launch_s: {of: host, start: 30e-6, least: 3e-6, most: 500e-6, width: 0.5} # aiconfigurator charges 0.8 ms a layer
  front_end_s: {of: host, start: 5e-3, least: 100e-6, most: 1, width: 0.8}
  front_end_request_s: {of: host, start: 2e-3, least: 10e-6, most: 0.2, width: 0.8}
  front_end_token_s: {of: host, start: 3e-6, least: 0.05e-6, most: 200e-6, width: 0.8}
  level: {of: device, start: 1, least: 0.1, most: 10, width: 0.05}

# Factors for groups that the fit to kernel timings cannot tell.
estimates:
  capped: # an RTX 4090 measures 165 of its 165.2 TFLOPS: the datasheet's rate is a cap, far under what power allows
    {gemm_efficiency: 1.25, narrow_gemm_efficiency: 1.35, attention_efficiency: 1.3, expert_efficiency: 1.3}
  pcie: # the middle one of three hosts in the kernel timings, which reach from 0.3 to 1.1
    {link_scaling: 0.75}
  geforce pcie: # no peer-to-peer link, so messages go through the host's memory
    {link_latency_s: 2, link_efficiency: 0.6}
  block fp8: # its scales are laid out by further kernels
    {quantisers: 2}
  text: # in other groups' runs on text, experts take a quarter longer than a fit to random tokens says
    {routing_skew: 0.5, routing_spread: 1.04}
  latent: # the efficiency that the fits of modules, below, are factors on
    {attention_efficiency: 0.72}
  fa2: # LLMServingSim's profiles of mixed batches, and vLLM's pull request 58013
    {mixed_rereads: 21}
  fa3: # it splits long contexts among the cores
    {uneven_contexts: 0.2}
  fa3 8-bit: # the H100 step logs of 0.9 and the H200 timings of 0.24, whose decodes gain little from an 8-bit cache
    {narrow_kv_rows: 12}
  cdna: &cdna # ml-engineering's best GEMMs reach 0.51 to 0.62 of the datasheet; the rest are estimates
    {gemm_efficiency: 0.7, narrow_gemm_efficiency: 0.75, memory_efficiency: 0.85, attention_efficiency: 0.65,
     kv_efficiency: 0.75, expert_efficiency: 0.7, link_latency_s: 1.8, link_efficiency: 1.2}
  cdna4: *cdna
  cdna weight-only: # one step of gpt-oss-20b on an MI300X, traced by AMD's TraceLens
    {expert_memory_efficiency: 0.5}
  battlemage: # its kernels were timed with the host launching each, so this is an estimate
    {kernel_s: 3}
  gaudi: # estimates
    {memory_efficiency: 0.95, attention_efficiency: 0.7, kv_efficiency: 0.7, kernel_s: 1.4, link_latency_s: 4, link_efficiency: 1.25}
  tpu: # estimates
    {memory_efficiency: 0.95, attention_efficiency: 0.7, kv_efficiency: 0.75, link_efficiency: 1.25}
  cpu: # estimates
    {gemm_efficiency: 0.75, narrow_gemm_efficiency: 0.8, memory_efficiency: 0.75, attention_efficiency: 0.6, kv_efficiency: 0.55,
     kv_tail_s: 10, expert_padding: 0.05, kernel_s: 6, link_latency_s: 6}

# What families of devices have in common, with the parameters that it bears on.
traits:
  gddr: [memory_efficiency, kv_efficiency, kernel_s]
  capped: [gemm_efficiency, narrow_gemm_efficiency, attention_efficiency, expert_efficiency]

# Devices that share a design. Tile is the most rows that a GEMM kernel works on at once (128 if not
# given). Kernels before Hopper's run in waves, and leave half of the last idle, on about 80 cores.
families:
  ampere: {idle_tiles: 40}
  ampere-gddr: {traits: [gddr], idle_tiles: 40}
  ada: {traits: [gddr], idle_tiles: 40}
  l20: {traits: [gddr, capped], idle_tiles: 40}
  geforce: {traits: [gddr, capped], idle_tiles: 40}
  blackwell-gddr: {traits: [gddr], idle_tiles: 40}
  gb10: {idle_tiles: 40}
  hopper: {fp8_tile: 256}
  h20: {traits: [capped], fp8_tile: 256}
  blackwell: {native_mxfp4: true}
  battlemage: {traits: [gddr], no_graphs: true}
  cdna: {}
  cdna4: {native_mxfp4: true}
  gaudi: {}
  tpu: {}
  cpu: {tile: 1, no_graphs: true}
  generic: {}

# What vLLM runs for one block, counted in its source. Launches are the host's calls in an eager step;
# "outside" ones are made even where a piecewise CUDA graph holds the rest. A Triton block costs four plain ones.
blocks:
  attention: {gemm: 2, attention: 2, other: 4, launches: 5, outside: 3} # attention and its reduction; norms, rotation, cache write
  latent: {gemm: 5, attention: 2, other: 5, launches: 5, outside: 3} # with the low-rank projections
  recurrent: {gemm: 3, attention: 2, other: 2, launches: 5, outside: 15} # convolution and scan; two norms
  mlp: {gemm: 2, other: 2, launches: 4}
  experts: {gemm: 1, other: 1} # router and norm, besides expert_kernels and expert_launches; shared experts run alongside
  streams: {other: 9} # hyper-connections: timed alone 3.5, but 9 in the one measured run of such a model
  drafter: {other: 10} # that prepare its input and pick its token

# Passes over memory, counted in vLLM's source unless a comment says otherwise.
passes:
  hidden: 4 # norms and residuals over the hidden state, in each block
  activations: 0.8 # activations, rotations and quantisers, over what the matrices read and yield
  sampler: 4 # over the 32-bit logits
  top_p: 6 # more for top-p, whose kernel searches for a threshold. Not measured
  sorting_top_p: 24 # or before vLLM 0.16: a radix sort with its indices, softmax, cumulative sum and scatter. Not measured
  streams: 5 # hyper-connections, from their kernel timings
  scan: 8 # a chunked scan, over its inputs

fp4_slowdown: 1.15 # kernel timings: beyond twice the 8-bit rate, the units wait for their operands
heads_at_once: 256 # decode attention: two heads for each of about 128 cores
balanced_skew: 0.25 # of routers with a tuned bias, against others, as the growth of DeepSeek's steps with their batch shows
expert_load_deviation: 0.5 # of an expert's load, over its mean; an estimate

network: # usual for NCCL over InfiniBand. Not measured
  {latency_s: 15e-6, efficiency: 0.8, stage_latency_s: 30e-6}
all_gather: # NCCL's timings on 2, 4 and 8 devices; gathers and split_s are from the B300 logs with DP
  {latency_s: 7e-6, hop_s: 1.5e-6, efficiency: 0.6, gathers: 1.9, split_s: 2e-6}
exchanges: # dispatch and combine within a node
  deepep_low_latency: {latency_s: [52e-6, 52e-6], gbs: [140, 160]} # DeepEP's timings on H200 and B200
  deepep_low_latency blackwell: {latency_s: [52e-6, 52e-6], gbs: [180, 220]}
  deepep_high_throughput: {latency_s: [265e-6, 90e-6], gbs: [290, 220]}
  deepep_high_throughput blackwell: {latency_s: [290e-6, 115e-6], gbs: [200, 145]}
  flashinfer_nvlink_one_sided: {latency_s: [8e-6, 8e-6], gbs: [720, 720]} # one write and a barrier each, as a one-shot all-reduce. Not measured

# Fits to NVIDIA's timings of whole modules, which "go test ./model/internal/cost -run Modules -v -refit"
# makes anew. H200's stand for every family but blackwell. kernelSet in sparse.go explains the keys.
modules:
  mla: {kernels: 5, prefill_kernels: 1.8, unfused_kernels: 3.9, prefill_passes: 1.9, decode_passes: 5.4, hidden_passes: 3.7,
        prefill: 2, decode: 1.9, read: 1}
  mla blackwell: {kernels: -2.9, prefill_kernels: 0.64, prefill_passes: 0.31, decode_passes: 14, hidden_passes: 0.1,
        prefill: 1.9, decode: 1.9, read: 0.81}
  dsa: {kernels: 10, prefill_kernels: 4, index_kernels: 11, unfused_kernels: 14, prefill_passes: 0.1, decode_passes: 0.1, hidden_passes: 0.39,
        prefill: 1.8, decode: 1.4, read: 1.1, index: 0.82, index_read: 0.8, score_passes: 10, empty_slot: 0.6, narrow: 0.46, least_heads: 64}
  dsa blackwell: {kernels: 10, prefill_kernels: 4, index_kernels: 9, unfused_kernels: 13, prefill_passes: 4, decode_passes: 0.42, hidden_passes: 16,
        prefill: 1.6, decode: 0.8, read: 0.7, index: 0.43, index_read: 0.76, score_passes: 0.7, empty_slot: 0.33, narrow: 0.8, least_heads: 64}
  compressed: {kernels: 0.78, prefill_kernels: 3.3, index_kernels: 4, prefill_passes: 2.7, decode_passes: 3.8, hidden_passes: 0.1,
        prefill: 0.91, decode: 0.89, read: 1.1, index: 1.4, index_read: 0.16, score_passes: 1.9, empty_slot: 0.025, narrow: 1, least_heads: 64}
  compressed blackwell: {kernels: 1.6, prefill_kernels: 4, index_kernels: 5.5, prefill_passes: 2.6, decode_passes: 4.5, hidden_passes: 0.1,
        prefill: 0.7, decode: 0.8, read: 0.94, index: 0.83, index_read: 0.17, score_passes: 2, empty_slot: 0.01, narrow: 0.99, least_heads: 64}
  block_sparse: {kernels: -6.8, prefill_kernels: 0.1, index_kernels: 3.5, prefill_passes: 0.1, decode_passes: 8.8, hidden_passes: 0.1,
        prefill: 0.35, decode: 0.28, read: 1.1, index: 0.78, index_read: 0.99, score_passes: 1.7, empty_slot: 0.01, narrow: 0.53, least_heads: 16}
  block_sparse blackwell: {kernels: -6, prefill_kernels: 9.4, index_kernels: 4.8, prefill_passes: 13, decode_passes: 5.3, hidden_passes: 0.1,
        prefill: 1.9, decode: 0.096, read: 1, index: 1.9, index_read: 0.88, score_passes: 0.8, empty_slot: 0.11, narrow: 0.74, least_heads: 1}
