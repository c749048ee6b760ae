"""A few groups that travel as one short call, on a thread of their own.

Short calls can each go to another replica, even through a proxy, and never add up to a limit on
the size or age of a request.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import queue
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc

from casi.errors import CasiError, UnavailableError
from casi.transport.channels import METHODS, Channels, Metadata, start_thread
from casi.transport.statuses import is_too_large_for_proxy
from casi.v1 import credit_pb2 as pb
from casi.wire.requests import encode_stream_request
from casi.wire.responses import decode_error

# The server computes a call's groups as one batch, at a fixed cost of about a millisecond. They are
# divided among the replicas, so that even a small step reaches them all.
CHUNK_GROUPS = 32
_PAUSE_SECONDS = 0.01


@dataclass(eq=False, slots=True)
class Parcel:
    """One encoded group, and what has become of it."""

    token: str
    asked_at: float
    encoded: bytes = b""
    evaluator: str | None = None
    chunk: Chunk | None = None
    outcome: pb.Result | CasiError | None = None

    def abandon(self, error: CasiError) -> None:
        if self.outcome is None and self.chunk:
            self.outcome = error
            self.chunk.cancel_if_unwanted()


class Chunk:
    """Leaves when it is full or flushed, or its source pauses. Resends what goes unanswered."""

    def __init__(self, channels: Channels, sender: str, on_answers: Callable[[], None]) -> None:
        """The server gives the calls of one `sender` one share of its capacity."""
        self.setback: CasiError | None = None
        self._channels, self._sender, self._on_answers = channels, sender, on_answers
        self._parcels: dict[str, Parcel] = {}
        self._size = 0
        self._has_left = False
        self._boarding = threading.Lock()
        self._flushed: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._sent: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._rpc: Any = None

    def add(self, parcel: Parcel) -> bool:
        """False if the parcel needs another chunk."""
        with self._boarding:
            self._size += len(parcel.encoded)
            if self._has_left or (self._parcels and self._size > self._channels.call_bytes):
                self.flush()
                return False
            self._parcels[parcel.token], parcel.chunk = parcel, self
        if len(self._parcels) == 1:
            start_thread(self._send)
        if len(self._parcels) * self._channels.replicas >= CHUNK_GROUPS:
            self.flush()
            # Its thread needs the GIL several times, and would wait 5 ms for each while we encode.
            with contextlib.suppress(queue.Empty):
                self._sent.get(timeout=0.005)
        return True

    def flush(self) -> None:
        self._has_left = True
        self._flushed.put(None)

    def cancel_if_unwanted(self) -> None:
        """Has the server stop, if every parcel has an outcome."""
        if self._rpc is not None and not self._unanswered() and not sys.is_finalizing():
            start_thread(lambda: (rpc := self._rpc) and rpc.cancel())

    def _unanswered(self) -> list[Parcel]:
        return [parcel for parcel in self._parcels.values() if parcel.outcome is None]

    def _send(self) -> None:
        boarded = 0
        while boarded < len(self._parcels) and not self._has_left:
            boarded = len(self._parcels)
            with contextlib.suppress(queue.Empty):
                self._flushed.get(timeout=_PAUSE_SECONDS)
        with self._boarding:
            self._has_left = True
        try:
            while self._unanswered():
                self._channels.persist(self._call, self._go_on)
        except CasiError as error:
            for parcel in self._unanswered():
                parcel.outcome = copy.copy(error)
            self._on_answers()
        self._parcels = {}

    def _go_on(self, setback: CasiError) -> bool:
        self.setback = setback
        return bool(self._unanswered())

    def _call(self, channel: grpc.Channel, metadata: Metadata) -> None:
        if not (parcels := self._unanswered()):
            return
        sizes = list(itertools.accumulate(len(parcel.encoded) for parcel in parcels))
        del parcels[max(sum(size <= self._channels.call_bytes for size in sizes), 1) :]
        method: Any = channel.unary_stream(METHODS + "AssignStream")
        self._rpc = method(
            encode_stream_request(parcel.encoded for parcel in parcels),
            metadata=(*metadata, ("casi-sender", self._sender)),
        )
        self._sent.put(None)
        try:
            self.cancel_if_unwanted()
            for reply in self._rpc:
                self._deliver(pb.AssignStreamResponse.FromString(reply))
        except grpc.RpcError as failure:
            failure.__traceback__ = None  # it is the call itself, and so would be in a cycle
            if is_too_large_for_proxy(failure):
                self._shrink(parcels, sizes[len(parcels) - 1])
                return
            if self._unanswered():
                raise
        finally:
            self._rpc = None
        if any(parcel.outcome is None for parcel in parcels):
            raise self.setback or UnavailableError("the server ended the call without an answer")

    def _deliver(self, reply: pb.AssignStreamResponse) -> None:
        answered = False
        for response in reply.responses:
            outcome = (
                response.result if response.HasField("result") else decode_error(response.error)
            )
            if isinstance(outcome, UnavailableError):
                self.setback = outcome
            elif parcel := self._parcels.get(response.token):
                parcel.outcome, answered = outcome, True
        if answered:
            self._on_answers()

    def _shrink(self, refused: list[Parcel], size: int) -> None:
        if len(refused) > 1:
            self._channels.call_bytes = min(self._channels.call_bytes, size // 2)
            return
        refused[0].outcome = CasiError(
            f"a proxy refused this group of {size:,} bytes as too large (HTTP 413). Raise its "
            "limit on a request's body: in nginx, set `client_max_body_size 130m;`"
        )
        self._on_answers()
