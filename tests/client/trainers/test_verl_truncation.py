import json

import pytest

import casi
from casi.tools import Call
from casi.trainers.verl.truncation import as_shown

TEXTS = ["first text", 'the "second"', "third text"]


def shown(whole, kept, texts=TEXTS):
    call = Call("search", {}, 1, [casi.Action("", ["k1", "k2", "k3"], [3, 2, 1], texts=texts)])
    [action] = as_shown(call, whole, kept).found
    return action.keys, action.rank_scores, action.texts


@pytest.mark.parametrize("whole", ["\n".join(TEXTS), json.dumps(TEXTS)])
def test_what_was_cut_from_the_output_was_not_found(whole):
    start, end = whole[: whole.index(" text")], whole[whole.index("third") :]
    assert shown(whole, f"{start}...(truncated)...{end}") == (
        ["k1", "k3"],
        [3, 1],
        ["first", "third text"],
    )
    assert shown(whole, f"(truncated)...{end}") == (["k3"], [1], ["third text"])
    assert shown(whole, whole)[2] == TEXTS


def test_a_candidate_with_no_text_is_looked_for_by_its_key():
    assert shown("k1, k2, k3", "k1, k2...(truncated)", texts=None) == (["k1", "k2"], [3, 2], None)
