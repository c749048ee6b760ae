"""The training benchmark's language model, for a few steps on a tiny collection."""

import json
import sys

from harness.programs import ROOT, output
from tests.beir import write_collection


def test_one_command_teaches_the_format_and_compares_the_rules(tmp_path):
    folder = write_collection(tmp_path / "tiny")
    program = sys.executable, "-m", "benchmarks.training.language_model"
    printed = output(*program, folder, "--size", "trial", "--out", tmp_path / "out", cwd=ROOT)
    assert "| loo |" in printed

    lines = (tmp_path / "out" / "tiny" / "language-model.jsonl").read_text().splitlines()
    grpo, loo = (run["curve"] for run in map(json.loads, lines) if run["seed"] == 0)
    assert grpo[0] == loo[0] > 0
    assert grpo[-1] != loo[-1]
