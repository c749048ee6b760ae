"""The fewest calls that groups can cost, from the definition, and the calls that they did cost."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import casi
from tests import definition


def for_a_users_evaluator(group, **options):
    return replace(group, options=replace(group.options, top_k=None, discount=None, **options))


def distinct_pools(groups, depth=None):
    """As `TopK` logs them. The groups' backends must be set."""
    pools = set()
    for group in groups:
        for rollout in group.rollouts:
            everything = len(rollout.actions)
            smallest = 1 if group.options.backend == "pr_rerun" else everything
            for size in range(smallest, everything + 1):
                for actions in itertools.combinations(rollout.actions, size):
                    if pool := definition.pool(actions, group.options.fusion)[:depth]:
                        keys, scores, values = zip(*pool, strict=True)
                        numbers = [[float(x) + 0.0 for x in column] for column in (scores, values)]
                        pools.add(json.dumps([group.query, keys, *numbers]))
    return pools


def logged(asked):
    return [json.dumps(entry) for entry in asked]


def race(servers, groups, run, clients=8):
    """Each client sends every group to one replica, starting with its neighbour's or the next."""

    def send(index):
        first = index // 4
        with casi.Client(servers[index % len(servers)].address, run=run) as client:
            return list(client.stream(groups[first:] + groups[:first], return_exceptions=True))

    with ThreadPoolExecutor(clients) as threads:
        return list(itertools.chain.from_iterable(threads.map(send, range(clients))))
