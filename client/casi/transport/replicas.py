"""The replicas behind a client's addresses: a gRPC channel to each, and which of them work now.

Names are resolved here, by the system. gRPC's own resolver would miss a new replica until an old
connection ended, and waits for a name server even when /etc/hosts has the name.
"""

from __future__ import annotations

import copy
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
import grpc.experimental

from casi.errors import CasiError, UnavailableError
from casi.transport.addresses import Address
from casi.transport.backoff import backoff
from casi.transport.credentials import Credentials
from casi.transport.exchange import Exchange
from casi.transport.statuses import explain, explain_greeting
from casi.v1 import credit_pb2 as pb
from casi.v1.credit_pb2_grpc import CreditServiceStub

_RESOLVE_SECONDS = 5.0
_GREETING_SECONDS = 5.0
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # A replica that hangs keeps its socket open. Only an unanswered ping shows it.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
    # How long a call may wait for a connection that gRPC is replacing.
    ("grpc.min_reconnect_backoff_ms", 5_000),
    # Retries and their timing are ours. A shared subchannel would bring gRPC's own back-off.
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    # For calls that send one message. They must not be cancelled: that can block, and leaks.
    (grpc.experimental.ChannelOptions.SingleThreadedUnaryStream, 1),
    # We dial numbers, which the names in `no_proxy` would not exempt.
    ("grpc.enable_http_proxy", 0),
)


@dataclass(eq=False)
class Replica:
    name: Address
    address: Address
    channel: grpc.Channel | None = None
    """Set while it works."""
    load: int = 0
    """The groups in its open calls."""
    has_worked: bool = False


