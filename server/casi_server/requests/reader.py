"""Reads a request into types that the rest of the server trusts."""

from __future__ import annotations

import functools
import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from casi import limits
from casi.errors import InvalidInputError
from casi.options import Options
from casi.v1 import credit_pb2 as pb
from casi.wire.responses import decode_options
from casi_server.credit.cost import candidates_that_count, work
from casi_server.credit.rules import BUILT_IN_TOLERANCE, OptionsInForce, Rules
from casi_server.credit.snapshot import (
    Snapshot,
    fingerprint,
)
from casi_server.evaluators.questions import Identity
from casi_server.requests.parsing import parse_request
from casi_server.requests.prompts import Prompt
from casi_server.requests.snapshots import Shared, check_range, read_snapshot

DEFAULT_RUN = "default"
BUILT_IN_OPTIONS = ("top_k", "discount")


@dataclass(slots=True)
class Rollout:
    snapshot: Snapshot
    fingerprint: bytes
    advantage: float
    reward: float | None
    prompt: Prompt
    """Empty unless the evaluator or scorer sees it."""
    scope: bytes
    """A digest of what its values depend on, besides the fingerprint and the options."""


@dataclass(slots=True)
class Request:
    token: str
    id: str
    run: str
    mode: pb.Mode.ValueType
    identity: Identity
    rules: Rules
    rollouts: list[Rollout]
    work: int
    size: int
    """In bytes, as it arrived."""


@dataclass(frozen=True)
class Reader:
    """Reads requests for a server with these defaults, and this evaluator or scorer."""

    defaults: OptionsInForce
    identity: Identity
    built_in: bool

    def read(self, serialised: memoryview) -> Request:
        message = parse_request(serialised)
        group, mode = message.group, message.mode
        if mode not in (pb.MODE_UNSPECIFIED, pb.MODE_VALUES, pb.MODE_PLAN):
            raise InvalidInputError(f"unknown mode {mode}")
        check_range("the characters of a token", len(message.token), 0, limits.MAX_LABEL_LENGTH)
        rules = _rules(self, decode_options(group.options), mode == pb.MODE_VALUES)
        check_range("a group's rollouts", len(group.rollouts), 1, limits.MAX_ROLLOUTS)
        texts = Shared.of(group.texts, "")
        payloads = Shared.of(group.payloads, b"")
        prompt = Prompt.of(group.query if self.identity.uses_query else "")
        if self.identity.uses_context:
            prompt = prompt.overlaid(group.context)
        rollouts = []
        for index, rollout in enumerate(group.rollouts):
            try:
                snapshot = read_snapshot(index, rollout, texts, payloads)
                rollouts.append(self._rollout(snapshot, rollout, prompt, mode))
            except InvalidInputError as error:
                raise InvalidInputError(f"rollout {index}: {error}") from None
            self._check_columns(snapshot, rules)
        run, expected = read_run(message.run), _expected_work(rollouts, rules)
        return Request(
            message.token,
            group.id,
            run,
            mode,
            self.identity,
            rules,
            rollouts,
            expected,
            len(serialised),
        )

    def _rollout(
        self, snapshot: Snapshot, message: pb.Rollout, prompt: Prompt, mode: int
    ) -> Rollout:
        advantage = message.advantage
        if not advantage and mode == pb.MODE_UNSPECIFIED and not message.HasField("advantage"):
            raise InvalidInputError("the advantage is missing")
        if not math.isfinite(advantage):
            raise InvalidInputError(f"the advantage must be finite, not {advantage}")
        reward = message.reward if message.HasField("reward") else None
        if reward is not None and not math.isfinite(reward):
            raise InvalidInputError(f"the reward must be finite, not {reward}")
        if self.identity.uses_context:
            prompt = prompt.overlaid(message.context)
        return Rollout(snapshot, fingerprint(snapshot), advantage, reward, prompt, prompt.digest)

    def _check_columns(self, snapshot: Snapshot, rules: Rules) -> None:
        if not snapshot.packed_keys:
            return
        provided = self.identity.provides
        if self.built_in and snapshot.values is None and "value" not in provided:
            raise InvalidInputError(
                f"{snapshot.action_place(int(np.flatnonzero(snapshot.counts)[0]))}: the built-in "
                "evaluator needs a value for every candidate"
            )
        unranked = snapshot.unscored and rules.options.fusion != "rrf"
        if unranked and "rank_score" not in provided:
            raise InvalidInputError(
                f"{snapshot.action_place(snapshot.unscored[0])}: every candidate needs a "
                'rank_score, unless fusion is "rrf", which can go by list order'
            )


def read_run(name: str) -> str:
    check_range("the characters of a run's name", len(name), 0, limits.MAX_LABEL_LENGTH)
    return name or DEFAULT_RUN


@functools.lru_cache(maxsize=256)
def _rules(reader: Reader, given: Options, values_only: bool) -> Rules:
    options = given.over(reader.defaults)
    if values_only:
        options = replace(options, method="broadcast", return_subset_values=False)
    if reader.built_in:
        scored = "value" in reader.identity.provides
        tolerance = reader.identity.tolerance if scored else BUILT_IN_TOLERANCE
        return Rules(options, True, options.top_k, tolerance)
    if ignored := given.given().keys() & BUILT_IN_OPTIONS:
        raise InvalidInputError(
            f"option {min(ignored)} belongs to the built-in evaluator, and "
            f"{reader.identity.label} would ignore it; leave it out"
        )
    return Rules(options, False, reader.identity.depth, reader.identity.tolerance)


def _expected_work(rollouts: list[Rollout], rules: Rules) -> int:
    """Refuses sizes past a limit. The work is a guess, until `plan_batch` has the tables."""
    actions = [len(rollout.snapshot.counts) for rollout in rollouts]
    entries = sum([sum(rollout.snapshot.counts) for rollout in rollouts])
    check_range("a group's candidates", entries, 0, limits.MAX_GROUP_CANDIDATES)
    most, listed = max(actions), entries // len(rollouts)
    if rules.options.return_subset_values:
        check_range("with return_subset_values, the actions", most, 0, limits.MAX_EXACT_ACTIONS)
        returned = sum(1 << count for count in actions)
        check_range("a group's returned subset values", returned, 0, limits.MAX_RETURNED_SUBSETS)
    counting = candidates_that_count(most, listed, rules)
    alike = Counter(rollout.snapshot.split_turns() for rollout in rollouts)
    return sum(count * work(turns, listed, counting, rules) for turns, count in alike.items())
