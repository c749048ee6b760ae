"""Encodes groups. The server judges their content; only what cannot be sent is refused here."""

from __future__ import annotations

import functools
import itertools
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from casi import limits
from casi.errors import InvalidInputError
from casi.groups import Action, Group, Rollout
from casi.options import Options
from casi.v1 import credit_pb2 as pb
from casi.wire import columns
from casi.wire.framing import frame_header

_UNSENDABLE = (TypeError, ValueError, OverflowError, AttributeError, RuntimeError, struct.error)
_COLUMNS = operator.attrgetter("keys", "rank_scores", "values", "texts", "payloads")

_T = TypeVar("_T")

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
        rollouts = []
        for index, rollout in enumerate(group.rollouts):
            place = f"rollout {index}"
            rollouts += _rollout(rollout, texts, payloads)
        place = "the group's id, query, context or options"
        if not isinstance(group.options, Options):
            raise TypeError(f"options must be casi.Options, not {type(group.options).__name__}")
        header = pb.Group(
            id=str(group.id),
            query=group.query,
            context=group.context,
            options=encode_options(group.options),
            texts=list(texts)[1:],
            payloads=list(payloads)[1:],
        ).SerializeToString()
    except InvalidInputError as error:
        raise InvalidInputError(f"{place}, {error}") from None
    except _UNSENDABLE as error:
        raise InvalidInputError(f"{place}: {error}") from None
    body = _field(pb.AssignRequest.GROUP_FIELD_NUMBER, [header, *rollouts])
    if (size := sum(map(len, body))) > limits.MAX_GROUP_BYTES:
        raise InvalidInputError(
            f"the group takes {size:,} bytes; the limit is {limits.MAX_GROUP_BYTES:,}"
        )
    envelope = pb.AssignRequest(token=token, run=run, mode=mode, stream=stream)
    return b"".join([envelope.SerializeToString(), *body])


def encode_stream_request(requests: Iterable[bytes]) -> bytes:
    """A serialised `AssignStreamRequest`, from serialised requests."""
    parts: list[bytes] = []
    for request in requests:
        parts += frame_header(pb.AssignStreamRequest.REQUESTS_FIELD_NUMBER, len(request)), request
    return b"".join(parts)


@functools.lru_cache(maxsize=256)
def encode_options(options: Options) -> pb.Options:
    """A shared message: copy it, do not change it."""
    given = options.given()
    if "seed" in given:
        given["seed"] = (given["seed"] + 2**63) % 2**64 - 2**63
    return pb.Options(**given)


def _turns(actions: list[Action]) -> list[int] | None:
    turns: list[Any] = [action.turn for action in actions]
    if turns.count(None) == len(turns):
        return None
    for index, turn in enumerate(turns):
        if turn is None:
            raise InvalidInputError(f"action {index}: no turn, though other actions have one")
        if isinstance(turn, bool) or not hasattr(turn, "__index__") or not 0 <= turn < 2**32:
            raise InvalidInputError(
                f"action {index}: turn must be an integer from 0 to 2**32 - 1, not {turn!r:.80}"
            )
    return list(map(operator.index, turns))


def _rollout(rollout: Rollout, texts: _Numbering, payloads: _Numbering) -> list[bytes]:
    actions = list(rollout.actions)
    keys, scores, values, *attached = list(zip(*map(_COLUMNS, actions), strict=True)) or [()] * 5
    counts = _read("keys", columns.lengths, keys)
    packed = _field(pb.Rollout.PACKED_KEYS_FIELD_NUMBER, _read("keys", columns.pack_keys, keys))
    header = pb.Rollout(
        advantage=None if rollout.advantage is None else float(rollout.advantage),
        candidate_counts=counts,
        action_keys=[str(action.key) for action in actions],
    )
    if rollout.reward is not None:
        header.reward = float(rollout.reward)
    if rollout.context:
        header.context.update(rollout.context)
    if turns := _turns(actions):
        header.turns.extend(turns)

    whole, lacking = _filled("rank_scores", scores, counts, 0.0)
    packed.extend(
        _field(
            pb.Rollout.RANK_SCORES_FIELD_NUMBER, _read("rank_scores", columns.pack_doubles, whole)
        )
    )
    if lacking:
        header.unscored_actions.extend(lacking)

    whole, lacking = _filled("values", values, counts, 0.0)
    if whole and lacking:
        raise InvalidInputError(f"action {lacking[0]}: no values, though other actions have them")
    packed.extend(
        _field(pb.Rollout.VALUES_FIELD_NUMBER, _read("values", columns.pack_doubles, whole))
    )
    header.value_epsilon = columns.epsilon(*whole)

    if set(map(type, itertools.chain(*attached))) - {type(None)}:
        for name, number, given, pack in (
            ("texts", pb.Rollout.TEXT_INDEXES_FIELD_NUMBER, attached[0], _indexer(texts, str)),
            (
                "payloads",
                pb.Rollout.PAYLOAD_INDEXES_FIELD_NUMBER,
                attached[1],
                _indexer(payloads, bytes),
            ),
        ):
            packed.extend(_field(number, _read(name, pack, _filled(name, given, counts, None)[0])))
    return _field(pb.Group.ROLLOUTS_FIELD_NUMBER, [header.SerializeToString(), *packed])


def _field(number: int, parts: list[bytes]) -> list[bytes]:
    """Left in parts, so that a group's bytes are copied only once."""
    return [frame_header(number, sum(map(len, parts))), *parts]


def _read(name: str, read: Callable[[Sequence[Any]], _T], given: Sequence[Any]) -> _T:
    """Reads all the actions' columns at once, and only on a fault looks for whose it is."""
    try:
        return read(given)
    except _UNSENDABLE:
        for index, column in enumerate(given):
            try:
                read([column])
            except _UNSENDABLE as error:
                raise InvalidInputError(f"action {index}, {name}: {error}") from None
        raise


def _filled(
    name: str, given: Sequence[Any], counts: list[int], filler: object
) -> tuple[Sequence[Any], list[int]]:
    """A column for each action, or for none; and the actions with candidates that left it out."""
    lacking = []
    if type(None) in map(type, given):
        lacking = [index for index, each in enumerate(given) if each is None and counts[index]]
        given = [
            [filler] * n if each is None else each for each, n in zip(given, counts, strict=True)
        ]
    if (lengths := _read(name, columns.lengths, given)) != counts:
        index = list(map(operator.eq, lengths, counts)).index(False)
        raise InvalidInputError(
            f"action {index}, {name}: {lengths[index]} entries for {counts[index]} keys"
        )
    return () if len(lacking) + counts.count(0) == len(counts) else given, lacking


def _indexer(numbering: _Numbering, kind: type) -> Callable[[Sequence[Any]], list[bytes]]:
    def pack(given: Sequence[Any]) -> list[bytes]:
        items = list(itertools.chain(*given))
        for item in dict.fromkeys(items):
            if item not in numbering:
                if not isinstance(item, kind):
                    raise TypeError(f"expected {kind.__name__}, not {type(item).__name__}")
                numbering[item] = len(numbering) - 1
        return [struct.pack(f"<{len(items)}i", *map(numbering.__getitem__, items))]

    return pack
