"""Reads a serialised request into the plain types that the rest of the server trusts."""

from __future__ import annotations

import math

from casi import limits
from casi.errors import InvalidInputError
from casi.v1 import credit_pb2 as pb
from casi.wire.responses import decode_options
from casi_server.credit.snapshot import fingerprint
from casi_server.requests import Mode, Request, check_range, read_run
from casi_server.rpc.parsing import parse_request
from casi_server.rpc.snapshots import Shared, read_snapshot

_MODES = {
    pb.MODE_UNSPECIFIED: Mode.ASSIGN,
    pb.MODE_VALUES: Mode.VALUES,
    pb.MODE_PLAN: Mode.PLAN,
    pb.MODE_COST: Mode.COST,
    pb.MODE_CACHED: Mode.CACHED,
    pb.MODE_POOLS: Mode.POOLS,
}


def decode_request(serialised: memoryview, rpc: object) -> Request:
    """A request that names no stream belongs with the others of its `rpc`."""
    message = parse_request(serialised)
    group, mode = message.group, _MODES.get(message.mode)
    if mode is None:
        raise InvalidInputError(f"unknown mode {message.mode}")
    check_range("the characters of a token", len(message.token), 0, limits.MAX_LABEL_LENGTH)
    options = decode_options(group.options)
    check_range("a group's rollouts", len(group.rollouts), 1, limits.MAX_ROLLOUTS)
    texts, payloads = Shared.of(group.texts, ""), Shared.of(group.payloads, b"")
    rollouts = list(group.rollouts)
    snapshots, advantages, rewards = [], [], []
    for index, rollout in enumerate(rollouts):
        try:
            snapshots.append(read_snapshot(index, rollout, texts, payloads))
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
        run=read_run(message.run),
        stream=message.stream or rpc,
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
