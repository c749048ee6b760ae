"""Gathers requests into short calls, and settles them. It does no I/O, and one lock guards it all.

A request is in one place at a time: queued in its lane, resting before a retry, in one call, or
settled. So it is settled exactly once.
"""

from __future__ import annotations

import copy
import heapq
import itertools
import queue
import secrets
import threading
import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

from casi.errors import CasiError, UnavailableError
from casi.transport.backoff import backoff
from casi.v1 import credit_pb2 as pb
from casi.wire.responses import decode_error

# The server computes a call's groups as one batch, at a fixed cost of about a millisecond.
CALL_GROUPS = 32
CALL_BYTES = 4_000_000  # with its framing, within the 4 MiB that gRPC allows by default
# A full server holds on to the calls that it has no room for, so a lane has this many a replica.
WAITING_CALLS = 2
# A stream's groups wait for more to share their call, until its source pauses, or for this long.
_LINGER_SECONDS = 0.05
_PAUSE_SECONDS = 0.005

Outcome = pb.Result | CasiError


@dataclass(eq=False, slots=True)
class Request:
    token: str
    encoded: bytes
    lane: Hashable
    """Requests of one lane may share a call. They never wait for those of another."""
    evaluator: str | None = None
    """The name that its group asks for."""
    outcome: Future[Outcome] = field(default_factory=Future)
    call: Call | None = None
    retries: int = 0
    setback: CasiError | None = None
    """Why it was last resent."""

    @property
    def is_waiting(self) -> bool:
        """Whether it has yet to be sent."""
        return self.call is None and not self.outcome.done()


@dataclass(eq=False)
class Lane:
    key: Hashable
    label: str = field(default_factory=lambda: secrets.token_hex(8))
    """Tells the server which calls count as one sender's."""
    queued: deque[Request] = field(default_factory=deque)
    queued_bytes: int = 0
    send_by: float = 0.0
    last_submitted: float = 0.0
    calls: set[Call] = field(default_factory=set)
    waiting_calls: set[Call] = field(default_factory=set)
    """Those that the server has not yet accepted."""


@dataclass(eq=False)
class Call:
    """One RPC, which carries one message of requests."""

    lane: Lane
    is_quick: bool = True
    """Whether it is all for the built-in evaluator, which answers in milliseconds."""
    unanswered: dict[str, Request] = field(default_factory=dict)
    encoded: list[bytes] = field(default_factory=list)
    cancelled_tokens: queue.SimpleQueue[list[str] | None] = field(default_factory=queue.SimpleQueue)
    """To pass on to the server, until None."""
    abandoned: Future[None] = field(default_factory=Future)
    """Done if the last of its open requests was cancelled."""


