import json
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from casi.cli import main
from harness.endpoints import MockEndpoint, RateLimit, judge, reranker
from tests.client.check import plugins
from tests.client.plugins.runners.harness import Served


def check(*arguments, **more):
    return CliRunner().invoke(main, ["check", *arguments], catch_exceptions=False, **more)


def statuses(result):
    return {each["promise"]: each["status"] for each in json.loads(result.stdout)["findings"]}


def test_a_broken_promise_fails_the_command():
    result = check(f"{plugins.__file__}:Deeper")
    assert result.exit_code == 1
    assert "The evaluator Deeper@1" in result.stdout
    assert "It serves pr_rerun only" in result.stdout
    assert "in a batch" in result.stdout
    assert "broken promises: depth" in result.stderr


def test_a_file_of_groups(tmp_path):
    candidates = [{"key": "a", "rank_score": 1, "value": 2}]
    group = {"rollouts": [{"actions": [{"key": "q", "candidates": candidates}], "advantage": 0}]}
    (tmp_path / "g.json").write_text(json.dumps(group | {"options": {"top_k": 2}}))
    result = check(f"{plugins.__name__}:Deeper", str(tmp_path / "g.json"), "--json")
    assert result.exit_code == 0
    assert statuses(result)["depth"] == statuses(result)["uses_query"] == "untested"

    (tmp_path / "g.json").write_text("{")
    assert "g.json, line 1" in check(f"{plugins.__name__}:Honest", str(tmp_path / "g.json")).stderr


def test_a_rate_limited_endpoint():
    with MockEndpoint(RateLimit(reranker, 20, "milliseconds")) as mock:
        result = check(f"rerank:{mock.url}", "--json")
    assert set(statuses(result).values()) == {"ok"}
    assert json.loads(result.stdout)["kind"] == "scorer"


@pytest.mark.parametrize(
    ("name", "broken"), [("Limited", []), ("Scorer", []), ("ReadsQuery", ["uses_query"])]
)
def test_a_remote(name, broken):
    with Served(f"{plugins.__file__}:{name}", token="t0ken") as remote:
        assert "UNAUTHENTICATED" in check(remote.spec).stderr
        result = check(remote.spec, "--json", env={"CASI_EVALUATOR_TOKEN": "t0ken"})
    assert [promise for promise, status in statuses(result).items() if status != "ok"] == broken


def test_the_commands_of_the_guide(monkeypatch):
    root = Path(__file__).parents[3]
    monkeypatch.chdir(root)
    monkeypatch.setenv("JUDGE_KEY", "made-up")
    guide = (root / "docs/guides/evaluator.md").read_text()
    commands = re.findall(r"```sh\ncasi check (.*?)```", guide, re.DOTALL)
    assert len(commands) == 3
    with MockEndpoint(lambda body: (judge if "messages" in body else reranker)(body)) as mock:
        for command in commands:
            result = check(*shlex.split(command.replace("http://127.0.0.1:8000", mock.url)))
            assert result.exit_code == 0, result.output


def test_bad_arguments():
    assert "cannot load absent:Thing" in check("absent:Thing").stderr
    assert "JSON object" in check("absent:Thing", "--settings", "[]").stderr
