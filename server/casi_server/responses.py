"""Writes a batch's results as messages."""

from __future__ import annotations

import functools

import numpy as np

from casi.errors import CasiError
from casi.options import Options
from casi.v1 import credit_pb2 as pb
from casi.wire.framing import frame_header
from casi.wire.requests import encode_options
from casi.wire.responses import encode_error
from casi_server.batches import Batch
from casi_server.credit.outcomes import Credited, Outcome
from casi_server.credit.subsets import Floats, Indexes
from casi_server.requests.reader import BUILT_IN_OPTIONS


@functools.lru_cache(maxsize=256)
def stated_options(options: Options, built_in: bool) -> pb.Options:
    """The options as a result states them: without those that a user's evaluator ignores."""
    ignored = () if built_in else BUILT_IN_OPTIONS
    given = {name: value for name, value in options.given().items() if name not in ignored}
    return encode_options(Options(**given))


def refusal(token: str, error: CasiError) -> pb.AssignResponse:
    return pb.AssignResponse(token=token, error=encode_error(error))


def results(
    batch: Batch, defaults: Options, calls: Indexes, outcome: Outcome | None
) -> list[pb.AssignResponse]:
    """A response for each request. Without an outcome, they give only the calls."""
    rules = batch.rules
    shared = pb.Result(
        options=stated_options(rules.options, rules.built_in),
        defaults=stated_options(defaults, rules.built_in),
        evaluator=batch.identity.label,
    )
    responses = [pb.AssignResponse(token=each.token, result=shared) for each in batch.requests]
    messages = [response.result for response in responses]
    for message, request, count in zip(messages, batch.requests, calls.tolist(), strict=True):
        message.id, message.evaluator_calls = request.id, count
    if outcome:
        for message, std in zip(messages, outcome.group_stds.tolist(), strict=True):
            message.group_std = std
        rollouts = [messages[group].rollouts.add() for group in batch.groups.tolist()]
        for block, advantages in zip(outcome.blocks, outcome.advantages, strict=True):
            _fill(rollouts, batch, block, advantages)
    return responses


def _fill(
    messages: list[pb.RolloutResult], batch: Batch, block: Credited, advantages: Floats
) -> None:
    """Writes a block's rollouts."""
    columns = {pb.RolloutResult.SUBSET_VALUES_FIELD_NUMBER: block.subset_values}
    if batch.mode == pb.MODE_UNSPECIFIED:
        columns[pb.RolloutResult.ADVANTAGES_FIELD_NUMBER] = advantages
        columns[pb.RolloutResult.CREDITS_FIELD_NUMBER] = block.credits
        columns[pb.RolloutResult.STANDARD_ERRORS_FIELD_NUMBER] = block.standard_errors
    framed = _framed_rows(columns, len(advantages))
    for position, value, row in zip(
        block.positions.tolist(), block.values.tolist(), framed, strict=True
    ):
        message, rollout = messages[position], batch.rollouts[position]
        message.MergeFromString(row)
        message.value = value
        message.exact = block.standard_errors is None
        message.base_advantage = rollout.advantage
        message.fingerprint = rollout.fingerprint.hex()


def _framed_rows(columns: dict[int, Floats | None], count: int) -> list[bytes]:
    """For each row, its packed field from each column, by field number."""
    parts = [np.empty((count, 0), np.uint8)]
    for number, rows in columns.items():
        if rows is not None:
            header = np.frombuffer(frame_header(number, 8 * rows.shape[1]), np.uint8)
            parts.append(header[None].repeat(count, axis=0))
            parts.append(rows.astype("<f8", order="C").view(np.uint8))
    return [row.tobytes() for row in np.concatenate(parts, axis=1)]
