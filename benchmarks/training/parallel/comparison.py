"""Five searches written together, under casi's default, its former advice and the paper's rule."""

import argparse
import functools

import casi
from benchmarks.training import report
from benchmarks.training.files import RunLog
from benchmarks.training.grpo import checkpoints
from benchmarks.training.parallel.collection import Collection
from benchmarks.training.parallel.tasks import TASKS
from benchmarks.training.parallel.training import RULES, train

CHOICES = {"tasks": TASKS, "rules": [rule for rule in RULES if rule != "grpo"]}


def compare(
    client: casi.Client, collection: Collection, log: RunLog, flags: argparse.Namespace
) -> None:
    def curves(task: str, rule: str):
        run = functools.partial(train, client, collection, TASKS[task], rule, flags.steps)
        return log.runs(f"{task} {rule} {flags.steps}", range(flags.seeds), run)["curve"]

    steps, rows = checkpoints(flags.steps), [["Task", "grpo", *flags.rules]]
    for task in flags.tasks:
        grpo = curves(task, "grpo")
        cells = [report.against(curves(task, rule), grpo, steps) for rule in flags.rules]
        rows.append([task, report.baseline(grpo, steps), *cells])
    print(report.table(rows))
