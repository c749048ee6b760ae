"""One caller's groups in flight, in order. Each client waits for their answers in its own way."""

from __future__ import annotations

import itertools
import secrets
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from casi.errors import CasiError, InvalidInputError
from casi.groups import Group
from casi.results import ServerInfo
from casi.transport.chunks import Chunk, Parcel
from casi.transport.session import Session
from casi.v1 import credit_pb2 as pb
from casi.wire.requests import encode_request
from casi.wire.responses import decode_options, decode_pools, decode_result

T = TypeVar("T")

WINDOW_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Inquiry(Generic[T]):
    """What is asked about a group, and how to read the answer."""

    mode: pb.Mode.ValueType
    decode: Callable[[pb.Result], T]


ASSIGN = Inquiry(pb.MODE_UNSPECIFIED, decode_result)
PLAN = Inquiry(pb.MODE_PLAN, lambda result: result.evaluator_calls)
COST = Inquiry(pb.MODE_COST, PLAN.decode)
CACHED = Inquiry(pb.MODE_CACHED, decode_result)
POOLS = Inquiry(pb.MODE_POOLS, decode_pools)
VALUES = Inquiry(
    pb.MODE_VALUES, lambda result: np.array([each.value for each in result.rollouts], np.float64)
)


class Window(Generic[T]):
    """Leaving it as a context manager cancels the groups that are still in it."""

    def __init__(self, session: Session, inquiry: Inquiry[T], *, lone: bool = False) -> None:
        """To the server, a client's `lone` groups count as one stream."""
        self.wake: Callable[[], object] | None = None
        """Called, on another thread, when answers come."""
        self._session = session
        self._inquiry = inquiry
        self._channels = session.channels()
        self._label = secrets.token_hex(12)
        self._sender = self._channels.label if lone else self._label
        self._tokens = map(f"{self._label}-{{}}".format, itertools.count())
        self._parcels: deque[Parcel] = deque()
        self._chunk: Chunk | None = None
        self._bytes = 0
        self._last_answer = 0.0

    def __enter__(self) -> Window[T]:
        return self

    def __exit__(self, *_: object) -> None:
        self._chunk = None  # which refers back to this, and so to the session
        while self._parcels:
            self._parcels.popleft().abandon(CasiError("the group was cancelled"))

    def __len__(self) -> int:
        return len(self._parcels)

    @property
    def full(self) -> bool:
        return len(self._parcels) >= self._session.window or self._bytes >= WINDOW_BYTES

    @property
    def seconds_left(self) -> float:
        """Until the first group's deadline, which any answer to the stream puts off."""
        started = max(self._parcels[0].asked_at, self._last_answer)
        return max(started + self._session.timeout - time.monotonic(), 0)

    @property
    def due(self) -> bool:
        """Whether the first group has its outcome, or is past its deadline."""
        return bool(self) and (self._parcels[0].outcome is not None or not self.seconds_left)

    def push(self, group: Group, asked_at: float | None = None) -> None:
        self._session.channels()  # raises after a close or a fork
        parcel = Parcel(next(self._tokens), asked_at or time.monotonic())
        self._parcels.append(parcel)
        try:
            parcel.encoded = encode_request(
                group,
                token=parcel.token,
                run=self._session.run,
                mode=self._inquiry.mode,
                stream=self._label,
            )
        except InvalidInputError as error:
            parcel.outcome = error
            return
        parcel.evaluator = group.options.evaluator
        self._bytes += len(parcel.encoded)
        while not (self._chunk and self._chunk.add(parcel)):
            self._chunk = Chunk(self._channels, self._sender, self._note_answers)
        if self.full and self._parcels[0].chunk is self._chunk:
            self.flush()

    def flush(self) -> None:
        """Says that no more groups are coming for now."""
        if self._chunk:
            self._chunk.flush()

    def pop(self) -> T:
        outcome = self.pop_or_error()
        if isinstance(outcome, CasiError):
            raise outcome
        return outcome

    def pop_or_error(self) -> T | CasiError:
        """The first group's answer, which is a time-out if it has none yet."""
        parcel = self._parcels.popleft()
        self._bytes -= len(parcel.encoded)
        if (outcome := parcel.outcome) is None:
            setback = parcel.chunk.setback if parcel.chunk else None
            parcel.abandon(outcome := self._channels.timed_out(self._session.timeout, setback))
        if isinstance(outcome, CasiError):
            return outcome
        if self._inquiry not in (PLAN, COST):
            self._session.count_calls(outcome.evaluator_calls)
        # This is no one group's failure, so it is always raised.
        server = ServerInfo(decode_options(outcome.defaults), outcome.evaluator)
        for name in {parcel.evaluator, outcome.evaluator_name or None}:
            self._session.check(name, server)
        return self._inquiry.decode(outcome)

    def _note_answers(self) -> None:
        self._last_answer = time.monotonic()
        if wake := self.wake:
            wake()
