"""GRPO through the service. Only the options differ from one method to another."""

from dataclasses import dataclass

import numpy as np
from policy import Policy

import casi

GROUPS, ROLLOUTS = 8, 8  # in one step
EVALUATION_ROLLOUTS = 4
CHECKPOINTS = 20
GAME = casi.Options(fusion="rrf", discount="dcg", top_k=10)


@dataclass(frozen=True)
class Settings:
    method: str
    learning_rate: float
    backend: str = "pr_filter"
    beta: float = 0.2


@dataclass(frozen=True, eq=False)
class Run:
    rewards: np.ndarray
    """(checkpoints + 1, evaluation queries), from before the first step to after the last."""
    evaluator_calls: int
    """For training, rewards included."""


def train(client, settings, seed, steps, tasks, evaluation_tasks):
    options = casi.Options(method=settings.method, backend=settings.backend, beta=settings.beta)
    policy = Policy(tasks[0].features.shape[1], settings.learning_rate)
    rng = np.random.default_rng([seed, 0])
    rewards, calls = [evaluate(client, policy, evaluation_tasks, seed)], 0
    for _ in range(CHECKPOINTS):
        calls_before = client.evaluator_calls
        for _ in range(steps // CHECKPOINTS):
            batch = [tasks[i] for i in rng.integers(len(tasks), size=GROUPS)]
            _step(client, policy, batch, options.over(GAME), rng)
        calls += client.evaluator_calls - calls_before
        rewards.append(evaluate(client, policy, evaluation_tasks, seed))
    return Run(np.array(rewards), calls)


def evaluate(client, policy, tasks, seed):
    """Each query's mean reward. Every policy of one seed is sampled with the same draws."""
    rng = np.random.default_rng([seed, 1])
    groups = (group(task, policy.sample(task, EVALUATION_ROLLOUTS, rng)) for task in tasks)
    return np.array([values.mean() for values in client.stream_values(groups)])


def group(task, rewrites, options=GAME):
    """Retrieves once for each of the (rollouts, rewrites, words) flags."""
    hits = task.search(rewrites.reshape(-1, len(task.words)))
    actions = [casi.Action("", *columns) for columns in hits]
    count = rewrites.shape[1]
    rollouts = [casi.Rollout(actions[i : i + count]) for i in range(0, len(actions), count)]
    return casi.Group(rollouts, id=task.id, options=options)


def _step(client, policy, tasks, options, rng):
    samples = [policy.sample(task, ROLLOUTS, rng) for task in tasks]
    groups = [group(task, each, options) for task, each in zip(tasks, samples, strict=True)]
    for each, rewards in zip(groups, list(client.stream_values(groups)), strict=True):
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        for rollout, reward, advantage in zip(each.rollouts, rewards, advantages, strict=True):
            rollout.reward, rollout.advantage = reward, advantage
    gradients = [
        policy.gradient(task, rewrites, np.array([each.advantages for each in result.rollouts]))
        for task, rewrites, result in zip(tasks, samples, client.stream(groups), strict=True)
    ]
    policy.ascend(np.mean(gradients, axis=0))
