"""Trains the agent. A seed fixes its start and its questions, and only the advantages differ."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.training.agent.episodes import Episodes, initial_weights, play
from benchmarks.training.agent.questions import World
from benchmarks.training.grpo import Adam, checkpoints, standardised

GROUPS = 8  # in a step
HELD_OUT_SHARE, HELD_OUT_ROLLOUTS = 1 / 3, 256


@dataclass(frozen=True)
class Task:
    title: str
    rollouts: int = 8
    reader: tuple[float, float, float] = 0.08, 0.3, 0.8
    """The simulated reader's chance of answering rightly: with no evidence, with a supporting
    passage that holds the answer, and with every supporting passage."""
    cost: float = 0.0
    """Taken from the reward for each turn."""
    turns: int = 6
    titles_only: bool = False

    def chances(self, episodes: Episodes) -> np.ndarray:
        return np.array(self.reader)[episodes.evidence]


TASKS = {
    "plain": Task("Groups of 8"),
    "four": Task("Groups of 4", rollouts=4),
    "sixteen": Task("Groups of 16", rollouts=16),
    "weak": Task("A weaker reader", reader=(0.08, 0.2, 0.45)),
    "cost": Task("A search costs 0.02", cost=0.02),
    "open": Task("Search, then open", turns=10, titles_only=True),
}

Rule = Callable[[Episodes, np.ndarray, int], tuple[np.ndarray, np.ndarray]]
"""From a step's episodes, their rewards by (groups, rollouts) and its number, to the advantages of
each turn's arguments and of its decisions. A turn past the last has only the decision to stop."""


def train(world: World, task: Task, rule: Rule, rate: float, steps: int, seed: int) -> dict:
    """The held-out reward at each checkpoint, and the turns that the last policy takes.

    `leads` counts the searches that led to a useful page, and those of them that were shifted down.
    """
    start, asking, acting = np.random.default_rng(seed).spawn(3)
    weights, order = initial_weights(start), start.permutation(len(world.supports))
    held_out, training = np.split(order, [round(len(order) * HELD_OUT_SHARE)])
    held_out = held_out.repeat(max(round(HELD_OUT_ROLLOUTS / len(held_out)), 1))
    optimiser, stops, curve = Adam(weights, rate), checkpoints(steps), []
    leads = np.zeros(2, int)

    def roll_out(questions: np.ndarray, rng: np.random.Generator) -> Episodes:
        return play(world, weights, questions, task.turns, task.titles_only, rng)

    for step in range(steps + 1):
        if step:
            episodes = roll_out(asking.choice(training, GROUPS).repeat(task.rollouts), acting)
            is_right = asking.random(len(episodes.lengths)) < task.chances(episodes)
            rewards = (is_right - task.cost * episodes.lengths).reshape(GROUPS, -1)
            of_arguments, of_decisions = rule(episodes, rewards, step)
            if task.titles_only:
                is_lead = _leads(episodes, world)
                is_down = of_arguments < standardised(rewards).reshape(-1, 1) - 1e-5
                leads += is_lead.sum(), (is_lead & is_down).sum()
            pointer = _weighted_mean(episodes.by_pointer, of_arguments)
            decider = _weighted_mean(episodes.by_decider, of_decisions)
            optimiser.ascend({"pointer": pointer, "decider": decider})
        if step in stops:
            test = roll_out(held_out, np.random.default_rng([seed, 1]))
            curve.append(np.mean(task.chances(test) - task.cost * test.lengths))
    return {"curve": curve, "turns": test.lengths.mean(), "leads": leads.tolist()}


def _leads(episodes: Episodes, world: World) -> np.ndarray:
    """Flags on the search that first listed the first page with an answer that was opened."""
    opened = episodes.read[..., 0]
    is_useful = world.holds[episodes.questions[:, None], opened] & (opened >= 0)
    page = np.take_along_axis(opened, is_useful.argmax(axis=1)[:, None], axis=1)
    lists_it = (episodes.listed == page[..., None]).any(axis=2) & is_useful.any(axis=1)[:, None]
    return lists_it & (lists_it.cumsum(axis=1) == 1)


def _weighted_mean(gradients: np.ndarray, advantages: np.ndarray) -> np.ndarray:
    scaled = np.broadcast_to(advantages, gradients.shape[:2]).astype(np.float32)
    return np.tensordot(scaled / scaled.size, gradients, 2)
