"""What an untrained policy's job would record, and what `casi audit` makes of it."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import casi
from benchmarks.training import rules
from benchmarks.training.experiment import FIRST_TUNING_SEED, Experiment
from benchmarks.training.tasks import TASKS, Labels, snapshots
from benchmarks.training.training import answered
from casi.files import group_to_json

GROUPS = 200


def write_record(experiment: Experiment, name: str) -> list[str]:
    """Writes the task's groups, and returns the arguments with which `casi audit` reads them.

    Where the evaluator is a wrong surrogate, the true subset values are written as a reference.
    """
    task, client = TASKS[name], experiment.client
    sample, truth, labels = experiment.learner(name, FIRST_TUNING_SEED, task.rate).explore(GROUPS)

    def groups(labels: Labels, options: casi.Options) -> list[casi.Group]:
        rows = enumerate(snapshots(sample.found, labels, task.in_turns))
        return [casi.Group(rollouts, id=f"{name}/{n}", options=options) for n, rollouts in rows]

    recorded = groups(labels, task.game)
    rewards = answered(sample.found, truth) if task.in_turns else client.stream_values(recorded)
    for group, row in zip(recorded, list(rewards), strict=True):
        for rollout, reward, advantage in zip(
            group.rollouts, row, rules.standardised(row), strict=True
        ):
            rollout.reward, rollout.advantage = reward, advantage
    record = experiment.out / "records" / f"{name}.jsonl"
    record.parent.mkdir(exist_ok=True)
    record.write_bytes(b"".join(group_to_json(group) + b"\n" for group in recorded))
    if not task.wrong_surrogate:
        return [str(record)]

    options = dataclasses.replace(task.game, backend="pr_rerun", return_subset_values=True)
    reference = record.with_suffix(".reference.jsonl")
    with reference.open("w") as file:
        for result in client.stream(groups(truth, options)):
            rollouts = [{"subset_values": each.subset_values.tolist()} for each in result.rollouts]
            print(json.dumps({"id": result.id, "rollouts": rollouts}), file=file)
    return [str(record), "--reference", str(reference)]


def advised_rule(experiment: Experiment, name: str) -> rules.Rule:
    """The options that `casi audit` prints for the task's record."""
    task, defaults = TASKS[name], experiment.client.describe().defaults
    command = [Path(sys.executable).with_name("casi"), "audit", "--json"]
    printed = subprocess.check_output([*command, *write_record(experiment, name)])
    options = casi.Options(**json.loads(printed)["recommendation"]["options"])
    advised = rules.Rule(options, turns=task.in_turns)

    def in_force(rule: rules.Rule) -> tuple[casi.Options, bool]:
        return rule.options.over(task.game.over(defaults)), rule.turns

    # A rule that differs only in what it leaves unsaid need not be trained again.
    same = (rule for rule in rules.COMPARED.values() if in_force(rule) == in_force(advised))
    return next(same, advised)
