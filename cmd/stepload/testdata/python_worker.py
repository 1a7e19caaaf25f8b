"""Python Locust users that do a stepload worker's job, for the benchmark to compare with.

Each sends a random prompt on a connection that it keeps, reads the server's token counts,
reports to Locust, and appends a record to a file. $CLIENT chooses how.
"""

import json
import os
import random
import time
import uuid
from collections.abc import Iterable
from typing import Any

from locust import FastHttpUser, HttpUser, User, task

CLIENT = os.environ["CLIENT"]
PROMPT_TOKENS = int(os.environ["PROMPT_TOKENS"])
OUTPUT_TOKENS = int(os.environ["OUTPUT_TOKENS"])
VOCABULARY = range(1000, 30000)
ROUTE = "/v1/completions"
STREAM = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
RECORDS = os.open("python-records.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def new_request() -> tuple[dict[str, Any], dict[str, str]]:
    prompt = random.choices(VOCABULARY, k=PROMPT_TOKENS)
    body = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
    return body, {"X-Request-Id": uuid.uuid4().hex, "Content-Type": "application/json"}


def keep(headers: dict[str, str], sent: float, measured: dict[str, Any]) -> None:
    record = {"id": headers["X-Request-Id"], "sent": sent, "end": time.perf_counter(), **measured}
    os.write(RECORDS, json.dumps(record).encode() + b"\n")


def time_events(user: User, sent: float, lines: Iterable[bytes]) -> dict[str, Any]:
    events, usage = [], {}
    for line in lines:
        if line.startswith(b"data: {"):
            now = time.perf_counter()
            event = json.loads(line[6:])
            usage = event["usage"]
            if event["choices"]:
                events.append((int((now - sent) * 1e6), usage["completion_tokens"]))
    for name, ms in ("latency", (time.perf_counter() - sent) * 1e3), ("first token", events[0][0] / 1e3):
        user.environment.events.request.fire(
            request_type="LLM", name=name, response_time=ms, response_length=0
        )
    return {"events": events, **usage}


def whole(user: Any) -> None:
    """Locust's fast client, as tasks.py uses it, but with no tokenizer and no logging."""
    body, headers = new_request()
    sent = time.perf_counter()
    keep(headers, sent, user.client.post(ROUTE, json=body, headers=headers).json()["usage"])


def streamed(user: Any) -> None:
    """Locust's usual client. The fast one hands out a stream in blocks, too late to time."""
    body, headers = new_request()
    sent = time.perf_counter()
    reply = user.client.post(ROUTE, json=body | STREAM, headers=headers, stream=True)
    keep(headers, sent, time_events(user, sent, reply.iter_lines(chunk_size=None)))


def streamed_raw(user: Any) -> None:
    """The least that Python can do: the private C parser beneath the fast client."""
    body, headers = new_request()
    sent = time.perf_counter()
    payload = json.dumps(body | STREAM)
    with user.client.client.urlopen(user.host + ROUTE, "POST", payload=payload, headers=headers) as reply:
        keep(headers, sent, time_events(user, sent, iter(lambda: reply._response.readline(b"\n"), b"")))


class BenchmarkUser(HttpUser if CLIENT == "streamed" else FastHttpUser):  # type: ignore[misc]
    @task
    def complete(self) -> None:
        {"whole": whole, "streamed": streamed, "streamed-raw": streamed_raw}[CLIENT](self)
