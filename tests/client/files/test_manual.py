"""The examples of docs/files.md run, and print what the page says."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from casi.cli import main
from casi.files import read_groups

ROOT = Path(__file__).parents[3]
BLOCKS = re.findall(r"```(\w*)\n(.*?)```", (ROOT / "docs/files.md").read_text(), re.DOTALL)


def blocks(language):
    return [text for kind, text in BLOCKS if kind == language]


@pytest.fixture(autouse=True)
def beside_the_examples(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)


def test_the_command():
    _, *arguments = shlex.split(blocks("sh")[0].replace("\\\n", ""))
    assert CliRunner().invoke(main, arguments).output.split() == blocks("")[0].split()


def test_the_programs(capsys):
    for program in blocks("python"):
        exec(program, {})
        assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", program)


def test_the_group():
    Path("group.json").write_text(blocks("json")[-1])
    assert [group.id for group in read_groups("group.json")] == ["step-3/q17"]
