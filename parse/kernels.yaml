# The classes of kernels in a profiler's trace. A kernel has the class of the first pattern that is found
# in its name, in any letter case. A file for --kernel-classes has this form, and is tried first.
schema: stepcheck.kernel-classes/1
classes:
  - {class: communication, names: ['^Memcpy PtoP']}

  # Helpers that are named after the operators beside them.
  - class: other
    names: ['^triton_(poi|red|per|spl|for|unk)_', '^Mem(cpy|set)', '^(void )?at(::native|_cuda_detail)', '^_ZN2at6native', 'moe::dev::',
            '^_finalize', '_and_mul', 'silu_mul', 'and_cache', 'kv_(buffer|indices|cache_insert)', 'rotary', '(^|[_:])rope', 'metadata',
            'prepare_varlen', '_ep_(gather|scatter)', 'gemm_starts', 'deep_gemm::(transpose|pack)']

  - class: communication
    names: [nccl, rccl, msccl, oneccl, nvshmem, 'all_?(reduce|gather|to_?all)', 'reduce_?scatter', cross_device_reduce, 'quick_?reduce',
            'deep_?ep', 'int(er|ra)node', pplx, lamport, 'moe_?(a2a|comm)', 'mori::']

  - {class: other, names: ['(rms|layer)_?norm']} # unless fused with an all-reduce

  - class: attention
    names: [fmha, attention, attn, flash_fwd, 'flash::', reduce_segments, '(Batch|Single)(Prefill|Decode|MLA)', 'merge_?state', '(^|[_:])mla',
            xqa, kernel_mha, '^_fwd_', '(^|[:\d])pa_', sdpa, mqa_logits, gqa_sparse, paged_gqa, split_kv_stage, decode_stage,
            # Layers with a state in place of a KV cache.
            'chunk_(scan|state|cumsum|fwd|gated|local|scaled|gla|kda)', 'selective_s', state_passing, bmm_chunk, causal_conv1d, 'gated_?delta',
            delta_rule, fused_recurrent, recompute_w_u, solve_tril, merge_16x16, gdn_]

  - class: experts
    names: [matmul_ogs, '^_(p_)?matmul_[NT]{3}', marlin_moe, fused_moe, '^bmm_\w+_t\d+x', GroupProblemShape, 'group(ed)?_?gemm', 'gemm_?grouped', m_grouped,
            'moe_?\w{0,4}(gemm|flatmm)', moe_wna16, moe_stage, fmoe, batched_triton_kernel, 'GemmType\)[125]', 'moe_(vec_)?q']

  - class: gemm
    names: [nvjet, Cijk_, 'gemm($|[^a])', gemv, 'w[48]a(8|16)', 'fp8_linear', xmma, cublas, marlin, machete, wvSplitK, splitKreduce, LLMM, matmul, scaled_mm, '^triton_tem_', mul_mat,
            'cutlass(::|\d+)(device_kernel|Kernel)', '^(kernel_)?cutlass', lora_shrink, lora_expand]

  - class: other
    names: [norm, quant, fp4, moe, expert, rout, 'top_?[kp]', bitmatrix, gate, activation, gelu, silu, 'sampl', softmax, gumbel, argmax, logit,
            penalt, sort, scan, cumsum, reduce, copy, fill, cast, elementwise, embed, gather, scatter, permute, shuffle, index, indices,
            slot_mapping, block_table, prepare, post_update, expandInputRows, computeStrides, problem_sizes, 'cub::', rocprim, cache, draft,
            swiglu, mrope, hadamard, temperature, min_p, logprob, rejection, mask, mamba, memcpy, idx_mapping, zero_kv, '_m?hc_']
