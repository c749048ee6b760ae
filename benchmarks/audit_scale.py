"""Times `casi audit`, with its start-up and its private server, on large files.

A group is 8 rollouts of 5 actions of 20 candidates. A transcript is 5 searches that each return
2 kB of text, in OpenAI's messages, and a question has 8 transcripts or 1.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import pty
import random
import resource
import select
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import casi
from benchmarks.peer import workload
from casi.files import group_to_json


def write_groups(path: Path, count: int) -> None:
    with path.open("wb") as file:
        for seed in range(count):
            advantages, rollouts = workload((8, 5, 20), seed)
            group = casi.Group(
                [
                    casi.Rollout([casi.Action("", *columns) for columns in actions], advantage)
                    for advantage, actions in zip(advantages, rollouts, strict=True)
                ],
                id=str(seed),
            )
            file.write(group_to_json(group) + b"\n")


def write_transcripts(path: Path, count: int, per_question: int) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(9000)]
    words += ["1987,", "U.S.", "(born", "café", "Zürich", "1914\N{EN DASH}18"] * 5
    passages = [" ".join(rng.choices(words, k=100)) for _ in range(3000)]
    with path.open("w") as file:
        for number in range(count):
            question, answer = f"Question {number // per_question}?", "Ilse Varn"
            messages, found = [{"role": "user", "content": question}], rng.randrange(8)
            for turn in range(5):
                query = json.dumps({"query": " ".join(rng.choices(words, k=6))})
                call = {"function": {"name": "search", "arguments": query}}
                output = "\n".join(rng.choices(passages, k=3)) + f" {answer}." * (turn == found)
                thought = " ".join(rng.choices(words, k=40))
                messages.append({"role": "assistant", "content": thought, "tool_calls": [call]})
                messages.append({"role": "tool", "content": output})
            reward = rng.random() < (0.8 if found < 5 else 0.1)
            line = {"question": question, "answers": answer, "reward": reward, "messages": messages}
            print(json.dumps(line), file=file)


def resident_bytes(process: psutil.Process) -> int:
    """Of the command and its server together."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
    return 0


def children_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(groups: Path, label: str, rollouts: int) -> None:
    report, page = groups.with_suffix(".json"), groups.with_suffix(".html")
    command = [Path(sys.executable).with_name("casi"), "audit", groups, "--json", "--html", page]
    screen, terminal = pty.openpty()
    start, cpu_before, peak, shown = time.perf_counter(), children_cpu_seconds(), 0, b""
    with report.open("w") as output:
        environment = os.environ | {"TERM": "xterm"}
        process = psutil.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=terminal, env=environment
        )
        while process.poll() is None:
            peak = max(peak, resident_bytes(process))
            if select.select([screen], [], [], 0.1)[0]:
                shown += os.read(screen, 2**16)
    seconds, cpu_seconds = time.perf_counter() - start, children_cpu_seconds() - cpu_before
    if process.returncode or json.loads(report.read_text())["rollouts"] != rollouts:
        sys.exit(f"the audit failed: {shown[-500:].decode(errors='replace')}")
    print(
        f"{label}: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {peak / 1e6:.0f} MB, "
        f"progress bar drawn {shown.count(b'Auditing')} times"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["groups", "transcripts"])
    parser.add_argument("count", nargs="?", type=int, default=10_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path, count = Path(folder, "input.jsonl"), arguments.count
        if arguments.kind == "groups":
            write_groups(path, count)
            measure(path, f"{count:,} groups", 8 * count)
            return
        for per_question in (8, 1):
            write_transcripts(path, count, per_question)
            measure(path, f"{count:,} transcripts, {per_question} per question", count)


if __name__ == "__main__":
    main()
