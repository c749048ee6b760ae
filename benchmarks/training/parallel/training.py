"""Trains the policy. A seed fixes its start and its prompts, and only the advantages differ."""

import numpy as np

import casi
from benchmarks.training.grpo import Adam, checkpoints, standardised
from benchmarks.training.parallel import policy
from benchmarks.training.parallel.collection import Collection
from benchmarks.training.parallel.tasks import Task, snapshots
from casi.tokens import Completion, tagged
from casi.trainers import Shaper

GROUPS, ROLLOUTS = 8, 8  # in a step
HELD_OUT_PROMPTS, HELD_OUT_ROLLOUTS = 150, 2
RULES = {
    "grpo": None,
    "casi": {},
    "0.2.0": {
        "options": casi.Options(backend="pr_rerun", method="loo", beta=2, kappa=3),
        "trust": 1.0,
    },
    "paper": {"options": casi.Options(backend="pr_filter", method="shapley"), "trust": 1.0},
}
"""The arguments of each rule's `Shaper`."""

_COMPLETION = Completion([""] * policy.SEARCHES, np.arange(policy.SEARCHES))


def train(
    client: casi.Client, collection: Collection, task: Task, rule: str, steps: int, seed: int
) -> dict:
    """The held-out reward at each checkpoint."""
    start, rng, testing = np.random.default_rng(seed).spawn(3)
    weights, source = policy.initial_weights(collection, start), task.prompts(collection)
    optimiser, stops = Adam(weights, task.rate), checkpoints(steps)
    held_out = source.held_out(HELD_OUT_PROMPTS, seed, testing)
    held_out_labels = task.true_labels(held_out, testing)
    shaper = Shaper(client, tagged("search"), **RULES[rule] or {})

    def held_out_reward() -> float:
        rng = np.random.default_rng([seed, 1])
        found = policy.sample(weights, collection, held_out, HELD_OUT_ROLLOUTS, rng).found
        rollouts = [each for row in snapshots(found, held_out_labels) for each in row]
        return float(client.values(casi.Group(rollouts, options=task.game)).mean())

    curve = [held_out_reward()]
    for step in range(1, steps + 1):
        prompts = source.training(GROUPS, seed, rng)
        labels = task.training_labels(task.true_labels(prompts, rng), rng)
        sample = policy.sample(weights, collection, prompts, ROLLOUTS, rng)
        groups = [casi.Group(row, options=task.game) for row in snapshots(sample.found, labels)]
        plain = standardised(np.reshape(shaper.values(groups), (GROUPS, ROLLOUTS)))
        advantages = plain[..., None].repeat(policy.SEARCHES, axis=2)
        if rule != "grpo":
            advantages = _shaped(shaper, groups, plain).reshape(advantages.shape)
        optimiser.ascend(policy.gradient(weights, sample, advantages))
        if step in stops:
            curve.append(held_out_reward())
    return {"curve": curve}


def _shaped(shaper: Shaper, groups: list[casi.Group], advantages: np.ndarray) -> np.ndarray:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    for rollout, advantage in zip(rollouts, advantages.ravel().tolist(), strict=True):
        rollout.advantage = advantage
    shaped = shaper.shape(groups, [_COMPLETION] * len(rollouts))
    return np.array([each.advantages for each in shaped.rollouts])
