"""What one standard group costs the client and the server, in each way of sending it.

    python -m benchmarks.client [--against CHECKOUT] [--rounds 5]

With --against, the client of another checkout takes turns with this one, on this one's server.
"""

import argparse
import asyncio
import gc
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

import casi
from benchmarks import peer
from benchmarks.workloads import as_group
from harness.servers import CasiServer

ROOT = Path(__file__).parents[1]


async def stream(address, workloads):
    with casi.Client(address) as client:
        list(client.stream(map(as_group, workloads)))


async def one_by_one(address, workloads):
    with casi.Client(address) as client:
        for workload in workloads:
            client.assign(as_group(workload))


async def gathered(address, workloads):
    async with casi.AsyncClient(address) as client:
        await asyncio.gather(*(client.assign(as_group(each)) for each in workloads))


WAYS = {"stream": (stream, 1000), "lone assign": (one_by_one, 200), "gathered": (gathered, 200)}


def measure(address, server_pid, seed):
    """Prints each way's milliseconds a group: the client's CPU, the server's, and the clock's."""
    server, figures = psutil.Process(server_pid), {}

    def clocks():
        return np.array([time.process_time(), sum(server.cpu_times()[:2]), time.perf_counter()])

    for name, (send, count) in WAYS.items():
        workloads = [
            peer.workload(peer.SHAPES["standard"], seed := seed + 1) for _ in range(count + 50)
        ]
        gc.freeze()
        asyncio.run(send(address, workloads[:50]))
        before = clocks()
        asyncio.run(send(address, workloads[50:]))
        figures[name] = list(1e3 * (clocks() - before) / count)
    print(json.dumps(figures))


def measure_apart(checkout, server, seed):
    arguments = (server.address, server.process.pid, seed)
    code = f"from benchmarks.client import measure; measure{arguments}"
    environment = {**os.environ, "PYTHONPATH": str(checkout / "client")}
    return json.loads(
        subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    checkouts = {"this": ROOT} | (
        {"other": arguments.against.resolve()} if arguments.against else {}
    )
    rounds = {name: [] for name in checkouts}
    with CasiServer() as server:
        for index, name in enumerate([*checkouts] * arguments.rounds):
            rounds[name].append(measure_apart(checkouts[name], server, seed=2000 * index))
    for way in WAYS:
        for name, figures in rounds.items():
            client, served, clock = np.median([each[way] for each in figures], axis=0)
            print(
                f"{way:12}{name:6} client {client:.3f} CPU-ms  server {served:.3f} CPU-ms  "
                f"clock {clock:.3f} ms"
            )


if __name__ == "__main__":
    main()
