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


def parse_request(serialised: memoryview) -> pb.AssignRequest:
    if len(serialised) > limits.MAX_GROUP_BYTES + _ENVELOPE_BYTES:
        raise InvalidInputError(
            f"the group takes {len(serialised):,} bytes; the limit is {limits.MAX_GROUP_BYTES:,}"
        )
    try:
        if len(serialised) > _SMALL_BYTES:
            _check_rollout_count(serialised)
        return pb.AssignRequest.FromString(serialised)  # type: ignore[arg-type]
    except DecodeError as error:
        raise InvalidInputError(f"the request is not a valid AssignRequest: {error}") from None


def labels_of(serialised: memoryview) -> tuple[str, str, str]:
    """The token, run and group id of a request that may not parse."""
    token = _text(serialised, pb.AssignRequest.TOKEN_FIELD_NUMBER)
    run = _text(serialised, pb.AssignRequest.RUN_FIELD_NUMBER)
    group = _first(serialised, pb.AssignRequest.GROUP_FIELD_NUMBER)
    return token, run, _text(group, pb.Group.ID_FIELD_NUMBER)


def _check_rollout_count(serialised: memoryview) -> None:
    """Before parsing, because an empty rollout takes a hundred times its size once parsed."""
    rollouts = (
        rollout
        for group in _contents(serialised, pb.AssignRequest.GROUP_FIELD_NUMBER)
        for rollout in _contents(group, pb.Group.ROLLOUTS_FIELD_NUMBER)
    )
    for _ in itertools.islice(rollouts, limits.MAX_ROLLOUTS, None):
        raise InvalidInputError(f"a group's rollouts pass the limit of {limits.MAX_ROLLOUTS}")


def _contents(message: memoryview, field_number: int) -> Iterator[memoryview]:
    return (content for number, content in frames(message) if number == field_number)


def _first(message: memoryview, field_number: int) -> memoryview:
    """Looks only at the first fields, where every encoder puts the labels."""
    with contextlib.suppress(DecodeError):
        for number, content in itertools.islice(frames(message), 8):
            if number == field_number:
                return content
    return message[:0]


def _text(message: memoryview, field_number: int) -> str:
    return str(_first(message, field_number), errors="replace")
