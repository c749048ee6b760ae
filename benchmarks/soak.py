"""Streams new groups from 64 clients at a steady rate, and follows memory at both ends.

python -m benchmarks.soak [--seconds 900] [--rate 64] [--plug-in]
"""

import argparse
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

import casi
from tests.faults import workload
from tests.servers import CasiServer, RedisServer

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
        outcomes, samples = soak(
            server, seconds=arguments.seconds, rate=arguments.rate, shape=shape
        )
    print(f"outcomes: {dict(outcomes)}")
    for name in samples[0]:
        print(f"{name:10}", *(f"{each[name]:4.0f}" for each in samples))
    raise SystemExit(set(outcomes) != {"ok"})


if __name__ == "__main__":
    main()
