"""Many clients that each stream new groups at a steady rate."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

import casi
from harness import workload

SAMPLES = 15


def stream(server, seeds, shape, interval, stop):
    """Counts one client's outcomes by kind."""

    def groups():
        stop.wait(interval * seeds.start / seeds.step)  # so that the clients are not in step
        for seed in seeds:
            yield workload.group(seed, shape)
            if stop.wait(interval):
                return

    with casi.Client(server.address, connect_timeout=60) as client:
        outcomes = zip(client.stream(groups(), return_exceptions=True), seeds, strict=False)
        return Counter(
            "ok" if getattr(outcome, "id", None) == str(seed) else repr(outcome)
            for outcome, seed in outcomes
        )


def sample(server):
    """Groups in flight tell a backlog from a leak."""
    return {
        "server MB": workload.megabytes(server.process),
        "clients MB": workload.megabytes(psutil.Process()),
        "in flight": server.metric("casi_groups_in_flight"),
    }


def soak(server, *, seconds, rate, shape, streams=64):
    """The outcomes by kind, and rows of what `sample` reads."""
    stop, samples = threading.Event(), []
    with ThreadPoolExecutor(streams) as pool:
        try:
            counts = [
                pool.submit(stream, server, range(i, 2**62, streams), shape, streams / rate, stop)
                for i in range(streams)
            ]
            for _ in range(SAMPLES):
                time.sleep(seconds / SAMPLES)
                samples.append(sample(server))
        finally:
            stop.set()
    return sum((count.result() for count in counts), Counter()), samples
