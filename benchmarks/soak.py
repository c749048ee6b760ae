"""Streams new groups from 64 clients at a steady rate, and follows memory at both ends.

python -m benchmarks.soak [--seconds 900] [--rate 64] [--plug-in]
"""

import argparse
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

import casi
from tests.faults import workload
from tests.servers import CasiServer, RedisServer

SAMPLES = 15


def stream(server, seeds, shape, interval, stop):
    """Counts one client's outcomes by kind."""

    def groups():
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


def soak(server, *, seconds, rate, shape, streams=64):
    """The outcomes by kind, and samples of the server's and the clients' megabytes."""
    stop, memory = threading.Event(), []
    with ThreadPoolExecutor(streams) as pool:
        try:
            counts = [
                pool.submit(stream, server, range(i, 2**62, streams), shape, streams / rate, stop)
                for i in range(streams)
            ]
            for _ in range(SAMPLES):
                time.sleep(seconds / SAMPLES)
                memory.append([workload.megabytes(p) for p in (server.process, psutil.Process())])
        finally:
            stop.set()
    return sum((count.result() for count in counts), Counter()), np.array(memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--rate", type=float, default=64, help="groups a second, over all clients")
    parser.add_argument("--plug-in", action="store_true", help="use an evaluator of 20 ms a batch")
    arguments = parser.parse_args()
    flags = workload.evaluator_flags(workload.Paced) if arguments.plug_in else []
    shape = workload.SMALL if arguments.plug_in else workload.STANDARD
    with (
        RedisServer("--maxmemory", "64mb", "--maxmemory-policy", "volatile-lru") as redis,
        CasiServer("--redis-url", redis.url, *flags) as server,
    ):
        outcomes, memory = soak(server, seconds=arguments.seconds, rate=arguments.rate, shape=shape)
    print(f"outcomes: {dict(outcomes)}")
    for side, samples in zip(("server", "clients"), memory.T, strict=True):
        print(f"{side:8}MB:", *(f"{each:.0f}" for each in samples))
    raise SystemExit(set(outcomes) != {"ok"})


if __name__ == "__main__":
    main()
