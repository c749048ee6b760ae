import uuid

import numpy as np
import pytest

from casi.errors import InvalidInputError
from casi.keys import key_strings


@pytest.mark.parametrize(
    "keys",
    [
        ["7", "8"],
        (7, "8"),
        [7.0, b"8"],
        [np.array(7), np.str_("8")],
        np.array([7, 8], np.uint8),
        np.array([7, 8], np.float32),
        np.array([b"7", b"8"]),
        {7: 0, 8: 0}.keys(),
    ],
)
def test_a_key_is_one_string_whatever_its_type(keys):
    strings = key_strings(keys)
    assert (strings, set(map(type, strings))) == (["7", "8"], {str})


def test_a_uuid_is_its_usual_string():
    assert key_strings([uuid.UUID(int=7)]) == ["00000000-0000-0000-0000-000000000007"]


@pytest.mark.parametrize("key", [7.5, float("nan"), True, None, ("q", "d"), np.array([7])])
def test_what_is_no_key_is_refused(key):
    with pytest.raises(InvalidInputError, match="a key is a string"):
        key_strings(["a", key])


@pytest.mark.parametrize("keys", [[2.0**53], np.array([2**24 + 1], np.float32)])
def test_a_float_that_may_have_been_rounded_is_refused(keys):
    with pytest.raises(InvalidInputError, match="rounded"):
        key_strings(keys)
