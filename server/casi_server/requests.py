"""Reads a request into types that the rest of the server trusts.

What takes a look at every candidate is checked for a whole batch at once, in `credit.entries`.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic

import numpy as np

from casi import limits
from casi.errors import InvalidInputError
from casi.options import Options
from casi.v1 import credit_pb2 as pb
from casi.wire.responses import decode_options
from casi_server.credit.rules import BUILT_IN_TOLERANCE, OptionsInForce, Rules
from casi_server.credit.snapshot import (
    DIGEST_BYTES,
    Attachments,
    Item,
    Snapshot,
    digest,
    fingerprint,
)
from casi_server.credit.subsets import Floats
from casi_server.credit.work import work
from casi_server.evaluators.questions import Identity
from casi_server.parsing import parse_request

DEFAULT_RUN = "default"
BUILT_IN_OPTIONS = ("top_k", "discount")


@dataclass(slots=True)
class Rollout:
    snapshot: Snapshot
    fingerprint: bytes
    advantage: float
    reward: float | None
    query: str
    context: dict[str, str]
    """Like `query`, empty unless the evaluator or scorer sees it."""
    scope: bytes
    """A digest of what its values depend on, besides the fingerprint and the options."""


@dataclass(slots=True)
class Request:
    token: str
    id: str
    run: str
    mode: pb.Mode.ValueType
    identity: Identity
    rules: Rules
    rollouts: list[Rollout]
    work: int
    size: int
    """In bytes, as it arrived."""


@dataclass(frozen=True)
class Reader:
    """Reads requests for a server with these defaults, and this evaluator or scorer."""

    defaults: OptionsInForce
    identity: Identity
    built_in: bool

    def read(self, serialised: memoryview) -> Request:
        message = parse_request(serialised)
        group, mode = message.group, message.mode
        if mode not in (pb.MODE_UNSPECIFIED, pb.MODE_VALUES, pb.MODE_PLAN):
            raise InvalidInputError(f"unknown mode {mode}")
        _check_range("the characters of a token", len(message.token), 0, limits.MAX_LABEL_LENGTH)
        rules = _rules(self, decode_options(group.options), mode == pb.MODE_VALUES)
        _check_range("a group's rollouts", len(group.rollouts), 1, limits.MAX_ROLLOUTS)
        texts = _Shared.of(group.texts, "")
        payloads = _Shared.of(group.payloads, b"")
        rollouts = []
        for index, rollout in enumerate(group.rollouts):
            try:
                snapshot = _snapshot(index, rollout, texts, payloads)
                rollouts.append(self._rollout(snapshot, rollout, group, mode))
            except InvalidInputError as error:
                raise InvalidInputError(f"rollout {index}: {error}") from None
            self._check_columns(snapshot, rules)
        run, expected = read_run(message.run), _expected_work(rollouts, rules)
        return Request(
            message.token,
            group.id,
            run,
            mode,
            self.identity,
            rules,
            rollouts,
            expected,
            len(serialised),
        )

    def _rollout(
        self, snapshot: Snapshot, message: pb.Rollout, group: pb.Group, mode: int
    ) -> Rollout:
        advantage = message.advantage
        if not advantage and mode == pb.MODE_UNSPECIFIED and not message.HasField("advantage"):
            raise InvalidInputError("the advantage is missing")
        if not math.isfinite(advantage):
            raise InvalidInputError(f"the advantage must be finite, not {advantage}")
        reward = message.reward if message.HasField("reward") else None
        if reward is not None and not math.isfinite(reward):
            raise InvalidInputError(f"the reward must be finite, not {reward}")
        sees = self.identity
        query = group.query if sees.uses_query else ""
        context = {**group.context, **message.context} if sees.uses_context else {}
        scope = _scope(query, context) if query or context else bytes(DIGEST_BYTES)
        return Rollout(snapshot, fingerprint(snapshot), advantage, reward, query, context, scope)

    def _check_columns(self, snapshot: Snapshot, rules: Rules) -> None:
        if not snapshot.packed_keys:
            return
        provided = self.identity.provides
        if self.built_in and snapshot.values is None and "value" not in provided:
            raise InvalidInputError(
                f"{snapshot.action_place(int(np.flatnonzero(snapshot.counts)[0]))}: the built-in "
                "evaluator needs a value for every candidate"
            )
        unranked = snapshot.unscored and rules.options.fusion != "rrf"
        if unranked and "rank_score" not in provided:
            raise InvalidInputError(
                f"{snapshot.action_place(snapshot.unscored[0])}: every candidate needs a "
                'rank_score, unless fusion is "rrf", which can go by list order'
            )


def read_run(name: str) -> str:
    _check_range("the characters of a run's name", len(name), 0, limits.MAX_LABEL_LENGTH)
    return name or DEFAULT_RUN


@functools.lru_cache(maxsize=256)
def _rules(reader: Reader, given: Options, values_only: bool) -> Rules:
    options = replace(reader.defaults, **given.given())
    if values_only:
        options = replace(options, method="broadcast", return_subset_values=False)
    if reader.built_in:
        return Rules(options, True, options.top_k, BUILT_IN_TOLERANCE)
    for name in given.given().keys() & BUILT_IN_OPTIONS:
        raise InvalidInputError(
            f"option {name} belongs to the built-in evaluator, and {reader.identity.label} would "
            "ignore it; leave it out"
        )
    return Rules(options, False, reader.identity.depth, reader.identity.tolerance)


@dataclass(frozen=True)
class _Shared(Generic[Item]):
    """A group's texts or payloads, with an empty one at the end for index -1."""

    items: list[Item]
    first_equal: Any
    digests: Any

    @classmethod
    def of(cls, given: Sequence[Item], empty: Item) -> _Shared[Item] | None:
        if not given:
            return None
        first: dict[Item, int] = {empty: -1}
        items: list[Item] = [*given, empty]
        first_equal = np.array([first.setdefault(item, i) for i, item in enumerate(items)])
        digests = b"".join(digest(it.encode() if isinstance(it, str) else it) for it in items)
        return cls(items, first_equal, np.frombuffer(digests, np.uint8).reshape(-1, DIGEST_BYTES))


