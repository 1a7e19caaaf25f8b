"""Makes an unmodified vLLM write stepcheck's step log.

    PYTHONPATH=THIS_FOLDER vllm serve MODEL --scheduler-cls stepcheck_recorder.Scheduler

Each engine writes a log of its own, in parts.

    STEPCHECK_LOG_DIR     where the logs go (default: beside this file)
    STEPCHECK_LOG_BYTES   the size at which a new part begins (default: 256 MiB; 0: never)
    STEPCHECK_LOG_FILES   if set, an engine deletes all but so many of its parts
    STEPCHECK_LOG_FREE    the bytes to leave free on the disk (default: 5% of it, up to 10 GiB)
    STEPCHECK_DEVICE      replaces the device's name in the header

vLLM's own scheduler does all the scheduling. On any fault the recorder warns once
and stops, and the server goes on. This file needs no other, so that it can be
mounted into a container alone.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import json
import operator
import os
import shutil
import sys
import time
from array import array
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

SCHEMA = "stepcheck.steps/1"
OLDEST_VLLM = "0.11.1"

# Far more steps than an engine keeps in flight: beyond it, their ends are not being seen.
MAX_IN_FLIGHT = 1024

# How many blocks of earlier requests are remembered, at 8 bytes each: 64 million tokens of the
# usual size, which is far more than a KV cache holds. A run of them costs as much as RUN_BLOCKS more.
MOST_BLOCKS = 4 << 20
RUN_BLOCKS = 64

# The bytes that are written between two looks at the disk's free space.
SPACE_CHECK_BYTES = 1 << 20

encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

# The characters that stand for themselves in a JSON string.
UNESCAPED = bytes(c for c in range(0x20, 0x7F) if c not in b'"\\')


class Scheduler:
    """Builds the scheduler that vLLM would have chosen, and watches it.

    A subclass would fix the base class, and with it the scheduling mode.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        config = kwargs["vllm_config"] if "vllm_config" in kwargs else args[0]
        scheduler = stock_scheduler(config)(*args, **kwargs)
        if is_too_old(config):
            warn(
                f"not recording: this is vLLM {vllm_version()}, and the recorder needs {OLDEST_VLLM} or later"
            )
            return scheduler
        try:
            Recorder(scheduler, config).attach()
        except Exception as error:
            warn(f"not recording: {error!r}")
        return scheduler


def stock_scheduler(config: Any) -> Any:
    """Returns the class that vLLM uses when --scheduler-cls is not given."""
    if is_v0(config):
        return importlib.import_module("vllm.core.scheduler").Scheduler
    module, name = "scheduler", "Scheduler"
    if is_async(config):
        module, name = "async_scheduler", "AsyncScheduler"
    if getattr(config, "diffusion_config", None) is not None:
        module, name = "diffusion_scheduler", "Diffusion" + name
    return getattr(importlib.import_module("vllm.v1.core.sched." + module), name)


def is_v0(config: Any) -> bool:
    """The V0 engine, which ended with 0.10, hands a scheduler only its own part of the config."""
    return not hasattr(config, "scheduler_config")


def is_too_old(config: Any) -> bool:
    """Looks for the field that came last, since a build from source has no telling version."""
    if is_v0(config):
        return True
    running = getattr(sys.modules.get("vllm.v1.core.sched.output"), "CachedRequestData", None)
    return running is not None and "num_output_tokens" not in running.__annotations__


def vllm_version() -> str:
    return str(getattr(sys.modules.get("vllm"), "__version__", "unknown"))


def is_async(config: Any) -> bool:
    return bool(getattr(config.scheduler_config, "async_scheduling", False))


