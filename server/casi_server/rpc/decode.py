"""Reads a serialised request into the plain types that the rest of the server trusts.

Requests are parsed one at a time, so that a broken or outsized one harms no other. Each candidate
is checked later, a batch at a time, in `credit.validation`.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from casi import limits
from casi.credit.snapshot import (
    DIGEST_BYTES,
    Attachments,
    Item,
    Snapshot,
    digest,
    fingerprint,
)
from casi.credit.subsets import Floats, Indexes
from casi.errors import InvalidInputError
from casi.v1 import credit_pb2 as pb
from casi.wire.framing import frames
from casi.wire.responses import decode_options
from casi_server.requests import Mode, Request, check_range, read_run
from casi_server.teams import Caller

_MODES = {
    pb.MODE_UNSPECIFIED: Mode.ASSIGN,
    pb.MODE_VALUES: Mode.VALUES,
    pb.MODE_PLAN: Mode.PLAN,
    pb.MODE_COST: Mode.COST,
    pb.MODE_CACHED: Mode.CACHED,
    pb.MODE_POOLS: Mode.POOLS,
}
_SMALL_BYTES = 2**18
_ENVELOPE_BYTES = 4096  # a token, a run and a mode
_HEAD_FIELDS = 64
_BY_ACTION = (
    pb.Rollout.CANDIDATE_COUNTS_FIELD_NUMBER,
    pb.Rollout.UNSCORED_ACTIONS_FIELD_NUMBER,
    pb.Rollout.TURNS_FIELD_NUMBER,
)


def decode_request(serialised: memoryview, caller: Caller, rpc: int) -> Request:
    """A request that names no stream belongs with the others of its `rpc`."""
    message = _parse_request(serialised)
    group, mode = message.group, _MODES.get(message.mode)
    if mode is None:
        raise InvalidInputError(f"unknown mode {message.mode}")
    check_range("the characters of a token", len(message.token), 0, limits.MAX_LABEL_LENGTH)
    options = decode_options(group.options)
    check_range("a group's rollouts", len(group.rollouts), 1, limits.MAX_ROLLOUTS)
    texts, payloads = _Shared.of(group.texts, ""), _Shared.of(group.payloads, b"")
    rollouts = list(group.rollouts)
    snapshots, advantages, rewards = [], [], []
    for index, rollout in enumerate(rollouts):
        try:
            snapshots.append(_read_snapshot(index, rollout, texts, payloads))
            advantages.append(_advantage(rollout, mode))
            rewards.append(
                _finite("reward", rollout.reward) if rollout.HasField("reward") else None
            )
        except InvalidInputError as error:
            raise InvalidInputError(f"rollout {index}: {error}") from None
    entries = sum([sum(snapshot.counts) for snapshot in snapshots])
    check_range("a group's candidates", entries, 0, limits.MAX_GROUP_CANDIDATES)
    return Request(
        token=message.token,
        size=len(serialised),
        run=caller.full_name(read_run(message.run)),
        stream=(caller.team, message.stream or rpc),
        mode=mode,
        id=group.id,
        query=group.query,
        context=group.context,
        options=options,
        snapshots=snapshots,
        fingerprints=list(map(fingerprint, snapshots)),
        advantages=advantages,
        rewards=rewards,
        contexts=[rollout.context for rollout in rollouts],
    )


def _advantage(rollout: pb.Rollout, mode: Mode) -> float:
    if not rollout.advantage and mode.gives_advantages and not rollout.HasField("advantage"):
        raise InvalidInputError("the advantage is missing")
    return _finite("advantage", rollout.advantage)


def _finite(name: str, number: float) -> float:
    if not math.isfinite(number):
        raise InvalidInputError(f"the {name} must be finite, not {number}")
    return number


def _parse_request(serialised: memoryview) -> pb.AssignRequest:
    if len(serialised) > limits.MAX_GROUP_BYTES + _ENVELOPE_BYTES:
        raise InvalidInputError(
            f"the group takes {len(serialised):,} bytes; the limit is {limits.MAX_GROUP_BYTES:,}"
        )
    try:
        if len(serialised) > _SMALL_BYTES:
            _check_entries(serialised)
        return pb.AssignRequest.FromString(serialised)  # type: ignore[arg-type]
    except DecodeError as error:
        raise InvalidInputError(f"the request is not a valid AssignRequest: {error}") from None


def labels_of(serialised: memoryview, caller: Caller) -> tuple[str, str, str]:
    """The token, run and group id of a request that may not parse."""
    token = _text(serialised, pb.AssignRequest.TOKEN_FIELD_NUMBER)
    run = _text(serialised, pb.AssignRequest.RUN_FIELD_NUMBER)
    run = caller.full_name(run) if caller.team else run
    group = _first(serialised, pb.AssignRequest.GROUP_FIELD_NUMBER)
    return token, run, _text(group, pb.Group.ID_FIELD_NUMBER)


def evaluator_of(serialised: memoryview) -> str:
    """The evaluator's name, without parsing the request."""
    group = _first(serialised, pb.AssignRequest.GROUP_FIELD_NUMBER)
    options = _first(group, pb.Group.OPTIONS_FIELD_NUMBER)
    return _text(options, pb.Options.EVALUATOR_FIELD_NUMBER)


