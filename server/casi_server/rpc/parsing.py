"""Parses one request at a time, so that a broken or outsized one harms no other."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from casi import limits
from casi.errors import InvalidInputError
from casi.v1 import credit_pb2 as pb
from casi.wire.framing import frames

_SMALL_BYTES = 2**18
_ENVELOPE_BYTES = 4096  # a token, a run and a mode
_BY_ACTION = (
    pb.Rollout.CANDIDATE_COUNTS_FIELD_NUMBER,
    pb.Rollout.UNSCORED_ACTIONS_FIELD_NUMBER,
    pb.Rollout.TURNS_FIELD_NUMBER,
)


def parse_request(serialised: memoryview) -> pb.AssignRequest:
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


def labels_of(serialised: memoryview) -> tuple[str, str, str]:
    """The token, run and group id of a request that may not parse."""
    token = _text(serialised, pb.AssignRequest.TOKEN_FIELD_NUMBER)
    run = _text(serialised, pb.AssignRequest.RUN_FIELD_NUMBER)
    group = _first(serialised, pb.AssignRequest.GROUP_FIELD_NUMBER)
    return token, run, _text(group, pb.Group.ID_FIELD_NUMBER)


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
            if sum(len(each) for number, each in counted(rollout) if number in _BY_ACTION) > 2**12:
                raise InvalidInputError(
                    f"a rollout's actions pass the limit of {limits.MAX_ACTIONS}"
                )


def _first(message: memoryview, field_number: int) -> memoryview:
    """Looks only at the first fields, where every encoder puts the labels."""
    with contextlib.suppress(DecodeError):
        for number, content in itertools.islice(frames(message), 8):
            if number == field_number:
                return content
    return message[:0]


def _text(message: memoryview, field_number: int) -> str:
    return str(_first(message, field_number), errors="replace")
