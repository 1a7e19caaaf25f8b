"""A JetStream-shaped server on grpcio. It prints its port, and serves until its input closes.

It reads and writes the wire format by JetStream's field numbers, so that it shares nothing
with the client's generated code. The header x-fault chooses a way to fail.
"""

import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc  # type: ignore[import-untyped]


def field(number: int, payload: bytes) -> bytes:
    """Return a length-delimited field of fewer than 128 bytes."""
    return bytes([number << 3 | 2, len(payload)]) + payload


def varint(data: bytes) -> tuple[int, bytes]:
    size = next(i for i, byte in enumerate(data) if byte < 0x80) + 1
    return sum((byte & 0x7F) << 7 * i for i, byte in enumerate(data[:size])), data[size:]


def parse(data: bytes) -> tuple[dict[int, int], dict[int, bytes]]:
    """Return a message's numbers and its length-delimited fields."""
    numbers, payloads = {}, {}
    while data:
        tag, data = varint(data)
        value, data = varint(data)
        if tag & 7 == 0:
            numbers[tag >> 3] = value
        else:
            payloads[tag >> 3], data = data[:value], data[value:]
    return numbers, payloads


def decode(request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
    headers = dict(context.invocation_metadata())
    fault = headers.get("x-fault")
    numbers, payloads = parse(request)
    is_text = 5 in payloads
    prompt = parse(payloads[5 if is_text else 6])[1][1]
    length = 1 + (len(prompt.split()) if is_text else sum(byte < 0x80 for byte in prompt))
    if length != int(headers["x-prompt-tokens"]):
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"the prompt has {length} tokens")
    if fault == "full":
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the queue is full")
    if fault == "old":
        yield field(1, b"text as 0.2.0 sent it")
        return
    yield field(2, b"")
    left = numbers[4]
    while left:
        time.sleep(0.02)
        held = min(left, 2 if is_text else 1)  # with text, tokens may be held back and sent together
        left -= held
        text = field(1, b" one" * held) if is_text else b""
        yield field(3, field(1, text + field(2, b"\x07" * held)))
        if fault == "error":
            raise RuntimeError("the engine failed")
        if fault == "die":
            time.sleep(0.2)
            os._exit(0)


server = grpc.server(ThreadPoolExecutor(2))
methods = {"Decode": grpc.unary_stream_rpc_method_handler(decode)}
service = grpc.method_handlers_generic_handler("jetstream_proto.Orchestrator", methods)
server.add_generic_rpc_handlers([service])
port = server.add_insecure_port("127.0.0.1:0")
server.start()
print(port, flush=True)
sys.stdin.read()
server.stop(0)
