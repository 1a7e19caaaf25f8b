"""A stat-logger plug-in that writes the steps that vLLM 0.35 and later time on the GPU.

    PYTHONPATH=THIS_FOLDER vllm serve MODEL --enable-logging-iteration-details

It runs in the API server, and leaves the scheduler alone. Its logs are named, rotated
and headed as stepcheck_recorder's are, and $STEPCHECK_LOG_DIR and the rest apply.
"""

from __future__ import annotations

import dataclasses
import importlib
from typing import Any

from stepcheck_recorder import Log, encode, header, vllm_version, warn

StatLoggerBase: Any = importlib.import_module("vllm.v1.metrics.loggers").StatLoggerBase


class StatLogger(StatLoggerBase):  # type: ignore[misc]
    """Appends one engine's iteration records to its log. It lets no fault reach the server."""

    def __init__(self, vllm_config: Any, engine_index: int = 0) -> None:
        self.engine = engine_index
        self.steps: Log | None = None
        try:
            self.steps = open_log(vllm_config, engine_index)
        except Exception as error:
            warn(f"not recording: {error!r}")

    def log_engine_initialized(self) -> None:
        """vLLM requires the method. The header is written already."""

    def record(self, scheduler_stats: Any, *args: Any, **kwargs: Any) -> None:
        if self.steps is None or scheduler_stats is None:
            return
        try:
            for record in scheduler_stats.iteration_records:
                self.steps.append(encode({"engine_idx": self.engine, **dataclasses.asdict(record)}))
        except Exception as error:
            self.steps.stop(error)
            self.steps = None


def open_log(config: Any, engine: int) -> Log | None:
    if "stepcheck_recorder" in str(config.scheduler_config.scheduler_cls):
        return None  # each step would be in the folder twice
    if not hasattr(config, "gpu_iteration_timing"):
        warn(
            f"not recording: this is vLLM {vllm_version()}, and the plug-in needs 0.35 or later; "
            "use --scheduler-cls stepcheck_recorder.Scheduler"
        )
        return None
    if not config.gpu_iteration_timing:
        warn(
            "not recording: vLLM times steps only with --enable-logging-iteration-details, on CUDA, "
            "with one API server and the executor uni or mp"
        )
        return None
    facts = header(config, engine)
    facts.pop("num_gpu_blocks", None)  # the API server has only the sum over its engines
    return Log(facts)
