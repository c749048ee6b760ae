"""Writes a batch's results as messages."""

from __future__ import annotations

import functools
from typing import Any

from casi.errors import CasiError
from casi.options import Options
from casi.v1 import credit_pb2 as pb
from casi.wire.requests import encode_options
from casi.wire.responses import encode_error
from casi_server.batches import Batch
from casi_server.credit.outcomes import Outcome
from casi_server.credit.subsets import Indexes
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
        for group, fields in zip(batch.groups.tolist(), _rollouts(batch, outcome), strict=True):
            messages[group].rollouts.add(**fields)
    return responses


def _rollouts(batch: Batch, outcome: Outcome) -> list[dict[str, Any]]:
    """The fields of each `RolloutResult`."""
    rollouts: list[dict[str, Any]] = [
        {"fingerprint": rollout.fingerprint.hex(), "base_advantage": rollout.advantage}
        for rollout in batch.rollouts
    ]
    assigns = batch.mode == pb.MODE_UNSPECIFIED
    for block, advantages in zip(outcome.blocks, outcome.advantages, strict=True):
        own = [rollouts[position] for position in block.positions.tolist()]
        columns = {"value": block.values, "subset_values": block.subset_values}
        if assigns:
            columns |= {"credits": block.credits, "advantages": advantages}
            columns["standard_errors"] = block.standard_errors
        for fields in own:
            fields["exact"] = block.standard_errors is None
        for name, column in columns.items():
            if column is not None:
                for fields, entry in zip(own, column.tolist(), strict=True):
                    fields[name] = entry
    return rollouts
