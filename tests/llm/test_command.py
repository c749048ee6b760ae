import json

import pytest
from click.testing import CliRunner

from casi.cli import main
from tests.llm import tiny

DOCS = [{"id": key, "text": text} for key, text in tiny.PASSAGES.items()]
QUESTIONS = [
    {"id": "a", "question": "Which shoes?\x1b[2J", "docs": DOCS, "answers": [["red"]]},
    {"id": "b", "question": "Which socks?", "docs": DOCS[:1], "answers": [["blue"]]},
    {"id": "c", "question": "Which hat?", "docs": []},
]


@pytest.fixture
def portfolio(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*flags, questions=QUESTIONS):
        (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, questions)))
        models = ["--model", folder, "--embedder", folder, "--max-new-tokens", "4"]
        command = ["portfolio", "q.jsonl", *models, "-k", "2", "--rounds", "2", *flags]
        return CliRunner().invoke(main, command, catch_exceptions=False)

    return run


def saved(tmp_path):
    return [json.loads(line) for line in (tmp_path / "q.rounds.jsonl").read_bytes().splitlines()]


def test_rounds_are_saved_shown_and_not_redone(portfolio, tmp_path):
    assert portfolio("--limit", "1").exit_code == 0
    first = saved(tmp_path)
    result = portfolio()
    assert result.exit_code == 0
    assert saved(tmp_path)[:2] == first
    assert [(r["id"], r["round"], len(r["offered"])) for r in saved(tmp_path)] == [
        (id, number, count) for id, count in [("a", 2), ("b", 1), ("c", 0)] for number in (1, 2)
    ]
    assert "[1/3] Which shoes?\\x1b[2J" in result.stdout
    assert '1 of 3 questions have no gold "answers"' in result.stderr
    assert "1 of 3 questions have no passages" in result.stderr
    assert "PR@T 2, ECR 2, passages 3" in result.stdout
    assert "written with seed 0, not 1" in portfolio("--seed", "1").stderr


def test_a_grid_with_intervals_and_a_plot(portfolio, tmp_path):
    grid = ["--scheduler", "top-k", "--scheduler", "rotation", "-k", "1", "--rounds", "1"]
    assert "Paired differences from top-k, k = 2, T = 2" in portfolio(*grid).stdout
    summaries = json.loads(portfolio(*grid, "--json", "--plot", "grid.svg").stdout)
    assert len(saved(tmp_path)) == 3 * 2 * 2 * 2  # a plan of one round is the start of one of two
    assert len(summaries) == 8
    assert summaries[4]["plan"] == {"scheduler": "rotation", "k": 2, "rounds": 2}
    assert summaries[4]["means"]["passages"]["estimate"] == pytest.approx((4 + 1 + 0) / 3)
    assert summaries[4]["differences"]["passages"]["estimate"] == pytest.approx(2 / 3)
    assert "rotation, k = 1" in (tmp_path / "grid.svg").read_text()


def test_a_failed_question_costs_only_itself(portfolio, tmp_path):
    too_long = {"question": "Which?", "docs": [{"text": "z" * 2000}]}
    result = portfolio("--scheduler", "top-k", questions=[too_long, {"docs": []}, QUESTIONS[1]])
    assert result.exit_code == 1
    assert "q.jsonl, line 1: a prompt of" in result.stderr
    assert "q.jsonl, line 2: Object missing required field `question`" in result.stderr
    assert "2 of 3 questions failed" in result.stderr
    assert [each["id"] for each in saved(tmp_path)] == ["b", "b"]
