"""The queue between callers and replicas. It does no I/O, and one lock guards all of it.

A request is in one place at a time: queued, resting before a retry, on one link, or settled. It
leaves a link only by an answer or by that link's end, so it is settled exactly once.
"""

from __future__ import annotations

import copy
import heapq
import threading
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

from casi.errors import CasiError, UnavailableError
from casi.transport.backoff import backoff
from casi.v1 import credit_pb2 as pb
from casi.wire.responses import decode_error

# The server computes a message as one batch, at a fixed cost of about a millisecond.
MESSAGE_GROUPS = 32
MESSAGE_BYTES = 4_000_000  # with its framing, within the 4 MiB that gRPC allows by default
# How long a stream's group may wait for others to share its message, if the replica is busy.
_LINGER_SECONDS = 0.015


@dataclass(eq=False, slots=True)
class Request:
    token: str
    encoded: bytes
    outcome: Future[pb.Result | CasiError] = field(default_factory=Future)
    retries: int = 0
    setback: CasiError | None = None
    """Why it was last resent."""


@dataclass(eq=False)
class Link:
    """What one open stream to a replica owes and is owed."""

    unanswered: dict[str, Request] = field(default_factory=dict)
    cancelled_tokens: list[str] = field(default_factory=list)
    ended: bool = False


class Exchange:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[Request] = deque()
        self._queued_bytes = 0
        self._send_by = 0.0
        self._resting: list[tuple[float, str, Request]] = []  # a heap, by the time to retry
        self._links: set[Link] = set()
        self._free_links: list[Link] = []  # waiting in `take`, longest first
        self._refusal: CasiError | None = None

    def submit(self, request: Request) -> None:
        with self._changed:
            if self._refusal is not None:
                request.outcome.set_result(copy.copy(self._refusal))
                return
            was_empty, was_full = not self._queue, self._has_full_message()
            self._queue.append(request)
            self._queued_bytes += len(request.encoded)
            if was_empty:
                self._send_by = time.monotonic() + _LINGER_SECONDS
            if was_empty or was_full != self._has_full_message():
                self._changed.notify_all()

    def flush(self) -> None:
        """Sends what is queued without waiting for more."""
        with self._changed:
            self._send_by = 0.0
            self._changed.notify_all()

    def cancel(self, requests: Iterable[Request], error: CasiError) -> None:
        """Settles with `error` the requests that are still open, and tells their replicas."""
        with self._changed:
            unwanted = {request for request in requests if not request.outcome.done()}
            for request in unwanted:
                request.outcome.set_result(error)
                for link in self._links:
                    if link.unanswered.pop(request.token, None):
                        link.cancelled_tokens.append(request.token)
            self._queue = deque(request for request in self._queue if request not in unwanted)
            self._queued_bytes = sum(len(request.encoded) for request in self._queue)
            self._resting = sorted(entry for entry in self._resting if entry[2] not in unwanted)
            self._changed.notify_all()

    def refuse(self, error: CasiError) -> None:
        """Fails every open request, and each new one until a link opens."""
        with self._changed:
            self._refusal = error
            waiting = [*self._queue, *(request for *_, request in self._resting)]
            sent = [request for link in self._links for request in link.unanswered.values()]
            for request in waiting + sent:
                request.outcome.set_result(copy.copy(error))
            for link in self._links:
                link.unanswered.clear()
            self._queue.clear()
            self._resting.clear()
            self._queued_bytes = 0

    def open_link(self) -> Link:
        link = Link()
        with self._changed:
            self._links.add(link)
            self._refusal = None
        return link

    def end_link(self, link: Link, error: CasiError) -> None:
        """Resends what the link left unanswered if the fault is a passing one, or else fails it."""
        with self._changed:
            link.ended = True
            self._links.remove(link)
            for request in link.unanswered.values():
                self._settle(request, copy.copy(error))
            self._changed.notify_all()

    def take(self, link: Link) -> tuple[list[bytes], list[str]] | None:
        """Waits for the link's next message, as requests and cancelled tokens. None at its end."""
        with self._changed:
            self._free_links.append(link)
            while (seconds := self._seconds_to_wait(link)) != 0:
                self._changed.wait(seconds)
            self._free_links.remove(link)
            cancelled, link.cancelled_tokens = link.cancelled_tokens, []
            requests = [] if link.ended or cancelled else self._fill_message(link)
            if self._queue:
                self._changed.notify_all()
            return None if link.ended else (requests, cancelled)

    def deliver(self, link: Link, responses: Iterable[pb.AssignResponse]) -> None:
        with self._changed:
            for response in responses:
                if request := link.unanswered.pop(response.token, None):
                    served = response.HasField("result")
                    outcome = response.result if served else decode_error(response.error)
                    self._settle(request, outcome)
            if self._queue or self._resting:
                self._changed.notify_all()

    def _settle(self, request: Request, outcome: pb.Result | CasiError) -> None:
        if isinstance(outcome, UnavailableError):
            retry_at = time.monotonic() + backoff(request.retries)
            request.retries += 1
            request.setback = outcome
            heapq.heappush(self._resting, (retry_at, request.token, request))
        else:
            request.outcome.set_result(outcome)

    def _seconds_to_wait(self, link: Link) -> float | None:
        """0 if the link should act now, and None if only a change can give it something to do."""
        if link.ended or link.cancelled_tokens:
            return 0
        now = time.monotonic()
        self._requeue_rested(now)
        if self._queue and link is min(self._free_links, key=lambda free: len(free.unanswered)):
            lingers = link.unanswered and not self._has_full_message()
            return max(self._send_by - now, 0) if lingers else 0
        return self._resting[0][0] - now if self._resting else None

    def _requeue_rested(self, now: float) -> None:
        while self._resting and self._resting[0][0] <= now:
            *_, request = heapq.heappop(self._resting)
            self._queue.appendleft(request)  # its caller has waited longest
            self._queued_bytes += len(request.encoded)
            self._changed.notify_all()

    def _has_full_message(self) -> bool:
        return len(self._queue) >= MESSAGE_GROUPS or self._queued_bytes >= MESSAGE_BYTES

    def _fill_message(self, link: Link) -> list[bytes]:
        message: list[bytes] = []
        size = 0
        while self._queue and len(message) < MESSAGE_GROUPS:
            if message and size + len(self._queue[0].encoded) > MESSAGE_BYTES:
                break
            request = self._queue.popleft()
            link.unanswered[request.token] = request
            message.append(request.encoded)
            size += len(request.encoded)
        self._queued_bytes -= size
        return message
