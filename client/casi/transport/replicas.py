"""Finds the replicas behind a client's addresses, and keeps a stream open to each."""

from __future__ import annotations

import atexit
import copy
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc

from casi.credentials import Credentials
from casi.errors import CasiError, UnavailableError
from casi.transport.addresses import Address
from casi.transport.backoff import backoff
from casi.transport.exchange import Exchange, Link
from casi.transport.statuses import explain, explain_greeting
from casi.v1 import credit_pb2 as pb
from casi.v1.credit_pb2_grpc import CreditServiceStub
from casi.wire.requests import encode_stream_request

CLOSED = "the client is closed"

_RESOLVE_SECONDS = 5.0
_GREETING_SECONDS = 5.0
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # A replica that hangs keeps its socket open. Only an unanswered ping shows it.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Retries and their timing are ours. A shared subchannel would bring gRPC's own back-off.
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    # We dial numbers, which the names in `no_proxy` would not exempt.
    ("grpc.enable_http_proxy", 0),
)


class Replicas:
    """Serves an exchange from background threads, until it is closed.

    Requests fail early if waiting looks useless: the servers that answer refuse this client and
    none that has accepted it may be restarting, or none has answered by `give_up_at`.
    """

    def __init__(
        self, names: Sequence[Address], credentials: Credentials, give_up_at: float
    ) -> None:
        self.exchange = Exchange()
        self._names = names
        self._credentials = credentials
        self._give_up_at = give_up_at
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._found: dict[Address, set[Address]] = {name: set() for name in names}
        self._followed: set[Address] = set()
        self._channels: dict[Address, grpc.Channel] = {}
        self._connected: set[Address] = set()
        self._proven: set[Address] = set()  # have been connected
        self._faults: dict[Address, CasiError] = {}
        self._refusal: CasiError | None = None
        self._chores: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._process = os.getpid()
        atexit.register(self.close)
        _start(self._do_chores)
        for name in self._found:
            _start(self._resolve, name)

    def soon(self, chore: Callable[[], None]) -> None:
        """For clean-up by the garbage collector, which can run while this thread holds a lock."""
        self._chores.put(chore)

    def call(self, method: str, request: Any, seconds: float) -> Any:
        """Makes a unary call that is safe to repeat, on any replica."""
        deadline = time.monotonic() + seconds
        for failures in itertools.count():
            stub = CreditServiceStub(self._any_channel(deadline, failures))  # type: ignore[no-untyped-call]
            try:
                return getattr(stub, method)(
                    request,
                    timeout=deadline - time.monotonic(),
                    metadata=self._credentials.metadata,
                )
            except grpc.RpcError as failure:
                error = explain(failure)
            except ValueError as closed:  # its stream ended since the channel was chosen
                error = UnavailableError(str(closed))
            pause = backoff(failures)
            if not isinstance(error, UnavailableError) or time.monotonic() + pause >= deadline:
                raise error
            self._closed.wait(pause)

    def outage(self) -> str | None:
        """Why no replica is connected, or None if one is."""
        with self._changed:
            if self._connected:
                return None
            faults = "; ".join(f"{where}: {fault}" for where, fault in self._faults.items())
        return f"cannot reach {', '.join(map(str, self._names))} ({faults or 'no reply'})"

    def close(self, why: str = CLOSED) -> None:
        if os.getpid() != self._process:  # a forked child has the objects but not the threads
            return
        atexit.unregister(self.close)
        with self._changed:
            self._closed.set()
            self._refuse(CasiError(why))
            channels = list(self._channels.values())
        for channel in channels:
            channel.close()
        self.soon(lambda: None)  # wakes that thread, to end

    def _do_chores(self) -> None:
        while not self._closed.is_set():
            self._chores.get()()

    def _any_channel(self, deadline: float, turn: int) -> grpc.Channel:
        with self._changed:
            self._changed.wait_for(
                lambda: self._connected or self._refusal, deadline - time.monotonic()
            )
            if self._refusal is not None:
                raise copy.copy(self._refusal)
            if not self._connected:
                raise UnavailableError(self.outage())
            return self._channels[list(self._connected)[turn % len(self._connected)]]

    def _resolve(self, name: Address) -> None:
        """Follows each address that the name has or gains. A failed look-up drops none."""
        failures = 0
        while not self._closed.is_set():
            try:
                found = name.resolve()
            except (OSError, UnicodeError) as error:
                self._note_fault(name, UnavailableError(str(error)))
            else:
                self._note_found(name, found)
            failures = 0 if self._connected else failures + 1
            self._closed.wait(backoff(failures) if failures else _RESOLVE_SECONDS)

    def _note_found(self, name: Address, found: set[Address]) -> None:
        with self._changed:
            self._found[name] = found
            if name not in found:
                self._faults.pop(name, None)
            for address in found - self._followed:
                self._followed.add(address)
                _start(self._follow, name, address)

    def _follow(self, name: Address, address: Address) -> None:
        """Reconnects to one replica for as long as a name lists it."""
        failures = 0
        while self._still_wanted(address):
            started = time.monotonic()
            try:
                self._connect(name, address)
            except CasiError as error:
                self._note_fault(address, error)
            failures = 0 if time.monotonic() - started > _GREETING_SECONDS else failures + 1
            self._closed.wait(backoff(failures))

    def _still_wanted(self, address: Address) -> bool:
        with self._changed:
            if not self._closed.is_set() and any(address in each for each in self._found.values()):
                return True
            self._followed.remove(address)
            self._proven.discard(address)
            self._faults.pop(address, None)
            return False

    def _connect(self, name: Address, address: Address) -> None:
        """Serves one connection, and raises what ended it."""
        options = (*_CHANNEL_OPTIONS, ("grpc.default_authority", str(name)))  # for TLS
        with self._credentials.channel(str(address), options) as channel:
            with self._changed:
                if self._closed.is_set():
                    return
                self._channels[address] = channel
            try:
                # No group is trusted to a replica before it has answered and accepted us.
                CreditServiceStub(channel).Describe(  # type: ignore[no-untyped-call]
                    pb.DescribeRequest(),
                    timeout=_GREETING_SECONDS,
                    metadata=self._credentials.metadata,
                )
                self._stream(address, channel)
            except grpc.RpcError as failure:
                raise explain_greeting(failure) from None
            except ValueError:  # how gRPC refuses a call on a closed channel
                if not self._closed.is_set():
                    raise
            finally:
                with self._changed:
                    self._connected.discard(address)
                    del self._channels[address]

    def _stream(self, address: Address, channel: grpc.Channel) -> None:
        with self._changed:
            if self._closed.is_set():
                return
            link = self.exchange.open_link()
            self._connected.add(address)
            self._proven.add(address)
            self._faults.pop(address, None)
            self._refusal, self._give_up_at = None, float("inf")
            self._changed.notify_all()
        assign_stream: grpc.StreamStreamMultiCallable[bytes, pb.AssignStreamResponse]
        assign_stream = channel.stream_stream(
            "/casi.v1.CreditService/AssignStream",
            response_deserializer=pb.AssignStreamResponse.FromString,
        )
        error: CasiError = UnavailableError("the server ended the stream")
        try:
            for message in assign_stream(self._messages(link), metadata=self._credentials.metadata):
                self.exchange.deliver(link, message.responses)
        except grpc.RpcError as failure:
            error = explain(failure)
        finally:
            self.exchange.end_link(link, error)
        raise UnavailableError(str(error))  # whatever ended this stream, the next may work

    def _messages(self, link: Link) -> Iterator[bytes]:
        while message := self.exchange.take(link):
            yield encode_stream_request(*message)

    def _note_fault(self, where: Address, error: CasiError) -> None:
        with self._changed:
            self._faults[where] = error
            outage = self.outage()
            if outage is None or self._closed.is_set():
                return
            tried = all(
                self._faults.keys() >= (found or {name}) for name, found in self._found.items()
            )
            down = {at for at, fault in self._faults.items() if isinstance(fault, UnavailableError)}
            if tried and self._faults.keys() - down and not down & self._proven:
                self._refuse(CasiError(outage))
            elif time.monotonic() >= self._give_up_at:
                self._refuse(UnavailableError(outage))

    def _refuse(self, error: CasiError) -> None:
        self._refusal = error
        self.exchange.refuse(error)
        self._changed.notify_all()


def _start(work: Callable[..., None], *arguments: Address) -> None:
    threading.Thread(target=work, args=arguments, name="casi client", daemon=True).start()
