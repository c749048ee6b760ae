"""Times casi whole, beside the in-process shapiq baseline, in one run.

    python -m benchmarks.speed [CASE...] [--groups FILE]

casi's time runs from Python lists to results, through `casi.Group`, the client, gRPC, the server
and Redis. Each round times both sides, and the figures are the medians over the rounds.
"""

import argparse
import asyncio
import contextlib
import functools
import gc
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

import casi
from benchmarks import peer, rrf_peer
from benchmarks.workloads import as_arrays, as_group, ragged, read_workloads, with_integer_keys
from casi.files import group_to_json
from harness.servers import CasiServer, RedisServer, free_port

STANDARD = peer.SHAPES["standard"]
PLUG_INS = Path(__file__).with_name("timed_plugins.py")


def stream(address, groups):
    with casi.Client(address) as client:
        client.describe()
        start = time.perf_counter()
        return list(client.stream(groups)), time.perf_counter() - start


def async_stream(address, groups):
    async def run():
        async with casi.AsyncClient(address) as client:
            await client.describe()
            start = time.perf_counter()
            return [each async for each in client.stream(groups)], time.perf_counter() - start

    return asyncio.run(run())


def plug_in(name):
    return lambda: contextlib.nullcontext(f"{PLUG_INS}:{name}")


@contextlib.contextmanager
def remote():
    port = free_port()
    code = f"from casi.evaluators import serve; serve({f'{PLUG_INS}:Totals'!r}, port={port})"
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        try:
            yield f"grpc://127.0.0.1:{port}"
        finally:
            process.terminate()


@dataclass
class Case:
    shape: tuple[int, int, int] = STANDARD
    count: int = 600
    spread: float = 0.8
    options: dict = field(default_factory=dict)
    convert: Callable = lambda workload: workload
    send: Callable = stream
    warm: bool = False
    redis: bool = True
    evaluator: Callable = contextlib.nullcontext
    """A context that gives the server's --evaluator."""
    baseline: Callable = peer.assign
    checked: bool = True
    """Whether the baseline computes the same advantages, and so can check ours."""


CASES = {
    "small": Case(peer.SHAPES["small"], 2000),
    "standard": Case(),
    "loo": Case(
        options={"method": "loo"},
        baseline=functools.partial(peer.assign, credit=peer.leave_one_out),
    ),
    "spread": Case(spread=8),
    "deep": Case(peer.SHAPES["deep"], 48),
    "wide": Case(peer.SHAPES["wide"], 120),
    "warm": Case(warm=True),
    "in-process": Case(redis=False),
    "async": Case(send=async_stream),
    "pr_filter": Case(options={"backend": "pr_filter"}, checked=False),
    "max": Case(options={"fusion": "max"}),
    "rrf": Case(options=rrf_peer.OPTIONS, baseline=rrf_peer.assign),
    "permutation": Case(options={"method": "permutation"}, checked=False),
    "integer-keys": Case(convert=with_integer_keys),
    "arrays": Case(convert=as_arrays),
    "integer-arrays": Case(convert=lambda workload: as_arrays(with_integer_keys(workload))),
    "ragged": Case(convert=ragged, checked=False),
    "10x-rollouts": Case((80, 5, 100), 60),
    "10x-candidates": Case((8, 5, 1000), 60),
    "odd": Case((5, 7, 37), 600, spread=2),
    "table": Case(evaluator=plug_in("Table")),
    "plug-in": Case(count=300, evaluator=plug_in("Totals")),
    "plug-in-depth": Case(count=150, evaluator=plug_in("GainsAtDepth")),
    "remote": Case(count=300, evaluator=remote),
}


def time_case(case, workloads, rounds):
    """Seconds a group for casi and for the baseline, and the server's peak memory."""
    inputs = [case.convert(workload) for workload in workloads]
    gc.freeze()  # or both sides would pay for collections that walk all of the inputs
    ours, theirs, peak = [], [], 0
    for _ in range(rounds):
        with case.evaluator() as evaluator, cold_server(case.redis, evaluator) as server:
            stream(server.address, (unlike(each, case.options) for each in inputs[:150]))
            for _ in range(2 if case.warm else 1):
                groups = (as_group(each, **case.options) for each in inputs)
                results, seconds = case.send(server.address, groups)
            peak = max(peak, psutil.Process(server.process.pid).memory_info().rss)
        ours.append(seconds / len(inputs))
        theirs.append(time_baseline(case, workloads, results))
    return statistics.median(ours), statistics.median(theirs), peak


