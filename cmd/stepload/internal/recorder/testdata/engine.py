"""Drives the recorder as vLLM's engine core does, with a stand-in scheduler and clock.

usage: engine.py SCENARIO
"""

import dataclasses
import glob
import importlib.metadata
import json
import os
import random
import sys
import time
import types
from types import SimpleNamespace as Fields

import stepcheck_recorder


class Clock:
    seconds = 0.0

    def spend(self, ms):
        self.seconds += ms / 1000


clock = Clock()


class Scheduler:
    """Takes 1 ms to schedule, and 2 ms to process an output."""

    def __init__(self, vllm_config, block_size):
        self.upcoming = None
        self.requests = {}

    def schedule(self, throttle_prefills=False):
        clock.spend(1)
        if isinstance(self.upcoming, Exception):
            raise self.upcoming
        return self.upcoming

    def update_from_output(self, scheduler_output, model_runner_output):
        clock.spend(2)
        return model_runner_output

    def get_request_counts(self):
        return 1, 7


class AsyncScheduler(Scheduler):
    pass


class SchedulerV0:
    def __init__(self, scheduler_config, cache_config):
        pass


def install(name, **members):
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(members)


def install_vllm():
    install("vllm", __version__="0.32.0")
    install("vllm.platforms", current_platform=Fields(get_device_name=lambda: "AMD_Instinct_MI300X"))
    install("vllm.v1.core.sched.scheduler", Scheduler=Scheduler)
    install("vllm.v1.core.sched.async_scheduler", AsyncScheduler=AsyncScheduler)
    install("vllm.v1.metrics.loggers", StatLoggerBase=object)


def start(asynchronous=False, **settings):
    scheduler = stepcheck_recorder.Scheduler(vllm_config=configure(asynchronous, **settings), block_size=16)
    assert type(scheduler) is (AsyncScheduler if asynchronous else Scheduler)
    return scheduler


def configure(asynchronous=False, engine=0, executor="mp", context_ranks=1, speculation=None):
    hf_config = Fields(to_dict=lambda: {"hidden_size": 8, "limit": float("inf"), "type": int})
    return Fields(
        model_config=Fields(
            model='org/"naïve"',
            dtype="torch.bfloat16",
            quantization="fp8",
            enforce_eager=False,
            hf_config=hf_config,
        ),
        parallel_config=Fields(
            tensor_parallel_size=2,
            pipeline_parallel_size=1,
            data_parallel_size=1,
            data_parallel_rank=0,
            data_parallel_index=engine,
            distributed_executor_backend=executor,
            decode_context_parallel_size=context_ranks,
        ),
        cache_config=Fields(cache_dtype="auto", block_size=16, num_gpu_blocks=900),
        speculative_config=speculation,
        scheduler_config=Fields(async_scheduling=asynchronous, max_num_batched_tokens=2048, max_num_seqs=64),
    )


def output(running=(), new=(), drafts=None, preempted=None, finished=()):
    """Running requests are (id, context, tokens, output so far); new ones lack the last."""
    return Fields(
        num_scheduled_tokens={r[0]: r[2] for r in [*running, *new]},
        preempted_req_ids=preempted,
        finished_req_ids=finished,
        scheduled_spec_decode_tokens=drafts or {},
        scheduled_new_reqs=[Fields(req_id=r[0], num_computed_tokens=r[1]) for r in new],
        scheduled_cached_reqs=Fields(
            req_ids=[r[0] for r in running],
            num_computed_tokens=[r[1] for r in running],
            num_output_tokens=[r[3] for r in running],
        ),
    )


def schedule(scheduler, upcoming):
    scheduler.upcoming = upcoming
    assert scheduler.schedule(False) is upcoming
    return upcoming


def update(scheduler, scheduled, after_ms):
    clock.spend(after_ms)
    assert scheduler.update_from_output(scheduled, "result") == "result"


def step(scheduler, upcoming, device_ms=10):
    update(scheduler, schedule(scheduler, upcoming), device_ms)


def synchronous():
    scheduler = start()
    step(scheduler, output(new=[("a", 16, 100)]), 50)
    step(scheduler, output())
    clock.spend(5000)
    running = [("a", 116, 1, 1), ("last chunk", 40, 1, 0), ("drafts", 9, 3, 4), ("preempted", 0, 30, 5)]
    step(scheduler, output(running, [('b"\n', 0, 1)], drafts={"drafts": [5, 6]}), 20)


