"""Training runs on one collection. Each is kept on disk as it ends, and never run twice."""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import casi
from benchmarks.training.collection import Collection
from benchmarks.training.rules import Rule
from benchmarks.training.tasks import TASKS
from benchmarks.training.training import Learner, train

FIRST_TUNING_SEED = 100  # the reported seeds count from 0


class Log:
    """A line for each finished run and seed. Several processes may share one."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self._path = path

    def curves(
        self, run: dict, seeds: Sequence[int], train: Callable[[list[int]], list[list[float]]]
    ) -> np.ndarray:
        """Rewards by (seeds, checkpoints). `train` is given the seeds that have no line yet."""
        rows = map(json.loads, self._path.read_text().splitlines())
        done = {row["seed"]: row["curve"] for row in rows if row["run"] == run}
        if missing := [seed for seed in seeds if seed not in done]:
            print("training", *run.values(), missing, file=sys.stderr)
            for seed, curve in zip(missing, train(missing), strict=True):
                done[seed] = curve
                with self._path.open("a") as file:
                    file.write(json.dumps({"run": run, "seed": seed, "curve": curve}) + "\n")
        return np.array([done[seed] for seed in seeds])


class Experiment:
    def __init__(self, client: casi.Client, collection: Collection, steps: int, out: Path) -> None:
        self.client, self.steps, self.out, self._collection = client, steps, out, collection
        self._log = Log(out / "runs.jsonl")
        self._sources = {kind: kind(collection) for kind in {t.prompts for t in TASKS.values()}}

    def learner(self, name: str, seed: int, rate: float) -> Learner:
        task = TASKS[name]
        return Learner(self._collection, task, self._sources[task.prompts], seed, rate)

    def curves(self, name: str, rule: Rule, seeds: range, rate: float | None = None) -> np.ndarray:
        """Held-out rewards by (seeds, checkpoints), at the task's own rate unless one is given."""
        rate = rate or TASKS[name].rate

        def run(seeds: list[int]) -> list[list[float]]:
            learners = [self.learner(name, seed, rate) for seed in seeds]
            return train(self.client, learners, TASKS[name], rule, self.steps)

        described = {"task": name, "rule": rule.label, "rate": rate, "steps": self.steps}
        return self._log.curves(described, seeds, run)
