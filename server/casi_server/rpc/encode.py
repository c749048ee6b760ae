"""Writes the service's replies as messages."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from dataclasses import replace

from casi.credit.outcomes import Outcome
from casi.credit.rules import BUILT_IN_OPTIONS
from casi.options import Options
from casi.v1 import credit_pb2 as pb
from casi.wire.requests import encode_options
from casi.wire.responses import encode_error
from casi_server.batches import Batch
from casi_server.outcome_metrics import reward_mismatches
from casi_server.service import Answer, Refusal, Service


def encode_replies(replies: Iterable[Answer | Refusal], defaults: Options) -> list[bytes]:
    """A serialised `AssignResponse` for each request."""
    responses = []
    for reply in replies:
        if isinstance(reply, Refusal):
            responses.append(pb.AssignResponse(token=reply.token, error=encode_error(reply.error)))
        else:
            responses += _results(reply, defaults)
    return [response.SerializeToString() for response in responses]


def encode_description(service: Service) -> pb.DescribeResponse:
    evaluators = [
        pb.EvaluatorDescription(
            name=name,
            kind=each.kind,
            evaluator=each.info.label,
            defaults=_stated(service.defaults, each.uses_top_k),
        )
        for name, each in service.evaluators.items()
    ]
    first = evaluators[0]
    return pb.DescribeResponse(
        defaults=first.defaults,
        evaluator=first.evaluator,
        evaluators=evaluators,
        flags=encode_options(service.flags),
    )


@functools.lru_cache(maxsize=256)
def _stated(options: Options, built_in: bool) -> pb.Options:
    """Without the options that a user's evaluator ignores. The evaluator's name goes apart."""
    left_out = dict.fromkeys(("evaluator", *(() if built_in else BUILT_IN_OPTIONS)))
    return encode_options(replace(Options(**options.given()), **left_out))


def _results(answer: Answer, defaults: Options) -> list[pb.AssignResponse]:
    batch, outcome = answer.batch, answer.outcome
    shared = pb.Result(
        options=_stated(batch.rules.options, batch.rules.built_in),
        defaults=_stated(defaults, batch.rules.built_in),
        evaluator=batch.info.label,
        evaluator_name=batch.evaluator,
    )
    responses = [pb.AssignResponse(token=each.token, result=shared) for each in batch.requests]
    messages = [response.result for response in responses]
    for message, request, calls in zip(messages, batch.requests, batch.calls.tolist(), strict=True):
        message.id, message.evaluator_calls = request.id, calls
    if outcome:
        by_group = outcome.group_stds, outcome.tolerances, reward_mismatches(batch, outcome)
        for message, agreement, *numbers in zip(
            messages, outcome.agreement, *(each.tolist() for each in by_group), strict=True
        ):
            message.group_std, message.tolerance, message.reward_mismatches = numbers
            message.agreement.extend(agreement)
        _fill([messages[group].rollouts.add() for group in batch.groups.tolist()], batch, outcome)
    for position, pool in enumerate(answer.pools):
        ranked = pb.RankedPool(keys=pool.keys, gains=pool.gains)
        messages[batch.groups[position]].rollouts.add(pool=ranked)
    return responses


def _fill(messages: list[pb.RolloutResult], batch: Batch, outcome: Outcome) -> None:
    advantages, credits = outcome.advantages.tolist(), outcome.credits.tolist()
    spans = itertools.starmap(slice, itertools.pairwise(outcome.bounds.tolist()))
    columns = batch.advantages.tolist(), outcome.values.tolist(), outcome.exact.tolist(), spans
    with_credit = batch.mode.gives_advantages
    for message, fingerprint, base, value, exact, actions in zip(
        messages, batch.fingerprints, *columns, strict=True
    ):
        message.value, message.exact = value, exact
        message.base_advantage = base
        message.fingerprint = fingerprint.hex()
        if with_credit:
            message.advantages.extend(advantages[actions])
            message.credits.extend(credits[actions])
            if not exact:
                message.standard_errors.extend(outcome.standard_errors[actions].tolist())
    for position, values in outcome.subset_values.items():
        messages[position].subset_values.extend(values.tolist())
