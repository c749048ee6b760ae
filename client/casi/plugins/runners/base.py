"""What holds wherever a plug-in runs: who is answering, and when it may be asked."""

from __future__ import annotations

import asyncio
import copy
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import structlog

from casi.errors import CasiError, EvaluatorError, UnavailableError
from casi.plugins.calls import SCORE_COLUMNS, Answers, Calls
from casi.plugins.loading import Kind
from casi.plugins.protocols import DEFAULT_TOLERANCE
from casi.plugins.runners.pause import Pause
from casi.v1 import evaluator_pb2 as pb

Reason = Literal["error", "invalid", "timeout", "crash", "unavailable"]

_MOST_VERSIONS_OUTRUN = 5

log = structlog.get_logger()


@dataclass(frozen=True)
class EvaluatorInfo:
    """An evaluator or scorer, as far as its answers depend on it."""

    label: str
    """Goes in results, and changes whenever `digest` does."""
    name: str
    digest: bytes
    """Part of every cache key."""
    depth: int | None
    tolerance: float
    uses_query: bool
    uses_context: bool
    provides: frozenset[str] = frozenset()
    """A scorer's: "rank_score", "value" or both."""
    cacheable: bool = True
    """False for a live object with no version, whose answers are shared only within a group."""
    ttl: int | None = None
    """The most seconds for which its answers may be cached."""
    max_batch_size: int | None = field(default=None, compare=False)
    """Changes no answer, so it does not make this another evaluator."""


class BatchFailure(EvaluatorError):
    """A batch got no usable answer. The message follows the evaluator's name.

    `crowded` means that something else may be to blame, such as another batch that was running.
    """

    def __init__(self, message: str, reason: Reason = "error", *, crowded: bool = False) -> None:
        super().__init__(message)
        self.reason = reason
        self.crowded = crowded or reason == "crash"  # as when the system runs out of memory


class RunnerSettings(NamedTuple):
    kind: Kind | None
    repeats: int
    concurrency: int
    timeout: float


class Runner(ABC):
    info: EvaluatorInfo
    """The last that was seen. It can change while the server runs."""

    def __init__(self, settings: RunnerSettings) -> None:
        self._kind, self._repeats, self._concurrency, self.timeout = settings
        self.slots = settings.concurrency
        """How many batches to keep sent."""
        self.declaration = pb.Declaration()
        self._pause = Pause()
        self._asking: asyncio.Task[CasiError | None] | None = None
        self._outrun: set[bytes] = set()
        """The identities that were replaced during a batch, since the last batch that stood."""

    @abstractmethod
    async def start(self) -> None:
        """Returns once `info` is known."""

    @abstractmethod
    async def aclose(self) -> None: ...

    async def identify(self) -> EvaluatorInfo:
        """Who is to serve groups that have just arrived. It does not keep its caller long."""
        if self._must_ask:
            if self._asking and not self._asking.done():  # it began too early to see every change
                await asyncio.wait([self._asking])
            if fault := await asyncio.shield(self._ask()):
                raise copy.copy(fault)  # since raising an error lengthens its traceback
        return self.info

    async def ready(self) -> None:
        """Returns when a batch can be sent, or raises a `CasiError`. Nothing is charged before."""
        await self._pause.wait(self.info.name)
        await self._reach()

    async def run(self, batch: Sequence[Calls], info: EvaluatorInfo, share: float = 1) -> Answers:
        """An answer for each call from the evaluator `info`, within this share of the time-out.

        Raises a `BatchFailure`, or `UnavailableError` if that evaluator has been replaced or is
        away through no fault of this batch.
        """
        if info == self.info:
            answers = await self._send(batch, share * self.timeout)
            if info == self.info:
                self._outrun.clear()
                self._pause.note(answers)
                return answers
            self._outrun.add(info.digest)
            if len(self._outrun) >= _MOST_VERSIONS_OUTRUN:
                raise BatchFailure(
                    "changes its version during every batch, so no answer can be used. `version` "
                    "must change only when the answers do",
                    "invalid",
                )
            if len(answers.deferred) == sum(map(len, batch)):  # not made, so not to be charged
                return answers
        raise UnavailableError(f"{info.label} was replaced while the group was being served")

    @abstractmethod
    async def _reach(self) -> None:
        """Returns when the plug-in is there to take a batch."""

    @abstractmethod
    async def _send(self, batch: Sequence[Calls], timeout: float) -> Answers:
        """Adopts the declaration that comes with the answers."""

    @abstractmethod
    async def _ask_identity(self) -> CasiError | None:
        """Adopts the declaration, or returns why it could not."""

    @property
    def _must_ask(self) -> bool:
        """Whether a group could be served stale values unless the version is read after it came."""
        return self.declaration.version_changes and self.info.cacheable

    def _ask(self) -> asyncio.Task[CasiError | None]:
        """The `_ask_identity` that is under way, or else a new one."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask_identity())
        return self._asking

    def _adopt(self, declaration: pb.Declaration) -> None:
        if declaration != self.declaration or not declaration.name:
            info = describe(self._kind, declaration, self._repeats)
            if self.declaration.name and info != self.info:
                log.warning("evaluator changed", old=self.info.label, new=info.label)
            self.info = info
            self.declaration = copy.deepcopy(declaration)  # a part would keep its whole reply alive


def describe(kind: Kind | None, declared: pb.Declaration, repeats: int) -> EvaluatorInfo:
    provides = [name for name in SCORE_COLUMNS if getattr(declared, f"provides_{name}")]
    tolerance = declared.tolerance if declared.HasField("tolerance") else DEFAULT_TOLERANCE
    version = "" if declared.unversioned else declared.version
    kind = kind or ("scorer" if provides else "evaluator")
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
        *filter(None, [declared.cache_ttl_seconds]),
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
        ttl=declared.cache_ttl_seconds or None,
        max_batch_size=declared.max_batch_size or None,
    )


def timed_out(seconds: float, *, crowded: bool = False) -> BatchFailure:
    message = f"timed out after {seconds:g} s; raise --evaluator-timeout or lower --batch-size"
    return BatchFailure(message, "timeout", crowded=crowded)
