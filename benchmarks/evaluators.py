"""Counts the calls to a user's evaluator, with a plug-in that logs what it is asked.

    python -m benchmarks.evaluators calls [GROUPS.jsonl ...]
    python -m benchmarks.evaluators replicas

It exits with status 1 if a pool is evaluated twice, or the counts disagree. Groups are 8 rollouts x
5 actions x 100 candidates, except those from files.
"""

import argparse
import itertools
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import casi
from benchmarks import peer, timed_plugins
from benchmarks.workloads import as_group
from casi.files import read_groups
from harness.servers import CasiServer, RedisServer


@contextmanager
def logging_plug_in(depth):
    """A server's flags, and a function that gives a line for each call so far."""
    with tempfile.NamedTemporaryFile() as log:
        settings = json.dumps({"log": log.name, "depth": depth})
        spec = f"{timed_plugins.__file__}:Logged"
        flags = ["--evaluator", spec, "--evaluator-settings", settings]
        yield flags, lambda: Path(log.name).read_text().splitlines()


def standard(count):
    workloads = [peer.workload(peer.SHAPES["standard"], seed) for seed in range(count)]
    return [replace(as_group(each), query=f"q{i}") for i, each in enumerate(workloads)]


def calls(files):
    repeated = standard(10)
    for group in repeated:
        for rollout in group.rollouts:
            rollout.actions[3:] = rollout.actions[:2]
    workloads = [(Path(file).name, list(read_groups(file)), None) for file in files]
    workloads += [("two actions repeated", repeated, None), ("depth 10", standard(50), 10)]
    for (name, groups, depth), backend in itertools.product(workloads, ("pr_rerun", "pr_filter")):
        options = {"backend": backend, "top_k": None, "discount": None}
        sent = [replace(group, options=replace(group.options, **options)) for group in groups]
        with (
            logging_plug_in(depth) as (flags, read_log),
            CasiServer(*flags) as server,
            casi.Client(server.address) as client,
        ):
            made, again = (sum(r.evaluator_calls for r in client.stream(sent)) for _ in range(2))
            metric, asked = server.metric("casi_evaluator_calls_total"), read_log()
        rollouts = sum(len(group.rollouts) for group in sent)
        print(
            f"{name}, {backend}: {made / rollouts:.2f} calls per rollout; "
            f"{len(asked):,} logged, {len(set(asked)):,} distinct, {made:,} in results, "
            f"{metric:,.0f} in the metric; {again} when sent again"
        )
        yield len(asked) == len(set(asked)) == made == metric and again == 0


def replicas(_):
    groups = standard(40)
    with logging_plug_in(10) as (flags, read_log), CasiServer(*flags) as server:
        race([server], groups, clients=1)
        pools = len(read_log())
    for budget in (pools, pools // 2):
        with logging_plug_in(10) as (flags, read_log), RedisServer() as redis:
            flags += ["--redis-url", redis.url, "--budget", budget]
            with CasiServer(*flags) as one, CasiServer(*flags) as two:
                outcomes = race([one, two], groups, clients=8)
                spent = casi.Client(one.address).budget().spent
            asked = read_log()
        refused = sum(isinstance(each, casi.BudgetError) for each in outcomes)
        served = sum(isinstance(each, casi.Result) for each in outcomes)
        print(
            f"budget {budget:,} for {pools:,} pools: {len(asked):,} calls, {spent:,} charged, "
            f"{len(asked) - len(set(asked))} repeated; {served} groups served, {refused} refused"
        )
        yield len(set(asked)) == len(asked) == spent <= budget
        yield served + refused == len(outcomes) and bool(refused) == (budget < pools)


def race(servers, groups, clients):
    """Each client sends every group to one replica."""

    def send(index):
        with casi.Client(servers[index % len(servers)].address) as client:
            return list(client.stream(groups, return_exceptions=True))

    with ThreadPoolExecutor(clients) as threads:
        return list(itertools.chain.from_iterable(threads.map(send, range(clients))))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (calls, replicas)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("inputs", nargs="*")
    arguments = parser.parse_args()
    met = list(parts[arguments.part](arguments.inputs))
    sys.exit(None if all(met) else "the counts are wrong")
