"""`python -m benchmarks.training`, run as its users run it."""

import json
import sys

import numpy as np

from harness.programs import ROOT, attempt
from tests.beir import write_collection

RULES = ["grpo", "tool", "tokens", "bonus", "igpo"]


def benchmark(command, data, *arguments):
    program = sys.executable, "-m", "benchmarks.training", command, data, "--seeds", 2
    return attempt(*program, "--out", data.parent / "out", *arguments, cwd=ROOT)


def table(done):
    assert done.returncode == 0, done.stderr
    headings, _, *rows = (line.strip("| ").split(" | ") for line in done.stdout.strip().split("\n"))
    return [dict(zip(headings, row, strict=True)) for row in rows]


def curves(data):
    """Each run's last seed."""
    lines = map(json.loads, (data.parent / "out" / data.name / "runs.jsonl").open())
    return {line["run"]: tuple(line["figures"]["curve"]) for line in lines}


def write_questions(stem):
    """A ship's page names its port, whose page names the answer."""
    corpus, questions = [], []
    for n in range(12):
        corpus.append({"id": f"s{n}", "title": f"Ship{n}", "text": f"Built in Port{n}."})
        corpus.append({"id": f"p{n}", "title": f"Port{n}", "text": f"Exports goods{n}."})
        asked = f"What leaves the home harbour where Ship{n} usually lies moored?"
        questions.append({"question": asked, "answers": [f"goods{n}"]})
        questions[-1]["supporting"] = [f"s{n}", f"p{n}"]
    for part, lines in ("corpus", corpus), ("questions", questions):
        stem.with_suffix(f".{part}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return stem


def test_each_rule_trains_the_agent_its_own_way_from_one_start(tmp_path):
    stem = write_questions(tmp_path / "tiny")
    small = "--tasks", "open", "--values", "answers", "--rules", *RULES[1:], "--steps", 6
    [row] = table(benchmark("agent", stem, *small))
    assert list(row) == ["Task", "Values", *RULES]
    assert "; 0% of leads shifted down" in row["tool"]
    runs = curves(stem)
    assert len({curve[0] for curve in runs.values()}) == 1
    assert len(set(runs.values())) == len(runs)


def test_parallel_searches_learn_and_finished_runs_are_kept(tmp_path):
    folder = write_collection(tmp_path / "tiny")
    small = "--tasks", "split-rrf", "--rules", "casi", "--steps", 8
    first, again = (benchmark("parallel", folder, *small) for _ in range(2))
    assert table(first) == table(again)
    assert "training" in first.stderr
    assert "training" not in again.stderr
    grpo, shaped = curves(folder).values()
    assert grpo[0] == shaped[0] < np.mean(shaped[-3:]) != np.mean(grpo[-3:])


def test_a_bad_file_is_refused_with_its_line(tmp_path):
    folder = write_collection(tmp_path / "tiny")
    (folder / "queries.jsonl").write_text('{"_id": 1, "text": "a"}\n\n{"_id": 2}')
    done = benchmark("parallel", folder)
    assert done.returncode == 2
    assert "queries.jsonl, line 3" in done.stderr
