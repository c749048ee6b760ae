"""The calls to try: those that a server makes for the user's groups, or for made-up ones."""

from __future__ import annotations

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from casi.client import Client
from casi.errors import CasiError, InvalidInputError
from casi.files import Entry
from casi.groups import Action, Group, Rollout
from casi.options import Options
from casi.pools import Candidate, Pool

_PER_GROUP = 4
_LONGEST_MADE_UP = 3000  # candidates of one action
_THINGS = ["bridge", "library", "ferry", "mill", "tunnel", "theatre"]
_PLACES = ["Orla", "Velm", "Tarsk", "Brenna", "Koster"]


def sample_calls(
    entries: Callable[[Client], Iterable[Entry]], count: int, provides: Sequence[str]
) -> list[Pool]:
    """Up to `count` pools, a few from each of the first groups. A scorer's hold one candidate.

    A private server builds them, for a stand-in that only takes notes, so they are a run's own.
    """
    recorder = _Recorder(provides)
    rng = random.Random(0)
    stand_in: dict[str, Any] = {"scorer" if provides else "evaluator": recorder}
    with Client.local(**stand_in) as client:
        by_group = []
        for entry in entries(client):
            try:
                client.assign(_cut_down(entry.content))
            except CasiError as error:
                raise InvalidInputError(entry.locate(error)) from None
            if seen := recorder.take():
                rng.shuffle(seen)
                longest = max(seen, key=lambda pool: len(pool.keys))
                by_group.append([longest, *(pool for pool in seen if pool is not longest)][:count])
            if len(by_group) * _PER_GROUP >= count <= sum(map(len, by_group)):
                break
    if not by_group:
        raise InvalidInputError("the groups have no candidates to try")
    in_turns = itertools.chain(*itertools.zip_longest(*by_group))
    picked = set(itertools.islice(filter(None, in_turns), count))
    return [pool for pool in itertools.chain(*by_group) if pool in picked]


def _cut_down(content: Group | CasiError) -> Group:
    """Leave-one-out on a few rollouts gives long pools and shorter ones, at little cost."""
    if isinstance(content, CasiError):
        raise content
    rollouts = [dataclasses.replace(each, advantage=0.0) for each in content.rollouts[:8]]
    options = Options(backend="pr_rerun", method="loo", max_evaluations=4096).over(content.options)
    options = dataclasses.replace(options, evaluator=None, top_k=None, discount=None)
    return dataclasses.replace(content, rollouts=rollouts, options=options)


class _Recorder:
    name = "check"

    def __init__(self, provides: Sequence[str]) -> None:
        self.provides = provides
        self._seen: list[Pool] = []

    def take(self) -> list[Pool]:
        seen, self._seen = self._seen, []
        return seen

    def evaluate(self, pools: list[Pool]) -> list[float]:
        self._seen += pools
        return [0.0] * len(pools)

    def score(self, candidates: list[Candidate]) -> list[float]:
        return self.evaluate(list(map(_alone, candidates)))


def _alone(each: Candidate) -> Pool:
    texts = None if each.text is None else [each.text]
    payloads = None if each.payload is None else [each.payload]
    return Pool(each.query, each.context, [each.key], np.zeros(1), None, texts, payloads)


def made_up_groups(depth: int) -> Iterator[Entry]:
    """Endless questions, with the answer in the context, whose pools are longer than `depth`."""
    rng = random.Random(0)
    subjects = [f"the {place} {thing}" for place in _PLACES for thing in _THINGS]
    length = min(max(6, depth + 2), _LONGEST_MADE_UP)
    for number in itertools.count():
        subject, year = rng.choice(subjects), str(rng.randrange(1850, 2000))
        scores = [rng.random() for _ in range(2 * length)]
        values = [float(rng.randrange(3)) for _ in scores]
        texts = [_passage(rng, value, subject, year, rng.choice(subjects)) for value in values]
        actions = []
        for action in range(3):
            found = sorted(rng.sample(range(len(scores)), length), key=scores.__getitem__)[::-1]
            keys = [str(number * len(scores) + row) for row in found]
            columns: Any = ([column[row] for row in found] for column in (scores, values, texts))
            actions.append(Action(f"search {action}", keys, *columns))
        query = f"When did {subject} open?"
        group = Group([Rollout(actions)], query=query, context={"answer": year})
        yield Entry(group, "", "a made-up group")


def _passage(rng: random.Random, value: float, subject: str, year: str, other: str) -> str:
    if value == 2:
        return f"{rng.randrange(2, 900)} guests came to see {subject} open in {year}."
    return f"Some {rng.randrange(2, 900)} people visit {subject if value else other} each day."
