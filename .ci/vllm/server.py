"""Starts a real vLLM with the recorder, on one core and on loopback."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from verify import expect

SERVE = shlex.split("""
    vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --enforce-eager
    --scheduler-cls stepcheck_recorder.Scheduler
""")
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@contextlib.contextmanager
def serving(flags: list[str], output: Path, **settings: str) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    """Yields the server and its URL once it is ready, and then kills it. It records beside its output."""
    port = free_port()
    env = os.environ | ENVIRONMENT | settings | {"STEPCHECK_LOG_DIR": str(output.parent)}
    with output.open("w") as log:
        server = subprocess.Popen(
            [*SERVE, *flags, "--port", port], env=env, stdout=log, stderr=log, start_new_session=True
        )
    try:
        while "Application startup complete" not in output.read_text():
            expect(server.poll() is None, f"the server did not start; see {output}")
            time.sleep(0.5)
        yield server, f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
