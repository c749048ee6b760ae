"""A number of evaluator calls, as the client, the command and the server's flag all read it."""

from __future__ import annotations

from contextlib import suppress
from decimal import Decimal

from casi.errors import InvalidInputError

MAX_CALLS = 2**53  # Redis's scripts and Prometheus count in doubles


def read_calls(calls: float | str) -> int:
    """A whole number in any notation, such as 1000000, 1e6 or "2.5e5"."""
    with suppress(ArithmeticError):
        number = Decimal(str(calls))
        if 0 <= number <= MAX_CALLS and number == number.to_integral_value():
            return int(number)
    raise InvalidInputError(
        f"a budget is a whole number of calls from 0 to 2**53, such as 1e6, not {calls!r:.80}"
    )
