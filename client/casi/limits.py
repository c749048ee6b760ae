"""The most that the service accepts. Input past a limit is refused before any call is spent."""

from contextlib import suppress
from decimal import Decimal

from casi.errors import InvalidInputError

MAX_GROUP_BYTES = 128 * 2**20
MAX_MESSAGE_BYTES = MAX_GROUP_BYTES + 2**20  # a full group and its envelope
MAX_ROLLOUTS = 1024
MAX_ACTIONS = 900  # in a rollout with turns; so many reciprocal ranks still add up in 44 bits
MAX_MASK_ACTIONS = 64  # in a rollout without turns, since a subset is a 64-bit mask
MAX_TURN_ACTIONS = 62  # in each turn of a rollout with more than that
MAX_CANDIDATES = 8192  # for one action
MAX_GROUP_CANDIDATES = 2**22
MAX_FIELDS = 2**19  # a group's texts, payloads, context entries and unpacked keys
MAX_LABEL_LENGTH = 256  # of a run's name or a request's token
MAX_MAGNITUDE = 1e300  # so that no sum of values overflows
MAX_EXACT_ACTIONS = 16  # for anything that lists every subset
MAX_RETURNED_SUBSETS = 2**22  # in one result
MAX_WORK = 2**33  # about subsets times candidates, over a group: docs/api.md has the formula
MAX_POOL_ENTRIES = 2**30  # subsets times candidates, over a group, for a user's evaluator
MAX_TABLE_CELLS = 2**24  # actions times the candidates that can count, over a group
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
