"""Keeps track of who is answering, which can change while the server runs."""

from __future__ import annotations

import asyncio
import hashlib
import json
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

import structlog

from casi.errors import EvaluatorError, UnavailableError
from casi.plugins.calls import SCORE_COLUMNS
from casi.plugins.loading import Kind
from casi.plugins.protocols import DEFAULT_TOLERANCE
from casi.plugins.runners.base import EvaluatorInfo
from casi.v1 import evaluator_pb2 as pb

Result = TypeVar("Result")

log = structlog.get_logger()


class Identity:
    """The last declaration that the evaluator sent, and what it amounts to."""

    info: EvaluatorInfo

    def __init__(self, kind: Kind, repeats: int) -> None:
        self._kind = kind
        self._repeats = repeats
        self.declaration = pb.Declaration()

    @property
    def must_ask(self) -> bool:
        """Whether a group could be served stale values unless the version is read after it came."""
        return self.declaration.version_changes and self.info.cacheable

    def adopt(self, declaration: pb.Declaration) -> None:
        if declaration != self.declaration or not declaration.name:
            info = describe(self._kind, declaration, self._repeats)
            if self.declaration.name and info != self.info:
                log.warning("evaluator changed", old=self.info.label, new=info.label)
            self.info = info
            self.declaration = pb.Declaration()
            self.declaration.CopyFrom(declaration)  # a part of a reply would keep all of it alive

    def expect(self, info: EvaluatorInfo) -> None:
        if info != self.info:
            raise UnavailableError(f"{info.label} was replaced while the group was being served")


class Probe(Generic[Result]):
    """Asks a question for many callers, one round at a time."""

    def __init__(self, ask: Callable[[], Coroutine[Any, Any, Result]]) -> None:
        self._ask = ask
        self._round: asyncio.Task[Result] | None = None

    @property
    def running(self) -> bool:
        return self._round is not None and not self._round.done()

    def shared(self) -> asyncio.Task[Result]:
        """The round that is under way, or else a new one."""
        if self._round is None or self._round.done():
            self._round = asyncio.create_task(self._ask())
        return self._round

    async def fresh(self) -> Result:
        """From a round that begins after this call. An earlier one could miss a change."""
        if self.running:
            await asyncio.wait([self.shared()])
        return await asyncio.shield(self.shared())

    def cancel(self) -> None:
        if self._round:
            self._round.cancel()


def describe(kind: Kind, declared: pb.Declaration, repeats: int) -> EvaluatorInfo:
    provides = [name for name in SCORE_COLUMNS if getattr(declared, f"provides_{name}")]
    tolerance = declared.tolerance if declared.HasField("tolerance") else DEFAULT_TOLERANCE
    version = "" if declared.unversioned else declared.version
    if not (declared.name and (version or declared.unversioned)):
        raise EvaluatorError(f"the {kind} must state its name and its version")
    if not 0 <= tolerance < 1:
        raise EvaluatorError(f"the {kind}'s tolerance must be from 0 to below 1, not {tolerance}")
    if kind == "evaluator" and provides:
        raise EvaluatorError(f"{declared.name} is a scorer: name it with --scorer")
    if kind == "scorer" and not provides:
        raise EvaluatorError(
            f"{declared.name} provides no rank_score or value: name an evaluator with --evaluator"
        )
    facts = [
        *(declared.name, version, declared.revision, declared.depth, tolerance),
        *(declared.ignores_query, declared.ignores_context, provides, repeats),
    ]
    digest = hashlib.sha256(json.dumps(facts).encode()).digest()
    return EvaluatorInfo(
        label=f"{declared.name}@{version or 'unversioned'}+{digest[:4].hex()}",
        name=declared.name,
        digest=digest,
        depth=declared.depth or None,
        tolerance=tolerance,
        uses_query=not declared.ignores_query,
        uses_context=not declared.ignores_context,
        provides=frozenset(provides),
        cacheable=not declared.unversioned,
        max_batch_size=declared.max_batch_size or None,
    )
