"""Turns, baselines and their limits, through a real server."""

from dataclasses import replace

import numpy as np
import pytest

import casi
from tests import definition


class Recall:
    version = "1"

    def evaluate(self, pools):
        return [dict(zip(pool.keys[:4], pool.values[:4].tolist(), strict=True)) for pool in pools]


@pytest.fixture(scope="module")
def built_in(server):
    with casi.Client(server.address) as client:
        yield client


@pytest.fixture(scope="module")
def plug_in():
    with casi.Client.local(evaluator=f"{__file__}:Recall") as client:
        yield client


@pytest.fixture(params=["built_in", "plug_in"])
def client(request):
    return request.getfixturevalue(request.param)


def searches(turns, name):
    """Every subset has a pool of its own, which no test with another `name` shares."""
    return [
        casi.Action("", [f"{name}-{i}", name], [i, -1], [i % 3 + 1, 1], turn=turn)
        for i, turn in enumerate(turns)
    ]


def group_of(*snapshots, **options):
    rollouts = [casi.Rollout(actions, 0) for actions in snapshots]
    return casi.Group(rollouts, options=casi.Options(**{"backend": "pr_rerun"} | options))


@pytest.mark.parametrize(
    ("turns", "method", "calls"),
    [
        ([0, 1, 2, 3, 4], "shapley", 5),
        ([0, 1, 2, 3, 4], "permutation", 5),
        ([0, 0, 0, 1, 1], "shapley", 7 + 3),
        ([0, 0, 0, 1, 1], "banzhaf", 7 + 3),
        ([0, 0, 0, 1, 1], "loo", 4 + 3),
        ([0, 0, 0, 1, 1], "singleton", 4 + 3),
    ],
)
def test_only_subsets_that_hold_all_earlier_turns_are_paid_for(client, turns, method, calls):
    group = group_of(searches(turns, f"paid-{method}-{calls}"), method=method)
    assert client.plan(group) == calls
    result = client.assign(group)
    assert (result.evaluator_calls, result.rollouts[0].exact) == (calls, True)
    assert client.plan(group) == 0


def test_the_limit_on_exact_actions_is_for_each_turn(built_in):
    actions = searches([0] * 10 + [1] * 10 + [2] * 44, "wide")
    (rollout,) = built_in.assign(group_of(actions[:20], top_k=100)).rollouts
    assert rollout.exact
    assert rollout.credits == pytest.approx([i % 3 + 1 + (i < 10) / 10 for i in range(20)])
    (rollout,) = built_in.assign(group_of(actions, top_k=100)).rollouts
    assert not rollout.exact
    assert not rollout.standard_errors[:20].any()
    assert rollout.credits[20:] == pytest.approx([i % 3 + 1 for i in range(20, 64)], abs=0.01)


def test_max_evaluations_is_for_each_turn(plug_in):
    actions = searches([0, 0, 0, 5, 5, 5], "limit")
    result = plug_in.assign(group_of(actions, max_evaluations=7))
    assert (result.evaluator_calls, result.rollouts[0].exact) == (14, True)
    with pytest.raises(casi.InvalidInputError, match="rollout 0, turn 5: banzhaf needs 7 distinct"):
        plug_in.assign(group_of(actions[1:], method="banzhaf", max_evaluations=6))


def test_banzhaf_is_refused_past_the_subsets_that_can_be_listed(built_in):
    actions = searches([None] * 17, "banzhaf")
    with pytest.raises(casi.InvalidInputError, match=r"banzhaf .* 16 actions, not 17"):
        built_in.assign(group_of(actions, method="banzhaf"))
    group = group_of(actions, method="banzhaf", backend="pr_filter", top_k=100)
    expected = [i % 3 + 1 + 2**-16 for i in range(17)]
    assert built_in.assign(group).rollouts[0].credits.tolist() == expected


@pytest.mark.parametrize("fusion", ["none", "max", "rrf"])
@pytest.mark.parametrize(("method", "calls"), [("shapley", 40), ("permutation", 63)])
def test_an_estimate_covers_one_turn_given_the_earlier_ones(plug_in, method, calls, fusion):
    actions = searches([0, 0] + [1] * 6 + [2], "estimate")
    group = group_of(actions, method=method, fusion=fusion, max_evaluations=calls, permutations=999)
    (rollout,) = plug_in.assign(group).rollouts
    options = replace(group.options, method="shapley", top_k=4)
    expected = np.array(definition.rollout_credits(actions, options), float)
    assert not rollout.exact
    assert (np.abs(rollout.credits - expected) <= 4 * rollout.standard_errors + 1e-9).all()
    assert rollout.credits[2:8].sum() == pytest.approx(expected[2:8].sum())


