"""casi, installed as users install it, and run outside the checkout.

The git install takes the last commit, not the working tree.
"""

import json
import os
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


def lower_bounds(wheel):
    (info,) = [path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info")]
    requirements = [line for line in PathDistribution(info).requires if "extra ==" not in line]
    assert all(">=" in line for line in requirements), "every dependency needs a lower bound"
    return [
        f"{requirement.name}=={bound.version}"
        for requirement in map(Requirement, requirements)
        for bound in requirement.specifier
        if bound.operator == ">="
    ]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    output(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (wheel,) = folder.glob("casi-*.whl")
    return wheel


@pytest.fixture(scope="module", params=["wheel-newest", "wheel-oldest", "git-newest", "git-oldest"])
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
