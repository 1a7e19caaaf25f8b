"""Publishes forward-pass metrics as SGLang and Dynamo do, with pyzmq and msgspec.

usage: fpm_publisher.py sglang|dynamo ADDRESS...

Each socket gets a prefill, a decode, a heartbeat and, after two numbers that are left out, a decode.
"""

import sys

import msgspec
import zmq


class Requests(msgspec.Struct):
    num_prefill_requests: int = 0
    sum_prefill_tokens: int = 0
    var_prefill_length: float = 0.0
    sum_prefill_kv_tokens: int = 0
    num_decode_requests: int = 0
    sum_decode_kv_tokens: int = 0
    var_decode_kv_tokens: float = 0.0


class Dynamo(msgspec.Struct):
    version: int
    worker_id: str
    dp_rank: int
    counter_id: int
    wall_time: float
    scheduled_requests: Requests
    queued_requests: Requests


class SGLang(Dynamo):
    iteration_id: int | None = None


MESSAGES = {
    0: (0.0245, Requests(num_prefill_requests=2, sum_prefill_tokens=1000)),
    1: (0.0052, Requests(num_decode_requests=2, sum_decode_kv_tokens=1002)),
    2: (0.0, Requests()),
    5: (0.0053, Requests(num_decode_requests=2, sum_decode_kv_tokens=1008)),
}

form, worker = (SGLang, "") if sys.argv[1] == "sglang" else (Dynamo, "7587")
sockets = []
for address in sys.argv[2:]:
    sockets.append(zmq.Context.instance().socket(zmq.XPUB))  # a PUB that tells of subscribers
    sockets[-1].bind(address)
    print(sockets[-1].last_endpoint.decode(), flush=True)
for rank, socket in enumerate(sockets):
    socket.recv()
    for number, (seconds, batch) in MESSAGES.items():
        message = form(1, worker, rank, number, seconds, batch, Requests(num_prefill_requests=3))
        socket.send_multipart([b"", number.to_bytes(8, "big"), msgspec.msgpack.encode(message)])
sys.stdin.read()
