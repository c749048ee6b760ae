"""Encodes groups. The server judges their content; only what cannot be sent is refused here."""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from casi import limits
from casi.errors import InvalidInputError
from casi.groups import Action, Group, Rollout
from casi.options import Options
from casi.v1 import credit_pb2 as pb
from casi.wire import columns
from casi.wire.framing import frame, frame_header

_UNSENDABLE = (TypeError, ValueError, OverflowError, AttributeError, RuntimeError, struct.error)

# Numbers each distinct text, or payload, of a group. The number of None is -1.
_Numbering = dict[Any, int]


def encode_request(
    group: Group,
    *,
    token: str,
    run: str,
    mode: pb.Mode.ValueType = pb.MODE_UNSPECIFIED,
    stream: str = "",
) -> bytes:
    """A serialised `AssignRequest`, which later changes to `group` do not reach."""
    place = "group"
    texts: _Numbering = {None: -1}
    payloads: _Numbering = {None: -1}
    try:
        rollouts, has_turns = [], False
        for index, rollout in enumerate(group.rollouts):
            place = f"rollout {index}"
            actions = list(rollout.actions)
            turns = _turns(actions)
            has_turns |= bool(turns)
            rollouts.append(_rollout(rollout, actions, turns, texts, payloads))
        place = "the group's id, query, context or options"
        if not isinstance(group.options, Options):
            raise TypeError(f"options must be casi.Options, not {type(group.options).__name__}")
        header = pb.Group(
            id=str(group.id),
            query=group.query,
            context=group.context,
            options=encode_options(group.options, has_turns),
            texts=list(texts)[1:],
            payloads=list(payloads)[1:],
        ).SerializeToString()
    except InvalidInputError as error:
        raise InvalidInputError(f"{place}, {error}") from None
    except _UNSENDABLE as error:
        raise InvalidInputError(f"{place}: {error}") from None
    body = frame(pb.AssignRequest.GROUP_FIELD_NUMBER, header, *rollouts)
    if len(body) > limits.MAX_GROUP_BYTES:
        raise InvalidInputError(
            f"the group takes {len(body):,} bytes; the limit is {limits.MAX_GROUP_BYTES:,}"
        )
    return (
        pb.AssignRequest(token=token, run=run, mode=mode, stream=stream).SerializeToString() + body
    )


def encode_stream_request(requests: Iterable[bytes], cancelled_tokens: Iterable[str] = ()) -> bytes:
    """A serialised `AssignStreamRequest`, from serialised requests."""
    parts = [pb.AssignStreamRequest(cancelled_tokens=cancelled_tokens).SerializeToString()]
    for request in requests:
        parts += frame_header(pb.AssignStreamRequest.REQUESTS_FIELD_NUMBER, len(request)), request
    return b"".join(parts)


@functools.lru_cache(maxsize=256)
def encode_options(options: Options, has_turns: bool = False) -> pb.Options:
    """A shared message: copy it, do not change it."""
    given = options.given()
    if "seed" in given:
        given["seed"] = (given["seed"] + 2**63) % 2**64 - 2**63
    return pb.Options(**given, has_turns=has_turns or None)


def _turns(actions: list[Action]) -> list[int]:
    turns = [action.turn for action in actions if action.turn is not None]
    for index, action in enumerate(actions if turns else ()):
        turn = action.turn
        if turn is None:
            raise InvalidInputError(f"action {index}: no turn, though other actions have one")
        if isinstance(turn, bool) or not hasattr(turn, "__index__") or not 0 <= turn < 2**32:
            raise InvalidInputError(
                f"action {index}: turn must be an integer from 0 to 2**32 - 1, not {turn!r:.80}"
            )
    return list(map(operator.index, turns))


def _rollout(
    rollout: Rollout,
    actions: list[Action],
    turns: list[int],
    texts: _Numbering,
    payloads: _Numbering,
) -> bytes:
    counts = _counts(actions)
    packed = [
        _column(actions, counts, "keys", pb.Rollout.PACKED_KEYS_FIELD_NUMBER, columns.pack_keys),
        _column(
            actions,
            counts,
            "rank_scores",
            pb.Rollout.RANK_SCORES_FIELD_NUMBER,
            columns.pack_doubles,
            bytes(8),
        ),
        _column(actions, counts, "values", pb.Rollout.VALUES_FIELD_NUMBER, columns.pack_doubles),
    ]
    valued = [
        a.values for a, count in zip(actions, counts, strict=True) if count and a.values is not None
    ]
    unscored = [i for i, action in enumerate(actions) if action.rank_scores is None and counts[i]]
    header = pb.Rollout(
        advantage=None if rollout.advantage is None else float(rollout.advantage),
        reward=None if rollout.reward is None else float(rollout.reward),
        context=rollout.context or None,
        candidate_counts=counts,
        action_keys=[str(action.key) for action in actions],
        unscored_actions=unscored,
        turns=turns,
        value_epsilon=max(map(columns.epsilon, valued), default=0.0),
    )
    if any(action.texts is not None or action.payloads is not None for action in actions):
        for name, number, encode in (
            ("texts", pb.Rollout.TEXT_INDEXES_FIELD_NUMBER, _indexer(texts, str)),
            ("payloads", pb.Rollout.PAYLOAD_INDEXES_FIELD_NUMBER, _indexer(payloads, bytes)),
        ):
            packed.append(_column(actions, counts, name, number, encode, struct.pack("<i", -1)))
    return frame(pb.Group.ROLLOUTS_FIELD_NUMBER, header.SerializeToString(), *packed)


def _counts(actions: list[Action]) -> list[int]:
    counts: list[int] = []
    try:
        for action in actions:
            counts.append(columns.length(action.keys))
    except _UNSENDABLE as error:
        raise InvalidInputError(f"action {len(counts)}, keys: {error}") from None
    return counts


def _column(
    actions: Sequence[Action],
    counts: list[int],
    name: str,
    field_number: int,
    encode: Callable[[Any], bytes],
    filler: bytes | None = None,
) -> bytes:
    """One column of a rollout. `filler` stands in where only some actions leave it out."""
    parts, lacking = [], []
    for index, action in enumerate(actions):
        column, count = getattr(action, name), counts[index]
        try:
            if column is None:
                if count:
                    lacking.append(index)
                    parts.append((filler or b"") * count)
            elif columns.length(column) != count:
                raise ValueError(f"{len(column)} entries for {count} keys")
            elif count:
                parts.append(encode(column))
        except _UNSENDABLE as error:
            raise InvalidInputError(f"action {index}, {name}: {error}") from None
    if len(lacking) == len(parts):
        return b""
    if lacking and filler is None:
        raise InvalidInputError(f"action {lacking[0]}: no {name}, though other actions have them")
    return frame(field_number, *parts)


def _indexer(numbering: _Numbering, kind: type) -> Callable[[Any], bytes]:
    def encode(column: Any) -> bytes:
        for item in dict.fromkeys(column):
            if item not in numbering:
                if not isinstance(item, kind):
                    raise TypeError(f"expected {kind.__name__}, not {type(item).__name__}")
                numbering[item] = len(numbering) - 1
        return struct.pack(f"<{len(column)}i", *map(numbering.__getitem__, column))

    return encode