def unlike(workload, options):
    """A group that warms a new server's process, and shares no cache entry with the timed ones."""
    advantages, rollouts = workload
    idle = ([], [], [])
    group = as_group((advantages, [[*actions[1:], idle] for actions in rollouts]), **options)
    group.query = "warm-up"
    return group


def time_baseline(case, workloads, results):
    seconds = []
    for workload, result in zip(workloads, results, strict=True):
        start = time.perf_counter()
        expected = case.baseline(workload)
        seconds.append(time.perf_counter() - start)
        if case.checked:
            got = [rollout.advantages for rollout in result.rollouts]
            np.testing.assert_allclose(got, expected, rtol=0, atol=1e-9)
        if sum(seconds) > 0.5:
            break
    return statistics.median(seconds)


@contextlib.contextmanager
def cold_server(on_redis=True, evaluator=None):
    with RedisServer() as redis:
        flags = ["--redis-url", redis.url] * on_redis + ["--evaluator", evaluator] * bool(evaluator)
        with CasiServer(*flags) as server:
            yield server


def report_latency():
    workloads = [peer.workload(STANDARD, seed) for seed in range(1020)]
    seconds = []
    with cold_server() as server, casi.Client(server.address) as client:
        for workload in workloads:
            start = time.perf_counter()
            client.assign(as_group(workload))
            seconds.append(time.perf_counter() - start)
    median, worst = 1e3 * np.percentile(seconds[20:], [50, 99])
    print(f"one cold assign of the standard group: median {median:.2f} ms, p99 {worst:.2f} ms")


def report_streams():
    """Each stream has a thread, a connection and 200 standard groups of its own."""
    shares = [[peer.workload(STANDARD, 200 * i + j) for j in range(200)] for i in range(10)]
    gc.freeze()
    for count in (1, 10):
        with cold_server() as server, ThreadPoolExecutor(count) as threads:
            sources = [map(as_group, share) for share in shares[:count]]
            start = time.perf_counter()
            list(threads.map(stream, [server.address] * count, sources))
            seconds = time.perf_counter() - start
            megabytes = psutil.Process(server.process.pid).memory_info().rss / 1e6
        print(f"{count} streams at once: {seconds:.2f} s, server {megabytes:.0f} MB")


def report_import():
    code = "import time; t = time.perf_counter(); import casi; print(time.perf_counter() - t)"
    seconds = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]
    print(f"import casi: {statistics.median(seconds):.2f} s")


def report_command():
    """`casi assign --json`, start-up and its private server included."""
    for count in (1, 100, 1000):
        with tempfile.NamedTemporaryFile() as file:
            for seed in range(count):
                file.write(group_to_json(as_group(peer.workload(STANDARD, seed))) + b"\n")
            file.flush()
            command = [Path(sys.executable).with_name("casi"), "assign", "--json", file.name]
            start = time.perf_counter()
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            seconds, megabytes = time.perf_counter() - start, file.tell() / 1e6
        print(f"casi assign of {count} standard groups ({megabytes:.1f} MB): {seconds:.2f} s")


REPORTS = {
    "command": report_command,
    "latency": report_latency,
    "streams": report_streams,
    "import": report_import,
}


def report_case(name, case, workloads, rounds):
    ours, theirs, peak = time_case(case, workloads, rounds)
    print(
        f"{name:15} casi {1e3 * ours:7.3f} ms  baseline {1e3 * theirs:7.1f} ms  "
        f"{theirs / ours:6.1f}x  server {peak / 1e6:.0f} MB",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join([*CASES, *REPORTS]))
    parser.add_argument("--groups", help="a file of groups to time under rrf and dcg as well")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for name in arguments.names or [*CASES, *REPORTS]:
        if name in REPORTS:
            REPORTS[name]()
            continue
        case = CASES[name]
        workloads = [peer.workload(case.shape, seed, case.spread) for seed in range(case.count)]
        report_case(name, case, workloads, arguments.rounds)
    if arguments.groups:
        report_case("file, rrf", CASES["rrf"], read_workloads(arguments.groups), arguments.rounds)


if __name__ == "__main__":
    main()
