"""Encodes groups. The server judges their content; only what cannot be sent is refused here."""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from casi import limits
from casi.errors import InvalidInputError
from casi.groups import Action, Group, Rollout
from casi.options import Options
from casi.v1 import credit_pb2 as pb
from casi.wire.columns import Numbering, epsilon, pack_doubles, pack_keys
from casi.wire.framing import frame_header

_UNSENDABLE = (TypeError, ValueError, OverflowError, AttributeError, RuntimeError, struct.error)
_FIELD_NUMBERS = {
    "keys": pb.Rollout.PACKED_KEYS_FIELD_NUMBER,
    "rank_scores": pb.Rollout.RANK_SCORES_FIELD_NUMBER,
    "values": pb.Rollout.VALUES_FIELD_NUMBER,
    "texts": pb.Rollout.TEXT_INDEXES_FIELD_NUMBER,
    "payloads": pb.Rollout.PAYLOAD_INDEXES_FIELD_NUMBER,
}
_COLUMNS = operator.attrgetter(*_FIELD_NUMBERS)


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
    texts, payloads = Numbering(str), Numbering(bytes)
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


def _rollout(rollout: Rollout, texts: Numbering, payloads: Numbering) -> list[bytes]:
    actions = list(rollout.actions)
    keys, scores, values, *attached = list(zip(*map(_COLUMNS, actions), strict=True)) or [()] * 5
    packed = _column("keys", map(pack_keys, keys))
    counts = list(map(len, keys))
    unscored = _add_optional(packed, "rank_scores", pack_doubles, scores, counts)
    if lacking := _add_optional(packed, "values", pack_doubles, values, counts):
        raise InvalidInputError(f"action {lacking[0]}: no values, though other actions have them")
    _add_optional(packed, "texts", texts.pack, attached[0], counts)
    _add_optional(packed, "payloads", payloads.pack, attached[1], counts)
    header = pb.Rollout(
        advantage=None if rollout.advantage is None else float(rollout.advantage),
        candidate_counts=counts,
        action_keys=[str(action.key) for action in actions],
        value_epsilon=epsilon(*[each for each in values if each is not None]),
    )
    if rollout.reward is not None:
        header.reward = float(rollout.reward)
    if rollout.context:
        header.context.update(rollout.context)
    if turns := _turns(actions):
        header.turns.extend(turns)
    if unscored:
        header.unscored_actions.extend(unscored)
    return _field(pb.Group.ROLLOUTS_FIELD_NUMBER, [header.SerializeToString(), *packed])


def _field(number: int, parts: list[bytes]) -> list[bytes]:
    """Left in parts, so that a group's bytes are copied only once."""
    return [frame_header(number, sum(map(len, parts))), *parts]


def _column(name: str, by_action: Iterator[bytes]) -> list[bytes]:
    parts: list[bytes] = []
    try:
        parts += by_action  # which keeps those before a fault
    except _UNSENDABLE as error:
        raise InvalidInputError(f"action {len(parts)}, {name}: {error}") from None
    return _field(_FIELD_NUMBERS[name], parts)


def _add_optional(
    packed: list[bytes],
    name: str,
    pack: Callable[[Any, int], bytes],
    given: Sequence[Any],
    counts: list[int],
) -> list[int]:
    """Adds the column if any candidate has it, and gives the actions whose candidates lack it."""
    lacking = [index for index, each in enumerate(given) if each is None]
    if len(lacking) == len(given):
        return []
    parts = _column(name, map(pack, given, counts))
    lacking = lacking and [index for index in lacking if counts[index]]
    if len(lacking) + counts.count(0) == len(counts):
        return []
    packed += parts
    return lacking
