"""Lets a job wait for its budget to be raised, rather than lose the hours since its checkpoint."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from casi.errors import BudgetError, CasiError, InvalidInputError
from casi.groups import Group

T = TypeVar("T")

_logger = logging.getLogger(__name__)

_POLL_SECONDS = 2.0


class BudgetWait:
    """The time counts from when the budget ran out, so a job that falls back waits only once."""

    def __init__(self, seconds: float, run: str) -> None:
        if not seconds >= 0:
            raise InvalidInputError(f"wait_for_budget is a number of seconds, not {seconds!r}")
        self._seconds = seconds
        self._run = run
        self._deadline: float | None = None

    def ask(
        self, stream: Callable[..., Iterable[T | CasiError]], groups: Sequence[Group]
    ) -> list[T | CasiError]:
        """Each group's reply. Those that the budget refuses are sent again while there is time."""
        replies = list(stream(groups, return_exceptions=True))
        while refused := [n for n, reply in enumerate(replies) if isinstance(reply, BudgetError)]:
            if not self._waited(replies[refused[0]]):
                return replies
            again = stream([groups[n] for n in refused], return_exceptions=True)
            for n, reply in zip(refused, again, strict=True):
                replies[n] = reply
        self._deadline = None
        return replies

    def _waited(self, refusal: object) -> bool:
        now = time.monotonic()
        deadline = self._deadline or now + self._seconds
        if self._deadline is None and self._seconds:
            message = "Waiting up to %g s for `casi budget add %s N`: %s"
            _logger.warning(message, self._seconds, self._run, refusal)
        self._deadline = deadline
        time.sleep(min(max(deadline - now, 0), _POLL_SECONDS))
        return now < deadline