def _check_entries(serialised: memoryview) -> None:
    """Before parsing, because a short entry takes up to a hundred times its size once parsed."""
    fields, rollouts = itertools.count(1), itertools.count(1)

    def counted(message: memoryview) -> Iterator[tuple[int, memoryview]]:
        for field in frames(message):
            if next(fields) > limits.MAX_FIELDS:
                raise InvalidInputError(
                    f"the group's texts, payloads, context entries and keys outside packed_keys "
                    f"pass the limit of {limits.MAX_FIELDS:,}"
                )
            yield field

    def within(message: memoryview, field_number: int) -> Iterator[memoryview]:
        return (content for number, content in counted(message) if number == field_number)

    for group in within(serialised, pb.AssignRequest.GROUP_FIELD_NUMBER):
        for rollout in within(group, pb.Group.ROLLOUTS_FIELD_NUMBER):
            if next(rollouts) > limits.MAX_ROLLOUTS:
                raise InvalidInputError(f"the rollouts pass the limit of {limits.MAX_ROLLOUTS}")
            by_action = sum(len(each) for number, each in counted(rollout) if number in _BY_ACTION)
            if by_action > 9 * limits.MAX_ACTIONS:  # the most bytes that its three numbers take
                raise InvalidInputError(
                    f"a rollout's actions pass the limit of {limits.MAX_ACTIONS}"
                )


def _first(message: memoryview, field_number: int) -> memoryview:
    """Looks only at the first fields, where every encoder puts the labels and the options."""
    with contextlib.suppress(DecodeError):
        for number, content in itertools.islice(frames(message), _HEAD_FIELDS):
            if number == field_number:
                return content
    return message[:0]


def _text(message: memoryview, field_number: int) -> str:
    return str(_first(message, field_number), errors="replace")


@dataclass(frozen=True)
class _Shared(Generic[Item]):
    """A group's texts or payloads, with an empty one at the end for index -1."""

    items: list[Item]
    first_equal: Indexes
    digests: NDArray[np.uint8]

    @classmethod
    def of(cls, given: Sequence[Item], empty: Item) -> _Shared[Item] | None:
        if not given:
            return None
        first: dict[Item, int] = {empty: -1}
        items = list(given)
        items.append(empty)
        first_equal = np.array([first.setdefault(item, i) for i, item in enumerate(items)])
        digests = b"".join(digest(it.encode() if isinstance(it, str) else it) for it in items)
        return cls(items, first_equal, np.frombuffer(digests, np.uint8).reshape(-1, DIGEST_BYTES))


def _read_snapshot(
    index: int, message: pb.Rollout, texts: _Shared[str] | None, payloads: _Shared[bytes] | None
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
    name: str, column: Sequence[int], total: int, shared: _Shared[Item] | None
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
