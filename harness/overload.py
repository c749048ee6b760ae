"""Raw gRPC streams that never wait for an answer, so that only the server slows them."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc

from harness import workload

MESSAGE_GROUPS = 16


@dataclass
class Load:
    served_by_stream: list[int]
    errors: int
    peak_megabytes: float
    slowest_health_check: float


def send(channel, requests, rate, stop, outcomes):
    def messages():
        start = time.monotonic()
        for sent in itertools.count(0, len(requests)):
            if stop.wait(start + sent / rate - time.monotonic()):
                return
            yield workload.message(requests)

    try:
        for reply in workload.raw_stream(channel)(messages()):
            outcomes.extend(each.HasField("result") for each in reply.responses)
    except grpc.RpcError:
        if not stop.is_set():
            raise


def offer(server, *, rate, seconds, streams):
    """Offers this many standard groups a second, over all streams."""
    requests = [
        workload.encoded(workload.group(i, workload.STANDARD)) for i in range(MESSAGE_GROUPS)
    ]
    stop, outcomes, peak, slowest = threading.Event(), [[] for _ in range(streams)], 0, 0
    with ThreadPoolExecutor(streams) as pool, contextlib.ExitStack() as stack:
        probe, *channels = (
            stack.enter_context(workload.channel(server)) for _ in range(streams + 1)
        )
        stack.callback(stop.set)
        senders = [
            pool.submit(send, channel, requests, rate / streams, stop, outcome)
            for channel, outcome in zip(channels, outcomes, strict=True)
        ]
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            serving, took = workload.timed(workload.is_serving, probe)
            assert serving
            peak, slowest = max(peak, workload.megabytes(server.process)), max(slowest, took)
            time.sleep(0.05)
    for sender in senders:
        sender.result()
    errors = sum(outcome.count(False) for outcome in outcomes)
    return Load([sum(outcome) for outcome in outcomes], errors, peak, slowest)