class Replicas:
    """A replica gets calls from when it answers and accepts this client until one of them fails.

    Requests fail early if waiting looks useless: the servers that answer refuse this client and
    none that has accepted it may be restarting, or none has answered by `give_up_at`.
    """

    def __init__(
        self,
        names: Sequence[Address],
        credentials: Credentials,
        give_up_at: float,
        exchange: Exchange,
    ) -> None:
        self._credentials = credentials
        self._give_up_at = give_up_at
        self._exchange = exchange
        self._changed = threading.Condition()
        self._closed = False
        self._found: dict[Address, set[Address]] = {name: set() for name in names}
        self._replicas: dict[Address, Replica] = {}  # the one that was used longest ago is first
        # Those of a dropped channel go on: a server that is stopping answers what it has accepted.
        self._open_calls: dict[grpc.Channel, int] = {}
        self._faults: dict[Address, CasiError] = {}
        self.refusal: CasiError | None = None
        for name in self._found:
            start_thread(self._resolve, name)

    @contextmanager
    def borrow(self, groups: int = 0, seconds: float | None = None) -> Iterator[grpc.Channel]:
        """Waits for a working replica, and lends the channel of the least loaded.

        A failure of gRPC leaves this block as a `CasiError`.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._working() or self.refusal, seconds)
            if self.refusal is not None:
                raise copy.copy(self.refusal)
            replica = min(self._working(), key=lambda each: each.load, default=None)
            if replica is None or (channel := replica.channel) is None:
                raise UnavailableError(self.outage())
            self._replicas[replica.address] = self._replicas.pop(replica.address)
            replica.load += groups
            self._open_calls[channel] += 1
        try:
            yield channel
        except grpc.RpcError as failure:
            self._drop(replica, channel)
            raise explain(failure) from None
        except ValueError as closed:  # how gRPC refuses a call on a channel that was just closed
            raise UnavailableError(str(closed)) from None
        finally:
            with self._changed:
                replica.load -= groups
                self._open_calls[channel] -= 1
                if spent := replica.channel is not channel and not self._open_calls[channel]:
                    del self._open_calls[channel]
            if spent:
                channel.close()

    def outage(self) -> str | None:
        """Why no replica works, or None if one does."""
        with self._changed:
            if self._working():
                return None
            faults = "; ".join(f"{where}: {fault}" for where, fault in self._faults.items())
        return f"cannot reach {', '.join(map(str, self._found))} ({faults or 'no reply'})"

    def close(self, why: str) -> None:
        with self._changed:
            self._refuse(CasiError(why))
            self._closed = True
            channels = list(self._open_calls)
        for channel in channels:
            channel.close()

    def _working(self) -> list[Replica]:
        return [replica for replica in self._replicas.values() if replica.channel]

    def _resolve(self, name: Address) -> None:
        """Follows each address that the name has or gains. A failed look-up drops none."""
        failures = 0
        while not self._closed:
            try:
                self._note_found(name, name.resolve())
            except (OSError, UnicodeError) as error:
                self._note_fault(name, UnavailableError(str(error)))
            failures = failures + 1 if self.outage() else 0
            self._wait(backoff(failures) if failures else _RESOLVE_SECONDS)

    def _note_found(self, name: Address, found: set[Address]) -> None:
        with self._changed:
            self._found[name] = found
            if name not in found:
                self._faults.pop(name, None)
            for address in found - self._replicas.keys():
                self._replicas[address] = Replica(name, address)
                start_thread(self._follow, self._replicas[address])

    def _follow(self, replica: Replica) -> None:
        """Connects to one replica again after each failure, for as long as a name lists it."""
        failures = 0
        while self._still_wanted(replica):
            try:
                self._connect(replica)
            except CasiError as error:
                self._note_fault(replica.address, error)
                self._wait(backoff(failures))
                failures += 1
            else:
                failures = 0
                self._wait(until=lambda: replica.channel is None)

    def _still_wanted(self, replica: Replica) -> bool:
        with self._changed:
            if not self._closed and any(replica.address in each for each in self._found.values()):
                return True
            del self._replicas[replica.address]
            self._faults.pop(replica.address, None)
            return False

    def _connect(self, replica: Replica) -> None:
        """No group is trusted to a replica before it has answered and accepted this client."""
        options = (*_CHANNEL_OPTIONS, ("grpc.default_authority", str(replica.name)))  # for TLS
        channel = self._credentials.channel(str(replica.address), options)
        try:
            CreditServiceStub(channel).Describe(  # type: ignore[no-untyped-call]
                pb.DescribeRequest(), timeout=_GREETING_SECONDS, metadata=self._credentials.metadata
            )
        except grpc.RpcError as failure:
            channel.close()
            raise explain_greeting(failure) from None
        with self._changed:
            if self._closed:
                channel.close()
                return
            self._open_calls[channel] = 0
            replica.channel, replica.has_worked = channel, True
            self._faults.pop(replica.address, None)
            self._give_up_at = math.inf
            self._exchange.spread(len(self._working()))
            self._refuse(None)

    def _drop(self, replica: Replica, channel: grpc.Channel) -> None:
        with self._changed:
            if replica.channel is channel:
                replica.channel = None
                self._exchange.spread(len(self._working()))
                self._changed.notify_all()

    def _note_fault(self, where: Address, error: CasiError) -> None:
        with self._changed:
            self._faults[where] = error
            if (outage := self.outage()) is None:
                return
            tried = all(
                self._faults.keys() >= (found or {name}) for name, found in self._found.items()
            )
            down = {at for at, fault in self._faults.items() if isinstance(fault, UnavailableError)}
            restarting = any(each.has_worked for at, each in self._replicas.items() if at in down)
            if tried and self._faults.keys() - down and not restarting:
                self._refuse(CasiError(outage))
            elif time.monotonic() >= self._give_up_at:
                self._refuse(UnavailableError(outage))

    def _refuse(self, error: CasiError | None) -> None:
        if not self._closed:
            self.refusal = error
            self._exchange.refuse(error)
            self._changed.notify_all()

    def _wait(
        self, seconds: float | None = None, until: Callable[[], bool] = lambda: False
    ) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or until(), seconds)


def start_thread(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="casi client", daemon=True).start()
