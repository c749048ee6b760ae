"""The tasks: a kind of prompt, how the searches' results are merged, and what is rewarded."""

import functools
from dataclasses import dataclass

import numpy as np

import casi
from benchmarks.training.parallel.policy import DEPTH, SEARCHES
from benchmarks.training.parallel.prompts import Prompts, Real, Source, Split

RRF = casi.Options(fusion="rrf", discount="dcg", top_k=10)
RANKER = casi.Options(fusion="none", discount="dcg", top_k=10)
RANKER_SKILL = 1.5  # a relevant document's lead in the ranker's score, in standard deviations


@dataclass(frozen=True, eq=False)
class Labels:
    """What an evaluator makes of each of the (prompts, documents)."""

    values: np.ndarray
    rank_scores: np.ndarray | None
    """None where the searches' own orders are fused."""


@dataclass(frozen=True)
class Task:
    prompts: type[Source]
    game: casi.Options
    rate: float
    """The learning rate that suits plain GRPO best, on Cranfield."""
    wrong_surrogate: bool = False

    def true_labels(self, prompts: Prompts, rng: np.random.Generator) -> Labels:
        """Those that a policy is judged by."""
        if self.game.fusion == "rrf":
            return Labels(prompts.grades, None)
        noise = rng.standard_normal(prompts.grades.shape, np.float32)
        return Labels(prompts.grades, RANKER_SKILL * (prompts.grades > 0) + noise)

    def training_labels(self, truth: Labels, rng: np.random.Generator) -> Labels:
        """Those that the service credits by."""
        if not self.wrong_surrogate:
            return truth
        errors, rank_errors = rng.standard_normal((2, *truth.values.shape), np.float32)
        values = truth.values * np.maximum(1 + errors, 0) + 0.1 * np.abs(errors)
        return Labels(values, truth.rank_scores + 0.7 * rank_errors)


TASKS = {
    "split-rrf": Task(Split, RRF, 0.01),
    "split-ranker": Task(Split, RANKER, 0.005),
    "real-rrf": Task(Real, RRF, 0.0025),
    "real-ranker": Task(Real, RANKER, 0.0025),
    "split-surrogate": Task(Split, RANKER, 0.005, wrong_surrogate=True),
}


def snapshots(found: np.ndarray, labels: Labels) -> list[list[casi.Rollout]]:
    """Each prompt's rollouts, from the documents found by (prompts, rollouts, searches)."""
    prompt = np.arange(len(found))[:, None, None, None]

    def column(table: np.ndarray) -> list[list[float]]:
        return table[prompt, found].astype(float).reshape(-1, DEPTH).tolist()

    keys = _keys(labels.values.shape[1])[found].reshape(-1, DEPTH).tolist()
    scores = [None] * len(keys) if labels.rank_scores is None else column(labels.rank_scores)
    actions = [
        casi.Action("", *each) for each in zip(keys, scores, column(labels.values), strict=True)
    ]
    return _in_rows(
        [casi.Rollout(each, 0.0) for each in _in_rows(actions, SEARCHES)], found.shape[1]
    )


@functools.cache
def _keys(documents: int) -> np.ndarray:
    return np.array([str(number) for number in range(documents)], object)


def _in_rows(items: list, length: int) -> list[list]:
    return [items[start : start + length] for start in range(0, len(items), length)]
