"""The part of the verl adapter that needs no verl. tests/trainers/verl runs the real thing."""

import itertools

import numpy as np
import pytest

import casi
from casi.tokens import CompletionReader, tagged
from casi.trainers import Shaper
from casi.trainers.verl import reward, value_reward
from casi.trainers.verl.rewards import carried_group
from casi.trainers.verl.rows import CreditFile, LoopOutput, shape_rows
from harness.small_tokenizers import byte_fallback

TOKENIZER, FIND = byte_fallback(), tagged("[", "]")
SNAPSHOT = [casi.Action("a", ["d1"], [2.0], [3.0]), casi.Action("b", ["d2"], [1.0], [1.0])]


@pytest.fixture
def shaper(server):
    with casi.Client(server.address) as client:
        yield Shaper(client, FIND, options=casi.Options(method="shapley", beta=0.25), trust=1.0)


def row(key, text, advantage, extras):
    ids = np.array([TOKENIZER.token_to_id(character) for character in text])
    mask = np.ones_like(ids)
    return LoopOutput(key, ids, mask, mask, advantage * mask, 4.0, {"reward_extra_info": extras})


def test_rows_in_any_order_are_put_back_into_rollouts_and_groups(shaper):
    extras = value_reward(shaper, SNAPSHOT)
    assert extras["score"] == 4.0
    rows = [
        row("p_0_2", "[a][", 1.0, {}),  # no action straddles two rows
        row("p_0_10", "b][b]", 1.0, extras),
        row("p_1_0", "[b][a]", -1.0, extras),
        row("q_0_0", "no", 0.5, reward(0, [])),
    ]
    for order in itertools.permutations(rows):
        shaped, metrics = shape_rows(
            CreditFile(shaper), CompletionReader(TOKENIZER, FIND), order, step=1
        )
        assert {key: each.advantages.tolist() for key, each in shaped.items()} == {
            "p_0_2": [1, 1.125, 1, 1],
            "p_0_10": [1, 1, 1, 1, 1],  # a later row is a later turn, and this one has no peer
            "p_1_0": [-1, -1.25, -1, -1, -0.875, -1],
            "q_0_0": [0.5, 0.5],
        }
        assert (metrics["casi/groups"], metrics["casi/rollouts"]) == (2, 3)


def test_the_query_and_context_travel_with_the_snapshot():
    extras = reward(1, SNAPSHOT, query="跑", context={"answer": "👟"})
    group = carried_group({"reward_extra_info": extras}, "p_0_0")
    assert (group.query, group.rollouts[0].context) == ("跑", {"answer": "👟"})
    assert group.rollouts[0].actions == SNAPSHOT


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"acc": 1.0}, "has no snapshot"),
        ({"casi": "[]"}, "not a snapshot"),
        (reward(1, [casi.Action("a", ["d"], [np.nan])]), "finite numbers"),
    ],
)
def test_a_row_without_a_sound_snapshot_is_refused(extras, message):
    with pytest.raises(casi.InvalidInputError, match=f"row 'p_0_0'.*{message}"):
        carried_group({"reward_extra_info": extras}, "p_0_0")
