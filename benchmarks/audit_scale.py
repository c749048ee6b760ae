"""Times `casi audit`, start-up and private server included, on 1,000 and 10,000 groups.

Each is 8 rollouts of 5 actions of 20 candidates. The targets: 10,000 groups in 25 s and under
1 GB, with a progress bar, and a time for each group that does not grow.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import pty
import resource
import select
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


def resident_bytes(process: psutil.Process) -> int:
    """Of the command and its server together."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
    return 0


def children_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(groups: Path, count: int) -> None:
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
    if process.returncode or json.loads(report.read_text())["groups"] != count:
        sys.exit(f"the audit failed: {shown[-500:].decode(errors='replace')}")
    print(
        f"{count:>6,} groups: {seconds:5.1f} s ({1e3 * seconds / count:.1f} ms a group), "
        f"{cpu_seconds:5.1f} s of CPU, {peak / 1e6:.0f} MB, "
        f"progress bar drawn {shown.count(b'Auditing')} times"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[1000, 10_000])
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as folder:
            groups = Path(folder, "groups.jsonl")
            write_groups(groups, count)
            measure(groups, count)


if __name__ == "__main__":
    main()
