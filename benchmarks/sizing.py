"""What one new group costs a replica and its Redis, for the sizing table in docs/measurements.md.

    python -m benchmarks.sizing [--groups 300]

Groups are 8 rollouts x 5 actions x 100 candidates, each with a query of its own. Processor time
covers the evaluator's worker. Linux only.
"""

import argparse
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

import casi
from benchmarks import timed_plugins
from benchmarks.peer import workload
from benchmarks.workloads import as_group
from harness.programs import DEPLOY
from harness.servers import CasiServer, RedisServer

EVALUATORS = {
    "built-in": [],
    "a plug-in that returns at once": ["--evaluator", f"{timed_plugins.__file__}:Gains"],
}


def measure(flags, groups):
    with (
        RedisServer("--include", DEPLOY / "redis/redis.conf") as redis,
        CasiServer("--redis-url", redis.url, *flags) as server,
        casi.Client(server.address) as client,
    ):
        replica = psutil.Process(server.process.pid)
        processes = [replica, *replica.children(recursive=True)]

        def usage():
            seconds = sum(sum(process.cpu_times()[:2]) for process in processes)
            return seconds, redis.client.info("memory")["used_memory"]

        client.assign(groups[0])
        before = usage()
        list(client.stream(groups[1:]))
        seconds, size = ((b - a) / len(groups[1:]) for a, b in zip(before, usage(), strict=True))
        resident = sum(process.memory_info().rss for process in processes)
    return f"{1e3 * seconds:.1f} ms | {resident / 1e6:.0f} MB | {size / 1e3:.1f} kB"


def peak_under_the_largest_groups(senders=8):
    """Each sender's group is 64 rollouts x 8 actions x 4,096 candidates, or 60 MiB."""
    _, (actions,) = workload((1, 8, 4096), seed=0)

    def rollout(shift):
        shifted = [
            casi.Action("", keys, scores, np.add(values, shift)) for keys, scores, values in actions
        ]
        return casi.Rollout(shifted, advantage=0)

    def send(sender):
        with casi.Client(server.address) as client:
            client.assign(casi.Group([rollout(64 * sender + index) for index in range(64)]))

    with CasiServer("--backend", "pr_rerun") as server, ThreadPoolExecutor(senders) as threads:
        list(threads.map(send, range(senders)))
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=300)
    workloads = [workload((8, 5, 100), seed) for seed in range(parser.parse_args().groups + 1)]
    print("| Evaluator | Backend | Processor per group | Replica memory | Redis per group |")
    print("|---|---|---|---|---|")
    for name, flags in EVALUATORS.items():
        for backend in ("pr_filter", "pr_rerun"):
            groups = [
                replace(as_group(each, backend=backend), query=str(i))
                for i, each in enumerate(workloads)
            ]
            print(f"| {name} | `{backend}` | {measure(flags, groups)} |", flush=True)
    print(f"Eight 60 MiB groups at once: at most {peak_under_the_largest_groups() / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
