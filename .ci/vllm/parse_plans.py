"""Takes the commands that `stepcheck plan` prints through a shell, and then through vLLM's own checks of a
server's configuration. Those that need a GPU, the weights or a tokenizer do not run.

usage: parse_plans.py    (with stepcheck on PATH; it writes configs into the working folder)
"""

import json
import subprocess
from pathlib import Path
from typing import Any
from unittest import mock

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

DENSE: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": 24,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 32768,
}
CONFIGS = {
    "dense": DENSE,
    "draft": DENSE | {"num_hidden_layers": 2},
    "long": DENSE | {"max_position_embeddings": 1 << 22},
    "awq": DENSE
    | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}},
    "latent": DENSE
    | {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "num_key_value_heads": 32,
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1024,
        "num_nextn_predict_layers": 1,
    },
}

# Together these make plan print every flag that it knows, but for a vision model's.
QUESTIONS = [
    "-m dense --on h200,tp=2 --gpus 4",
    "-m dense --on h100-sxm,tp=8,pp=3 --gpus 24",
    "-m dense --on gb200,tp=8,pp=1 --gpus 8",
    "-m dense --on h200,tp=1,pp=2,expert-parallel,weight-bits=16,8,kv-bits=fp8,4 --gpus 2",
    "-m dense --on l40s,eager,scheduling=sync,dtype=fp16,enable-prefix-caching=false --gpus 1",
    "-m dense --on h200,block-size=32,gpu-memory-utilization=0.8,num-gpu-blocks-override=9999 --gpus 1",
    "-m dense --on b200,max-cudagraph-capture-size=256,kv-bits=int8,4 --max-model-len 9999 --gpus 1",
    "-m dense --on h200 --speculative 3,acceptance=0.6,method=ngram --gpus 1",
    "-m dense --on h200 --speculative 2,acceptance=0.6,draft=draft --enable-prefix-caching --gpus 1",
    "-m dense --on mi355x,tp=2,pp=1,replicas=2,prefill-replicas=6,prefill-tp=1 --gpus 10",
    "-m long --on l4 --gpus 1",
    "-m awq --on l40s --gpus 1",
    "-m latent --on h200,tp=2,dp=8,pp=1,expert-parallel,all2all-backend=deepep_low_latency --gpus 16",
    "-m latent --on b200,tp=1,dp=2,expert-parallel,kv-bits=8 --speculative 1,acceptance=0.8 --gpus 2",
]
SHORT_SEARCH = "--objective tpot=200ms --requests 50 --max-num-batched-tokens 2048 --no-files --json"

# The argument parser takes each of these, so they show that the checks behind it run.
REFUSED = [
    "serve latent --kv-cache-dtype nvfp4",
    "serve awq --quantization fp8",
    "serve dense --max-model-len 65536",
    "serve dense --enable-expert-parallel",
    "serve dense --max-num-batched-tokens 256 --max-num-seqs 512",
    "serve dense --tensor-parallel-size 8 --nnodes 3",
]


def launches(plan: dict[str, Any]) -> set[tuple[str, ...]]:
    """The arguments that vllm gets when a shell runs all that the plan says to."""
    script = 'vllm() { (IFS="\t"; echo "$*"); }\n'
    script += "\n".join(step["command"] for step in plan["start"] if "vllm serve" in step.get("command", ""))
    ran = subprocess.run(["sh", "-ec", script + "\nwait"], check=True, stdout=subprocess.PIPE, text=True)
    return {tuple(line.split("\t")) for line in ran.stdout.splitlines()}


def configure(words: tuple[str, ...]) -> VllmConfig:
    parser = FlexibleArgumentParser(prog="vllm")
    serve = ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args([*words, "--skip-tokenizer-init"])  # which exits on a flag that it does not know
    serve.validate(args)
    args.model = args.model_tag
    engine = AsyncEngineArgs.from_cli_args(args)
    return engine.create_engine_config(UsageContext.OPENAI_API_SERVER, headless=args.headless)


def check(question: str) -> set[tuple[str, ...]]:
    ask = ["stepcheck", "plan", *question.split(), *SHORT_SEARCH.split()]
    plans = json.loads(subprocess.run(ask, check=True, stdout=subprocess.PIPE).stdout)["plans"]
    lines = {words for plan in plans for words in launches(plan)}
    assert lines, question
    for words in sorted(lines):
        scheduler = configure(words).scheduler_config
        assert scheduler.async_scheduling == ("scheduling=sync" not in question), words
    return lines


def refuses(command: str) -> bool:
    try:
        configure(tuple(command.split()))
    except ValueError:
        return True
    return False


def main() -> None:
    for name, config in CONFIGS.items():
        Path(name).mkdir(exist_ok=True)
        Path(name, "config.json").write_text(json.dumps(config))
    # A CPU would overrule what a GPU takes, and without Triton vLLM falls back on its older model runner.
    with (
        mock.patch.object(type(current_platform), "check_and_update_config"),
        mock.patch("vllm.config.vllm.HAS_TRITON", True),
    ):
        lines = {words for question in QUESTIONS for words in check(question)}
        taken = [command for command in REFUSED if not refuses(command)]
    assert not taken, f"vLLM's checks did not run on {taken}"
    flags = {word for words in lines for word in words if word.startswith("--")}
    print(f"vLLM configures {len(lines)} servers of plan, with {len(flags)} different flags")


if __name__ == "__main__":
    main()
