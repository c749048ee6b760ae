"""Starts the evaluators and scorers that the flags name."""

from __future__ import annotations

from contextlib import AsyncExitStack

from casi.errors import InvalidInputError
from casi.plugins.runners import open_runner
from casi_server.evaluators import builtin
from casi_server.evaluators.base import ServedEvaluator
from casi_server.evaluators.scorer import ScorerEvaluator
from casi_server.evaluators.user import UserEvaluator
from casi_server.offload import Offload
from casi_server.settings import Settings
from casi_server.store.storage import Storage


async def open_evaluators(
    settings: Settings, storage: Storage, offload: Offload, stack: AsyncExitStack
) -> dict[str, ServedEvaluator]:
    """By name, in the order given. The built-in one is always there: last, unless named."""
    built_in = builtin.BuiltInEvaluator(storage, offload)
    evaluators: dict[str, ServedEvaluator] = {}
    for kind, name, spec, flags in settings.served:
        if spec == builtin.NAME and name in (None, builtin.NAME):
            evaluators[spec] = built_in
            continue
        runner = await stack.enter_async_context(
            open_runner(
                kind,
                spec,
                getattr(flags, f"{kind}_settings"),
                repeats=flags.repeats,
                concurrency=flags.evaluator_concurrency,
                timeout=flags.evaluator_timeout,
                credentials=flags.credentials,
            )
        )
        name = name or runner.info.name
        if name in evaluators or name == builtin.NAME:
            raise InvalidInputError(
                f"two evaluators are named {name!r}: tell them apart with --{kind} NAME=SPEC"
            )
        build = UserEvaluator if kind == "evaluator" else ScorerEvaluator
        evaluators[name] = evaluator = build(
            name, runner, storage, offload, batch_size=flags.batch_size, repeats=flags.repeats
        )
        await stack.enter_async_context(evaluator.running())
    return evaluators | {builtin.NAME: built_in}
