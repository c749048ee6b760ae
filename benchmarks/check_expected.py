"""Checks `casi assign` against known answers, on Redis, before and after a server restart.

FOLDER has NAME.jsonl, and for each backend NAME.BACKEND.expected.jsonl with a line for each group.
Run it from the repository's root: python -m benchmarks.check_expected FOLDER
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from pathlib import Path

from harness.expected import assert_matches
from harness.servers import CasiServer, RedisServer

MOST_CALLS = {"pr_filter": lambda actions: 1, "pr_rerun": lambda actions: 2**actions - 1}


def check(answers: Path, server: CasiServer, warm: bool) -> None:
    name, backend, *_ = answers.name.rsplit(".", 3)
    command = [Path(sys.executable).with_name("casi"), "assign", answers.with_name(f"{name}.jsonl")]
    flags = ["--json", "--backend", backend, "--server", server.address]
    output = subprocess.run([*command, *flags], stdout=subprocess.PIPE, check=True).stdout
    results = [json.loads(line) for line in output.splitlines()]
    for result, line in zip(results, answers.read_text().splitlines(), strict=True):
        assert_matches(result, json.loads(line))
        most = sum(MOST_CALLS[backend](len(each["credits"])) for each in result["rollouts"])
        assert result["evaluator_calls"] <= (0 if warm else most), result["id"]
    calls = sum(result["evaluator_calls"] for result in results)
    rollouts = sum(len(result["rollouts"]) for result in results)
    print(
        f"{'restarted' if warm else 'cold':9} {name} under {backend}: {len(results)} groups match, "
        f"{calls:,} calls for {rollouts:,} rollouts"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    all_answers = sorted(parser.parse_args().folder.glob("*.*.expected.jsonl"))
    if not all_answers:
        parser.error("the folder has no NAME.BACKEND.expected.jsonl")
    with RedisServer() as redis:
        for warm in (False, True):
            with CasiServer("--redis-url", redis.url) as server:
                for answers in all_answers:
                    check(answers, server, warm)


if __name__ == "__main__":
    main()
