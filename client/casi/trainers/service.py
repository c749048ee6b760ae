"""Sends a step's groups to the service, with the options and the pools that suit a trainer."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Sequence

from casi.client import Client
from casi.errors import CasiError, InvalidInputError
from casi.groups import Group, Rollout
from casi.options import Options
from casi.results import EvaluatorKind, Result, ServerInfo
from casi.retrieval import sendable
from casi.tokens.pools import as_read
from casi.trainers.agents import has_turns
from casi.trainers.budget import BudgetWait
from casi.trainers.record import Record
from casi.trainers.trust import with_trainer_defaults

_logger = logging.getLogger(__name__)


class JobService:
    """The service as one job uses it. The arguments are those of `Shaper`."""

    def __init__(
        self,
        client: Client,
        options: Options,
        has_finder: bool,
        fall_back_on: type[CasiError] | tuple[type[CasiError], ...],
        wait_for_budget: float,
    ) -> None:
        self._client, self._options, self._has_finder = client, options, has_finder
        self._fall_back_on = fall_back_on
        self._budget = BudgetWait(wait_for_budget, client.run)
        self._in_force: dict[Options, Options] = {}
        self._calls_reported = client.evaluator_calls
        self._rewards_are_values = self._has_lacked_a_query = False

    def values(self, groups: Sequence[Group]) -> list[float]:
        self._rewards_are_values = True
        sent = [self._sent(self._prepared(group)) for group in groups]
        values: list[float] = []
        replies = self._budget.ask(self._client.stream_values, sent)
        for group, reply in zip(sent, replies, strict=True):
            if isinstance(reply, CasiError):
                raise _naming(group, reply)
            values.extend(reply.tolist())
        return values

    def credit(
        self, groups: list[Group], record: Record | None, are_scores: bool
    ) -> tuple[list[Result | None], list[int]]:
        """The groups' results (None to fall back), and their places in the record."""
        replies: list[Result | CasiError] = []
        try:
            groups = [self._prepared(group, are_scores) for group in groups]
        except CasiError as error:  # the service was asked about its evaluator
            replies = [error] * len(groups)
        # Recorded first, so that a group that fails can be looked at.
        offsets = record.add_groups(list(map(sendable, groups))) if record else []
        replies = replies or self._budget.ask(self._client.stream, list(map(self._sent, groups)))
        for group, reply in zip(groups, replies, strict=True):
            if isinstance(reply, CasiError) and not isinstance(reply, self._fall_back_on):
                raise _naming(group, reply)
        if failures := [reply for reply in replies if isinstance(reply, CasiError)]:
            message = "%d of %d groups keep their plain advantages: %r"
            _logger.warning(message, len(failures), len(groups), failures[-1])
        return [each if isinstance(each, Result) else None for each in replies], offsets

    def new_calls(self) -> int:
        """Since the last step. The client counts those for `values` too, which are often all."""
        before, self._calls_reported = self._calls_reported, self._client.evaluator_calls
        return self._calls_reported - before

    def _prepared(self, group: Group, are_scores: bool = False) -> Group:
        """A copy with the options in force, and for an agent, with a pool of all that it read."""
        group = dataclasses.replace(group, options=self._with_defaults(group.options))
        if not self._is_agent(group):
            return group
        kind = self._kind(group)
        if kind == "builtin":
            actions = [action for rollout in group.rollouts for action in rollout.actions]
            if any(each.values is None and len(each.keys) for each in actions):
                raise InvalidInputError(
                    "nothing says what a passage is worth; give `labels`, such as "
                    "casi.HoldsAnswer(answers), or use a scorer or an evaluator"
                )
        elif are_scores:
            raise InvalidInputError(
                f"`scores` need the built-in evaluator, but the server would use its {kind}"
            )
        elif not (group.query or group.context or self._has_lacked_a_query):
            self._has_lacked_a_query = True
            message = "The %s is given an empty query; pass `query`, or rows that hold the prompt"
            _logger.warning(message, kind)
        return as_read(group, kind != "evaluator", keep_scores=self._has_finder)

    def _sent(self, prepared: Group) -> Group:
        """Takes out of an agent's copy what only the record needs.

        Its reward is for its answer, so one that is not v(all) is no mismatch. Its texts are long,
        and the built-in evaluator does not read them.
        """
        if self._is_agent(prepared):
            is_builtin = self._kind(prepared) == "builtin"
            for rollout in prepared.rollouts:
                rollout.reward = rollout.reward if self._rewards_are_values else None
                for action in rollout.actions if is_builtin else ():
                    action.texts = action.payloads = None
        return sendable(prepared)

    def _with_defaults(self, given: Options) -> Options:
        if given not in self._in_force:
            options = given.over(self._options)
            if not (options.backend or options.method):
                options = with_trainer_defaults(options, self._server.flags)
            self._in_force[given] = options
        return self._in_force[given]

    def _is_agent(self, group: Group) -> bool:
        return not self._has_finder or has_turns(group)

    def _kind(self, group: Group) -> EvaluatorKind | None:
        return self._server.evaluators.get(group.options.evaluator or "", self._server).kind

    @functools.cached_property
    def _server(self) -> ServerInfo:
        # A plan costs no call, and waits out an outage for as long as a step does.
        self._client.plan(Group([Rollout([], 0.0)], options=Options(evaluator="builtin")))
        return self._client.describe()


def _naming(group: Group, error: CasiError) -> CasiError:
    """The same error, saying which of the step's groups it is about."""
    if group.id:
        error.args = (f"group {group.id!r:.80}: {error}",)
    return error
