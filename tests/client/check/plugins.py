"""Evaluators and scorers that keep their promises, and ones that each break one."""

import itertools
import random

import numpy as np

from casi.evaluators import TryAgain, TryLater


class Honest:
    version = "1"
    depth = 3
    uses_query = uses_context = False

    def evaluate(self, pools):
        print("a plug-in may print")
        return [self.answer(pool) for pool in pools]

    def answer(self, pool):
        return dict(zip(pool.keys[:3], pool.values[:3], strict=False))


class Totals(Honest):
    def answer(self, pool):
        return pool.values[:3].sum()


class Random(Honest):
    def answer(self, pool):
        return pool.values[:3].sum() + random.random()


class Rounding(Honest):
    def __init__(self, tolerance=None):
        self.tolerance = tolerance

    def answer(self, pool):
        return pool.values[:3].sum() * (1 + 1e-4 * random.random())


class Normalised(Totals):
    def evaluate(self, pools):
        totals = np.array(super().evaluate(pools))
        return totals - totals.mean()


class Positional(Totals):
    def evaluate(self, pools):
        return [total + place for place, total in enumerate(super().evaluate(pools))]


class Deeper(Honest):
    def answer(self, pool):
        return pool.values.sum()


class ReadsQuery(Honest):
    def answer(self, pool):
        return len(pool.query)


class ReadsContext(Honest):
    def answer(self, pool):
        return len(pool.context)


class NotANumber(Honest):
    def answer(self, pool):
        return float("nan")


class Raises(Honest):
    def answer(self, pool):
        return pool.context["auction"]


class Drifting(Honest):
    _versions = itertools.count()
    version = property(lambda self: str(next(self._versions)))


class Limited(Honest):
    """Turns away every other call."""

    _calls = itertools.count()

    def answer(self, pool):
        return super().answer(pool) if next(self._calls) % 2 else TryLater(0.001)


class Flaky(Limited):
    def answer(self, pool):
        return Honest.answer(self, pool) if next(self._calls) else TryAgain("timed out")


class Exhausted(Honest):
    def answer(self, pool):
        return TryLater(3600, "no tokens left")


class Choosy(Honest):
    def answer(self, pool):
        return TryLater(0.01, "too large", alone=True)


class Table:
    version = "1"

    def evaluate_table(self, table):
        return table.values[table.rows]


class SumsItsPadding(Table):
    def evaluate_table(self, table):
        return (1 + table.values[table.rows]).sum(axis=1)


class Scorer:
    version = "1"
    provides = "value"
    uses_context = False
    max_batch_size = 5

    async def score(self, candidates):
        assert len(candidates) <= self.max_batch_size
        return [len(each.text) - len(each.query) for each in candidates]


class RandomScorer(Scorer):
    def score(self, candidates):
        return [random.random() for _ in candidates]
