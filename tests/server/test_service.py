"""The method's properties, through a real server."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import casi
from harness import workload
from harness.servers import CasiServer
from tests import definition, strategies

shapley_options = strategies.options.map(lambda o: replace(o, method="shapley", baseline=None))
shapley_groups = strategies.groups(shapley_options, least_actions=1, turns=False)


@pytest.fixture(scope="module")
def client(server):
    with casi.Client(server.address) as client:
        yield client


def close(expected):
    return pytest.approx(np.array(expected, float), abs=1e-9)


def with_options(group, **options):
    return replace(group, options=replace(group.options, **options))


def first_credits(client, group, actions):
    return client.assign(replace(group, rollouts=[casi.Rollout(actions, 0)])).rollouts[0].credits


def numbers(result):
    return [result.group_std] + [
        (r.value, r.fingerprint, r.credits.tolist(), r.advantages.tolist()) for r in result.rollouts
    ]


@settings(max_examples=300)
@given(strategies.groups(), st.booleans())
def test_results_match_the_definition(client, group, every_subset):
    result = client.assign(with_options(group, return_subset_values=every_subset))
    std, advantages = definition.advantages(group, group.options)
    assert result.group_std == pytest.approx(std, abs=1e-9)
    for rollout, got, expected in zip(group.rollouts, result.rollouts, advantages, strict=True):
        values = definition.subset_values(rollout.actions, group.options)
        assert got.exact
        assert got.value == pytest.approx(float(values[-1]), abs=1e-9)
        assert got.credits == close(definition.rollout_credits(rollout.actions, group.options))
        assert got.advantages == close(expected)
        assert got.subset_values == close(values) if every_subset else got.subset_values is None


@pytest.mark.parametrize("fusion", ["none", "max", "rrf"])
@pytest.mark.parametrize("top_k", [3, 40, 63, 64])
@pytest.mark.parametrize("backend", ["pr_filter", "pr_rerun"])
def test_long_lists_match_the_definition(client, backend, fusion, top_k):
    group = workload.group(top_k, (2, 4, 90))
    options = casi.Options(backend, "shapley", fusion, top_k, "dcg", return_subset_values=True)
    result = client.assign(replace(group, options=options))
    for rollout, got in zip(group.rollouts, result.rollouts, strict=True):
        assert got.subset_values == close(definition.subset_values(rollout.actions, options))


@given(shapley_groups)
def test_credits_sum_to_the_value_and_advantages_average_to_the_base(client, group):
    for rollout in client.assign(group).rollouts:
        assert rollout.credits.sum() == pytest.approx(rollout.value, abs=1e-9)
        assert rollout.advantages.mean() == pytest.approx(rollout.base_advantage, abs=1e-9)


@given(shapley_groups)
def test_a_copy_of_an_action_gets_the_same_credit(client, group):
    actions = group.rollouts[0].actions
    credits = first_credits(client, group, [*actions, actions[0]])
    assert credits[-1] == pytest.approx(credits[0], abs=1e-12)


@given(shapley_groups)
def test_an_action_that_finds_nothing_gets_nothing_and_changes_nothing(client, group):
    actions = group.rollouts[0].actions
    credits = first_credits(client, group, [casi.Action("idle"), *actions])
    assert credits[0] == 0
    assert credits[1:] == close(first_credits(client, group, actions))


@given(shapley_groups, st.data())
def test_credits_follow_their_actions_into_any_order(client, group, data):
    actions = group.rollouts[0].actions
    order = data.draw(st.permutations(range(len(actions))))
    shuffled = first_credits(client, group, [actions[i] for i in order])
    assert shuffled == close(first_credits(client, group, actions)[order])


@given(strategies.groups())
def test_beta_zero_leaves_every_advantage_as_it_was(client, group):
    for rollout in client.assign(with_options(group, beta=0)).rollouts:
        assert (rollout.advantages == rollout.base_advantage).all()


def test_shapley_separates_games_that_singleton_and_loo_cannot(client):
    def credits(method, finds):
        actions = [casi.Action("", list(keys), [1] * len(keys), [1] * len(keys)) for keys in finds]
        group = casi.Group([], options=casi.Options("pr_rerun", method))
        return first_credits(client, group, actions)

    # Everyone finds two candidates, and nobody finds one alone.
    ring, star = ["ab", "bc", "cd", "da"], ["ab", "ac", "ab", "ac"]
    lopsided = ["ab", "ab", "ac", "bc"]
    for finds in (ring, star, lopsided):
        assert credits("singleton", finds).tolist() == [2, 2, 2, 2]
        assert credits("loo", finds).tolist() == [0, 0, 0, 0]
    assert credits("shapley", ring) == close([1, 1, 1, 1])
    assert credits("shapley", lopsided) == close([2 / 3, 2 / 3, 5 / 6, 5 / 6])


@pytest.mark.parametrize("unit", [1e-290, 1e290])
@pytest.mark.parametrize("backend", ["pr_filter", "pr_rerun"])
@pytest.mark.parametrize("method", ["shapley", "permutation"])
def test_advantages_do_not_depend_on_the_unit_of_value(client, method, backend, unit):
    def advantages(unit):
        actions = [casi.Action("", [v], [v], [v * unit]) for v in (1, 2, 6)]
        group = casi.Group(
            [casi.Rollout(actions, 0)], options=casi.Options(backend, method, top_k=2)
        )
        return client.assign(group).rollouts[0].advantages

    assert advantages(unit) == close(advantages(1))


def test_rounding_left_by_values_that_cancel_is_not_scaled_up(client):
    orders = [(1e9, 0.1, -1e9), (1e9, -1e9, 0.1), (0.1, -1e9, 1e9)]
    actions = [casi.Action("", range(3 * i, 3 * i + 3), [3, 2, 1], v) for i, v in enumerate(orders)]
    result = client.assign(casi.Group([casi.Rollout(actions, 1)], options=casi.Options("pr_rerun")))
    assert result.group_std == 0


@pytest.mark.parametrize(("backend", "actions"), [("pr_rerun", 16), ("pr_filter", 64)])
def test_shapley_is_exact_up_to_the_stated_number_of_actions(client, backend, actions):
    finds = [casi.Action("", [i, "shared"], [1, 2], [i, actions]) for i in range(actions)]
    options = casi.Options(backend, top_k=100)
    (rollout,) = client.assign(casi.Group([casi.Rollout(finds, 0)], options=options)).rollouts
    assert rollout.exact
    assert rollout.credits == close(np.arange(actions) + 1)


@pytest.mark.parametrize(
    ("backend", "method", "actions"),
    [("pr_rerun", "shapley", 20), ("pr_rerun", "permutation", 6), ("pr_filter", "permutation", 6)],
)
def test_estimates_are_marked_seeded_and_efficient(client, backend, method, actions):
    group = workload.group(3, (1, actions, 20), backend=backend, method=method)
    first, again, other = (
        client.assign(with_options(group, seed=seed)) for seed in (1, 1, -(2**70) + 2)
    )
    (rollout,) = first.rollouts
    assert not rollout.exact
    assert rollout.standard_errors.max() > 0
    assert rollout.credits.sum() == pytest.approx(rollout.value, abs=1e-9)
    assert 0 < first.evaluator_calls <= 256
    assert (numbers(again), again.evaluator_calls) == (numbers(first), 0)
    assert numbers(other) != numbers(first)


@pytest.mark.parametrize("fusion", ["none", "max", "rrf"])
@pytest.mark.parametrize("backend", ["pr_filter", "pr_rerun"])
def test_neither_neighbours_nor_the_cache_change_a_bit(client, backend, fusion):
    groups = [
        workload.group(seed, (3, 2 + seed % 8, 3 + seed), backend=backend, fusion=fusion)
        for seed in range(60)
    ]
    together = [numbers(result) for result in client.stream(groups)]
    assert [numbers(client.assign(group)) for group in groups] == together
    with casi.Client.local() as fresh:
        assert [numbers(fresh.assign(group)) for group in groups] == together


@pytest.mark.parametrize(
    ("backend", "method", "calls"),
    [
        ("pr_rerun", "shapley", 31),
        ("pr_rerun", "singleton", 6),
        ("pr_rerun", "loo", 6),
        ("pr_rerun", "broadcast", 1),
        ("pr_filter", "shapley", 1),
    ],
)
def test_a_snapshot_is_paid_for_once(client, backend, method, calls):
    group = workload.group(77, (1, 5, 10), backend=backend, method=method)
    twice = replace(group, rollouts=group.rollouts * 2)
    assert list(client.stream_plans([twice] * 3)) == [calls] * 3
    assert client.assign(twice).evaluator_calls == calls
    assert client.plan(group) == client.assign(replace(group, query="other")).evaluator_calls == 0


def test_streams_that_bring_a_snapshot_at_once_pay_for_it_once(server):
    group = workload.group(78, (4, 15, 10))

    def calls(_):
        with casi.Client(server.address) as client:
            return client.assign(group).evaluator_calls

    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(calls, range(4))) == [0, 0, 0, 4 * (2**15 - 1)]


@pytest.mark.parametrize("fusion", ["none", "max"])
def test_a_huge_value_that_no_pool_keeps_does_not_hide_the_spread(client, fusion):
    actions = [casi.Action("", ["a", "z"], [1, 1], [1, 1e13]), casi.Action("", ["b"], [2], [5])]
    options = casi.Options("pr_rerun", fusion=fusion, top_k=1)
    assert client.assign(casi.Group([casi.Rollout(actions, 0)], options=options)).group_std == 2


def test_values_need_no_advantage(client):
    action = casi.Action("", ["a", "b"], [2, 1], [3, 4])
    rollouts = [casi.Rollout([action]), casi.Rollout([])]
    assert client.values(casi.Group(rollouts, options=casi.Options(top_k=1))).tolist() == [3, 0]


def test_flags_set_defaults_and_a_group_overrides_them():
    group = casi.Group([casi.Rollout([], 0)], options=casi.Options(beta=0))
    flags = ("--backend", "pr_rerun", "--beta", 0.5)
    with (
        CasiServer(*flags, env={"CASI_TOP_K": "3", "CASI_BACKEND": "pr_filter"}) as server,
        casi.Client(server.address) as client,
    ):
        result = client.assign(group)
    assert result.options == casi.Options(
        "pr_rerun", "shapley", "none", 3, "none", 0, 1, 256, 64, 0, False, "auto", "builtin"
    )
    assert result.evaluator == "builtin@1"