class Exchange:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._lanes: dict[Hashable, Lane] = {}  # those with requests queued or calls open
        self._resting: list[tuple[float, int, Request]] = []  # a heap, by the time to retry
        self._order = itertools.count()
        self._call_bytes = CALL_BYTES
        self._replicas = 1
        self._is_built_in: dict[str | None, bool] = {}  # by the name asked for, from results
        self._refusal: CasiError | None = None
        self._closed = False

    def submit(self, request: Request, *, linger: bool) -> None:
        """With `linger`, more are likely to follow, and are worth a short wait."""
        with self._changed:
            if self._refusal is not None:
                request.outcome.set_result(copy.copy(self._refusal))
                return
            linger &= request.lane in self._lanes  # an idle server gets the first at once
            lane = self._lane(request.lane)
            lane.last_submitted = time.monotonic()
            was_empty, was_full = not lane.queued, self._fills_a_call(lane)
            lane.queued.append(request)
            lane.queued_bytes += len(request.encoded)
            if was_empty:
                lane.send_by = lane.last_submitted + _LINGER_SECONDS if linger else 0.0
            if was_empty or was_full != self._fills_a_call(lane):
                self._changed.notify()

    def flush(self, key: Hashable) -> None:
        """Sends what a lane has queued without waiting for more."""
        with self._changed:
            if lane := self._lanes.get(key):
                lane.send_by = 0.0
                self._changed.notify()

    def cancel(self, requests: Iterable[Request], error: CasiError) -> None:
        """Settles with `error` the requests that are still open, and has the server stop them."""
        with self._changed:
            tokens: defaultdict[Call, list[str]] = defaultdict(list)
            for request in requests:
                if request.outcome.done():
                    continue
                request.outcome.set_result(copy.copy(error))
                if call := request.call:
                    del call.unanswered[request.token]
                    tokens[call].append(request.token)
            for call, cancelled in tokens.items():
                if call.unanswered:
                    call.cancelled_tokens.put(cancelled)
                else:
                    call.abandoned.set_result(None)
                    call.lane.waiting_calls.discard(call)  # a quick one is left to end by itself
            self._changed.notify()

    def refuse(self, error: CasiError | None) -> None:
        """Fails every open request and each new one, until it is given None."""
        with self._changed:
            self._refusal = error
            if error is not None:
                self.cancel(self._requests(), error)

    def spread(self, replicas: int) -> None:
        """Says how many replicas there are to keep busy."""
        with self._changed:
            self._replicas = max(replicas, 1)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def take(self) -> Call | None:
        """Waits for the next call to make, which must then be given to `end`. None once closed."""
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                self._requeue_rested(now)
                times = {lane: self._send_time(lane) for lane in list(self._lanes.values())}
                lane = min(times, key=times.__getitem__, default=None)
                if lane is not None and times[lane] <= now:
                    call = self._open_call(lane)
                    if lane.queued or self._resting or len(times) > 1:
                        self._changed.notify()  # another thread takes over the watch
                    return call
                soonest = min([*times.values(), *(at for at, *_ in self._resting[:1]), now + 60])
                self._changed.wait(soonest - now)
            return None

    def accept(self, call: Call) -> None:
        """The server has made room for all of the call's requests."""
        with self._changed:
            call.encoded = []
            call.lane.waiting_calls.discard(call)
            if call.lane.queued:
                self._changed.notify()

    def deliver(self, call: Call, responses: Iterable[pb.AssignResponse]) -> None:
        with self._changed:
            for response in responses:
                if (request := call.unanswered.get(response.token)) is None:
                    continue
                if response.HasField("result"):
                    result = response.result
                    self._is_built_in[request.evaluator] = result.evaluator_name == "builtin"
                    self._withdraw(call, [request.token])
                    request.outcome.set_result(result)
                else:
                    self._fail(call, [request.token], decode_error(response.error))
            if not call.unanswered:
                call.cancelled_tokens.put(None)

    def split(self, call: Call, size: int) -> None:
        """A proxy refused the call for its size, so its requests go again in smaller calls."""
        with self._changed:
            self._call_bytes = min(self._call_bytes, size // 2)
            self._rest(self._withdraw(call, list(call.unanswered)), 0.0)

    def end(self, call: Call, error: CasiError) -> None:
        """Resends what the call left unanswered if the fault is a passing one, or else fails it."""
        with self._changed:
            self._fail(call, list(call.unanswered), error)
            call.cancelled_tokens.put(None)
            lane = call.lane
            lane.calls.remove(call)
            lane.waiting_calls.discard(call)
            if lane.queued:
                self._changed.notify()
            elif not lane.calls:
                del self._lanes[lane.key]

    def _lane(self, key: Hashable) -> Lane:
        if key not in self._lanes:
            self._lanes[key] = Lane(key)
        return self._lanes[key]

    def _requests(self) -> list[Request]:
        requests = [request for *_, request in self._resting]
        for lane in self._lanes.values():
            requests += lane.queued
            for call in lane.calls:
                requests += call.unanswered.values()
        return requests

    def _call_groups(self, lane: Lane) -> int:
        """A user's evaluator is slow, so even a small step must reach every replica."""
        if lane.queued and self._is_built_in.get(lane.queued[0].evaluator):
            return CALL_GROUPS
        return max(CALL_GROUPS // self._replicas, 1)

    def _fills_a_call(self, lane: Lane) -> bool:
        return len(lane.queued) >= self._call_groups(lane) or lane.queued_bytes >= self._call_bytes

    def _send_time(self, lane: Lane) -> float:
        """When the lane's next call is due. Forgets a lane that has nothing left to do."""
        while lane.queued and lane.queued[0].outcome.done():  # cancelled while it waited
            lane.queued_bytes -= len(lane.queued.popleft().encoded)
        if not (lane.queued or lane.calls):
            del self._lanes[lane.key]
        if not lane.queued or len(lane.waiting_calls) >= WAITING_CALLS * self._replicas:
            return float("inf")
        if self._fills_a_call(lane):
            return 0.0
        busy = any(call.unanswered for call in lane.calls)
        return min(lane.send_by, lane.last_submitted + _PAUSE_SECONDS * (3 if busy else 1))

    def _open_call(self, lane: Lane) -> Call:
        call, size = Call(lane), 0
        most = self._call_groups(lane)
        while lane.queued and len(call.encoded) < most:
            if call.encoded and size + len(lane.queued[0].encoded) > self._call_bytes:
                break
            request = lane.queued.popleft()
            lane.queued_bytes -= len(request.encoded)
            if not request.outcome.done():
                request.call = call
                call.is_quick &= self._is_built_in.get(request.evaluator, False)
                call.unanswered[request.token] = request
                call.encoded.append(request.encoded)
                size += len(request.encoded)
        if lane.send_by:  # those left over start their wait afresh
            lane.send_by = time.monotonic() + _LINGER_SECONDS
        lane.calls.add(call)
        lane.waiting_calls.add(call)
        return call

    def _fail(self, call: Call, tokens: list[str], error: CasiError) -> None:
        requests = self._withdraw(call, tokens)
        if not isinstance(error, UnavailableError):
            for request in requests:
                request.outcome.set_result(copy.copy(error))
        elif requests:
            self._rest(requests, backoff(min(request.retries for request in requests)))
            for request in requests:
                request.retries += 1
                request.setback = error

    def _withdraw(self, call: Call, tokens: list[str]) -> list[Request]:
        requests = [call.unanswered.pop(token) for token in tokens]
        for request in requests:
            request.call = None
        return requests

    def _rest(self, requests: list[Request], seconds: float) -> None:
        retry_at = time.monotonic() + seconds
        for request in requests:
            heapq.heappush(self._resting, (retry_at, next(self._order), request))
        self._changed.notify()

    def _requeue_rested(self, now: float) -> None:
        rested = []
        while self._resting and self._resting[0][0] <= now:
            rested.append(heapq.heappop(self._resting)[-1])
        for request in reversed(rested):  # to the front: their callers have waited longest
            lane = self._lane(request.lane)
            lane.queued.appendleft(request)
            lane.queued_bytes += len(request.encoded)
