"""The wait after an evaluator has said to try later."""

from __future__ import annotations

import asyncio
import math
import random
import time

from casi.errors import UnavailableError
from casi.plugins.calls import Answers

PATIENCE_SECONDS = 61.0  # most rate limits count by the minute
_BACKOFF_SECONDS = 0.025, 30.0  # the first wait and the longest, when none is stated
_BACKOFF_GROWTH = 1.4  # doubling would sleep through much of a rate limit's next window
_RETRY_SECONDS = 0.5  # after a failure that may pass


class Pause:
    """Holds back every batch for as long as the evaluator asked, or for longer each time."""

    def __init__(self) -> None:
        self._ends = self._backoff = 0.0
        self._refused_since = math.inf
        self._reason = ""

    def note(self, answers: Answers) -> None:
        now = time.monotonic()
        if len(answers.deferred) < len(answers.numbers):
            self._backoff, self._refused_since, self._reason = 0.0, math.inf, ""
        if refusals := [each for each in answers.deferred.values() if not each.alone]:
            first, longest = _BACKOFF_SECONDS
            if now >= self._ends:  # batches that were sent together count as one refusal
                self._backoff = min(max(_BACKOFF_GROWTH * self._backoff, first), longest)
            stated = max(each.retry_after or 0 for each in refusals)
            self._ends = max(self._ends, now + (stated or self._backoff * random.uniform(0.5, 1)))
            self._refused_since = min(self._refused_since, now)
            self._reason = max((each.reason for each in refusals), key=len) or self._reason
        if answers.retriable:
            self._ends = max(self._ends, now + _RETRY_SECONDS)

    async def wait(self, name: str) -> None:
        """Groups go back to their clients, with the reason, rather than wait long in silence."""
        while (left := self._ends - time.monotonic()) > 0:
            if self._ends - self._refused_since > PATIENCE_SECONDS:
                reason = self._reason and f": {self._reason}"
                raise UnavailableError(f"{name} turns calls away, for {left:,.0f} s more{reason}")
            await asyncio.sleep(left)
