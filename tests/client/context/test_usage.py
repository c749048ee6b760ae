import numpy as np
import pytest

from casi.context import usage


@pytest.mark.parametrize(
    ("raw", "expected"), [([3, -2, 1], [0.75, 0, 0.25]), ([-1, 0], [0, 0]), ([], [])]
)
def test_shares(raw, expected):
    assert usage.shares(raw).tolist() == expected


def test_the_threshold_at_five_passages_is_just_over_a_fifth():
    assert usage.used(np.array([0.2, 0.201, 0.599, 0, 0])).tolist() == [0, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("use", "expected"),
    [([0.1, 0.7, 0.2], [1]), ([1, 2, 1.5], [1, 2]), ([1] * 9, [0, 1, 2]), ([0, 0], []), ([], [])],
)
def test_heavily_used(use, expected):
    assert usage.heavily_used(np.array(use, dtype=float)) == expected
