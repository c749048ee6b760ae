"""The evaluator or scorer under test, called through its runner.

A server would hide what the check looks for: it caches, cuts pools to `depth`, and blanks what is
declared unused.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casi import limits
from casi.errors import EvaluatorError, UnavailableError
from casi.plugins.calls import Answers, CandidateTable, PoolCalls, join_answers
from casi.plugins.processes import start_grpc
from casi.plugins.runners import open_runner
from casi.plugins.runners.base import Runner
from casi.pools import Pool
from casi.transport.credentials import Credentials

_TRIES = 3


class Subject:
    """Answers pools. For a scorer, each pool stands for its one candidate."""

    def __init__(self, runner: Runner, loop: asyncio.AbstractEventLoop) -> None:
        self.info = runner.info
        self.version = runner.declaration.version
        self.calls = 0
        self.seconds = 0.0
        """Spent in the subject, without the waits that it asked for."""
        self._runner = runner
        self._loop = loop

    def ask(self, pools: Sequence[Pool]) -> NDArray[np.float64]:
        """Rows as in `Answers.numbers`. Raises an `EvaluatorError` if any call fails."""
        rows: dict[int, Answers] = {}
        tries: Counter[int] = Counter()
        deadline = time.monotonic() + self._runner.timeout
        while places := [p for p in range(len(pools)) if p not in rows][: self.info.max_batch_size]:
            answers = self._loop.run_until_complete(self._send([pools[p] for p in places]))
            tries.update(places[row] for row in answers.errors)
            for row, place in enumerate(places):
                if row in answers.errors:
                    if row not in answers.retriable or tries[place] == _TRIES:
                        raise EvaluatorError(answers.errors[row])
                elif row not in answers.deferred:
                    rows[place] = Answers(answers.numbers[[row]])
                    deadline = time.monotonic() + self._runner.timeout
            if alone := next((each for each in answers.deferred.values() if each.alone), None):
                if time.monotonic() > deadline:  # the runner keeps only the waits that are for all
                    raise EvaluatorError(f"keeps turning a call away: {alone.reason}")
                time.sleep(alone.retry_after or 0)
        numbers = join_answers([rows[place] for place in range(len(pools))]).numbers
        unusable = numbers[~(np.abs(numbers) <= limits.MAX_MAGNITUDE)]
        if len(unusable):
            raise EvaluatorError(f"returned {unusable[0]}, from which no credit can come")
        return numbers

    async def _send(self, pools: Sequence[Pool]) -> Answers:
        runs = itertools.groupby(pools, _table_identity)
        batch = [(_candidates if self.info.provides else _pool_calls)(list(run)) for _, run in runs]
        try:
            await self._runner.ready()
            answers = await self._runner.run(batch, self.info)
        except UnavailableError as error:
            if self._runner.info != self.info:
                raise EvaluatorError(f"changed its version to {self._runner.info.label}") from None
            raise EvaluatorError(f"took no call: {error}") from None
        self.seconds += answers.seconds
        self.calls += len(pools) - len(answers.deferred)
        return answers


@contextlib.contextmanager
def open_subject(
    spec: str, settings: Mapping[str, Any], credentials: Credentials, timeout: float
) -> Iterator[Subject]:
    """Starts or reaches what `spec` names, as a server would."""
    start_grpc()
    opening = open_runner(
        None, spec, settings, repeats=1, concurrency=1, timeout=timeout, credentials=credentials
    )
    stack = contextlib.AsyncExitStack()
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        try:
            yield Subject(loop.run_until_complete(stack.enter_async_context(opening)), loop)
        finally:
            loop.run_until_complete(stack.aclose())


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
