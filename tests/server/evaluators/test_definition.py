"""Streams of mixed groups through every kind of evaluator and scorer, held to the definition."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import casi
from harness.servers import CasiServer, RedisServer
from tests import definition, strategies
from tests.client.plugins.runners.harness import Served
from tests.server.evaluators import plugins
from tests.server.evaluators.bench import PLUGINS

TOTALS = {"totals": "WorthTotals", "table_totals": "WorthTableTotals"}
EVALUATORS = {"gains": "WorthGains", "deep": "WorthAtDepth", "table": "WorthTable", **TOTALS}
SCORERS = {"ranks": ["rank_score"], "values": ["value"], "both": ["rank_score", "value"]}
NAMES = ["builtin", "remote", "remote_table", *EVALUATORS, *SCORERS]


@pytest.fixture(scope="module")
def server():
    own = {name: {"scorer_settings": {"provides": each}} for name, each in SCORERS.items()}
    with (
        RedisServer() as redis,
        Served(f"{PLUGINS}:WorthGains") as remote,
        Served(f"{PLUGINS}:WorthTable") as remote_table,
        CasiServer(
            *(f"--evaluator={name}={PLUGINS}:{each}" for name, each in EVALUATORS.items()),
            *(f"--scorer={name}={PLUGINS}:WorthScorer" for name in SCORERS),
            "--default-evaluator=remote",
            f"--evaluator=remote={remote.spec}",
            f"--evaluator=remote_table={remote_table.spec}",
            *("--per-evaluator", json.dumps(own), "--redis-url", redis.url, "--batch-size", 16),
        ) as server,
    ):
        yield server


@st.composite
def streams(draw):
    """Groups share their options, so that the server takes them together."""
    options = draw(strategies.options)
    groups = draw(st.lists(strategies.groups(st.just(options)), min_size=1, max_size=4))
    for group in groups:
        group.query = draw(st.sampled_from(["", "q", "qq"]))
        for rollout in group.rollouts:
            rollout.context = draw(st.sampled_from([{}, {}, {"bonus": "2"}]))
            if length := draw(st.integers(0, 2)):
                for action in rollout.actions:
                    action.texts = ["x" * (len(str(key)) % 3 * length) for key in action.keys]
    empty = [casi.Group([casi.Rollout([], 0.5)] * count, options=options) for count in (2, 3)]
    return draw(st.permutations(groups + empty))


def as_sent(group, name):
    options = replace(group.options, evaluator=name)
    if name not in ("builtin", *SCORERS):
        options = replace(options, top_k=None, discount=None)
    return replace(
        group, options=replace(options, backend="pr_rerun") if name in TOTALS else options
    )


def as_built_in(group, name):
    """The group that the built-in evaluator would credit as `name` does this one."""

    def changed(action, context):
        texts = action.texts or [""] * len(action.keys)
        extras = np.array([plugins.extra(group.query, context, text) for text in texts])
        if name not in SCORERS:
            return replace(action, values=(extras + action.values).tolist())
        lengths = np.array([len(str(key)) for key in action.keys])
        scores = {"rank_score": ("rank_scores", lengths % 3), "value": ("values", extras + lengths)}
        return replace(
            action, **{scores[each][0]: scores[each][1].tolist() for each in SCORERS[name]}
        )

    if name == "builtin":
        return group
    rollouts = [
        replace(rollout, actions=[changed(action, rollout.context) for action in rollout.actions])
        for rollout in group.rollouts
    ]
    options = as_sent(group, name).options.over(casi.Options(top_k=plugins.KEPT, discount="none"))
    return replace(group, rollouts=rollouts, options=options)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=20)
@given(streams())
def test_every_result_is_the_definitions(server, name, groups):
    with casi.Client(server.address) as client:
        results = list(client.stream([as_sent(group, name) for group in groups]))
        again = list(client.stream([as_sent(group, name) for group in reversed(groups)]))
    for group, result in zip(groups, results, strict=True):
        same = as_built_in(group, name)
        std, advantages = definition.advantages(same, same.options)
        assert result.options.evaluator == name
        assert result.group_std == pytest.approx(std, abs=1e-9)
        for rollout, got, expected in zip(same.rollouts, result.rollouts, advantages, strict=True):
            credits = definition.rollout_credits(rollout.actions, same.options)
            assert got.credits == pytest.approx(np.array(credits, float), abs=1e-9)
            assert got.advantages == pytest.approx(np.array(expected, float), abs=1e-9)
    assert [result.evaluator_calls for result in again] == [0] * len(groups)


@pytest.mark.parametrize("name", SCORERS)
@pytest.mark.parametrize("fusion", ["none", "max", "rrf"])
@pytest.mark.parametrize("method", ["shapley", "permutation"])
def test_a_scorers_estimate_is_that_of_its_columns(server, name, fusion, method):
    """Only candidates that some pool keeps are scored, so the subsets must not move afterwards."""
    rng = np.random.default_rng(0)
    scores = rng.random(300)

    def action():
        rows = rng.permutation(300)[:30]
        keys = [f"{row}{'x' * (row % 11)}" for row in rows]
        return casi.Action("", keys, scores[rows], scores[rows])

    options = casi.Options("pr_rerun", method, fusion, top_k=3, max_evaluations=64)
    rollouts = [casi.Rollout([action() for _ in range(20)], 0.0) for _ in range(2)]
    group = casi.Group(rollouts, query=f"{fusion} {method}", options=options)
    with casi.Client(server.address) as client:
        got = client.assign(as_sent(group, name))
        expected = client.assign(as_sent(as_built_in(group, name), "builtin"))
    for one, other in zip(got.rollouts, expected.rollouts, strict=True):
        assert one.credits == pytest.approx(other.credits, abs=1e-4)
