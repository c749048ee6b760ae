"""Keeps requests to a rate-limited endpoint from piling up. It never sends one again."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Iterator

from casi.plugins.protocols import TryLater

_LONGEST_HOLD_SECONDS = 10.0  # a longer wait is left to the server, or the batch could time out


class Throttle:
    """A refusal halves the requests allowed at once, and each answer allows one more."""

    def __init__(self, concurrency: int, requests_per_second: float | None) -> None:
        self.refusals = 0
        """Counts those of requests that were sent together as one."""
        self._most = self._allowed = concurrency
        self._gap = 1 / requests_per_second if requests_per_second else 0.0
        self._open = 0
        self._resume_at = self._next_start = -math.inf
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def turn(self, refusals: int, begun: float) -> Iterator[None]:
        """Waits for one request's turn. Its batch began at `begun`, with that many `refusals`.

        Raises `TryLater` if the endpoint has refused a request since, or asked for a longer wait.
        """
        self._enter(refusals, begun)
        try:
            yield
        except TryLater as refusal:
            self._leave(refusals, refusal)
            raise
        except BaseException:
            self._leave(refusals, None)
            raise
        self._leave(refusals, None)

    def _enter(self, refusals: int, begun: float) -> None:
        with self._changed:
            while True:
                now = time.monotonic()
                if now < self._resume_at:
                    raise TryLater(self._resume_at - now)
                if self.refusals > refusals:
                    raise TryLater
                if self._next_start > max(now, begun + _LONGEST_HOLD_SECONDS):
                    raise TryLater(self._next_start - now)
                if now >= self._next_start and self._open < self._allowed:
                    break
                self._changed.wait(self._next_start - now if now < self._next_start else None)
            # From the real start, so that one that is late does not crowd the next.
            self._next_start = now + self._gap
            self._open += 1

    def _leave(self, refusals: int, refusal: TryLater | None) -> None:
        with self._changed:
            self._open -= 1
            if refusal is None:
                self._allowed = min(self._allowed + 1, self._most)
            else:
                if refusals == self.refusals:
                    self.refusals += 1
                    self._allowed = max(self._allowed // 2, 1)
                asked = time.monotonic() + (refusal.retry_after or 0)
                self._resume_at = max(self._resume_at, asked)
            self._changed.notify_all()
