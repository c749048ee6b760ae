"""A search agent on multi-hop questions, with right and wrong values, against three baselines."""

import argparse
from dataclasses import dataclass

import casi
from benchmarks.training import report
from benchmarks.training.agent import plot
from benchmarks.training.agent.questions import Questions
from benchmarks.training.agent.rules import Rules
from benchmarks.training.agent.training import TASKS, train
from benchmarks.training.agent.values import RIGHT, WRONG
from benchmarks.training.files import RunLog, Runs
from benchmarks.training.grpo import checkpoints
from casi.trainers import Shaper

RATES = 0.02, 0.04, 0.08
FIRST_SEED = 8  # the earlier ones were looked at before the constants of trust were fixed
RULES = {
    "grpo": ("grpo", None),
    "tool": ("tool", None),
    "tokens": ("tokens", None),
    "trusting": ("tool", 1.0),
    "bonus": ("bonus", None),
    "igpo": ("igpo", None),
}
"""Each rule's method of `Rules`, and the `trust` of its `Shaper`."""
CHOICES = {"tasks": TASKS, "values": RIGHT + WRONG, "rules": list(RULES)[1:]}


@dataclass(frozen=True)
class Experiment:
    client: casi.Client
    questions: Questions
    log: RunLog
    seeds: int
    steps: int

    def runs(self, task: str, values: str, rule: str) -> Runs:
        """Every rule has the learning rate at which GRPO ends highest on the task."""
        grpo = {rate: self._runs(task, "", "grpo", rate) for rate in RATES}
        best = max(RATES, key=lambda rate: report.final(grpo[rate]["curve"]).mean())
        return grpo[best] if rule == "grpo" else self._runs(task, values, rule, best)

    def _runs(self, task: str, values: str, rule: str, rate: float) -> Runs:
        method, trust = RULES[rule]

        def run(seed: int) -> dict:
            rules = Rules(self.questions, values, Shaper(self.client, trust=trust))
            bound = getattr(rules, method)
            return train(self.questions.world, TASKS[task], bound, rate, self.steps, seed)

        seeds = range(FIRST_SEED, FIRST_SEED + self.seeds)
        return self.log.runs(f"{task} {values} {rule} {rate} {self.steps}", seeds, run)


def compare(
    client: casi.Client, questions: Questions, log: RunLog, flags: argparse.Namespace
) -> None:
    """The plain task is trained with each kind of values, and the others with the first."""
    experiment = Experiment(client, questions, log, flags.seeds, flags.steps)
    steps, rows, curves = checkpoints(flags.steps), [["Task", "Values", "grpo", *flags.rules]], {}
    for task in flags.tasks:
        for values in flags.values if task == "plain" else flags.values[:1]:
            runs = {rule: experiment.runs(task, values, rule) for rule in ["grpo", *flags.rules]}
            rows.append(
                [task, values, *(_cell(each, runs["grpo"], steps) for each in runs.values())]
            )
            curves[task, values] = {rule: each["curve"] for rule, each in runs.items()}
    print(report.table(rows))
    plot.learning_curves(curves, steps, flags.out)


def _cell(runs: Runs, grpo: Runs, steps: list[int]) -> str:
    if runs is grpo:
        text = report.baseline(grpo["curve"], steps)
    else:
        text = report.against(runs["curve"], grpo["curve"], steps)
    text += f"; {runs['turns'].mean():.1f} turns"
    leads, penalised = runs["leads"].sum(axis=0)
    return f"{text}; {penalised / leads:.0%} of leads shifted down" if leads else text
