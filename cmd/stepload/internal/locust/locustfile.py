"""The master's side of a Locust test whose workers are `stepload worker`.

    locust -f locustfile.py --master --host http://SERVER:8000
    stepload worker --master MASTER:5557

The port for workers has no authentication. Keep it on a private network.
All times here are in seconds.
"""

from __future__ import annotations

import csv
import logging
import secrets
import time
from collections import Counter
from pathlib import Path
from typing import Any

from locust import User, events, task
from locust.argument_parser import LocustArgumentParser
from locust.env import Environment
from locust.exception import StopUser
from locust.runners import STATE_RUNNING, STATE_STOPPED, STATE_STOPPING, MasterRunner

Row = dict[str, Any]

COLUMNS = ["success", "total_request_time", "time_to_first_token", "input_tokens", "output_tokens"]
STOP_MARGIN = 5.0  # beyond --stop-timeout, for the workers' last reports

log = logging.getLogger("stepload")
hooks: Any = events  # Locust gives them no types


class BenchmarkUser(User):
    """Gives the master a kind of user to hand out. The workers do the work."""

    host = ""

    @task
    def refuse(self) -> None:
        raise StopUser


class Figures:
    """Sums of the requests so far. Memory does not grow with their number."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = {}
        self.counts: Counter[str] = Counter()

    def clear(self) -> None:
        self.sums.clear()
        self.counts.clear()

    def add(self, row: Row) -> None:
        self.counts["successes" if row["success"] else "failures"] += 1
        if not row["success"]:
            return
        values = {column: row[column] for column in COLUMNS}
        if row["output_tokens"] is not None and row["total_request_time"] > 0:
            values["tokens_per_second"] = row["output_tokens"] / row["total_request_time"]
        for name, value in values.items():
            if value is not None:
                self.sums[name] = self.sums.get(name, 0) + value
                self.counts[name] += 1

    def mean(self, name: str) -> float | None:
        return self.sums[name] / self.counts[name] if self.counts[name] else None

    def report(self) -> dict[str, float | None]:
        return {
            "average-tokens-sent": self.mean("input_tokens"),
            "average-tokens-received": self.mean("output_tokens"),
            "average-output-token-latency": self.mean("tokens_per_second"),  # a rate, despite its name
            "average-test-time": self.mean("total_request_time"),
            "average-time-to-first-token": self.mean("time_to_first_token"),
            "success-count": self.counts["successes"],
            "failure-count": self.counts["failures"],
            "total-tokens-sent": self.sums.get("input_tokens"),
            "total-tokens-received": self.sums.get("output_tokens"),
        }


class RequestFile:
    """A test's CSV. It grows as NAME.csv.partial, so a master that dies keeps its rows."""

    def __init__(self, folder: Path, test: str) -> None:
        self.final = folder / f"metrics-{test}.csv"
        self.path = self.final.with_suffix(".csv.partial")
        self.append([{column: column for column in COLUMNS}])

    def append(self, rows: list[Row]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, COLUMNS, extrasaction="ignore").writerows(rows)

    def finish(self) -> None:
        self.path = self.path.replace(self.final)
        log.info("Wrote %s", self.path)


class Master:
    """Listens to the events of a master's tests."""

    def __init__(self, runner: MasterRunner, options: Any) -> None:
        self.runner = runner
        self.options = options
        self.figures = Figures()
        self.file: RequestFile | None = None

    def start(self, **_: Any) -> None:
        # The options travel to the workers, which name their folder of records after this.
        self.options.stepload_test = time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + secrets.token_hex(2)
        self.figures.clear()
        self.file = None
        self.file = RequestFile(Path(self.options.metrics_dir), self.options.stepload_test)

    def receive(self, data: dict[str, Any], **_: Any) -> None:
        rows = data.get("request-metrics", [])
        for row in rows:
            self.figures.add(row)
        if self.file and rows:
            self.file.append(rows)

    def stop(self, **_: Any) -> None:
        # A master that is quitting ends the test before it has told its workers anything.
        if self.runner.user_count:
            self.runner.send_message("stop")
        deadline = time.monotonic() + (self.runner.environment.stop_timeout or 0) + STOP_MARGIN
        while self.runner.user_count and time.monotonic() < deadline:
            time.sleep(0.05)
        log.info("Figures of the test: %s", self.figures.report())
        if self.file:
            self.file.finish()

    def catch_up(self, client_id: str, **_: Any) -> None:
        """Stops a worker that was out of reach when the test ended."""
        worker = self.runner.clients.get(client_id)
        if worker and worker.state == STATE_RUNNING and self.runner.state in (STATE_STOPPING, STATE_STOPPED):
            self.runner.send_message("stop", client_id=client_id)


def add_options(parser: LocustArgumentParser) -> None:
    def add(name: str, text: str, **settings: Any) -> None:
        flags = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(*flags, env_var=name.upper(), help=text, **settings)

    add("backend", "The server's protocol, as stepload names it. Empty: the workers' own.", default="")
    add("best_of", "Generate so many sequences for a prompt, and return the best.", type=int, default=1)
    add(
        "max_output_len",
        "Most output tokens of a request. 0: the workers' own, or else 1024.",
        type=int,
        default=0,
    )
    add("sax_model", "The model's name, for the sax backend.", default="")
    add("use_beam_search", "Use beam search instead of sampling.", action="store_true")
    add("tokenizer", "The tokenizer that counts tokens, as the workers find it.", default="")
    add(
        "chart",
        "The time in the Aggregated row and the charts.",
        choices=["latency", "first-token"],
        default="latency",
    )
    add("metrics_dir", "The folder for each test's CSV of requests.", default=".", include_in_web_ui=False)


def set_up(environment: Environment, **_: Any) -> None:
    if not isinstance(environment.runner, MasterRunner):
        raise SystemExit("This file is for 'locust --master'. The load comes from 'stepload worker'.")
    master = Master(environment.runner, environment.parsed_options)
    hooks.test_start.add_listener(master.start)
    hooks.worker_report.add_listener(master.receive)
    hooks.reset_stats.add_listener(master.figures.clear)
    hooks.test_stop.add_listener(master.stop)
    if hasattr(hooks, "heartbeat_sent"):  # not in older versions of Locust
        hooks.heartbeat_sent.add_listener(master.catch_up)
    web: Any = environment.web_ui
    if web:
        web.app.add_url_rule(
            "/stats/custom_metrics", view_func=web.auth_required_if_enabled(master.figures.report)
        )


hooks.init_command_line_parser.add_listener(add_options)
hooks.init.add_listener(set_up)
