"""Reads one rollout's columns. Each candidate is checked later, in `credit.validation`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

import numpy as np
from numpy.typing import NDArray

from casi import limits
from casi.errors import InvalidInputError
from casi.v1 import credit_pb2 as pb
from casi_server.credit.snapshot import DIGEST_BYTES, Attachments, Item, Snapshot, digest
from casi_server.credit.subsets import Floats, Indexes
from casi_server.requests import check_range


@dataclass(frozen=True)
class Shared(Generic[Item]):
    """A group's texts or payloads, with an empty one at the end for index -1."""

    items: list[Item]
    first_equal: Indexes
    digests: NDArray[np.uint8]

    @classmethod
    def of(cls, given: Sequence[Item], empty: Item) -> Shared[Item] | None:
        if not given:
            return None
        first: dict[Item, int] = {empty: -1}
        items = list(given)
        items.append(empty)
        first_equal = np.array([first.setdefault(item, i) for i, item in enumerate(items)])
        digests = b"".join(digest(it.encode() if isinstance(it, str) else it) for it in items)
        return cls(items, first_equal, np.frombuffer(digests, np.uint8).reshape(-1, DIGEST_BYTES))


def read_snapshot(
    index: int, message: pb.Rollout, texts: Shared[str] | None, payloads: Shared[bytes] | None
) -> Snapshot:
    counts = message.candidate_counts[:]
    total = sum(counts)
    if len(counts) > limits.MAX_ACTIONS or total > limits.MAX_CANDIDATES:
        check_range("a rollout's actions", len(counts), 0, limits.MAX_ACTIONS)
        check_range("an action's candidates", max(counts), 0, limits.MAX_CANDIDATES)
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
        _turns(message.turns, len(counts)),
        _value_epsilon(message.value_epsilon),
    )


def _turns(given: Sequence[int], actions: int) -> tuple[int, ...]:
    if not given:
        return ()
    if len(given) != actions:
        raise InvalidInputError(f"{len(given)} turns for {actions} actions; give all or none")
    turns = tuple(given)
    for action in range(1, actions):
        if turns[action] < turns[action - 1]:
            raise InvalidInputError(
                f"action {action} has turn {turns[action]}, after turn {turns[action - 1]}; "
                "list the actions in the order of their turns"
            )
    return turns


def _value_epsilon(epsilon: float) -> float:
    if not 0 <= epsilon < 1:
        raise InvalidInputError(f"value_epsilon must be at least 0 and below 1, not {epsilon}")
    return epsilon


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
    check_range("unscored_actions", len(actions), 0, len(counts))
    check_range("an index in unscored_actions", max(actions), 0, len(counts) - 1)
    return sorted({action for action in actions if counts[action]})


def _attachments(
    name: str, column: Sequence[int], total: int, shared: Shared[Item] | None
) -> Attachments[Item] | None:
    if not column:
        return None
    _check_length(name, len(column), total)
    indexes = np.asarray(column, np.intp)
    for index in (indexes.min(), indexes.max()):
        check_range(f"an index in {name}", index, -1, len(shared.items) - 2 if shared else -1)
    if shared is None or (indexes < 0).all():
        return None
    return Attachments(shared.first_equal[indexes], shared.items, shared.digests)


def _check_length(name: str, length: int, total: int) -> None:
    if length != total:
        raise InvalidInputError(f"{name} has {length} entries for {total} candidates")
