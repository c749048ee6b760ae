"""Makes a client's calls, from background threads.

Every call is short: one message of groups, and their answers. So each can go to another replica,
even through a proxy, and they never add up to a limit on the size or age of a request.
"""

from __future__ import annotations

import atexit
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc

from casi.errors import CasiError, UnavailableError
from casi.transport.addresses import Address
from casi.transport.backoff import backoff
from casi.transport.credentials import Credentials
from casi.transport.exchange import Call, Exchange
from casi.transport.replicas import Replicas, start_thread
from casi.transport.statuses import is_too_large_for_proxy
from casi.v1 import credit_pb2 as pb
from casi.v1.credit_pb2_grpc import CreditServiceStub
from casi.wire.requests import encode_stream_request

CLOSED = "the client is closed"

_METHOD = "/casi.v1.CreditService/AssignStream"
_SENDER_HEADER = "casi-sender"
_IDLE_THREADS = 3


class Sender:
    """Serves an exchange until it is closed, with a thread for each open call."""

    def __init__(
        self, addresses: Sequence[Address], credentials: Credentials, give_up_at: float
    ) -> None:
        self.exchange = Exchange()
        self.replicas = Replicas(addresses, credentials, give_up_at, self.exchange)
        self._credentials = credentials
        self._closed = threading.Event()
        self._chores: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._idle_threads = 1
        self._process = os.getpid()
        atexit.register(self.close)
        start_thread(self._do_chores)
        start_thread(self._send_calls)

    def soon(self, chore: Callable[[], None]) -> None:
        """For clean-up by the garbage collector, which can run while this thread holds a lock."""
        self._chores.put(chore)

    def call(self, method: str, request: Any, seconds: float) -> Any:
        """Makes a unary call that is safe to repeat, on any replica."""
        deadline = time.monotonic() + seconds
        for failures in itertools.count():
            try:
                with self.replicas.borrow(seconds=deadline - time.monotonic()) as channel:
                    return getattr(CreditServiceStub(channel), method)(  # type: ignore[no-untyped-call]
                        request,
                        timeout=deadline - time.monotonic(),
                        metadata=self._credentials.metadata,
                    )
            except UnavailableError:
                pause = backoff(failures)
                if self.replicas.refusal or time.monotonic() + pause >= deadline:
                    raise
            self._closed.wait(pause)

    def close(self, why: str = CLOSED) -> None:
        if os.getpid() != self._process:  # a forked child has the objects but not the threads
            return
        atexit.unregister(self.close)
        self._closed.set()
        self.exchange.close()
        self.replicas.close(why)
        self.soon(lambda: None)  # wakes that thread, to end

    def _do_chores(self) -> None:
        while not self._closed.is_set():
            self._chores.get()()

    def _send_calls(self) -> None:
        """There is always one more thread than there are calls, to wait for the next."""
        while call := self.exchange.take():
            with self._lock:
                self._idle_threads -= 1
                if not self._idle_threads:
                    self._idle_threads = 1
                    start_thread(self._send_calls)
            self._send(call)
            with self._lock:
                if self._idle_threads >= _IDLE_THREADS:
                    return
                self._idle_threads += 1

    def _send(self, call: Call) -> None:
        error: CasiError = UnavailableError("the server ended the call without an answer")
        try:
            with self.replicas.borrow(len(call.encoded)) as channel:
                if not call.abandoned.done():
                    self._converse(call, channel)
        except CasiError as failure:
            error = failure
        finally:
            self.exchange.end(call, error)

    def _converse(self, call: Call, channel: grpc.Channel) -> None:
        groups, size = len(call.encoded), sum(map(len, call.encoded))
        rpc = self._start(call, channel)
        try:
            rpc.initial_metadata()
            self.exchange.accept(call)
            for reply in rpc:
                self.exchange.deliver(call, pb.AssignStreamResponse.FromString(reply).responses)
        except grpc.RpcError as failure:
            if not is_too_large_for_proxy(failure):
                if not call.abandoned.done():
                    raise
            elif groups > 1:
                self.exchange.split(call, size)
            else:
                raise CasiError(
                    f"a proxy refused this group of {size:,} bytes as too large (HTTP 413). Raise "
                    "its limit on a request's body: in nginx, set `client_max_body_size 130m;`"
                ) from None

    def _start(self, call: Call, channel: grpc.Channel) -> Any:
        metadata = (*self._credentials.metadata, (_SENDER_HEADER, call.lane.label))
        message = encode_stream_request(call.encoded)
        if call.is_quick:  # not worth cancelling, so it needs none of the threads that do that
            quick: grpc.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(_METHOD)
            return quick(message, metadata=metadata)
        method: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(_METHOD)
        rpc = method(_messages(message, call), metadata=metadata)
        call.abandoned.add_done_callback(lambda _: rpc.cancel())
        return rpc


def _messages(first: bytes, call: Call) -> Iterator[bytes]:
    yield first
    del first  # the call may stay open for minutes
    for tokens in iter(call.cancelled_tokens.get, None):
        yield encode_stream_request([], tokens)
