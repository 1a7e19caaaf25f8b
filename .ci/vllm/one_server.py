"""Holds the recorder against a real vLLM's cache hits, default log, /metrics and profiler trace.

usage: one_server.py FOLDER      with the recorder on PYTHONPATH; a FOLDER that exists is only checked again
"""

import json
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from server import serving
from verify import expect, read

FLAGS = shlex.split("--max-model-len 2048 --max-num-batched-tokens 256 --enable-prompt-tokens-details")
PROFILER = {"profiler": "torch", "torch_profiler_with_stack": False, "detailed_trace_annotation": True}
TALK = shlex.split("""
    --concurrency 4 --duration 70s --turns 3 --prompt-tokens 280-340 --prefix-tokens 256 --prefixes 2
    --output-tokens 100-200 --server-metrics
""")
PROFILE = shlex.split("-c 4 -n 24 --prompt-tokens 50-300 --output-tokens 4-12 --profile --profile-for 6s")


def record(folder: Path) -> None:
    def run(flags: list[str], name: str) -> None:
        command = ["stepload", "run", "--url", url, *flags, "--out", str(folder / name)]
        subprocess.check_call(command, stdout=subprocess.DEVNULL)

    folder.mkdir()
    profiler = json.dumps(PROFILER | {"torch_profiler_dir": str(folder.resolve() / "traces")})
    with serving([*FLAGS, "--profiler-config", profiler], folder / "server.log") as (_, url):
        subscriber = subprocess.Popen(["stepload", "subscribe", url, "--out", folder / "metrics.jsonl"])
        try:
            time.sleep(11)  # the first line of statistics covers the start-up too, and does not say how long
            run(TALK, "talk")
            time.sleep(11)  # for the last line of statistics
        finally:
            subscriber.send_signal(signal.SIGINT)
            subscriber.wait()
        shutil.copy(folder / "server.log", folder / "default.log")
        shutil.copy(next(folder.glob("steps-*")), folder / "recorder.jsonl")
        run(PROFILE, "profiled")


def check_prefixes(folder: Path) -> None:
    """Nothing is evicted, so what a request shares is cached, as far as it was computed by then."""
    header, steps = read(folder / "recorder.jsonl")
    block = header["block_size"]
    requests = {r["id"]: r for r in read(folder / "talk" / "requests.jsonl")[1] if "id" in r}
    by_number: dict[int, Any] = {}
    computed: dict[str, int] = {}
    explained = continued = 0
    for step in steps:
        for name, context, tokens in zip(step["ids"], step["context"], step["tokens"]):
            request = requests[name.split("-")[1]]
            computed[request["id"]] = context + tokens
            if name not in step.get("prefixes", ()):
                continue
            number, source, shared, continues = step["prefixes"][name]
            by_number[number] = request
            there = computed[by_number[source]["id"]] if source else 0
            cached = min(shared, there, request["prompt_tokens"] - 1) // block * block
            counted = request.get("cached_tokens", 0)
            expect(cached == counted, f"{name}: the prefixes give {cached} cached tokens, and vLLM {counted}")
            explained += cached
            if continues:
                before = by_number[continues]
                follows = (before["conversation"], before["turn"] + 1) == (
                    request["conversation"],
                    request["turn"],
                )
                expect(follows, f"{name} does not continue {before['id']}")
                continued += 1
    later = sum(r["turn"] > 1 for r in requests.values())
    counted = json.loads((folder / "talk" / "summary.json").read_text())["server_cached_tokens"]
    expect(explained == counted > 0, f"the prefixes explain {explained} of {counted} cached tokens")
    expect(continued == later > 0, f"{continued} of {later} later turns were seen to continue")
    print(f"prefixes explain all {counted} cached tokens and all {later} later turns")


def stepcheck(*args: str | Path) -> str:
    return subprocess.check_output(["stepcheck", *args], text=True)


def converted(log: Path) -> list[Any]:
    return list(map(json.loads, stepcheck("convert", log).splitlines()[1:]))


def check_windows(folder: Path) -> None:
    """The default log and /metrics must give the recorder's tokens within 5%, and its mean ITL within 15%."""
    steps = read(folder / "recorder.jsonl")[1]
    work = [(n, decoding) for step in steps for n, decoding in zip(step["tokens"], step["decoding"])]
    prompts = sum(n for n, decoding in work if not decoding)
    outputs = sum(n for n, decoding in work if decoding) + sum(len(s.get("arrivals", ())) for s in steps)
    ends: dict[str, float] = {}
    gaps = []
    for step in steps:
        end = step["start_s"] * 1e3 + step["time_ms"]
        gaps += [end - ends[name] for name, decoding in zip(step["ids"], step["decoding"]) if decoding]
        ends.update(dict.fromkeys(step["ids"], end))
    for log in folder / "default.log", folder / "metrics.jsonl":
        windows = [step["window"] for step in converted(log)]
        serving = json.loads(stepcheck("replay", log, "--json", "--no-files"))["serving"]
        for name, got, want, limit in (
            ("computed prompt tokens", sum(w.get("prompt_tokens", 0) for w in windows), prompts, 0.05),
            ("output tokens", sum(w.get("output_tokens", 0) for w in windows), outputs, 0.05),
            ("mean ITL", serving["token_gap_ms"]["mean"], statistics.mean(gaps), 0.15),
        ):
            line = f"{log.name}: {name} {got:.1f}, and the recorder {want:.1f} ({got / want - 1:+.1%})"
            expect(abs(got / want - 1) <= limit, line)
            print(line)


def check_trace(folder: Path) -> None:
    """The trace's batches must be a stretch of the recorder's, in requests, tokens and cached tokens."""

    def sums(steps: list[Any]) -> list[tuple[int, int, int]]:
        return [(len(step["tokens"]), sum(step["tokens"]), sum(step["context"])) for step in steps]

    traced = sums(converted(next(folder.glob("traces/*rank0*.json.gz"))))
    recorded = sums(read(next(folder.glob("steps-*")))[1])
    found = any(recorded[at : at + len(traced)] == traced for at in range(len(recorded)))
    expect(bool(traced) and found, f"the recorder has no such stretch as the trace's {traced}")
    print(f"the trace's {len(traced)} batches equal the recorder's")


def main() -> None:
    folder = Path(sys.argv[1])
    if not folder.exists():
        record(folder)
    check_prefixes(folder)
    check_trace(folder)
    check_windows(folder)


if __name__ == "__main__":
    main()
