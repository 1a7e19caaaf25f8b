"""Kills a real vLLM under load while the recorder rotates every 64 KB, and starts it again.

usage: kill_server.py FOLDER      with the recorder on PYTHONPATH

The parts, joined, must hold each step that vLLM itself logged, once and in order. The server
drafts with n-grams, and its cache is so small that it preempts.
"""

import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

from server import serving
from verify import ITERATION, expect

FLAGS = shlex.split("""
    --max-model-len 512 --num-gpu-blocks-override 12 --enable-logging-iteration-details
    --speculative-config '{"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}'
""")
LOAD = shlex.split("stepload run --concurrency 10 --duration 1h --prompt-tokens 100 --output-tokens 100")


def serve_until(folder: Path, life: str, parts: int) -> list[int]:
    """Kills the server once the folder has that many parts. Returns the tokens of each step it logged."""
    output = folder / f"{life}.txt"
    with serving(FLAGS, output, STEPCHECK_LOG_BYTES="64000") as (server, url):
        client = subprocess.Popen([*LOAD, "--url", url, "--out", folder / life], stdout=subprocess.DEVNULL)
        while len(list(folder.glob("steps-*"))) < parts and server.poll() is None and client.poll() is None:
            time.sleep(0.5)
    client.kill()
    client.wait()
    expect(len(list(folder.glob("steps-*"))) >= parts, f"the run ended early; see {output}")
    tokens = (int(line[1]) + int(line[3]) for line in ITERATION.findall(output.read_text()))
    return [n for n in tokens if n]


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir()
    first, second = serve_until(folder, "first", 4), serve_until(folder, "second", 6)
    parts = sorted(map(str, folder.glob("steps-*")))
    joined = subprocess.check_output(["stepcheck", "convert", *parts], text=True)
    header, *steps = map(json.loads, joined.splitlines())
    tokens = [sum(step["tokens"]) for step in steps]
    # vLLM prints a step after the recorder has written it, so a kill can leave the recorder ahead.
    restart = sum(len(Path(part).read_text().splitlines()) - 1 for part in parts[:4])
    for logged, recorded in (first, tokens[:restart]), (second, tokens[restart:]):
        same = recorded[: len(logged)] == logged and len(recorded) <= len(logged) + 2
        expect(same, f"vLLM logged {len(logged)} steps, and the parts hold {len(recorded)} others")
    preempted = sum(len(step.get("preempted", ())) for step in steps)
    arrived = {name for step in steps for name in step.get("arrivals", ())}
    expect(arrived == {name for step in steps for name in step["ids"]}, "a request has no arrival")
    expect(preempted > 0 and header["speculative_method"] == "ngram", "no preemption, or no speculation")
    subprocess.check_call(["stepcheck", "replay", "--join", *parts, "--out", str(folder / "report")])
    print(
        f"killed twice: {len(parts)} parts hold {len(steps)} steps, {len(first) + len(second)} of which "
        f"vLLM had logged, with {len(arrived)} arrivals and {preempted} preemptions"
    )


if __name__ == "__main__":
    main()
