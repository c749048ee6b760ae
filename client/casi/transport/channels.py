"""gRPC's `round_robin` over the replicas behind a client's addresses, and when to try again.

Names are resolved here, by the system. gRPC's own resolver takes only one name, and waits for a
name server even when /etc/hosts has it.
"""

from __future__ import annotations

import _thread
import contextlib
import itertools
import math
import os
import queue
import random
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import grpc

from casi.errors import CasiError, InvalidInputError, UnavailableError
from casi.plugins.processes import start_grpc
from casi.transport.addresses import Address, count_replicas, grpc_target
from casi.transport.credentials import Credentials
from casi.transport.statuses import CredentialsError, explain

T = TypeVar("T")
Metadata = tuple[tuple[str, str], ...]

CLOSED = "the client is closed"
METHODS = "/casi.v1.CreditService/"

_PATIENCE_SECONDS = 5.0  # between look-ups, for a greeting, and with credentials that once worked
_OPTIONS = (
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.max_receive_message_length", -1),
    # A replica that hangs keeps its socket open. Only an unanswered ping shows it.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.min_reconnect_backoff_ms", 5_000),  # in fact, how long a connection may take
    # After an idle time, a whole step would go to the first replica to connect again.
    ("grpc.client_idle_timeout_ms", 2**31 - 1),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),  # we dial numbers, which `no_proxy`'s names would not exempt
)
_jitter = random.SystemRandom()  # trainers seed the module's, and every rank would retry in step


@dataclass(eq=False)
class _Route:
    channel: grpc.Channel
    made_from: object
    users: set[int] = field(default_factory=set)


