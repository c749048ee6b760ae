"""A gRPC channel to each of a client's addresses, and which of them work now.

gRPC finds the replicas behind an address, gives them calls in turn, and reconnects when a server
asks it to.
"""

from __future__ import annotations

import copy
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import grpc

from casi.credentials import Credentials
from casi.errors import CasiError, UnavailableError
from casi.transport.backoff import backoff
from casi.transport.statuses import explain, explain_greeting
from casi.v1 import credit_pb2 as pb
from casi.v1.credit_pb2_grpc import CreditServiceStub

_GREETING_SECONDS = 5.0
_FAULTS_KEPT = 8
_CHANNEL_OPTIONS = (
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    ("grpc.max_receive_message_length", -1),
    # A replica that hangs keeps its socket open. Only an unanswered ping shows it.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
    # gRPC's retries stop at the first reply, and at large requests, so the exchange does them.
    ("grpc.enable_retries", 0),
    # A connection of its own for each client, which a TCP balancer can place by itself.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
)


class Connections:
    """An address gets calls once it has answered and accepted this client, until one of them fails.

    `on_refusal` is told when waiting looks useless, and is given None when that ends: the servers
    that answer refuse this client and none that has accepted it may be restarting, or none has
    answered by `give_up_at`.
    """

    def __init__(
        self,
        addresses: Sequence[str],
        credentials: Credentials,
        give_up_at: float,
        on_refusal: Callable[[CasiError | None], None],
    ) -> None:
        self._addresses = list(dict.fromkeys(addresses))
        self._credentials = credentials
        self._give_up_at = give_up_at
        self._on_refusal = on_refusal
        self._changed = threading.Condition()
        self._closed = False
        self._channels: dict[str, grpc.Channel] = {}
        self._working: list[str] = []  # the one that has waited longest for a call is first
        self._load = dict.fromkeys(addresses, 0)  # groups in open calls
        self._proven: set[str] = set()  # have worked
        # Several for each address: gRPC reports one replica at a time, and the others may differ.
        self._faults: dict[str, deque[CasiError]] = {}
        self._refusal: CasiError | None = None
        for address in self._addresses:
            start_thread(self._watch, address)

    @property
    def refuses(self) -> bool:
        return self._refusal is not None

    @contextmanager
    def borrow(self, groups: int = 0, seconds: float | None = None) -> Iterator[grpc.Channel]:
        """Waits for a working address, and lends the channel of the least loaded.

        A failure of gRPC leaves this block as a `CasiError`.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._working or self._refusal, seconds)
            if self._refusal is not None:
                raise copy.copy(self._refusal)
            if not self._working:
                raise UnavailableError(self.outage())
            address = min(self._working, key=self._load.__getitem__)
            self._working.sort(key=address.__eq__)
            self._load[address] += groups
            channel = self._channels[address]
        try:
            yield channel
        except grpc.RpcError as failure:
            self._doubt(address)
            raise explain(failure) from None
        except ValueError as closed:  # how gRPC refuses a call on a channel that was just closed
            raise UnavailableError(str(closed)) from None
        finally:
            with self._changed:
                self._load[address] -= groups

    def outage(self) -> str | None:
        """Why no address works, or None if one does."""
        with self._changed:
            if self._working:
                return None
            faults = {f"{at}: {fault}" for at, latest in self._faults.items() for fault in latest}
        causes = "; ".join(sorted(faults)) or "no reply"
        return f"cannot reach {', '.join(self._addresses)} ({causes})"

    def close(self, why: str) -> None:
        with self._changed:
            self._refuse(CasiError(why))
            self._closed = True
            channels = list(self._channels.values())
        for channel in channels:
            channel.close()

    def _doubt(self, address: str) -> None:
        with self._changed:
            if address in self._working:
                self._working.remove(address)
                self._changed.notify_all()

    def _watch(self, address: str) -> None:
        """Each failed greeting is followed by a new channel, which reads the TLS files afresh.

        The old one closes once nothing holds it, so a stopping server can answer its open calls.
        """
        failures = 0
        while not self._closed:
            try:
                channel = self._credentials.channel(address, _CHANNEL_OPTIONS)
                while self._greet(address, channel):
                    failures = 0
                    self._wait_for(lambda: address not in self._working)
            except CasiError as error:
                self._note_fault(address, error)
            self._wait_for(lambda: False, backoff(failures))
            failures += 1

    def _wait_for(self, condition: Callable[[], bool], seconds: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or condition(), seconds)

    def _greet(self, address: str, channel: grpc.Channel) -> bool:
        """Puts the address to work if it answers, and raises if not. False once closed."""
        with self._changed:
            if self._closed:
                return False
            self._channels[address] = channel
        try:
            CreditServiceStub(channel).Describe(  # type: ignore[no-untyped-call]
                pb.DescribeRequest(), timeout=_GREETING_SECONDS, metadata=self._credentials.metadata
            )
        except grpc.RpcError as failure:
            raise explain_greeting(failure) from None
        except ValueError:  # `close` got to the channel first
            return False
        with self._changed:
            self._working.append(address)
            self._proven.add(address)
            self._faults.pop(address, None)
            self._give_up_at = float("inf")
            self._refuse(None)
        return True

    def _note_fault(self, address: str, error: CasiError) -> None:
        with self._changed:
            self._faults.setdefault(address, deque(maxlen=_FAULTS_KEPT)).append(error)
            if (outage := self.outage()) is None:
                return
            down = {
                at
                for at, latest in self._faults.items()
                if isinstance(latest[-1], UnavailableError)
            }
            all_tried = len(self._faults) == len(self._addresses)
            if all_tried and self._faults.keys() - down and not down & self._proven:
                self._refuse(CasiError(outage))
            elif time.monotonic() >= self._give_up_at:
                self._refuse(UnavailableError(outage))

    def _refuse(self, error: CasiError | None) -> None:
        if not self._closed:
            self._refusal = error
            self._on_refusal(error)
            self._changed.notify_all()


def start_thread(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="casi client", daemon=True).start()