class Recorder:
    """Times the steps of one scheduler, and appends each to the log as it ends.

    A step begins when it is scheduled, or when the step before it ends if that is
    later. If the next step is already in flight, it ends when its output arrives;
    if not, the device waits for that output to be processed, and it ends after that.
    So steps never overlap, and idle time is in none of them.
    """

    def __init__(self, scheduler: Any, config: Any) -> None:
        self.scheduler = scheduler
        self.stock_schedule = scheduler.schedule
        self.stock_update = scheduler.update_from_output
        self.steps = 0
        # By id of the scheduler's output: when it was scheduled, and the scheduler's state then.
        self.in_flight: dict[int, tuple[float, str]] = {}
        self.preempted: list[str] = []  # since the last step that had a batch
        self.last_end = float("-inf")
        self.recording = True
        self.prefixes: Prefixes | None = Prefixes(config)
        self.log = Log(header(config, engine_index(config)))
        warn_of_blurred_times(config)
        warn_of_context_parallelism(config)

    def attach(self) -> None:
        self.scheduler.schedule = self.schedule
        self.scheduler.update_from_output = self.update_from_output

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        now = time.perf_counter()
        output = self.stock_schedule(*args, **kwargs)
        if self.recording:
            try:
                self.begin(output, now)
            except Exception as error:
                self.stop(error)
        return output

    def update_from_output(self, *args: Any, **kwargs: Any) -> Any:
        arrived = time.perf_counter()
        result = self.stock_update(*args, **kwargs)
        if self.recording:
            try:
                self.end(args[0] if args else kwargs["scheduler_output"], arrived)
            except Exception as error:
                self.stop(error)
        return result

    def begin(self, output: Any, now: float) -> None:
        self.preempted += sorted(getattr(output, "preempted_req_ids", None) or ())
        new = self.newcomers(output) if output.scheduled_new_reqs else []
        fields = by_id("arrivals", new, lambda r: f"{r.arrival_time:.6f}") + self.shared(output, new)
        if not output.num_scheduled_tokens:
            return
        if len(self.in_flight) >= MAX_IN_FLIGHT:
            raise RuntimeError("steps are scheduled but never end")
        self.in_flight[id(output)] = (now, self.state() + fields)

    def state(self) -> str:
        """Returns, as JSON fields, what only the moment of scheduling shows."""
        fields = f'"queue":{self.scheduler.get_request_counts()[1]:d}'
        usage = getattr(getattr(self.scheduler, "kv_cache_manager", None), "usage", None)
        if usage is not None:
            fields += f',"kv_usage":{usage:.4f}'
        if self.preempted:
            fields += ',"preempted":' + encode_ids(self.preempted)
            self.preempted = []
        return fields

    def newcomers(self, output: Any) -> list[Any]:
        """Returns the requests that run for the first time. A resumed one may be listed as new again."""
        new = (self.scheduler.requests.get(request.req_id) for request in output.scheduled_new_reqs)
        return [
            request for request in new if request is not None and not getattr(request, "num_preemptions", 0)
        ]

    def shared(self, output: Any, new: list[Any]) -> str:
        """Returns a JSON field, or nothing. It reads much of vLLM, so a fault here spares the steps."""
        if self.prefixes is None or not (new or getattr(output, "finished_req_ids", None)):
            return ""
        try:
            for name in output.finished_req_ids:
                self.prefixes.end(name)
            return by_id("prefixes", new, self.prefixes.begin)
        except Exception as error:
            self.prefixes = None
            warn(f"recording the steps without their prefixes: {error!r}")
            return ""

    def end(self, output: Any, arrived: float) -> None:
        if not output.num_scheduled_tokens:
            return
        now, wall = time.perf_counter(), time.time()
        scheduled, state = self.in_flight.pop(id(output))
        begin = max(scheduled, self.last_end)
        self.last_end = arrived if self.in_flight else now
        self.log.append(
            f'{{{batch(output)},"time_ms":{(self.last_end - begin) * 1e3:.4f},'
            f'{state},"step":{self.steps:d},"start_s":{wall - (now - begin):.6f}}}'
        )
        self.steps += 1

    def stop(self, error: Exception) -> None:
        self.recording = False
        self.in_flight.clear()
        self.log.stop(error)


class Turn:
    """What is remembered of a request."""

    __slots__ = ("awaits_next", "number", "prompt")

    def __init__(self, number: int, prompt: int) -> None:
        self.number, self.prompt = number, prompt
        self.awaits_next = False  # it has ended, and no request has continued it