class Channels:
    """One channel, or under TLS one for each host, since a channel verifies a single name."""

    def __init__(
        self, names: Sequence[Address], credentials: Credentials, connect_timeout: float
    ) -> None:
        """With a `connect_timeout` of infinity, the addresses are known to have answered."""
        self.label = secrets.token_hex(12)
        self.replicas = len(names)
        self.call_bytes = 4_000_000  # with its framing, within gRPC's default of 4 MiB
        self._credentials = credentials
        self._servers = ", ".join(map(str, names))
        self._found: dict[Address, set[Address]] = {name: set() for name in names}
        self._routes: dict[str, _Route] = {}
        self._turns = itertools.count()
        self._give_up_at = time.monotonic() + connect_timeout
        self._refused_since = math.inf
        self._lookup_fault = "a TLS file cannot be read"
        self._renew_at = 0.0
        self._why_closed: str | None = None
        self._closing: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._ready, self._closed = threading.Event(), threading.Event()
        self._process = os.getpid()
        self._ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        start_thread(self._keep)

    def persist(
        self, attempt: Callable[[grpc.Channel, Metadata], T], go_on: Callable[[CasiError], bool]
    ) -> T:
        """Repeats `attempt` after each passing fault, for as long as `go_on` is true of it."""
        self._ready.wait()
        turn, failures = next(self._turns), 0
        while True:
            try:
                return self._try(attempt, turn + failures)
            except (UnavailableError, CredentialsError) as error:
                failures += 1
                if self._why_closed is not None:
                    raise CasiError(self._why_closed) from None
                if failures >= self.replicas:
                    self._give_up_if_hopeless(error)
                if not go_on(error):
                    raise
            if failures >= len(self._routes):
                ceiling = min(0.025 * 2 ** min(failures, 7), 2.0)
                self._closed.wait(_jitter.uniform(ceiling / 2, ceiling))

    def call(self, method: str, request: bytes, seconds: float) -> bytes:
        """Makes a unary call that is safe to repeat."""
        deadline, setbacks = time.monotonic() + seconds, deque[CasiError | None]([None], 1)
        outcomes: queue.SimpleQueue[bytes | CasiError] = queue.SimpleQueue()

        def attempt(channel: grpc.Channel, metadata: Metadata) -> bytes:
            return _unary(channel, method)(request, deadline + 1 - time.monotonic(), metadata)

        def go_on(setback: CasiError) -> bool:
            setbacks.append(setback)
            return time.monotonic() < deadline

        def send() -> None:
            try:
                outcomes.put(self.persist(attempt, go_on))
            except CasiError as error:
                outcomes.put(error)

        start_thread(send)
        try:
            outcome = outcomes.get(timeout=seconds)
        except queue.Empty:
            outcome = self.timed_out(seconds, setbacks[0])
        if isinstance(outcome, CasiError):
            raise outcome
        return outcome

    def timed_out(self, seconds: float, setback: CasiError | None) -> UnavailableError:
        silence = f"cannot reach {self._servers} (no reply)"
        cause = "a slow evaluator needs more time" if self._give_up_at == math.inf else silence
        return UnavailableError(
            f"no answer within the timeout of {seconds:g} s: {setback or cause}"
        )

    def close(self, why: str = CLOSED) -> None:
        if os.getpid() == self._process and not self._why_closed:  # a fork has no threads to end
            self._why_closed = why
            self._closing.put(None)
            with contextlib.suppress(queue.Empty):
                self._ended.get(timeout=2)

    def _try(self, attempt: Callable[[grpc.Channel, Metadata], T], turn: int) -> T:
        if not (routes := list(self._routes.values())):
            raise UnavailableError(f"cannot reach {self._servers} ({self._lookup_fault})")
        try:
            metadata = self._credentials.metadata
        except InvalidInputError as error:
            raise CredentialsError(str(error)) from None
        route = routes[turn % len(routes)]
        route.users.add(threading.get_ident())
        try:
            if self._give_up_at < math.inf:  # a slow evaluator's silence would tell us nothing
                _unary(route.channel, "Describe")(b"", _PATIENCE_SECONDS, metadata)
                self._give_up_at = math.inf
            answer = attempt(route.channel, metadata)
            self._refused_since = math.inf
            return answer
        except grpc.RpcError as failure:
            self._renew_at, failure.__traceback__ = 0.0, None
            fault = explain(failure, self._servers)
        except ValueError as closed:  # how gRPC refuses a call on a channel that was just closed
            fault = UnavailableError(str(closed))
        finally:
            route.users.discard(threading.get_ident())
        raise fault  # out here, so that it does not keep the call as its context

    def _give_up_if_hopeless(self, error: CasiError) -> None:
        now = time.monotonic()
        if isinstance(error, CredentialsError):
            self._refused_since = min(self._refused_since, now)
            if self._give_up_at < math.inf or now > self._refused_since + _PATIENCE_SECONDS:
                raise CasiError(str(error)) from None
        elif now > self._give_up_at:
            raise error

    def _keep(self) -> None:
        """Follows the names and the TLS files. A channel that is replaced finishes its calls."""
        start_grpc()
        opened: set[_Route] = set()
        while self._why_closed is None:
            if time.monotonic() > self._renew_at or not self._routes:
                self._renew_at = time.monotonic() + _PATIENCE_SECONDS
                with contextlib.suppress(InvalidInputError):  # a TLS file is half written
                    self._renew(self._resolve(), self._credentials.tls_files)
            opened.update(self._routes.values())
            self._ready.set()
            for route in [each for each in opened - {*self._routes.values()} if not each.users]:
                opened.remove(route)
                route.channel.close()
            with contextlib.suppress(queue.Empty):
                self._closing.get(timeout=0.5)
        self._ready.set()
        self._closed.set()
        for route in opened:
            route.channel.close()
        self._ended.put(None)

    def _resolve(self) -> dict[str, set[Address]]:
        """By the name that a channel gives the server. A failed look-up drops no address."""
        first: dict[str, Address] = {}
        by_authority: dict[str, set[Address]] = {}
        for name in self._found:
            try:
                self._found[name] = name.resolve()
            except (OSError, UnicodeError) as error:
                self._lookup_fault = f"{name}: {error}"
            authority = first.setdefault(name.host if self._credentials.uses_tls else "", name)
            by_authority.setdefault(str(authority), set()).update(self._found[name])
        self.replicas = max(count_replicas(set().union(*by_authority.values())), 1)
        return by_authority

    def _renew(self, by_authority: dict[str, set[Address]], tls_files: object) -> None:
        for authority, found in by_authority.items():
            old = self._routes.get(authority)
            if found and not (old and old.made_from == (found, tls_files)):
                channel = self._credentials.channel(authority, _OPTIONS, grpc_target(found))
                if old:  # or the next burst of calls would all go to the first replica to connect
                    with contextlib.suppress(grpc.RpcError, InvalidInputError):
                        _unary(channel, "Describe")(b"", 1.0, self._credentials.metadata)
                self._routes[authority] = _Route(channel, (found, tls_files))


def _unary(channel: grpc.Channel, method: str) -> grpc.UnaryUnaryMultiCallable[bytes, bytes]:
    return channel.unary_unary(METHODS + method)


def start_thread(work: Callable[[], Any]) -> None:
    """`Thread.start` waits under a lock, which turns a Ctrl-C into a RuntimeError or a hang."""
    _thread.start_new_thread(work, ())
