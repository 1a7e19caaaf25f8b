"""Drives vLLM's real scheduler without a model, with the recorder and without it.

The KV cache is so small that requests are preempted, and one is aborted in flight. Both
schedulers must make the same batches, and the log must hold just those. This needs no
kernels, so it runs with the makers' own package on a machine that has no GPU.
"""

import importlib
import json
import os
import random
import sys
import tempfile
from collections import deque
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK, BLOCKS = 16, 40


def vllm(path: str) -> Any:
    module, name = ("vllm." + path).rsplit(".", 1)
    return getattr(importlib.import_module(module), name)


def kv_cache(config: Any) -> Any:
    """Describes a cache of one layer, as vLLM 0.32 or 0.35 takes it."""
    kv = importlib.import_module("vllm.v1.kv_cache_interface")
    shape = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": config.model_config.dtype}
    if hasattr(kv, "KVCacheGroupSpec"):
        return kv.KVCacheConfig(BLOCKS, [], [kv.KVCacheGroupSpec(["layer"], kv.FullAttentionSpec(**shape))])
    manager = vllm("v1.core.single_type_kv_cache_manager.FullAttentionManager")
    layer = kv.KVCacheLayerConfig(kv.ManagerConfig(manager, manager.Params()), kv.AttentionSpec(**shape))
    return kv.KVCacheConfig(BLOCKS, [], [kv.KVCacheGroup.from_layers({"layer": layer})])


def build(asynchronous: bool, scheduler_cls: Any) -> Any:
    config = vllm("engine.arg_utils.EngineArgs")(
        model=MODEL,
        max_model_len=512,
        max_num_batched_tokens=128,
        max_num_seqs=16,
        block_size=BLOCK,
        enable_prefix_caching=False,
        enforce_eager=True,
        async_scheduling=asynchronous,
        distributed_executor_backend="mp",
        scheduler_cls=scheduler_cls,
    ).create_engine_config()
    config.cache_config.num_gpu_blocks = BLOCKS
    return config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=kv_cache(config),
        structured_output_manager=vllm("v1.structured_output.StructuredOutputManager")(config),
        block_size=BLOCK,
    )


def play(scheduler: Any, depth: int) -> tuple[list[dict[str, list[int]]], list[Any]]:
    """Returns each batch as the scheduler's own state tells it, and the requests."""
    rng, requests = random.Random(1), []
    for n in range(30):
        sampling = vllm("SamplingParams")(max_tokens=rng.randint(20, 120), ignore_eos=True)
        requests.append(vllm("v1.request.Request")(str(n), [7] * rng.randint(1, 300), sampling, None))
        scheduler.add_request(requests[-1])
    batches: list[dict[str, list[int]]] = []
    in_flight: deque[tuple[Any, Any]] = deque()
    while scheduler.has_unfinished_requests() or in_flight:
        output = scheduler.schedule()
        batch = {
            i: [requests[int(i)].num_computed_tokens - n, n] for i, n in output.num_scheduled_tokens.items()
        }
        batches += [batch] if batch else []
        tokens = [[] if requests[int(i)].is_prefill_chunk else [9] for i in batch]
        in_flight.append((output, model_output(list(batch), tokens)))
        if len(batches) == 50 and batch:
            scheduler.finish_requests(next(iter(batch)), vllm("v1.request.RequestStatus").FINISHED_ABORTED)
        while len(in_flight) >= (depth if batch else 1):
            scheduler.update_from_output(*in_flight.popleft())
    return batches, requests


def check_prefixes(steps: list[Any], requests: list[Any]) -> None:
    """Caching is off. All prompts repeat one token, so each shares what it can with the longest before it."""
    longest, prefixes = 0, {name: p for step in steps for name, p in step.get("prefixes", {}).items()}
    for request in requests:
        length = request.num_prompt_tokens // BLOCK * BLOCK
        if prefixes[request.request_id][2] != min(length, longest):
            sys.exit(f"FAILED: request {request.request_id} has the prefix {prefixes[request.request_id]}")
        longest = max(longest, length)


def model_output(ids: list[str], tokens: list[list[int]]) -> Any:
    output = vllm("v1.outputs.ModelRunnerOutput")
    fields = {
        "req_ids": ids,
        "req_id_to_index": {i: n for n, i in enumerate(ids)},
        "sampled_token_ids": tokens,
    }
    return output(**{key: value for key, value in fields.items() if key in output.__dataclass_fields__})


def main() -> None:
    os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
    # The CPU platform would ask for kernels, and turn async scheduling off.
    vllm("platforms.cpu.CpuPlatform").check_and_update_config = classmethod(lambda *_: None)
    for mode, depth in ("sync", 1), ("async", 2):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["STEPCHECK_LOG_DIR"] = folder
            stock, recorded = build(depth > 1, None), build(depth > 1, "stepcheck_recorder.Scheduler")
            batches, requests = play(stock, depth)
            preemptions = sum(r.num_preemptions for r in requests)
            same = type(recorded) is type(stock) and play(recorded, depth)[0] == batches
            header, *steps = map(json.loads, next(Path(folder).iterdir()).read_text().splitlines())
        check_prefixes(steps, requests)
        logged = [{i: [c, n] for i, c, n in zip(s["ids"], s["context"], s["tokens"])} for s in steps]
        if not (same and logged == batches and preemptions > 0 and header["scheduling"] == mode):
            sys.exit(f"FAILED: {mode}: same scheduling {same}, same log {logged == batches}")
        print(f"{header['producer']}, {mode}: the same {len(steps)} batches, with {preemptions} preemptions")


if __name__ == "__main__":
    main()