def asynchronous():
    scheduler = start(asynchronous=True, engine=3)
    first = schedule(scheduler, output(new=[("a", 0, 100)]))
    second = schedule(scheduler, output([("a", 100, 1, 1)]))
    update(scheduler, first, 48)
    third = schedule(scheduler, output([("a", 101, 1, 2)]))
    update(scheduler, second, 7)
    nothing = schedule(scheduler, output())
    update(scheduler, third, 8)
    update(scheduler, nothing, 0)
    clock.spend(5000)
    step(scheduler, output(new=[("b", 0, 5)]), 30)


def admit(scheduler, name, arrival, prompt=(1,) * 5, reply=(), salt=None, lora=None, image=None):
    scheduler.requests[name] = Fields(
        request_id=name,
        arrival_time=1e9 + arrival,
        num_preemptions=0,
        num_prompt_tokens=len(prompt),
        prompt_token_ids=list(prompt),
        all_token_ids=[*prompt, *reply],
        cache_salt=salt,
        lora_request=lora and Fields(lora_name=lora),
        mm_features=[Fields(identifier=image, mm_position=Fields(offset=20))] if image else [],
    )


def prompts():
    """Plays the requests of the JSON file $PROMPTS, each after the one before has ended."""
    stepcheck_recorder.MOST_BLOCKS = int(os.environ.get("MOST_BLOCKS", stepcheck_recorder.MOST_BLOCKS))
    scheduler = start()
    with open(os.environ["PROMPTS"]) as file:
        requests = json.load(file)
    for n, request in enumerate(requests):
        admit(scheduler, str(n), 0, **request)
        step(scheduler, output(new=[(str(n), 0, len(request["prompt"]))]))
        step(scheduler, output(finished={str(n), "never scheduled"}))


def full_cache():
    scheduler = start(
        speculation=Fields(
            num_speculative_tokens=3, method="eagle3", draft_model_config=Fields(model="org/head")
        )
    )
    scheduler.kv_cache_manager = Fields(usage=0.5)
    admit(scheduler, "a", -0.25)
    admit(scheduler, 'b"', -0.125)
    step(scheduler, output(new=[("a", 0, 5), ('b"', 0, 5)]))
    step(scheduler, output(preempted={'b"'}))
    scheduler.kv_cache_manager.usage = 1
    step(scheduler, output([("a", 5, 1, 1)]))
    scheduler.requests['b"'].num_preemptions = 1
    step(scheduler, output(new=[('b"', 0, 6)]))


def decode(scheduler, contexts):
    for context in contexts:
        step(scheduler, output([("a", context, 1, 1)]))


def hundred_steps():
    decode(start(), range(1, 101))


def copytruncate():
    scheduler = start()
    decode(scheduler, range(1, 51))
    (log,) = glob.glob(os.path.join(os.path.dirname(stepcheck_recorder.__file__), "steps-*"))
    os.truncate(log, 0)
    decode(scheduler, range(51, 101))


def old_v1():
    @dataclasses.dataclass
    class CachedRequestData:
        req_ids: list

    install("vllm", __version__="0.11.0")
    install("vllm.v1.core.sched.output", CachedRequestData=CachedRequestData)
    step(start(), output(new=[("a", 0, 5)]))


def old_v0():
    install("vllm", __version__="0.10.0")
    install("vllm.core.scheduler", Scheduler=SchedulerV0)
    assert type(stepcheck_recorder.Scheduler(Fields(), Fields())) is SchedulerV0


@dataclasses.dataclass
class Workload:
    sum_prefill_kv_tokens: int
    sum_decode_kv_tokens: int


@dataclasses.dataclass
class Iteration:
    iteration_index: int
    num_ctx_requests: int
    num_ctx_tokens: int
    num_generation_requests: int
    num_generation_tokens: int
    elapsed_ms: float
    scheduled_workload: Workload


