"""Writes a batch's results as messages."""

from __future__ import annotations

import functools
import itertools

from casi.errors import CasiError
from casi.options import Options
from casi.v1 import credit_pb2 as pb
from casi.wire.responses import encode_error, encode_stated_options
from casi_server.batches import Batch
from casi_server.credit.outcomes import Outcome
from casi_server.credit.subsets import Indexes
from casi_server.requests.reader import BUILT_IN_OPTIONS


@functools.lru_cache(maxsize=256)
def stated_options(options: Options, built_in: bool) -> pb.Options:
    """The options as a result states them: without those that a user's evaluator ignores."""
    ignored = () if built_in else BUILT_IN_OPTIONS
    given = {name: value for name, value in options.given().items() if name not in ignored}
    return encode_stated_options(Options(**given))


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
        _fill(rollouts, batch, outcome)
    return responses


def _fill(messages: list[pb.RolloutResult], batch: Batch, outcome: Outcome) -> None:
    advantages, credits = outcome.advantages.tolist(), outcome.credits.tolist()
    spans = itertools.starmap(slice, itertools.pairwise(outcome.bounds.tolist()))
    columns = outcome.values.tolist(), outcome.exact.tolist(), spans
    for message, rollout, value, exact, actions in zip(
        messages, batch.rollouts, *columns, strict=True
    ):
        message.value, message.exact = value, exact
        message.base_advantage = rollout.advantage
        message.fingerprint = rollout.fingerprint.hex()
        if batch.mode == pb.MODE_UNSPECIFIED:
            message.advantages.extend(advantages[actions])
            message.credits.extend(credits[actions])
            if not exact:
                message.standard_errors.extend(outcome.standard_errors[actions].tolist())
    for position, values in outcome.subset_values.items():
        messages[position].subset_values.extend(values.tolist())
