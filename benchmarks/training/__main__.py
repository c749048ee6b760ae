"""Trains a small policy on a BEIR folder through a private server, and prints tables in Markdown.

  compare  every credit rule against plain GRPO, with a picture of the learning curves
  audit    what `casi audit` recommends for the untrained policy, against the best rule
  tune     the search for learning rates and settings, on other seeds

Finished runs are kept under --out, so a command that is stopped goes on where it left off. Delete
them after changing the code. See docs/measurements.md.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import casi
from benchmarks.training import plot, records, report, tuning
from benchmarks.training.collection import read_collection
from benchmarks.training.experiment import FIRST_TUNING_SEED, Experiment
from benchmarks.training.rules import GRPO, Rule, with_controls
from benchmarks.training.tasks import TASKS
from benchmarks.training.training import checkpoints

RULES = list(with_controls(in_turns=False))


@dataclass(frozen=True)
class Grid:
    tasks: list[str]
    rules: list[str]
    seeds: range
    faster: int
    """Multiplies the learning rate of every rule but GRPO."""

    def curves(self, experiment: Experiment, name: str, rule: Rule) -> np.ndarray:
        rate = TASKS[name].rate * (1 if rule == GRPO else self.faster)
        return experiment.curves(name, rule, self.seeds, rate)

    def results(self, experiment: Experiment) -> report.Results:
        return {
            name: {
                title: self.curves(experiment, name, rule)
                for title, rule in with_controls(TASKS[name].in_turns).items()
                if title in ("grpo", *self.rules)
            }
            for name in self.tasks
        }

    def tasks_by_kind(self) -> list[list[str]]:
        """Those of parallel searches, then those in turns."""
        in_turns = [name for name in self.tasks if TASKS[name].in_turns]
        parallel = [name for name in self.tasks if name not in in_turns]
        return [names for names in (parallel, in_turns) if names]


def compare(experiment: Experiment, grid: Grid) -> None:
    results, steps = grid.results(experiment), checkpoints(experiment.steps)
    for names in grid.tasks_by_kind():
        print(report.comparison({name: results[name] for name in names}, steps))
    caption = (
        f"A small policy on {experiment.out.name.title()}. Each curve is the mean of "
        f"{len(grid.seeds)} seeds. GRPO has its best learning rate, and casi has "
        + ("the same." if grid.faster == 1 else f"{grid.faster} times that.")
    )
    plot.learning_curves(results, steps, caption, experiment.out / "learning-curves.png")


def audit(experiment: Experiment, grid: Grid) -> None:
    rows = [["Task", "The audit's options", "Less GRPO", "Best rule", "Less the best"]]
    for name, results in grid.results(experiment).items():
        advised = records.advised_rule(experiment, name)
        curves, best = grid.curves(experiment, name, advised), report.best(results)
        less_grpo, less_best = (report.difference(curves, results[each]) for each in ("grpo", best))
        rows.append([name, advised.label, less_grpo, best, less_best])
    print(report.table(rows))


def tune(experiment: Experiment, grid: Grid) -> None:
    print(tuning.rates(experiment, grid.tasks))
    for names in grid.tasks_by_kind():
        print(tuning.settings(experiment, names))


def main() -> None:
    commands = {command.__name__: command for command in (compare, audit, tune)}
    parser = argparse.ArgumentParser(
        "python -m benchmarks.training",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("command", choices=commands)
    add("folder", type=Path, help="with corpus.jsonl, queries.jsonl, and qrels.tsv or qrels/*.tsv")
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="default: all")
    add("--rules", nargs="+", choices=RULES, default=RULES, help="default: all; tune has its own")
    add("--seeds", type=int, default=5, help="default: %(default)s; tune has its own")
    add("--steps", type=int, default=300, help="default: %(default)s")
    add("--faster", type=int, choices=(1, 2, 4), default=1, help="times GRPO's rate; default: 1")
    add("--out", type=Path, default=Path("build/training"), help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.steps < 3 or not 2 <= arguments.seeds <= FIRST_TUNING_SEED:
        parser.error(f"--steps must be at least 3, and --seeds from 2 to {FIRST_TUNING_SEED}")
    try:
        collection = read_collection(arguments.folder)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {arguments.folder}: {error}")
    grid = Grid(arguments.tasks, arguments.rules, range(arguments.seeds), arguments.faster)
    out = arguments.out / arguments.folder.resolve().name
    with casi.Client.local() as client:
        commands[arguments.command](Experiment(client, collection, arguments.steps, out), grid)


if __name__ == "__main__":
    main()
