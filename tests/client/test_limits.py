import numpy as np
import pytest

import casi
from casi.limits import read_calls


@pytest.mark.parametrize("calls", [10**6, 1e6, np.int64(10**6), "1e6", "1.0E+6", "1_000_000"])
def test_any_notation_of_a_whole_number_is_read(calls):
    assert repr(read_calls(calls)) == "1000000"


@pytest.mark.parametrize(
    "calls",
    [-1, 2.5, True, None, 2**53 + 1, float("nan"), "inf", "1e999999999", "1e-9", "x", ""],
)
def test_anything_else_is_refused(calls):
    with pytest.raises(casi.InvalidInputError, match="whole number of calls"):
        read_calls(calls)
