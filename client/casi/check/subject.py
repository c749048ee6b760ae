"""The evaluator or scorer under test, called directly.

A server would hide what the check looks for: it caches, cuts pools to `depth`, and blanks what is
declared unused.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from casi import limits
from casi.errors import CasiError, EvaluatorError, InvalidInputError
from casi.plugins import messages
from casi.plugins.answering import answer
from casi.plugins.calls import (
    SCORE_COLUMNS,
    Answers,
    Calls,
    CandidateTable,
    PoolCalls,
    join_answers,
    turned_away,
)
from casi.plugins.loading import Plugin, load
from casi.pools import Pool
from casi.transport.credentials import Credentials
from casi.v1 import evaluator_pb2 as pb

_REMOTE_PREFIX = "grpc://"
_CONNECT_SECONDS = 10.0

Exchange = Callable[[Sequence[Calls]], tuple[Answers, pb.Declaration]]


class Subject:
    """Answers pools. For a scorer, each pool stands for its one candidate."""

    def __init__(self, declaration: pb.Declaration, exchange: Exchange, timeout: float) -> None:
        self.declaration = declaration
        self.provides = [name for name in SCORE_COLUMNS if getattr(declaration, f"provides_{name}")]
        self.calls = 0
        self.seconds = 0.0
        """Spent in the subject, without the waits that it asked for."""
        self._exchange = exchange
        self._timeout = timeout

    def ask(self, pools: Sequence[Pool]) -> NDArray[np.float64]:
        """Rows as in `Answers.numbers`. Raises an `EvaluatorError` if any call fails."""
        size = self.declaration.max_batch_size or len(pools)
        parts = [self._ask_batch(pools[at : at + size]) for at in range(0, len(pools), size)]
        numbers = join_answers(parts).numbers
        unusable = numbers[~(np.abs(numbers) <= limits.MAX_MAGNITUDE)]
        if len(unusable):
            raise EvaluatorError(f"returned {unusable[0]}, from which no credit can come")
        return numbers

    def _ask_batch(self, pools: Sequence[Pool]) -> Answers:
        """Asks again for the calls that are turned away, and for no others."""
        deadline = time.monotonic() + self._timeout
        waiting, order, parts = list(range(len(pools))), [], []
        for attempt in itertools.count():
            answers = self._send([pools[place] for place in waiting])
            answered = [row for row in range(len(waiting)) if row not in answers.deferred]
            order += [waiting[row] for row in answered]
            parts.append(Answers(answers.numbers[answered]))
            if not (waiting := [waiting[row] for row in sorted(answers.deferred)]):
                break
            wait = max(each or 0 for each in answers.deferred.values()) or min(0.1 * 2**attempt, 5)
            if time.monotonic() + wait > deadline:
                raise EvaluatorError(f"would not take a call within {self._timeout:g} s")
            time.sleep(wait)
        return Answers(join_answers(parts).numbers[np.argsort(order)])

    def _send(self, pools: Sequence[Pool]) -> Answers:
        runs = itertools.groupby(pools, _table_identity)
        tables = [(_candidates if self.provides else _pool_calls)(list(run)) for _, run in runs]
        begun = time.perf_counter()
        answers, declaration = self._exchange(tables)
        self.seconds += time.perf_counter() - begun
        if declaration.version != self.declaration.version:
            raise EvaluatorError(f"changed its version to {declaration.version!r} meanwhile")
        self.calls += len(pools) - len(answers.deferred)
        if answers.errors:
            raise EvaluatorError(next(iter(answers.errors.values())))
        return answers


@contextlib.contextmanager
def open_subject(
    spec: str, settings: Mapping[str, Any], credentials: Credentials, timeout: float
) -> Iterator[Subject]:
    """Loads what `spec` names into this process, or reaches it over gRPC."""
    if not spec.startswith(_REMOTE_PREFIX):
        plugin = load(spec, settings)
        yield Subject(plugin.declaration, functools.partial(_run_here, plugin), timeout)
        return
    if settings:
        raise InvalidInputError("a remote evaluator takes its settings where it is started")
    options = [("grpc.max_receive_message_length", limits.MAX_MESSAGE_BYTES)]
    with credentials.channel(spec.removeprefix(_REMOTE_PREFIX), options) as channel:
        remote = _Remote(channel, credentials, timeout)
        yield Subject(remote.declaration, remote.exchange, timeout)


def _run_here(plugin: Plugin, batch: Sequence[Calls]) -> tuple[Answers, pb.Declaration]:
    try:
        return answer(plugin, batch, plugin.declaration.version)
    except (Exception, SystemExit) as error:
        raise EvaluatorError(f"failed: {plugin.explain(error)}") from error


class _Remote:
    """Uses Evaluate and Score, which every remote has."""

    def __init__(self, channel: grpc.Channel, credentials: Credentials, timeout: float) -> None:
        self._channel = channel
        self._metadata = credentials.metadata
        self._timeout = timeout
        try:
            reply = self._call("Identify", b"", min(timeout, _CONNECT_SECONDS))
        except grpc.RpcError as error:
            raise CasiError(f"cannot reach the evaluator: {_words(error)}") from None
        self.declaration = pb.IdentifyResponse.FromString(reply).declaration

    def exchange(self, batch: Sequence[Calls]) -> tuple[Answers, pb.Declaration]:
        request, count = messages.write_calls(batch), sum(map(len, batch))
        if len(request) > (self.declaration.max_request_bytes or 4 * 2**20) and len(batch) > 1:
            parts = [self.exchange([calls]) for calls in batch]
            return join_answers([answers for answers, _ in parts]), parts[-1][1]
        scoring = isinstance(batch[0], CandidateTable)
        try:
            reply = self._call("Score" if scoring else "Evaluate", request, self._timeout)
        except grpc.RpcError as error:
            if messages.says_try_later(error):
                return turned_away(count, messages.pushback(error)), self.declaration
            raise EvaluatorError(f"failed: {_words(error)}") from None
        try:
            if scoring:
                scores = pb.ScoreResponse.FromString(reply)
                return messages.read_scores(scores, count), scores.declaration
            values = pb.EvaluateResponse.FromString(reply)
            return messages.read_values(values, batch), values.declaration
        except (DecodeError, ValueError) as error:
            raise EvaluatorError(f"sent a reply that cannot be read: {error}") from None

    def _call(self, method: str, request: bytes, timeout: float) -> bytes:
        send: grpc.UnaryUnaryMultiCallable[bytes, bytes]
        send = self._channel.unary_unary(f"/casi.v1.EvaluatorService/{method}")
        return send(request, timeout=timeout, metadata=self._metadata)


def _words(error: grpc.RpcError) -> str:
    return f"{error.code().name}: {error.details()}"


def _table_identity(pool: Pool) -> object:
    """Pools can share a table if they agree on this."""
    return pool.query, pool.context, [c is None for c in (pool.values, pool.texts, pool.payloads)]


def _candidates(pools: Sequence[Pool]) -> CandidateTable:
    def column(name: str) -> Any:
        columns = [getattr(pool, name) for pool in pools]
        return None if columns[0] is None else list(itertools.chain(*columns))

    values = column("values")
    return CandidateTable(
        pools[0].query,
        pools[0].context,
        "\0".join([*column("keys"), ""]).encode(),
        None if values is None else np.array(values, float),
        column("texts"),
        column("payloads"),
    )


def _pool_calls(pools: Sequence[Pool]) -> PoolCalls:
    sizes = np.array([len(pool.keys) for pool in pools])
    scores = np.concatenate([pool.rank_scores for pool in pools])
    return PoolCalls(_candidates(pools), sizes, np.arange(len(scores)), scores, fused=True)
