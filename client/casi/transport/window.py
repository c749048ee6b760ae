"""One caller's groups in flight, in order. Each client waits for their answers in its own way."""

from __future__ import annotations

import functools
import itertools
import secrets
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from casi.errors import CasiError, InvalidInputError, UnavailableError
from casi.groups import Group
from casi.results import ServerInfo
from casi.transport.exchange import Outcome, Request
from casi.transport.session import Session
from casi.v1 import credit_pb2 as pb
from casi.wire.requests import encode_request
from casi.wire.responses import decode_pools, decode_result, decode_stated_options

T = TypeVar("T")

WINDOW_BYTES = 32 * 2**20
_TURN_SECONDS = 0.0015


@dataclass(frozen=True)
class Question(Generic[T]):
    """What is asked about a group, and how to read the answer."""

    mode: pb.Mode.ValueType
    decode: Callable[[pb.Result], T]


ASSIGN = Question(pb.MODE_UNSPECIFIED, decode_result)
PLAN = Question(pb.MODE_PLAN, lambda result: result.evaluator_calls)
COST = Question(pb.MODE_COST, PLAN.decode)
CACHED = Question(pb.MODE_CACHED, decode_result)
POOLS = Question(pb.MODE_POOLS, decode_pools)
VALUES = Question(
    pb.MODE_VALUES, lambda result: np.array([each.value for each in result.rollouts], np.float64)
)


class Window(Generic[T]):
    """Leaving it as a context manager cancels the groups that are still in it.

    A stream has a lane of its own. Lone groups share one with others for the same evaluator, so
    that many at once travel together, and none waits for another evaluator.
    """

    def __init__(self, session: Session, question: Question[T], *, lone: bool = False) -> None:
        self._session = session
        self._question = question
        self._lone = lone
        self._sender = session.sender()
        self._label = secrets.token_hex(12)
        self._tokens = map(f"{self._label}-{{}}".format, itertools.count())
        self._requests: deque[tuple[Request, float]] = deque()  # each with the time it was pushed
        self._bytes = 0
        self._last_answer = 0.0
        self._turn_ends = time.monotonic() + _TURN_SECONDS

    def __enter__(self) -> Window[T]:
        return self

    def __exit__(self, *_: object) -> None:
        if self._requests:
            abandoned = [request for request, _ in self._requests]
            self._requests.clear()
            error = CasiError("the group was cancelled")
            self._sender.soon(functools.partial(self._sender.exchange.cancel, abandoned, error))

    def __len__(self) -> int:
        return len(self._requests)

    @property
    def full(self) -> bool:
        return len(self._requests) >= self._session.window or self._bytes >= WINDOW_BYTES

    @property
    def next_outcome(self) -> Future[Any]:
        return self._requests[0][0].outcome

    @property
    def seconds_left(self) -> float:
        """Until the first group's deadline, which any answer to the stream puts off."""
        started = max(self._requests[0][1], self._last_answer)
        return max(started + self._session.timeout - time.monotonic(), 0)

    @property
    def due(self) -> bool:
        """Whether the first group has its outcome, or is past its deadline."""
        return bool(self._requests) and (self.next_outcome.done() or not self.seconds_left)

    def push(self, group: Group) -> None:
        exchange = self._session.sender().exchange  # raises after a close or a fork
        request = Request(next(self._tokens), b"", self._label)
        try:
            request.encoded = encode_request(
                group,
                token=request.token,
                run=self._session.run,
                mode=self._question.mode,
                stream=self._label,
            )
        except InvalidInputError as error:
            request.outcome.set_result(error)
        self._requests.append((request, time.monotonic()))
        self._bytes += len(request.encoded)
        if not request.encoded:
            return
        request.evaluator = group.options.evaluator
        if self._lone:
            request.lane = (self._question.mode, request.evaluator)
            exchange.submit(request, linger=False)
        else:
            request.outcome.add_done_callback(self._note_answer)
            exchange.submit(request, linger=True)
            if self.full and self._requests[0][0].is_waiting:
                self.flush()
            self._share_interpreter()

    def flush(self) -> None:
        """Says that no more groups are coming for now."""
        self._sender.exchange.flush(self._label)

    def pop(self) -> T:
        outcome = self.pop_or_error()
        if isinstance(outcome, CasiError):
            raise outcome
        return outcome

    def pop_or_error(self) -> T | CasiError:
        """The first group's answer, which is a time-out if it has none yet."""
        request, _ = self._requests.popleft()
        self._bytes -= len(request.encoded)
        if not request.outcome.done():
            self._sender.exchange.cancel([request], self._timed_out(request))
        outcome = request.outcome.result()
        if isinstance(outcome, CasiError):
            return outcome
        if self._question not in (PLAN, COST):
            self._session.count_calls(outcome.evaluator_calls)
        # This is no one group's failure, so it is always raised.
        server = ServerInfo(decode_stated_options(outcome.defaults), outcome.evaluator)
        for name in {request.evaluator, outcome.evaluator_name or None}:
            self._session.check(name, server)
        return self._question.decode(outcome)

    def _note_answer(self, outcome: Future[Outcome]) -> None:
        if not isinstance(outcome.result(), UnavailableError):
            self._last_answer = time.monotonic()

    def _share_interpreter(self) -> None:
        """gRPC's threads need the GIL several times for a message, and would wait 5 ms each time.

        If another busy thread takes the pause, the next turn is as long, so that we keep half.
        """
        if (paused := time.monotonic()) >= self._turn_ends:
            time.sleep(1e-6)
            resumed = time.monotonic()
            self._turn_ends = resumed + max(_TURN_SECONDS, resumed - paused)

    def _timed_out(self, request: Request) -> UnavailableError:
        cause = (
            self._sender.replicas.outage() or request.setback or "a slow evaluator needs more time"
        )
        return UnavailableError(
            f"no answer within the timeout of {self._session.timeout:g} s: {cause}"
        )
