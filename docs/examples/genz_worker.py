"""A stepcheck worker that projects batches with GenZ (pip install genz-llm==0.0.16).

--model is a dense model's config.json. The device comes from --set: tflops (dense, 16-bit),
bandwidth_gbs, link_gbs (one way) and memory_gb. --set efficiency=0.7 scales GenZ's peaks.
GenZ leaves two small files in /tmp/genz for each step. For two RTX A6000s:

    stepcheck diagnose LOG --worker 'python3 docs/examples/genz_worker.py' \\
      -m config.json -d rtx-a6000 -g 2 --scheduling sync --sample 150 \\
      --set tflops=154.8 --set bandwidth_gbs=768 --set link_gbs=31.5 --set memory_gb=48
"""

import collections
import functools
import json
import sys
from pathlib import Path
from typing import Any

import GenZ  # type: ignore[import-not-found,import-untyped,unused-ignore]

# The term of each of GenZ's operators. The others are matrix products.
TERMS = {
    **dict.fromkeys(["Logit Dec", "Attend Dec"], "kv_read"),
    **dict.fromkeys(["Logit Pre", "Attend Pre"], "prefill_attention"),
    **dict.fromkeys(["MHA AR", "FFN AR", "Emb_AR", "classifier_AG"], "all_reduce"),
}


@functools.cache
def read_model(path: str) -> Any:
    config = json.loads(Path(path).read_text(encoding="utf-8"))
    if "intermediate_size" not in config or any("expert" in key for key in config):
        raise ValueError("this adapter takes only dense, Llama-like models")
    return GenZ.ModelConfig(
        model=Path(path).stem,
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        num_ffi=2,  # a gated MLP
        num_decoder_layers=config["num_hidden_layers"],
        num_attention_heads=config["num_attention_heads"],
        num_key_value_heads=config["num_key_value_heads"],
        head_dim=config.get("head_dim"),
    )


def project(request: dict[str, Any]) -> dict[str, Any]:
    settings = request["settings"]
    rows = list(zip(request["context"], request["tokens"], request["decoding"]))
    result = GenZ.chunked_moddeling(
        model=read_model(settings["model"]),
        prefill_kv_sizes=[(context, tokens) for context, tokens, decoding in rows if not decoding],
        decode_kv_sizes=[context for context, _, decoding in rows if decoding],
        system_name={
            "Flops": float(settings["tflops"]),
            "Memory_BW": float(settings["bandwidth_gbs"]),
            "Memory_size": float(settings["memory_gb"]),
            "ICN": float(settings["link_gbs"]),
            "real_values": True,
        },
        system_eff=float(settings.get("efficiency", 1)),
        bits={"16": "bf16", "8": "fp8", "fp8": "fp8"}[settings.get("weight_bits", "16")],
        tensor_parallel=int(settings["tp"]),
    )
    operators = GenZ.simplify_df(result["model_df"])
    breakdown: dict[str, float] = collections.defaultdict(float)
    for name, milliseconds in zip(operators["Layer Name"], operators["Latency (msec)"]):
        breakdown[TERMS.get(name, "gemm")] += milliseconds / 1000
    return {"seconds": float(result["Latency"]) / 1000, "breakdown": breakdown}


def main() -> None:
    for line in sys.stdin:
        request = json.loads(line)
        reply = {"id": request["id"]}
        try:
            reply.update(project(request))
        except (KeyError, OSError, ValueError) as error:
            reply["error"] = repr(error)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
