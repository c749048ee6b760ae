import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import casi
from casi.tokens import batch_advantages


def result(advantages, base):
    advantages = np.array(advantages, float)
    zeros = np.zeros_like(advantages)
    return casi.RolloutResult(advantages, base, zeros, zeros, True, 0.0, None, "")


ROLLOUT = result([0.75, 0.25], 0.5)


def test_actions_get_their_own_shared_tokens_the_base_and_masked_ones_zero():
    advantages = casi.token_advantages(ROLLOUT, [-1, 0, 0, 1, 1, -1], [1, 1, 0, 1, 1, 0])
    assert advantages.tolist() == [0.5, 0.75, 0.0, 0.25, 0.25, 0.0]


def test_no_actions_and_no_tokens_are_valid():
    assert casi.token_advantages(result([], -2.0), [-1, -1]).tolist() == [-2.0, -2.0]
    assert casi.token_advantages(ROLLOUT, [], []).tolist() == []


@pytest.mark.parametrize(
    ("owners", "mask", "message"),
    [
        ([0, 2], None, "token 1 has owner 2, but the rollout has 2 actions"),
        ([-2], None, "token 0 has owner -2"),
        ([0.0, 1.5], None, "one row of integers"),
        ([True], None, "one row of integers"),
        ([[0], [1]], None, "one row of integers"),
        ([[0], [1, 1]], None, "owners: "),
        ([0, 1], [1], r"shape \(1,\), for 2 owners"),
        ([0, 1], [1, 0.5], "only 0 and 1"),
    ],
)
def test_bad_owners_and_masks_are_refused(owners, mask, message):
    with pytest.raises(casi.InvalidInputError, match=message):
        casi.token_advantages(ROLLOUT, owners, mask)


@given(st.lists(st.lists(st.tuples(st.integers(-1, 1), st.booleans()), max_size=6), max_size=5))
def test_a_batch_is_its_rows_padded_with_zeros(rows):
    mask, expected = np.zeros((2, len(rows), 6))
    for i, row in enumerate(rows):
        for t, (owner, kept) in enumerate(row):
            mask[i, t] = kept
            expected[i, t] = kept * {-1: 0.5, 0: 0.75, 1: 0.25}[owner]
    owners = [[owner for owner, _ in row] for row in rows]
    batch = batch_advantages([ROLLOUT] * len(rows), owners, mask)
    assert batch.dtype == np.float32
    assert np.array_equal(batch, expected)


def test_a_plain_advantage_fills_its_row_whatever_the_owners():
    batch = batch_advantages([-1.5, ROLLOUT], [[0, 1], [1]], [[1, 1, 0], [1, 0, 0]])
    assert batch.tolist() == [[-1.5, -1.5, 0], [0.25, 0, 0]]


@pytest.mark.parametrize(
    ("owners", "mask", "message"),
    [
        ([[0]], [[1, 1]], "row 0: 1 owners, but the mask keeps tokens past them"),
        ([[0, 0, 0]], [[1, 1]], "row 0: 3 owners, for 2 columns"),
        ([[5]], [[1]], "row 0: token 0 has owner 5"),
        ([[0]], [[1], [1]], "do not fit a mask"),
        ([[0]], [1], "do not fit a mask"),
    ],
)
def test_a_batch_that_does_not_line_up_is_refused(owners, mask, message):
    with pytest.raises(casi.InvalidInputError, match=message):
        batch_advantages([ROLLOUT], owners, mask)
