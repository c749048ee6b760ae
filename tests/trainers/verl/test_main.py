import json
import runpy
import sys

import pytest

from tests.trainers.verl import job


@pytest.fixture
def launch(cluster, tmp_path, monkeypatch):
    """Runs `python -m casi.trainers.verl` on the test's cluster, with this as the shaper's file."""

    def run(source):
        path = tmp_path / "credit.py"
        path.write_text(source)
        arguments = [*job.OVERRIDES, f"+casi.path={path}", f"hydra.run.dir={tmp_path}"]
        monkeypatch.setattr(sys, "argv", ["verl", *arguments])
        monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
        runpy.run_module("casi.trainers.verl", run_name="__main__", alter_sys=True)

    return run


def test_the_command_extends_the_synchronous_trainer_in_its_actor(launch, server, tmp_path):
    report = tmp_path / "metrics.json"
    launch(
        "from tests.trainers.verl import job\n"
        f"shaper = job.without_models({server.address!r}, {str(report)!r})"
    )
    metrics = json.loads(report.read_text())
    assert (metrics["mode"], metrics["casi/shaped_rollouts"]) == ("sync", 5)


def test_a_shaper_that_fails_to_load_ends_the_job(launch):
    with pytest.raises(RuntimeError, match="No module named 'not_installed'"):
        launch("import not_installed")
