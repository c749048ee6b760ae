"""`python -m benchmarks.training`, run as its users run it."""

import json
import sys

import pytest

from harness.programs import ROOT, attempt
from tests.beir import write_collection

RULES = ["by-turn", "bonus", "shuffled"]


def benchmark(command, folder, *arguments):
    program = sys.executable, "-m", "benchmarks.training"
    return attempt(*program, command, folder, "--out", folder.parent / "out", *arguments, cwd=ROOT)


def rows(done):
    assert done.returncode == 0, done.stderr
    lines = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line]
    return {name: cells for name, *cells in lines}


@pytest.fixture
def folder(tmp_path):
    return write_collection(tmp_path / "tiny")


def test_each_rule_learns_its_own_way_from_one_start_and_the_audit_reuses_the_runs(folder):
    small = "--tasks", "hops", "--rules", *RULES, "--steps", 8, "--seeds", 2
    assert list(rows(benchmark("compare", folder, *small))) == ["Rule", "---", "grpo", *RULES]
    out = folder.parent / "out" / "tiny"
    assert (out / "learning-curves.png").read_bytes().startswith(b"\x89PNG")

    runs = map(json.loads, (out / "runs.jsonl").read_text().splitlines())
    curves = [tuple(run["curve"]) for run in runs if run["seed"] == 0]
    assert len({curve[0] for curve in curves}) == 1
    assert len(set(curves)) == 1 + len(RULES)
    assert all(curve[-1] > curve[0] + 0.05 for curve in curves)

    audited = benchmark("audit", folder, *small)
    assert "turns=True" in rows(audited)["hops"][0]
    assert "method=broadcast" not in audited.stderr


def test_tuning_runs_on_seeds_of_its_own(folder):
    tuned = rows(benchmark("tune", folder, "--tasks", "real-ranker", "--steps", 3))
    assert any("lean=4" in setting for setting in tuned)
    runs = (folder.parent / "out" / "tiny" / "runs.jsonl").read_text().splitlines()
    assert min(json.loads(run)["seed"] for run in runs) == 100


def test_a_bad_file_is_refused_with_its_line(folder):
    (folder / "queries.jsonl").write_text('{"_id": 1, "text": "a"}\n\n{"_id": 2}')
    done = benchmark("compare", folder)
    assert done.returncode == 2
    assert "queries.jsonl, line 3" in done.stderr
