"""The examples of the guide run, with a tiny model in place of those that they name."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from casi.cli import main
from casi.context.questions import read_questions

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/guides/passages.md").read_text()


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


def with_model(folder, example):
    return re.sub(r"(HuggingFaceTB|sentence-transformers)/[\w-]+", folder, example)


@pytest.mark.parametrize("example", examples("python"), ids=["portfolio", "probe", "service"])
def test_python(example, folder, capsys):
    exec(with_model(folder, example), {})
    assert "[" in capsys.readouterr().out


@pytest.mark.parametrize("example", examples("sh"), ids=["rounds", "comparison"])
def test_commands(example, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    _, *arguments = shlex.split(with_model(folder, example).replace("\\\n", ""))
    result = CliRunner().invoke(main, [*arguments, "--embedder", folder, "--max-new-tokens", "2"])
    assert result.exit_code == 0
    assert "PR@T" in result.stdout


def test_the_sample_question(tmp_path):
    (tmp_path / "q.jsonl").write_text(*examples("json"))
    [(_, question)] = read_questions(tmp_path / "q.jsonl")
    assert question.answers == ["1931"]