def _snapshot(
    index: int, message: pb.Rollout, texts: _Shared[str] | None, payloads: _Shared[bytes] | None
) -> Snapshot:
    _check_range("a rollout's actions", len(message.candidate_counts), 0, limits.MAX_ACTIONS)
    counts = message.candidate_counts[:]
    total = sum(counts)
    if total > limits.MAX_CANDIDATES:
        _check_range("an action's candidates", max(counts), 0, limits.MAX_CANDIDATES)
    action_keys = message.action_keys
    if len(action_keys) not in (0, len(counts)):
        raise InvalidInputError(f"{len(action_keys)} action_keys for {len(counts)} actions")
    scores = _column("rank_scores", message.rank_scores, total)
    unscored: list[int] = []
    if scores is None:
        unscored = [action for action, count in enumerate(counts) if count]
    elif message.unscored_actions:
        unscored = _unscored(message.unscored_actions, counts)
        scores = np.where(np.isin(np.arange(len(counts)).repeat(counts), unscored), 0.0, scores)
    return Snapshot(
        index,
        action_keys,
        counts,
        _packed_keys(message, total),
        scores,
        unscored,
        _column("values", message.values, total),
        _attachments("text_indexes", message.text_indexes, total, texts),
        _attachments("payload_indexes", message.payload_indexes, total, payloads),
    )


def _packed_keys(message: pb.Rollout, total: int) -> bytes:
    packed = message.packed_keys
    if message.keys:
        if packed:
            raise InvalidInputError("give keys or packed_keys, not both")
        _check_length("keys", len(message.keys), total)
        return "\0".join([*message.keys, ""]).encode()
    if packed[-1:] != (b"\0" if total else b""):
        raise InvalidInputError(f"the keys must be {total}, each with a zero byte after it")
    try:
        packed.decode()
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"packed_keys is not UTF-8 at byte {error.start}") from None
    return packed


def _column(name: str, column: Sequence[float], total: int) -> Floats | None:
    if not (length := len(column)):
        return None
    _check_length(name, length, total)
    return np.asarray(column, np.float64)


def _unscored(actions: Sequence[int], counts: list[int]) -> list[int]:
    _check_range("unscored_actions", len(actions), 0, len(counts))
    _check_range("an index in unscored_actions", max(actions), 0, len(counts) - 1)
    return sorted({action for action in actions if counts[action]})


def _attachments(
    name: str, column: Sequence[int], total: int, shared: _Shared[Item] | None
) -> Attachments[Item] | None:
    if not column:
        return None
    _check_length(name, len(column), total)
    indexes = np.asarray(column, np.intp)
    for index in (indexes.min(), indexes.max()):
        _check_range(f"an index in {name}", index, -1, len(shared.items) - 2 if shared else -1)
    if shared is None or (indexes < 0).all():
        return None
    return Attachments(shared.first_equal[indexes], shared.items, shared.digests)


def _scope(query: str, context: Mapping[str, str]) -> bytes:
    return digest(json.dumps([query, context], sort_keys=True).encode())


def _expected_work(rollouts: list[Rollout], rules: Rules) -> int:
    """Refuses sizes past a limit. The work is a guess, until `plan_batch` has the tables."""
    cut = rules.depth if rules.options.fusion != "rrf" else None
    entries = returned = total = 0
    for rollout in rollouts:
        actions, listed = len(rollout.snapshot.counts), sum(rollout.snapshot.counts)
        entries += listed
        total += work(actions, listed, min(listed, actions * cut) if cut else listed, rules)
        if rules.options.return_subset_values:
            place = f"rollout {rollout.snapshot.index}: with return_subset_values, the actions"
            _check_range(place, actions, 0, limits.MAX_EXACT_ACTIONS)
            returned += 2**actions
    _check_range("a group's candidates", entries, 0, limits.MAX_GROUP_CANDIDATES)
    _check_range("a group's returned subset values", returned, 0, limits.MAX_RETURNED_SUBSETS)
    return total


def _check_length(name: str, length: int, total: int) -> None:
    if length != total:
        raise InvalidInputError(f"{name} has {length} entries for {total} candidates")


def _check_range(what: str, number: int, least: int, most: int) -> None:
    if not least <= number <= most:
        raise InvalidInputError(f"{what} must be from {least} to the limit of {most}, not {number}")
