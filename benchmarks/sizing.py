"""What one new group costs a replica and its Redis, for the sizing table in docs/operations.md.

    python -m benchmarks.sizing [--groups 300]

Groups are 8 rollouts x 5 actions x 100 candidates. Processor time covers the evaluator's worker.
"""

import argparse

import psutil

import casi
from benchmarks.peer import workload
from benchmarks.workloads import as_group
from tests.programs import DEPLOY, ROOT
from tests.servers import CasiServer, RedisServer

EVALUATORS = {
    "built-in": [],
    "a plug-in that returns at once": ["--evaluator", f"{ROOT}/tests/deploy/auction.py:Auction"],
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=300)
    workloads = [workload((8, 5, 100), seed) for seed in range(parser.parse_args().groups + 1)]
    print("| Evaluator | Backend | Processor, a group | Replica memory | Redis, a group |")
    print("|---|---|---|---|---|")
    for name, flags in EVALUATORS.items():
        for backend in ("pr_filter", "pr_rerun"):
            groups = [as_group(each, backend=backend) for each in workloads]
            print(f"| {name} | `{backend}` | {measure(flags, groups)} |", flush=True)


if __name__ == "__main__":
    main()
