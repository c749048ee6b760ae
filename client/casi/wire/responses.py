"""Decodes results, and carries errors in both directions."""

from __future__ import annotations

import functools
from typing import cast

import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet

from casi.errors import BudgetError, CasiError, EvaluatorError, InvalidInputError, UnavailableError
from casi.options import DECLARATIONS, Options
from casi.results import Budget, EvaluatorKind, RankedPool, Result, RolloutResult, ServerInfo
from casi.v1 import credit_pb2 as pb

_ERRORS: dict[pb.ErrorCode.ValueType, type[CasiError]] = {
    pb.ERROR_CODE_INVALID: InvalidInputError,
    pb.ERROR_CODE_EVALUATOR: EvaluatorError,
    pb.ERROR_CODE_BUDGET: BudgetError,
    pb.ERROR_CODE_UNAVAILABLE: UnavailableError,
}


def decode_result(message: pb.Result) -> Result:
    return Result(
        message.id,
        [_rollout(rollout) for rollout in message.rollouts],
        message.group_std,
        message.evaluator_calls,
        decode_options(message.options, message.evaluator_name),
        message.evaluator,
        message.tolerance,
        np.array(message.agreement[:]),
        message.reward_mismatches,
    )


def decode_pools(message: pb.Result) -> list[RankedPool]:
    return [
        RankedPool(
            list(pool.keys),
            np.array(pool.gains, np.float64) if len(pool.gains) == len(pool.keys) else None,
        )
        for pool in (rollout.pool for rollout in message.rollouts)
    ]


def decode_options(message: pb.Options, evaluator_name: str = "") -> Options:
    return _options(message.SerializeToString(), evaluator_name)


def decode_description(message: pb.DescribeResponse) -> ServerInfo:
    by_name = {
        each.name: ServerInfo(
            decode_options(each.defaults), each.evaluator, cast(EvaluatorKind, each.kind)
        )
        for each in message.evaluators
    }
    kind = next((each.kind for each in by_name.values()), None)
    defaults, flags = decode_options(message.defaults), decode_options(message.flags)
    return ServerInfo(defaults, message.evaluator, kind, by_name, flags)


def decode_budget(message: pb.Budget) -> Budget:
    total = message.total if message.HasField("total") else None
    return Budget(message.run, total, message.spent)


def decode_error(message: pb.Error) -> CasiError:
    if message.code == pb.ERROR_CODE_BUDGET:
        return BudgetError(message.message, message.calls_needed, message.calls_left)
    return _ERRORS.get(message.code, CasiError)(message.message)


def encode_error(error: CasiError) -> pb.Error:
    codes = (code for code, kind in _ERRORS.items() if isinstance(error, kind))
    message = pb.Error(code=next(codes, pb.ERROR_CODE_UNSPECIFIED), message=str(error))
    if isinstance(error, BudgetError):
        message.calls_needed, message.calls_left = error.calls_needed, error.calls_left
    return message


@functools.lru_cache(maxsize=256)
def _options(serialised: bytes, evaluator_name: str) -> Options:
    message = pb.Options.FromString(serialised)
    if unknown := UnknownFieldSet(message):
        raise InvalidInputError(f"unknown option, with field number {unknown[0].field_number}")
    given = {
        field.name: value for field, value in message.ListFields() if field.name in DECLARATIONS
    }
    return Options(**{"evaluator": evaluator_name or None, **given})


def _rollout(message: pb.RolloutResult) -> RolloutResult:
    credits = np.array(message.credits[:])  # short columns convert quicker by way of a list
    exact = message.exact
    return RolloutResult(
        np.array(message.advantages[:]),
        message.base_advantage,
        credits,
        np.zeros(len(credits)) if exact else np.array(message.standard_errors[:]),
        exact,
        message.value,
        np.array(message.subset_values, np.float64) if message.subset_values else None,
        message.fingerprint,
    )
