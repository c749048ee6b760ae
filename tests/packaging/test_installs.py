"""casi, installed as users install it, and run outside the checkout.

The git install takes the last commit, not the working tree.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from harness.programs import ROOT, attempt, output
from harness.servers import CasiServer

CASES = [json.loads(line) for line in (ROOT / "tests/cases/valid.jsonl").read_text().splitlines()]

LOADED_BY_CASI = """
import sys
import google.protobuf.descriptor_pool, grpc, numpy
before = set(sys.modules)
import casi
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""


class InstalledServer(CasiServer):
    def __init__(self, venv, *flags):
        super().__init__(*flags)
        self.program = venv / "bin/casi-server"

    def spawn(self, **streams):
        command = [self.program, "--port=0", "--metrics-port=0", *self.flags]
        return subprocess.Popen(command, cwd=self.folder, **streams)


def oldest_python():
    """Python 3.10, from the PATH or from pyenv. Failing that, this one."""
    if shutil.which("python3.10"):
        ask = ["python3.10", "-c", "import sys; print(sys.executable)"]
        found = attempt(*ask, env={**os.environ, "PYENV_VERSION": "3.10"})
        if found.returncode == 0:
            return found.stdout.strip()
    return sys.executable


def lower_bounds(wheel, extra=""):
    (info,) = [path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info")]
    requirements = [
        each
        for each in map(Requirement, PathDistribution(info).requires)
        if each.marker is None or each.marker.evaluate({"extra": extra})
    ]
    assert all(">=" in str(each) for each in requirements), "every dependency needs a lower bound"
    return [
        f"{requirement.name}=={bound.version}"
        for requirement in requirements
        for bound in requirement.specifier
        if bound.operator == ">="
    ]


@pytest.fixture(scope="module", autouse=True)
def no_way_to_the_checkout():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        yield


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    output(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (wheel,) = folder.glob("casi-*.whl")
    return wheel


@pytest.fixture(scope="module", params=["wheel-newest", "wheel-oldest", "git-newest"])
def venv(request, wheel, tmp_path_factory):
    """The oldest has the oldest Python there is, and every dependency at its lower bound."""
    source, age = request.param.split("-")
    folder = tmp_path_factory.mktemp(request.param)
    python, pins = (
        (oldest_python(), lower_bounds(wheel)) if age == "oldest" else (sys.executable, [])
    )
    output(python, "-m", "venv", folder)
    output(
        folder / "bin/pip", "install", wheel if source == "wheel" else f"git+{ROOT.as_uri()}", *pins
    )
    print(output(folder / "bin/python", "--version"), *pins)
    yield folder
    shutil.rmtree(folder)


def assert_assigns_the_cases(venv, folder, *flags):
    lines = "".join(json.dumps(case["group"]) + "\n" for case in CASES)
    printed = output(venv / "bin/casi", "assign", "-", "--json", *flags, input=lines, cwd=folder)
    for case, line in zip(CASES, printed.splitlines(), strict=True):
        rollouts = zip(json.loads(line)["rollouts"], case["expected"]["rollouts"], strict=True)
        for rollout, expected in rollouts:
            assert rollout["advantages"] == pytest.approx(expected["advantages"], abs=1e-9)


def test_casi_assign_works_against_casi_server_on_redis(venv, redis_server, tmp_path):
    with InstalledServer(venv, "--redis-url", redis_server.url, "--budget", 10**9) as server:
        assert_assigns_the_cases(venv, tmp_path, "--server", server.address)
        shown = output(
            venv / "bin/casi", "budget", "show", "default", "--json", "--server", server.address
        )
        assert json.loads(shown)["spent"] == server.metric("casi_evaluator_calls_total") > 0
        assert server.stop() == 0


def test_the_readmes_examples_print_what_their_comments_say(venv, tmp_path):
    """The others are lines to add to a trainer, which do not run alone."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    examples = {code: re.findall(r"print\(.*\)  # (.*)", code) for code in blocks}
    assert any(examples.values())
    for code in filter(examples.get, examples):
        (tmp_path / "example.py").write_text(code)
        printed = output(venv / "bin/python", "example.py", cwd=tmp_path)
        assert printed.splitlines() == examples[code]


def test_a_table_needs_the_extra_that_its_message_names(venv, wheel, tmp_path):
    table = "group,rollout,action,key,rank_score,value\ng,0,a,7,1,2\ng,0.0,b,7.0,1,2\n"
    command = [venv / "bin/casi", "assign", "-", "--json"]
    assert "casi[tables]" in attempt(*command, input=table, cwd=tmp_path).stdout
    pins = lower_bounds(wheel, "tables") if "oldest" in venv.name else []
    output(venv / "bin/pip", "install", f"{wheel}[tables]", *pins)
    (rollout,) = json.loads(output(*command, input=table, cwd=tmp_path))["rollouts"]
    assert rollout["credits"] == [1, 1]


def test_casi_assign_starts_its_own_server(venv, tmp_path):
    assert_assigns_the_cases(venv, tmp_path)
    snapshot = ROOT / "tests/cases/casi-snapshot.json"
    assert "shoe care" in output(venv / "bin/casi", "assign", snapshot, cwd=tmp_path)


@pytest.mark.parametrize("program", ["casi", "casi-server"])
def test_help_loads_every_command(venv, program, tmp_path):
    assert "--help" in output(venv / "bin" / program, "--help", cwd=tmp_path)


def test_import_casi_loads_only_numpy_grpcio_and_protobuf(venv, tmp_path):
    loaded = set(output(venv / "bin/python", "-c", LOADED_BY_CASI, cwd=tmp_path).split())
    assert loaded - {"google", "grpc", "numpy"} == {"casi"}


def test_the_wheel_holds_every_source_file_and_is_marked_as_typed(wheel):
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    tracked = output("git", "ls-files", "client", "server", cwd=ROOT).splitlines()
    assert {str(Path(*Path(name).parts[1:])) for name in tracked} <= shipped
    assert {"casi/py.typed", "casi_server/py.typed"} <= shipped
