"""Compares a result, as `casi assign --json` prints it, with an answer in exact arithmetic."""

from numpy.testing import assert_allclose


def assert_matches(result, expected):
    assert result["id"] == expected["id"]
    assert "error" not in result, result["error"]
    numbers = [n for each in expected["rollouts"] for n in (each["value"], *each["credits"])]
    near = {"rtol": 0, "atol": 1e-9 * max(1, *map(abs, numbers)), "err_msg": expected["id"]}
    assert_allclose(result["group_std"], expected["group_std"], **near)
    for got, wanted in zip(result["rollouts"], expected["rollouts"], strict=True):
        assert len(got["credits"]) == len(got["advantages"]) == len(wanted["credits"])
        for name in wanted.keys() - {"advantages"}:
            assert_allclose(got[name], wanted[name], **near)
        assert_allclose(got["advantages"], wanted["advantages"], **near | {"atol": 1e-9})
