"""Trains small policies through a `Shaper` and a private server, and prints tables in Markdown.

A cell is the final held-out reward less GRPO's, with a 95% interval, and how many times sooner 90%
of GRPO's gain was made. Finished runs are kept under --out, so a command that is stopped goes on
where it left off. Delete them after changing the code. See docs/measurements.md.
"""

import argparse
from pathlib import Path

import casi
from benchmarks.training.agent import comparison as agent
from benchmarks.training.agent.questions import Questions
from benchmarks.training.files import RunLog
from benchmarks.training.parallel import comparison as parallel
from benchmarks.training.parallel.collection import read_collection


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    commands = parser.add_subparsers(required=True)
    for name, module, read, steps, data in [
        ("agent", agent, Questions, 250, "the stem of STEM.corpus.jsonl and STEM.questions.jsonl"),
        ("parallel", parallel, read_collection, 300, "a BEIR folder: corpus, queries and qrels"),
    ]:
        command = commands.add_parser(name, help=module.__doc__)
        command.set_defaults(read=read, compare=module.compare)
        add = command.add_argument
        add("data", type=Path, help=data)
        for flag, choices in module.CHOICES.items():
            add(f"--{flag}", nargs="+", choices=choices, default=list(choices), help="default: all")
        add("--seeds", type=int, default=8, help="default: %(default)s")
        add("--steps", type=int, default=steps, help="default: %(default)s")
        add("--out", type=Path, default=Path("build/training"), help="default: %(default)s")
    return parser


def main() -> None:
    flags = parser().parse_args()
    if flags.steps < 3 or flags.seeds < 2:
        parser().error("--steps must be at least 3, and --seeds at least 2")
    try:
        data = flags.read(flags.data)
    except (OSError, ValueError) as error:
        parser().error(f"cannot use {flags.data}: {error}")
    flags.out /= flags.data.resolve().name
    with casi.Client.local() as client:
        flags.compare(client, data, RunLog(flags.out / "runs.jsonl"), flags)


if __name__ == "__main__":
    main()
