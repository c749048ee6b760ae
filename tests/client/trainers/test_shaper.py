import numpy as np
import pytest

import casi
from casi.files import read_groups
from casi.tokens import Completion, CompletionReader, tagged
from casi.trainers import Shaper, verl
from harness.servers import CasiServer, free_port
from harness.small_tokenizers import bytewise, transcript

GOOD = casi.Action("good", ["d1"], [2.0], [3.0])
BAD = casi.Action("bad", ["d2"], [1.0], [-1.0])
BROKEN = casi.Action("bad", ["d2"], [1.0], [float("nan")])
BOTH = Completion(["good", "bad"], np.array([-1, 0, 1]))
NEITHER = Completion([], np.array([-1]))


def group(*actions, reward=None, **fields):
    return casi.Group([casi.Rollout(actions, 0.5, reward=reward)], **fields)


def shaper(client, **settings):
    settings["options"] = settings.get("options", casi.Options()).over(
        casi.Options(method="shapley")
    )
    return Shaper(client, tagged("search"), trust=1.0, **settings)


def test_a_draft_in_reasoning_takes_none_of_the_real_calls_credit(client):
    text = "<think><search>tents</search></think><search>tents</search><search>socks</search>"
    tokenizer = bytewise()
    completion = CompletionReader(tokenizer, tagged("search")).read(tokenizer.encode(text).ids)
    ran = group(casi.Action("tents", ["d1"], [2], [1]), casi.Action("socks", ["d2"], [1], [0]))
    shaped = shaper(client).shape([ran], [completion])
    row = casi.token_advantages(shaped.rollouts[0], shaped.owners[0])
    assert row[[text.index("tents"), text.rindex("tents")]] == pytest.approx([0.5, 0.7])


def test_a_step_is_credited_and_counted(client):
    tokenless = Completion(["good", "bad"], np.array([-1]), excess_actions=3)
    groups = [group(GOOD, BAD, reward=2.0), group(reward=1.0), group(GOOD, BAD)]
    shaped = shaper(client).shape(groups, [BOTH, NEITHER, tokenless])
    assert shaped.rollouts[0].advantages.tolist() == [0.7, 0.3]
    assert shaped.owners[0].tolist() == [-1, 0, 1]
    metrics = {name.removeprefix("casi/"): value for name, value in shaped.metrics.items()}
    del metrics["seconds"], metrics["evaluator_calls"]
    assert metrics == pytest.approx(
        {
            "groups": 3,
            "fallback_groups": 0,
            "groups_without_spread": 1,
            "rollouts": 3,
            "rollouts_without_actions": 1,
            "estimated_rollouts": 0,
            "reward_mismatches": 1,
            "actions": 4,
            "negative_credit_actions": 2,
            "wasted_share": 0.5,
            "agreement": np.nan,
            "trust": 1,
            "credit_std": 4 / 3,
            "mean_abs_shift": 0.2,
            "shaped_rollouts": 1,
            "unexplained_outputs": 0,
            "actions_without_tokens": 2,
            "excess_actions": 3,
            "failed_calls": 0,
            "truncated_calls": 0,
        },
        nan_ok=True,
    )


@pytest.mark.parametrize(("backend", "pools"), [("pr_filter", 1), ("pr_rerun", 3)])
def test_a_pool_valued_for_the_reward_is_paid_for_once_and_logged(tmp_path, backend, pools):
    evaluator = tmp_path / "gains.py"
    evaluator.write_text(
        "class Gains:\n"
        "    version = '1'\n"
        "    def evaluate(self, pools):\n"
        "        return [dict(zip(pool.keys, pool.values)) for pool in pools]\n"
    )
    with CasiServer("--evaluator", f"{evaluator}:Gains") as server:
        credit = shaper(casi.Client(server.address), options=casi.Options(backend=backend))
        assert credit.values([group(GOOD, BAD)]) == [2.0]
        steps = [credit.shape([group(GOOD, BAD)], [BOTH]) for _ in range(2)]
        assert [step.metrics["casi/evaluator_calls"] for step in steps] == [pools, 0]
        assert server.metric("casi_evaluator_calls_total") == pools


def test_groups_are_recorded_with_their_options_even_if_they_fail(client, tmp_path):
    record = tmp_path / "new" / "groups.jsonl"
    credit = shaper(client, options=casi.Options(beta=1, top_k=1), record=record)
    shaped = credit.shape([group(GOOD, BAD, reward=3, options=casi.Options(beta=2))], [BOTH])
    with pytest.raises(casi.InvalidInputError, match=r"^group 'broken': rollout 0"):
        credit.shape([group(GOOD, BROKEN, id="broken")], [BOTH])
    first, second = read_groups(record)
    assert (first.options, first.rollouts[0].reward) == (
        casi.Options(method="shapley", beta=2, top_k=1),
        3,
    )
    assert client.assign(first).rollouts[0].fingerprint == shaped.rollouts[0].fingerprint
    assert second.id == "broken"


