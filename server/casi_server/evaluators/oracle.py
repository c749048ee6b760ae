"""A user's evaluator or scorer behind its cache: each distinct question is paid for once."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from casi.credentials import Credentials, File
from casi.errors import EvaluatorError, InvalidInputError
from casi.evaluators.loading import Kind
from casi_server import metrics
from casi_server.evaluators.dispatch import Dispatcher, superseded
from casi_server.evaluators.hosts import Host, Reason
from casi_server.evaluators.identities import Identities
from casi_server.evaluators.inquiry import Inquiry
from casi_server.evaluators.orders import Order
from casi_server.evaluators.questions import Identity, Question
from casi_server.evaluators.remote import open_remote
from casi_server.evaluators.supervisor import open_supervisor
from casi_server.store.contract import Reservation, Store, Tier

REMOTE_PREFIX = "grpc://"

_NUMBER_BYTES = 8


@asynccontextmanager
async def open_oracle(
    kind: Kind,
    spec: str,
    settings: Mapping[str, Any],
    *,
    store: Store,
    repeats: int,
    batch_size: int,
    concurrency: int | None,
    timeout: float,
    token: str | None = None,
    tls: bool = False,
    tls_ca: File | None = None,
    tls_cert: File | None = None,
    tls_key: File | None = None,
    insecure: bool = False,
) -> AsyncIterator[Oracle]:
    """Starts or reaches the evaluator. Raises a `CasiError` if it cannot."""
    credentials = Credentials(
        token=token, tls=tls, tls_ca=tls_ca, tls_cert=tls_cert, tls_key=tls_key, insecure=insecure
    )
    identities = Identities(kind, repeats)
    opening: AbstractAsyncContextManager[Host]
    if spec.startswith(REMOTE_PREFIX):
        if settings:
            raise InvalidInputError(f"a remote {kind} takes its settings where it is started")
        address = spec.removeprefix(REMOTE_PREFIX)
        opening = open_remote(
            address, credentials, identities, concurrency=concurrency, timeout=timeout
        )
    else:
        opening = open_supervisor(
            kind, spec, settings, identities, concurrency=concurrency, timeout=timeout
        )
    async with opening as host:
        for reason in get_args(Reason):  # so that rate() sees the first failure
            metrics.evaluator_failures.labels(identities.current.name, reason)
        oracle = Oracle(kind, host, identities, store, repeats=repeats, batch_size=batch_size)
        try:
            yield oracle
        finally:
            await oracle.close()


class Oracle:
    def __init__(
        self,
        kind: Kind,
        host: Host,
        identities: Identities,
        store: Store,
        *,
        repeats: int,
        batch_size: int,
    ) -> None:
        self._host = host
        self._identities = identities
        self._store = store
        self._tier: Tier = "pool" if kind == "evaluator" else "candidate"
        self._repeats = repeats
        self._dispatcher = Dispatcher(kind, host, identities, batch_size)
        self._dispatching = asyncio.create_task(self._dispatcher.run())
        self._winding_up: set[asyncio.Task[None]] = set()

    @property
    def identity(self) -> Identity:
        """The last one seen."""
        return self._identities.current

    async def identify(self) -> Identity:
        """The identity to serve a new group under. A remote is asked, unless it just was."""
        await self._host.refresh()
        return self.identity

    async def price(self, questions: Sequence[Question]) -> int:
        """The calls that `ask` would make now. Spends none."""
        stored = await self._store.get(self._tier, [question.key for question in questions])
        return stored.count(None) * self._repeats

    async def ask(
        self,
        questions: Sequence[Question],
        *,
        identity: Identity,
        reservation: Reservation,
        run: str,
        backend: str,
        need_gains: bool,
    ) -> tuple[list[NDArray[np.float64]], int]:
        """The answers in order, and the calls made for them. Questions have distinct keys.

        An evaluator's answer is `[total]`, or with `need_gains` `[total, each row's gain...]`. A
        scorer's is `[rank_score, value]`, with NaN for what it does not provide. Read-only.
        """
        if identity != self.identity:
            raise superseded(identity)
        if not questions:
            return [], 0
        metric = metrics.evaluator_calls.labels(backend, identity.name, metrics.run_label(run))
        order = Order(identity, reservation, metric)
        inquiry = Inquiry(
            questions,
            order,
            store=self._store,
            tier=self._tier,
            dispatcher=self._dispatcher,
            repeats=self._repeats,
            vet=functools.partial(_require_gains, identity) if need_gains else lambda _: None,
        )
        try:
            await inquiry.pursue(reservation)
        except BaseException:
            task = asyncio.create_task(inquiry.wind_up())
            self._winding_up.add(task)
            task.add_done_callback(self._winding_up.discard)
            raise
        finally:
            order.stop()  # on success too: others may have answered what is still queued
        stored = [inquiry.found[question.key] for question in questions]
        if need_gains:
            return list(map(_with_every_gain, stored, questions)), order.calls
        width = 1 if self._tier == "pool" else 2
        heads = b"".join([answer[: width * _NUMBER_BYTES] for answer in stored])
        return list(np.frombuffer(heads, "<f8").reshape(-1, width)), order.calls

    async def close(self) -> None:
        """Gives calls that were paid for a moment to reach the store."""
        if self._winding_up:
            await asyncio.wait(self._winding_up, timeout=1)
        tasks = [self._dispatching, *self._winding_up]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _with_every_gain(stored: bytes, question: Question) -> NDArray[np.float64]:
    """Puts back the trailing gains of 0, which are neither sent nor stored."""
    return np.frombuffer(stored.ljust((1 + len(question.rows)) * _NUMBER_BYTES, b"\0"), "<f8")


def _require_gains(identity: Identity, answers: Sequence[bytes]) -> None:
    if any(len(answer) == _NUMBER_BYTES for answer in answers):
        raise EvaluatorError(
            f"the evaluator {identity.name} returns only totals, but pr_filter needs each "
            "candidate's gain: use backend pr_rerun, or return {key: gain} for each pool"
        )