class Prefixes:
    """Finds the earlier request whose tokens a prompt starts with, also while vLLM caches none.

    It keeps a hash of each block in a radix tree, whose edges are runs of blocks that one request
    brought first. The hashes stay in memory; the log gets only the requests' numbers.
    """

    def __init__(self, config: Any) -> None:
        self.block = config.cache_config.block_size
        self.numbers = itertools.count(engine_index(config) + 1, config.parallel_config.data_parallel_size)
        self.live: dict[str, tuple[Any, Turn, array[int]]] = {}
        # By a hash of the run before, the position and the first block; least recently used first.
        self.runs: OrderedDict[int, tuple[Turn, array[int]]] = OrderedDict()
        self.size = 0

    def begin(self, request: Any) -> str:
        """Returns, as JSON: its number, its longest match, their shared tokens, and whom it continues."""
        turn, blocks = Turn(next(self.numbers), request.num_prompt_tokens), array("q")
        self.live[request.request_id] = request, turn, blocks
        if request.prompt_token_ids is not None:  # embeddings share nothing that can be seen
            blocks.extend(self.hashes(request.prompt_token_ids))
        for media in request.mm_features:
            if media.mm_position.offset // self.block < len(blocks):
                blocks[media.mm_position.offset // self.block] ^= hash(media.identifier)
        source, shared = self.remember(request, turn, blocks)
        if source is None:
            return f"[{turn.number},0,0,0]"
        continues = source.awaits_next and shared + self.block >= source.prompt < turn.prompt - self.block
        source.awaits_next &= not continues
        return f"[{turn.number},{source.number},{shared},{source.number if continues else 0}]"

    def end(self, name: str) -> None:
        """Adds the output's blocks, which the next turn of a conversation has in its prompt."""
        if name not in self.live:  # it left while it was waiting
            return
        request, turn, blocks = self.live.pop(name)
        turn.awaits_next = True
        if request.prompt_token_ids is not None:
            blocks.extend(self.hashes(request.all_token_ids[len(blocks) * self.block :]))
            self.remember(request, turn, blocks)

    def hashes(self, tokens: list[int]) -> list[int]:
        return list(map(hash, zip(*[iter(tokens)] * self.block)))

    def remember(self, request: Any, turn: Turn, blocks: array[int]) -> tuple[Turn | None, int]:
        """Adds the blocks that are new. Returns who brought the last of the others, and their tokens."""
        key = hash((request.cache_salt, getattr(request.lora_request, "lora_name", None)))
        source, at, path = None, 0, []
        while at < len(blocks):
            key = hash((key, at, blocks[at]))
            path.append(key)
            if key not in self.runs:
                self.runs[key] = turn, blocks[at:]
                self.size += len(blocks) - at + RUN_BLOCKS
                break
            source, run = self.runs[key]
            at += common_length(run, blocks[at : at + len(run)])
        for key in reversed(path):  # so that a run outlives those that follow it
            self.runs.move_to_end(key)
        while self.size > MOST_BLOCKS:
            self.size -= len(self.runs.popitem(last=False)[1][1]) + RUN_BLOCKS
        return source, at * self.block


def common_length(run: array[int], blocks: array[int]) -> int:
    """Returns how many blocks agree from the start. There are no more blocks than the run has."""
    if run == blocks:
        return len(run)
    return next(itertools.compress(itertools.count(), map(operator.ne, run, blocks)), len(blocks))


class Log:
    """One engine's log: NAME.jsonl, NAME.p000001.jsonl and so on, each with the header.

    A part is never renamed, so a reader can follow it. Nothing is deleted but this log's
    own parts, on request, and an earlier run's are never written over.
    """

    def __init__(self, header: dict[str, Any]) -> None:
        self.header = encode(header) + "\n"
        self.part_bytes = setting("STEPCHECK_LOG_BYTES", 256 << 20)
        self.parts_kept = setting("STEPCHECK_LOG_FILES", 0)
        folder = os.environ.get("STEPCHECK_LOG_DIR") or os.path.dirname(os.path.abspath(__file__))
        os.makedirs(folder, exist_ok=True)
        name = f"steps-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-engine{header['engine']}"
        self.stem = os.path.join(folder, name)
        self.reserve = setting("STEPCHECK_LOG_FREE", min(shutil.disk_usage(folder).total // 20, 10 << 30))
        self.check_space()
        self.part = 0
        self.file = self.create(self.part)
        self.write(self.header)
        say(f"writing {self.path(self.part)}")

    def path(self, part: int) -> str:
        return f"{self.stem}.p{part:06d}.jsonl" if part else f"{self.stem}.jsonl"

    def create(self, part: int) -> int:
        return os.open(self.path(part), os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o666)

    def append(self, line: str) -> None:
        self.unchecked += len(line)
        if self.unchecked > SPACE_CHECK_BYTES:
            self.check_space()
        size = os.lseek(self.file, 0, os.SEEK_END)
        if 0 < self.part_bytes < size + len(line) + 1 and size > len(self.header):
            self.rotate()
            size = 0
        # A file is empty when it is new, and after logrotate's copytruncate.
        self.write(f"{line}\n" if size else f"{self.header}{line}\n")

    def check_space(self) -> None:
        """The server, and all else on its machine, needs the disk more than the log does."""
        self.unchecked = 0
        folder = os.path.dirname(self.stem)
        free = shutil.disk_usage(folder).free
        if free < self.reserve:
            raise OSError(
                f"{folder} has only {free >> 20} MiB free; make room, lower STEPCHECK_LOG_FREE, "
                "or let STEPCHECK_LOG_FILES delete old parts"
            )

    def rotate(self) -> None:
        full, self.file = self.file, self.create(self.part + 1)
        self.part += 1
        os.close(full)
        if 0 < self.parts_kept <= self.part:
            with contextlib.suppress(FileNotFoundError):
                os.remove(self.path(self.part - self.parts_kept))

    def write(self, text: str) -> None:
        """Writes unbuffered, so that a killed server loses no step."""
        data = text.encode()
        while data:
            data = data[os.write(self.file, data) :]

    def stop(self, error: Exception) -> None:
        with contextlib.suppress(OSError):
            os.close(self.file)
        warn(f"recording has stopped: {error!r}")


def setting(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not text.isdecimal():
        raise ValueError(f"{variable} must be a whole number, not {text!r}")
    return int(text)


def by_id(key: str, requests: list[Any], value: Callable[[Any], str]) -> str:
    """Returns a JSON field after a comma, with each request's value, or nothing without requests."""
    if not requests:
        return ""
    return f',"{key}":{{' + ",".join([f"{encode(r.request_id)}:{value(r)}" for r in requests]) + "}"


def batch(output: Any) -> str:
    """Returns a step's batch as JSON fields, written by hand since the encoder takes twice as long.

    It reads the scheduler's output, because the requests have moved on since.
    """
    scheduled, running, new = (
        output.num_scheduled_tokens,
        output.scheduled_cached_reqs,
        output.scheduled_new_reqs,
    )
    ids = [*running.req_ids, *(request.req_id for request in new)]
    context = (*running.num_computed_tokens, *(request.num_computed_tokens for request in new))
    if not len(scheduled) == len(ids) == len(context) == len(running.num_output_tokens) + len(new):
        raise RuntimeError("the scheduler's output does not list every scheduled request")
    tokens, decoding = running_columns(output)
    tokens += listed(tuple(scheduled[request.req_id] for request in new))
    decoding += "false," * len(new)
    return (
        f'"ids":{encode_ids(ids)},"context":[{listed(context)[:-1]}],'
        f'"tokens":[{tokens[:-1]}],"decoding":[{decoding[:-1]}]'
    )


def running_columns(output: Any) -> tuple[str, str]:
    """Returns each running request's tokens and whether it decodes, with a comma after each."""
    running, drafts = output.scheduled_cached_reqs, output.scheduled_spec_decode_tokens
    tokens = tuple(map(output.num_scheduled_tokens.__getitem__, running.req_ids))
    if tokens.count(1) == len(tokens) and all(running.num_output_tokens):
        return "1," * len(tokens), "true," * len(tokens)  # the shortest steps, where the cost shows most
    own = [n - len(drafts.get(i, ())) for i, n in zip(running.req_ids, tokens)] if drafts else tokens
    # A preempted request has output too, but recomputes it many tokens at a time.
    decoding = [
        "true," if n == 1 and made > 0 else "false," for n, made in zip(own, running.num_output_tokens)
    ]
    return listed(tokens), "".join(decoding)


def listed(counts: tuple[int, ...]) -> str:
    return "%d," * len(counts) % counts


def encode_ids(ids: list[str]) -> str:
    """Returns a JSON list. Clients choose the ids, so some need escaping."""
    text = "".join(ids)
    if not text.isascii() or text.encode().translate(None, UNESCAPED):
        return encode(ids)
    return '["' + '","'.join(ids) + '"]'


def header(config: Any, engine: int) -> dict[str, Any]:
    """Describes the deployment. What this vLLM does not tell is left out."""
    facts: dict[str, Callable[[], Any]] = {
        "producer": lambda: "vllm " + vllm_version(),
        "server_version": lambda: importlib.import_module("vllm").__version__,
        "model": lambda: config.model_config.model,
        "device": lambda: os.environ.get("STEPCHECK_DEVICE") or device_name(),
        "tp": lambda: config.parallel_config.tensor_parallel_size,
        "pp": lambda: config.parallel_config.pipeline_parallel_size,
        "dp": lambda: config.parallel_config.data_parallel_size,
        "expert_parallel": lambda: config.parallel_config.enable_expert_parallel,
        "all2all_backend": lambda: config.parallel_config.all2all_backend,
        "dtype": lambda: str(config.model_config.dtype).removeprefix("torch."),
        "weight_bits": lambda: config.model_config.quantization,
        "kv_bits": lambda: config.cache_config.cache_dtype,
        "scheduling": lambda: "async" if is_async(config) else "sync",
        "eager": lambda: config.model_config.enforce_eager,
        "max_cudagraph_capture_size": lambda: config.compilation_config.max_cudagraph_capture_size or None,
        "max_num_batched_tokens": lambda: config.scheduler_config.max_num_batched_tokens,
        "max_num_seqs": lambda: config.scheduler_config.max_num_seqs,
        "max_model_len": lambda: config.model_config.max_model_len,
        "gpu_memory_utilization": lambda: config.cache_config.gpu_memory_utilization,
        "block_size": lambda: config.cache_config.block_size,
        "num_gpu_blocks": lambda: config.cache_config.num_gpu_blocks,
        "enable_prefix_caching": lambda: config.cache_config.enable_prefix_caching,
        "speculative_tokens": lambda: config.speculative_config.num_speculative_tokens,
        "speculative_method": lambda: config.speculative_config.method,
        "draft_model": lambda: draft_model(config),
        "config": lambda: config.model_config.hf_config.to_dict(),
    }
    known: dict[str, Any] = {"schema": SCHEMA, "engine": engine}
    for key, read in facts.items():
        with contextlib.suppress(Exception):
            # Model configs hold torch types and Infinity, which are not JSON.
            value = json.loads(json.dumps(read(), default=str), parse_constant=lambda _: None)
            if value not in (None, "auto"):
                known[key] = value
    return known


def draft_model(config: Any) -> Any:
    """Returns the drafter if it is a model of its own. N-grams and MTP heads give the target's name."""
    name = config.speculative_config.draft_model_config.model
    return None if name == config.model_config.model else name


def device_name() -> str:
    """Returns the name as the driver has it; vLLM's own table for ROCm has underscores."""
    name: str = importlib.import_module("vllm.platforms").current_platform.get_device_name()
    return name.replace("_", " ")


def engine_index(config: Any) -> int:
    """Returns the data-parallel rank. Dense models reset theirs to 0 and keep an index."""
    parallel = config.parallel_config
    return int(getattr(parallel, "data_parallel_index", getattr(parallel, "data_parallel_rank", 0)))


def warn_of_context_parallelism(config: Any) -> None:
    sizes = (
        getattr(config.parallel_config, f"{phase}_context_parallel_size", 1)
        for phase in ("decode", "prefill")
    )
    if any(size > 1 for size in sizes):
        warn("the log's header cannot tell of context parallelism; score it with an external model")


def warn_of_blurred_times(config: Any) -> None:
    if is_async(config) and getattr(config.parallel_config, "distributed_executor_backend", None) == "uni":
        warn(
            "with async scheduling in one process, the time to launch a long prefill can count "
            "towards the step before it; --distributed-executor-backend mp or "
            "--no-async-scheduling avoids that"
        )


def warn(message: str) -> None:
    say("warning: " + message)


def say(message: str) -> None:
    with contextlib.suppress(Exception):
        print("stepcheck recorder: " + message, file=sys.stderr, flush=True)