def test_only_the_failed_group_falls_back_and_only_on_the_chosen_errors(client, caplog):
    groups = [group(GOOD, BROKEN), group(GOOD, BAD)]
    with pytest.raises(casi.InvalidInputError):
        shaper(client, fall_back_on=casi.UnavailableError).shape(groups, [BOTH] * 2)
    shaped = shaper(client, fall_back_on=casi.CasiError).shape(groups, [BOTH] * 2)
    assert shaped.rollouts[0] == 0.5
    assert shaped.rollouts[1].advantages.tolist() == [0.7, 0.3]
    assert shaped.metrics["casi/fallback_groups"] == 1
    assert "1 of 2 groups keep their plain advantages" in caplog.text


def test_an_outage_raises_by_default_and_always_for_a_reward():
    with casi.Client(f"127.0.0.1:{free_port()}", timeout=0.1) as client:
        with pytest.raises(casi.UnavailableError):
            shaper(client).shape([group(GOOD, BAD)], [BOTH])
        lenient = shaper(client, fall_back_on=casi.UnavailableError)
        assert lenient.shape([group(GOOD, BAD)], [BOTH]).rollouts == [0.5]
        with pytest.raises(casi.UnavailableError):
            lenient.values([group(GOOD, BAD)])


def test_a_missing_advantage_does_not_fall_back_to_zero(client):
    with pytest.raises(casi.InvalidInputError, match="advantage"):
        shaper(client, fall_back_on=casi.CasiError).shape(
            [casi.Group([casi.Rollout([GOOD, BAD])])], [BOTH]
        )


def test_an_empty_step_is_valid_and_a_miscounted_one_is_not(client):
    assert shaper(client).shape([], []).metrics["casi/groups"] == 0
    with pytest.raises(casi.InvalidInputError, match="2 completions, for 1 rollouts"):
        shaper(client).shape([group(GOOD, BAD)], [BOTH, BOTH])


def test_a_trainer_that_does_not_standardise_gets_shifts_in_its_own_unit(client):
    def advantages(scale):
        groups = [
            casi.Group([casi.Rollout([GOOD, BAD], scale * each) for each in plain])
            for plain in ([3, 0, -3], [0, 0, 0], [1, 0, -1])
        ]
        shaped = shaper(client).shape(groups, [BOTH] * 9, standardised=False)
        assert shaped.actions[0][0].advantage == shaped.rollouts[0].advantages[0]
        return np.array([rollout.advantages for rollout in shaped.rollouts])

    np.testing.assert_allclose(advantages(0.01), 0.01 * advantages(1), rtol=1e-12)
    np.testing.assert_allclose(advantages(1)[1::3, 0], 0.2 * np.array([3, 4 / 3, 1]))


def test_a_step_of_equal_rewards_takes_the_unit_of_the_last_step_that_had_one(client):
    credit = shaper(client)

    def shift(*plain):
        groups = [casi.Group([casi.Rollout([GOOD, BAD], each) for each in plain])]
        shaped = credit.shape(groups, [BOTH] * 3, standardised=False)
        return shaped.rollouts[1].advantages[0]

    assert [shift(0, 0, 0), shift(3, 0, -3), shift(0, 0, 0)] == pytest.approx([0.2, 0.6, 0.6])


@pytest.mark.parametrize("source", ["retriever", "tool", "own wording", "by hand"])
def test_half_a_surrogate_pair_stops_nothing(client, tmp_path, source):
    half, tokenizer, calls = "the best tents \ud83d", bytewise(), casi.ToolCalls()
    found = casi.Action("tents", ["d1"], [1], [1], texts=[half])
    if source == "retriever":
        [[found]] = casi.Retriever(lambda _: found).capture([["tents"]])
    elif source != "by hand":
        tool = casi.search_tool(lambda query: found if source == "tool" else (half, found))
        with calls.after("tents"):
            ids, mask = transcript(tokenizer, "tents", tool("tents"))
        [found] = CompletionReader(tokenizer).read(ids, mask, calls).snapshot
    sent = group(found, query=half, context={"answer": half})
    credit = shaper(client, record=tmp_path / "groups.jsonl")
    assert credit.values([sent]) == [1]
    assert credit.shape([sent], [Completion([found.key], np.array([0]))]).actions[0][0].credit == 1
    [recorded] = read_groups(tmp_path / "groups.jsonl")
    assert [recorded.query, *recorded.rollouts[0].actions[0].texts] == ["the best tents ?"] * 2
    assert "the best tents ?" in verl.reward(1, [found], query=half)["casi"]