def test_an_estimate_gives_a_repeated_search_nothing(built_in):
    first, *later = searches([0, 1, 1, 1], "repeat")
    group = group_of([first, replace(first, turn=1), *later], method="permutation", top_k=2)
    assert built_in.assign(group).rollouts[0].credits[1] == 0


def test_turns_are_part_of_the_fingerprint(built_in):
    patterns = [[None, None], [0, 0], [0, 1], [0, 2]]
    result = built_in.assign(group_of(*(searches(turns, "print") for turns in patterns)))
    assert len({rollout.fingerprint for rollout in result.rollouts}) == len(patterns)


def test_each_group_of_a_stream_has_its_own_baseline(built_in):
    groups = [
        group_of(searches(turns, "own")[:1], searches(turns, "own")[1:])
        for turns in ([None, None], [0, 0]) * 4
    ]
    assert [result.group_std for result in built_in.stream(groups)] == [0, 0.5] * 4


@pytest.mark.parametrize(
    ("turns", "words"),
    [
        ([1, 0], "action 1 has turn 0, after turn 1"),
        ([0, None], "action 1: no turn"),
        ([-1, 0], "action 0: turn must be an integer from 0"),
        ([0, 1.0], "action 1: turn must be an integer"),
        ([True, True], "action 0: turn must be an integer"),
    ],
)
def test_bad_turns_are_refused(built_in, turns, words):
    with pytest.raises(casi.InvalidInputError, match=f"rollout 0. {words}"):
        built_in.assign(group_of(searches(turns, "bad")))


@pytest.mark.parametrize("fusion", ["none", "max", "rrf"])
@pytest.mark.parametrize("backend", ["pr_rerun", "pr_filter"])
def test_a_rollout_of_more_actions_than_a_mask_has_bits_is_credited_whole(client, backend, fusion):
    rng = np.random.default_rng(0)
    scores, values = rng.permutation(400), rng.integers(0, 5, 400)
    turns = np.repeat(np.arange(90), rng.integers(1, 3, 90)).tolist()
    found = [rng.choice(3 * n + 4, 2, replace=False) % 400 for n in range(len(turns))]
    actions = [
        casi.Action("", keys, keys if fusion == "none" else scores[keys] + n, values[keys], turn=t)
        for n, (keys, t) in enumerate(zip(found, turns, strict=True))
    ]
    options = casi.Options(backend=backend, method="loo", fusion=fusion, top_k=4)
    whole = definition.gains(actions, options)

    def value(chosen):
        if backend == "pr_rerun":
            return sum(definition.gains(chosen, options).values())
        return sum(whole.get(key, 0) for key in {str(k) for each in chosen for k in each.keys})

    expected = []
    for action in actions:
        so_far = [each for each in actions if each.turn <= action.turn]
        expected.append(value(so_far) - value([each for each in so_far if each is not action]))
    is_built_in = client.describe().kind == "builtin"
    sent = options if is_built_in else replace(options, top_k=None)
    group = casi.Group([casi.Rollout(actions, 0)], options=sent)
    [rollout] = client.assign(group).rollouts
    assert (rollout.credits.tolist(), rollout.value) == (expected, value(actions))
    assert client.pools(group)[0].keys == [key for key, *_ in definition.pool(actions, fusion)]


def test_three_hundred_turns_cost_three_hundred_calls(client):
    actions = searches(range(300), "long")
    result = client.assign(group_of(actions, actions[:65], actions[:2], method="loo"))
    assert len(result.agreement) == len(result.rollouts[0].credits) == 300
    assert client.plan(group_of(actions), cached=False) == 300


@pytest.mark.parametrize("turns", [[None] * 65, [0, 1] + [2] * 63, range(901)])
def test_too_many_actions_are_refused_with_the_limit(built_in, turns):
    with pytest.raises(casi.InvalidInputError, match=r"actions.*900"):
        built_in.assign(group_of(searches(turns, "many")))
