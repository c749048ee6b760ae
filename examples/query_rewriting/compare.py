"""Trains a query rewriter on a BEIR folder with each credit rule, and compares them.

Settings are chosen on validation queries. The held-out queries are used only for the report.
See docs/training-comparison.md.
"""

import argparse
import functools
from pathlib import Path

import numpy as np
import report
from collection import Collection
from training import CHECKPOINTS, Settings, group, train

import casi

METHODS = ("broadcast", "singleton", "loo", "shapley")
LEARNING_RATES = (0.01, 0.03, 0.1, 0.3, 1.0)
BACKENDS = ("pr_filter", "pr_rerun")
BETAS = (0.2, 1.0, 3.0)
FIRST_TUNING_SEED = 1000


def choose_settings(client, steps, seeds, tasks, validation):
    """The learning rate that suits broadcast, then each method's best backend and beta with it."""

    def score(settings):
        tuning_seeds = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + seeds)
        runs = [train(client, settings, seed, steps, tasks, validation) for seed in tuning_seeds]
        mean = np.mean([run.rewards[1:] for run in runs])  # the area under the learning curve
        print(f"validation {mean:.3f}  {settings}", flush=True)
        return mean

    baseline = max((Settings("broadcast", rate) for rate in LEARNING_RATES), key=score)
    chosen = [baseline]
    for method in METHODS[1:]:
        with_method = functools.partial(Settings, method, baseline.learning_rate)
        chosen.append(max((with_method(b, beta) for b in BACKENDS for beta in BETAS), key=score))
    return chosen


def compare(client, tasks, arguments):
    first, second = len(tasks) // 2, len(tasks) * 2 // 3
    training, validation, held_out = tasks[:first], tasks[first:second], tasks[second:]
    print(f"{len(training)} training, {len(validation)} validation, {len(held_out)} held out")
    steps = arguments.steps
    rewards, calls = {}, {}
    for settings in choose_settings(client, steps, arguments.tuning_seeds, training, validation):
        print(f"training {settings}", flush=True)
        runs = [
            train(client, settings, s, steps, training, held_out) for s in range(arguments.seeds)
        ]
        rewards[settings.method] = np.array([run.rewards for run in runs])
        calls[settings.method] = np.mean([run.evaluator_calls for run in runs])
    checkpoints = np.linspace(0, steps, CHECKPOINTS + 1)
    as_written = client.stream_values(group(task, task.in_query[None, None]) for task in held_out)
    print(f"\nBM25 on the held-out queries as written: {np.mean(list(as_written)):.3f}\n")
    print(report.table(rewards, calls, checkpoints))
    arguments.out.mkdir(parents=True, exist_ok=True)
    np.savez(arguments.out / "rewards.npz", **rewards)
    title = f"{arguments.folder.resolve().name}: {len(held_out)} queries, {arguments.seeds} seeds"
    report.plot(rewards, checkpoints, title, arguments.out / "learning-curves.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with corpus.jsonl, queries.jsonl and qrels")
    parser.add_argument("--out", type=Path, default=Path("build/query-rewriting"))
    parser.add_argument("--server", help="an address; by default, a private server is started")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--tuning-seeds", type=int, default=3)
    parser.add_argument("--queries", type=int, default=300, help="the most queries to use")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.steps % CHECKPOINTS:
        parser.error(f"--steps must be a positive multiple of {CHECKPOINTS}")
    if arguments.seeds < 2 or arguments.tuning_seeds < 1:
        parser.error("--seeds must be at least 2, and --tuning-seeds at least 1")
    try:
        tasks = Collection(arguments.folder).tasks(arguments.queries)
    except (OSError, ValueError) as error:
        parser.error(f"{arguments.folder} is not a BEIR folder: {error}")
    if len(tasks) < 6:
        parser.error(f"{arguments.folder} has {len(tasks)} judged queries; at least 6 are needed")
    with casi.Client(arguments.server) if arguments.server else casi.Client.local() as client:
        compare(client, tasks, arguments)


if __name__ == "__main__":
    main()
