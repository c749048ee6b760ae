"""On-policy GRPO, with one Adam update a step. Only the credit differs from rule to rule."""

import numpy as np

import casi
from benchmarks.training import policy, rules
from benchmarks.training.collection import Collection
from benchmarks.training.prompts import Source
from benchmarks.training.rules import Rule
from benchmarks.training.tasks import Labels, Task, snapshots

GROUPS, ROLLOUTS = 8, 8  # in a step
HELD_OUT_PROMPTS, HELD_OUT_ROLLOUTS = 150, 2
CHECKPOINTS = np.array([0, 2, 4, 7, 10, 15, 20, 26, 33, 42, 52, 64, 80, 90, 100]) / 100
"""Shares of a run. They are closest where the reward rises fastest."""


def checkpoints(steps: int) -> list[int]:
    return sorted({round(share * steps) for share in CHECKPOINTS})


class Learner:
    """One seed's policy. Its start, prompts and random draws are the same for every rule."""

    def __init__(
        self, collection: Collection, task: Task, source: Source, seed: int, rate: float
    ) -> None:
        self._collection, self._task, self._source, self._seed = collection, task, source, seed
        start, self._rng, self.shuffler, held_out = np.random.default_rng(seed).spawn(4)
        self._weights = policy.initial_weights(collection, start)
        self._optimiser = policy.Adam(self._weights, rate)
        self._held_out = source.held_out(HELD_OUT_PROMPTS, seed, held_out)
        self._held_out_labels = task.true_labels(self._held_out, held_out)

    def explore(self, prompts: int = GROUPS) -> tuple[policy.Sample, Labels, Labels]:
        """Rollouts for fresh training prompts, with their true labels and those for training."""
        batch = self._source.training(prompts, self._seed, self._rng)
        truth = self._task.true_labels(batch, self._rng)
        sample = policy.sample(self._weights, self._collection, batch, ROLLOUTS, self._rng)
        return sample, truth, self._task.training_labels(batch, truth, self._rng)

    def learn(self, sample: policy.Sample, advantages: np.ndarray) -> None:
        self._optimiser.ascend(policy.gradient(self._weights, sample, advantages))

    def held_out_reward(self, client: casi.Client) -> float:
        rng = np.random.default_rng([self._seed, 1])
        found = policy.sample(
            self._weights, self._collection, self._held_out, HELD_OUT_ROLLOUTS, rng
        ).found
        rollouts = [each for row in snapshots(found, self._held_out_labels) for each in row]
        return float(client.values(casi.Group(rollouts, options=self._task.game)).mean())


def answered(found: np.ndarray, truth: Labels) -> np.ndarray:
    """(prompts, rollouts): 1 where any search found the last document of the chain."""
    return truth.values[np.arange(len(found))[:, None, None, None], found].any(axis=(2, 3)) * 1.0


def train(
    client: casi.Client, learners: list[Learner], task: Task, rule: Rule, steps: int
) -> list[list[float]]:
    """Each learner's held-out reward at each checkpoint. They step together, to share a stream."""
    options, stops = rule.options.over(task.game), checkpoints(steps)
    curves = [[learner.held_out_reward(client)] for learner in learners]
    for step in range(1, steps + 1):
        explored = [learner.explore() for learner in learners]
        groups = [
            casi.Group(rollouts, options=options)
            for sample, _, labels in explored
            for rollouts in snapshots(sample.found, labels, rule.turns)
        ]
        credited = (np.split(each, len(learners)) for each in rules.credit(client, rule, groups))
        for learner, (sample, truth, _), values, credits, shifts in zip(
            learners, explored, *credited, strict=True
        ):
            rewards = answered(sample.found, truth) if task.in_turns else values
            learner.learn(
                sample, rules.advantages(rule, rewards, credits, shifts, learner.shuffler)
            )
        if step in stops:
            for curve, learner in zip(curves, learners, strict=True):
                curve.append(learner.held_out_reward(client))
    return curves
