"""The floor under casi's time: the same bytes, batched alike, through an idle server."""

import asyncio
import subprocess
import sys
import time

import grpc
import uvloop

from casi.transport.chunks import CHUNK_GROUPS
from casi.wire.requests import encode_request

MESSAGES = 200


def seconds_a_group(group):
    request = encode_request(group, token="", run="")
    command = [sys.executable, "-m", "benchmarks.echo"]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server,
        grpc.insecure_channel(f"127.0.0.1:{int(server.stdout.readline())}") as channel,
    ):
        call = channel.stream_stream("/echo/Stream")
        list(call(iter([b""])))
        start = time.perf_counter()
        list(call(iter([request * CHUNK_GROUPS] * MESSAGES)))
        return (time.perf_counter() - start) / (CHUNK_GROUPS * MESSAGES)


async def serve():
    async def stream(messages, context):
        async for message in messages:
            await context.write(message[: len(message) // 100])  # results are about this size

    methods = {"Stream": grpc.stream_stream_rpc_method_handler(stream)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("echo", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(None)


if __name__ == "__main__":
    uvloop.run(serve())
