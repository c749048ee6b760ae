"""The modes that spend no calls: pools, costs, and results from the cache alone."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

import casi
from harness.servers import CasiServer
from tests import definition

PLUGINS = """
import math

class Gains:
    version = "1"
    depth = 3

    def evaluate(self, pools):
        return [self.value(pool) for pool in pools]

    def value(self, pool):
        return {k: v / math.log2(i + 2) for i, (k, v) in enumerate(zip(pool.keys, pool.values))}

class Totals(Gains):
    def value(self, pool):
        return sum(super().value(pool).values())

class Scorer:
    version = "1"
    provides = ["rank_score", "value"]

    def score(self, candidates):
        return [{"rank_score": int(c.key) % 5, "value": int(c.key) % 4 - 1} for c in candidates]
"""
NAMES = ["Gains", "Totals", "Scorer"]


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    path = tmp_path_factory.mktemp("plugins") / "mine.py"
    path.write_text(PLUGINS)
    flags = [f"--{'scorer' if n == 'Scorer' else 'evaluator'}={n}={path}:{n}" for n in NAMES]
    flags.append("--default-evaluator=builtin")
    with CasiServer(*flags) as server:
        yield server


@pytest.fixture(params=["builtin", *NAMES])
def served(request, plugins):
    """A client, and options under which each kind of evaluator gives DCG@3."""
    name = request.param
    cut = {"top_k": 3, "discount": "dcg"} if name in ("builtin", "Scorer") else {}
    with casi.Client(plugins.address) as client:
        yield client, casi.Options("pr_rerun", evaluator=name, **cut)


def group(seed, options):
    rng = np.random.default_rng(seed)

    def action():
        keys = 100 * seed + rng.choice(12, rng.integers(6), replace=False)
        return casi.Action("", keys, keys % 5, keys % 4 - 1)

    rollouts = [casi.Rollout([action() for _ in range(count)], 0.5) for count in (3, 0, 1, 3)]
    return casi.Group(rollouts, query=str(seed), options=options)


@pytest.mark.parametrize("fusion", ["none", "max", "rrf"])
def test_pools_are_those_of_the_definition(served, fusion):
    client, options = served
    for seed in range(4):
        sent = group(seed, replace(options, fusion=fusion))
        client.values(sent)
        spent = client.evaluator_calls
        for rollout, pool in zip(sent.rollouts, client.pools(sent), strict=True):
            assert pool.keys == [key for key, *_ in definition.pool(rollout.actions, fusion)]
            rules = casi.Options(fusion=fusion, top_k=3, discount="dcg")
            gains = definition.gains(rollout.actions, rules)
            if options.evaluator == "Totals" and pool.keys:
                assert pool.gains is None
            else:
                assert pool.gains == pytest.approx([float(gains.get(k, 0)) for k in pool.keys])
        assert client.evaluator_calls == spent


def test_a_cost_ignores_the_cache_and_cached_only_never_calls(served):
    client, options = served
    sent, other = group(7001, options), group(7002, options)
    cost = client.plan(sent, cached=False)
    if options.evaluator != "builtin":
        with pytest.raises(casi.BudgetError, match="assign it first"):
            client.pools(sent)
    result = client.assign(sent)
    assert cost == result.evaluator_calls == client.plan(sent, cached=False) > client.plan(sent)
    again, refusal = client.stream([sent, other], cached_only=True, return_exceptions=True)
    assert again.rollouts[0].advantages.tolist() == result.rollouts[0].advantages.tolist()
    assert refusal.calls_needed == client.plan(other) > 0


def test_a_result_states_its_tolerance(served):
    client, options = served
    tolerance = client.assign(group(1, options)).tolerance
    assert tolerance == (1e-12 if options.evaluator == "builtin" else 1e-6)


def test_narrow_values_widen_the_tolerance_and_the_async_client_has_pools(server):
    action = casi.Action("", ["a", "b"], [1, 2], np.float32([0.5, 0.25]))
    sent = casi.Group([casi.Rollout([action], 0.0)])

    async def ask():
        async with casi.AsyncClient(server.address) as client:
            return await client.assign(sent), await client.pools(sent)

    result, (pool,) = asyncio.run(ask())
    assert result.tolerance == 2**-23
    assert (pool.keys, pool.gains.tolist()) == (["b", "a"], [0.25, 0.5])


def test_an_evaluator_with_no_version_is_asked_for_the_pools_that_are_shown():
    def halves(pools):
        return [dict.fromkeys(pool.keys, 0.5) for pool in pools]

    group = casi.Group([casi.Rollout([casi.Action("", ["a", "b"], [1, 2])], 0.0)])
    with casi.Client.local(evaluator=halves) as client:
        (pool,) = client.pools(group)
        assert (list(pool.keys), list(pool.gains), client.evaluator_calls) == (
            ["b", "a"],
            [0.5, 0.5],
            1,
        )
        with pytest.raises(casi.BudgetError, match="give halves a `version`"):
            list(client.stream([group], cached_only=True))
