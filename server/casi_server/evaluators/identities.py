"""Keeps track of who is answering, which can change while the server runs."""

from __future__ import annotations

import hashlib
import json

import structlog

from casi.errors import EvaluatorError
from casi.evaluators.loading import Kind
from casi.v1 import evaluator_pb2 as pb
from casi_server.evaluators.questions import Identity

DEFAULT_TOLERANCE = 1e-6

log = structlog.get_logger()


class Identities:
    """`current` is the identity in the last declaration that the evaluator sent."""

    current: Identity

    def __init__(self, kind: Kind, repeats: int) -> None:
        self._kind = kind
        self._repeats = repeats
        self._declaration: pb.Declaration | None = None

    def adopt(self, declaration: pb.Declaration) -> Identity:
        if self._declaration is None or declaration != self._declaration:
            identity = identify(self._kind, declaration, self._repeats)
            if self._declaration is not None:
                log.warning("evaluator changed", old=self.current.label, new=identity.label)
            self.current, self._declaration = identity, declaration
        return self.current


def identify(kind: Kind, declared: pb.Declaration, repeats: int) -> Identity:
    provides = [name for name in ("rank_score", "value") if getattr(declared, f"provides_{name}")]
    tolerance = declared.tolerance if declared.HasField("tolerance") else DEFAULT_TOLERANCE
    if not (declared.name and declared.version):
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
        *(declared.name, declared.version, declared.revision, declared.depth, tolerance),
        *(declared.ignores_query, declared.ignores_context, provides, repeats),
    ]
    digest = hashlib.sha256(json.dumps(facts).encode()).digest()
    return Identity(
        label=f"{declared.name}@{declared.version}+{digest[:4].hex()}",
        name=declared.name,
        digest=digest,
        depth=declared.depth or None,
        tolerance=tolerance,
        uses_query=not declared.ignores_query,
        uses_context=not declared.ignores_context,
        provides=frozenset(provides),
        max_batch_size=declared.max_batch_size or None,
    )