def load_plugin(scheduler_cls=None, **timing):
    (entry,) = importlib.metadata.entry_points(group="vllm.stat_logger_plugins")
    config = configure()
    config.scheduler_config.scheduler_cls = scheduler_cls
    vars(config).update(timing)
    logger = entry.load()(config, 2)
    logger.log_engine_initialized()
    logger.record(None, None)
    records = [
        Iteration(0, 1, 100, 0, 0, 24.5, Workload(16, 0)),
        Iteration(1, 0, 0, 1, 1, 5.25, Workload(0, 116)),
    ]
    logger.record(Fields(iteration_records=records), None, mm_cache_stats=None, engine_idx=2)


def plugin():
    load_plugin(gpu_iteration_timing=True)


def plugin_without_timing():
    load_plugin(gpu_iteration_timing=False)


def plugin_on_old_vllm():
    load_plugin()


def plugin_beside_scheduler():
    load_plugin("stepcheck_recorder.Scheduler", gpu_iteration_timing=True)


def one_process():
    step(start(asynchronous=True, executor="uni"), output(new=[("a", 0, 5)]))


def spread_contexts():
    step(start(context_ranks=2), output(new=[("a", 0, 5)]))


def with_fault(fault):
    scheduler = start()
    step(scheduler, output(new=[("a", 0, 5)]))
    for _ in range(3):
        upcoming = output([("a", 5, 1, 1)])
        fault(upcoming)
        step(scheduler, upcoming)


def changed_interface():
    with_fault(lambda upcoming: delattr(upcoming, "scheduled_cached_reqs"))


def changed_request():
    scheduler = start()
    admit(scheduler, "a", 0)
    del scheduler.requests["a"].mm_features
    step(scheduler, output(new=[("a", 0, 5)]))


def unlisted_request():
    with_fault(lambda upcoming: upcoming.num_scheduled_tokens.update(other=1))


def full_disk():
    def refuse(file, data):
        raise OSError(28, "No space left on device")

    with_fault(lambda _: setattr(os, "write", refuse))


def filling_disk():
    os.environ["STEPCHECK_LOG_FREE"] = ""
    disk = Fields(total=100 << 20, free=6 << 20)
    stepcheck_recorder.shutil = Fields(disk_usage=lambda _: disk)
    stepcheck_recorder.SPACE_CHECK_BYTES = 10
    with_fault(lambda _: setattr(disk, "free", 3 << 20))


def endless_steps():
    scheduler = start()
    step(scheduler, output(new=[("a", 0, 5)]))
    return [schedule(scheduler, output([("a", 5, 1, 1)])) for _ in range(2000)]


def unwritable_folder():
    os.environ["STEPCHECK_LOG_DIR"] = os.path.join(__file__, "logs")
    step(start(), output(new=[("a", 0, 5)]))


def scheduler_fails():
    try:
        schedule(start(), KeyError("vLLM's own"))
    except KeyError:
        return
    raise AssertionError("the scheduler's own error was swallowed")


def cost():
    """Prints the microseconds that a step of 64 requests takes without the recorder, and with it.

    Every second step a request of 1,024 prompt tokens ends after 128 more, and a new one begins.
    """
    running = [(f"cmpl-{i:024x}-0-1a2b3c4d", 1000 + 37 * i, 1, 20) for i in range(64)]
    names = [f"cmpl-{i:024x}-0-5e6f7a8b" for i in range(5000)]
    decodes, vocabulary = output(running), random.Random(1).sample(range(100_000), 100_000)
    mixed = [output(running[1:], [(name, 0, 1024)], finished={names[i - 64]}) for i, name in enumerate(names)]
    for scheduler in Scheduler(None, 16), start():
        scheduler.kv_cache_manager = Fields(usage=0.5)
        spent = 0
        for i, name in enumerate(names):
            admit(scheduler, name, 0, vocabulary[:256] + vocabulary[i * 19 : i * 19 + 768], vocabulary[-128:])
            began = time.process_time()
            step(scheduler, mixed[i])
            step(scheduler, decodes)
            spent += time.process_time() - began
            del scheduler.requests[name]
        print(spent * 100)


if __name__ == "__main__":
    install_vllm()
    if sys.argv[1] != "cost":
        stepcheck_recorder.time = Fields(
            perf_counter=lambda: clock.seconds, time=lambda: 1e9 + clock.seconds, strftime=time.strftime
        )
    globals()[sys.argv[1]]()
