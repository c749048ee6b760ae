"""What a user's evaluator costs: calls, idle time, and the time for a group that is not cached.

    python -m benchmarks.evaluators calls [GROUPS.jsonl ...]
    python -m benchmarks.evaluators replicas | busy | cold
    python -m benchmarks.evaluators scorer [GROUPS ...]

It exits with status 1 if a target is missed. Groups are 8 rollouts x 5 actions x 100 candidates,
except those from files.
"""

import argparse
import collections
import itertools
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import casi
from benchmarks import peer
from benchmarks.workloads import as_group
from casi.files import read_groups
from harness.servers import RedisServer
from tests.server.evaluators.accounting import distinct_pools, for_a_users_evaluator, logged, race
from tests.server.evaluators.bench import Bench

PLUGINS = Path(__file__).with_name("timed_plugins.py")


@contextmanager
def logging_bench():
    with tempfile.TemporaryDirectory() as folder:
        yield Bench(Path(folder))


def standard(count, **options):
    shape = peer.SHAPES["standard"]
    return [as_group(peer.workload(shape, seed), **options) for seed in range(count)]


def calls(files):
    repeated = standard(10)
    for group in repeated:
        for rollout in group.rollouts:
            rollout.actions[3:] = rollout.actions[:2]
    workloads = [(Path(file).name, list(read_groups(file)), None, 31) for file in files]
    workloads += [
        ("two actions repeated", repeated, None, 7),
        ("depth 10", standard(50), 10, 31 / 3),
    ]
    for name, groups, depth, most in workloads:
        for backend, limit in (("pr_rerun", most), ("pr_filter", 1)):
            groups = [for_a_users_evaluator(group, backend=backend) for group in groups]
            with logging_bench() as bench:
                with (
                    bench.server("TopK", depth=depth) as server,
                    casi.Client(server.address) as client,
                ):
                    made, again = (
                        sum(result.evaluator_calls for result in client.stream(groups))
                        for _ in range(2)
                    )
                    metric = server.metric("casi_evaluator_calls_total")
                asked, pools = logged(bench.asked), distinct_pools(groups, depth)
            each = made / sum(len(group.rollouts) for group in groups)
            print(
                f"{name}, {backend}: {len(pools):,} distinct pools; {len(asked):,} logged, "
                f"{made:,} in results, {metric:,.0f} in the metric; {each:.2f} a rollout; "
                f"{again} when sent again"
            )
            exact = sorted(asked) == sorted(pools) and made == metric == len(pools)
            yield exact and each <= limit and again == 0


def replicas(_):
    groups = standard(40)
    pools = distinct_pools(groups, 10)
    for budget in (len(pools), len(pools) // 2):
        with logging_bench() as bench, RedisServer() as redis:
            flags = ["--redis-url", redis.url, "--budget", budget]
            with (
                bench.server("TopK", *flags, depth=10) as one,
                bench.server("TopK", *flags, depth=10) as other,
                casi.Client(one.address) as client,
            ):
                outcomes = race([one, other], groups, "default")
                spent = client.budget().spent
            asked = logged(bench.asked)
        refused = sum(isinstance(each, casi.BudgetError) for each in outcomes)
        served = sum(isinstance(each, casi.Result) for each in outcomes)
        print(
            f"budget {budget:,} for {len(pools):,} pools: {len(asked):,} calls, {spent:,} charged, "
            f"{len(asked) - len(set(asked))} repeated; {served} groups served, {refused} refused"
        )
        within = len(set(asked)) == len(asked) == spent <= budget
        yield (
            within and served + refused == len(outcomes) and bool(refused) == (budget < len(pools))
        )


def busy(_):
    groups = standard(150)
    for name in ("Sleepy", "SleepyGains"):
        for store, flags in stores():
            with logging_bench() as bench:
                log = bench.folder / "spans"
                with casi.Client.local(
                    evaluator=f"{PLUGINS}:{name}", evaluator_settings={"log": str(log)}, **flags
                ) as client:
                    list(client.stream(groups))
                spans = [tuple(map(float, line.split())) for line in log.read_text().splitlines()]
            share = sum(end - start for start, end in spans) / (spans[-1][1] - spans[0][0])
            print(f"{name}, {store}: busy {share:.1%} of the time, over {len(spans)} batches")
            yield share >= 0.9


def cold(_):
    workloads = [peer.workload(peer.SHAPES["standard"], seed) for seed in range(105)]
    for name in ("Totals", "Gains", "GainsAtDepth"):
        for store, flags in stores():
            ours, theirs = [], []
            with casi.Client.local(evaluator=f"{PLUGINS}:{name}", **flags) as client:
                for workload in workloads:
                    ours.append(milliseconds(client.assign, as_group(workload)))
                    theirs.append(milliseconds(peer.assign, workload))
            own, baseline = statistics.median(ours[5:]), statistics.median(theirs[5:])
            print(
                f"{name}, {store}: {own:.1f} ms a group; shapiq and SciPy in process "
                f"{baseline:.1f} ms; ratio {own / baseline:.2f}"
            )
            yield own < baseline


def scorer(counts):
    """Groups of 4,000 distinct candidates. At 20 ms a batch, 2,560 of them take 14 minutes."""
    actions = [casi.Action("", [f"{a}-{i}" for i in range(100)]) for a in range(40)]
    rollouts = [casi.Rollout(actions[first : first + 5], 0.0) for first in range(0, 40, 5)]
    for count, seconds in itertools.product(map(int, counts or (16, 256)), (0, 0.02)):
        groups = [casi.Group(rollouts, query=f"q{number}") for number in range(count)]
        with logging_bench() as bench, RedisServer() as redis:
            log = bench.folder / "batches"
            with casi.Client.local(
                scorer=f"{PLUGINS}:Scorer",
                scorer_settings={"log": str(log), "seconds": seconds},
                redis_url=redis.url,
            ) as client:
                start = time.perf_counter()
                collections.deque(client.stream(groups), 0)
                elapsed = time.perf_counter() - start
            working, hashes = read_batches(log)
        rate, repeated = len(hashes) / elapsed, len(hashes) - len(np.unique(hashes))
        print(
            f"{count:,} groups, {1e3 * seconds:g} ms a batch: {rate:,.0f} candidates a second, "
            f"busy {working / elapsed:.1%} of the time, {repeated} repeated",
            flush=True,
        )
        yield not repeated and (working / elapsed >= 0.9 if seconds else rate >= 100_000)


def read_batches(log):
    """The seconds that `Scorer` worked, and its calls."""
    words, working, hashes = np.fromfile(log), 0.0, []
    while len(words):
        start, end, count = words[:3]
        working += end - start
        hashes.append(words[3 : 3 + int(count)].view(np.int64))
        words = words[3 + int(count) :]
    return working, np.concatenate(hashes)


def stores():
    yield "in-process store", {}
    with RedisServer() as redis:
        yield "Redis", {"redis_url": redis.url}


def milliseconds(function, argument):
    start = time.perf_counter()
    function(argument)
    return 1e3 * (time.perf_counter() - start)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (calls, replicas, busy, cold, scorer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("inputs", nargs="*")
    arguments = parser.parse_args()
    met = list(parts[arguments.part](arguments.inputs))
    sys.exit(None if all(met) else "a target was missed")
