"""What `casi portfolio` does before it needs torch. The rest is in tests/llm."""

import sys

import pytest
from click.testing import CliRunner

from casi.cli import main


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "pip install '.[llm]'"),
        (["--plot", "a.png"], "pip install '.[plot]'"),
        (["-k", "0"], "at least 1"),
        (["--eta", "2"], "eta must be from 0 to 1"),
        (["--temperature", "nan"], "temperature must be"),
        (["--prompt", "$question"], "must hold $passages"),
    ],
)
def test_plain_messages(tmp_path, monkeypatch, flags, message):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    (tmp_path / "q.jsonl").write_text('{"question": "Who?", "docs": []}')
    result = CliRunner().invoke(main, ["portfolio", f"{tmp_path}/q.jsonl", "--model", "m", *flags])
    assert result.exit_code == 1
    assert message in result.output
