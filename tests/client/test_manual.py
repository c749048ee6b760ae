"""The examples in the operator's guide."""

import os
import re
import subprocess
import sys

from harness.programs import CASI, ROOT, output
from harness.servers import CasiServer


def examples(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def assert_prints_its_comments(code, **options):
    printed = output(sys.executable, "-c", code, **options)
    assert printed.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)


class GuidesServer(CasiServer):
    """The guide's first commands, kept to loopback and free ports."""

    def spawn(self, **streams):
        setup, flags = examples("guides/operate.md", "sh")[0].split("\ncasi-server ")
        flags = flags.replace("0.0.0.0", "127.0.0.1")
        script = (
            f"{setup}\nprintf $CASI_TOKEN > token\nexec casi-server --port 0 --no-metrics {flags}"
        )
        path = {"PATH": f"{CASI.parent}{os.pathsep}{os.environ['PATH']}"}
        return subprocess.Popen(
            ["bash", "-ec", script], cwd=self.folder, env=self.env | path, **streams
        )


def test_the_guide_starts_a_server_that_its_trainer_can_call():
    with GuidesServer() as server:
        (code,) = examples("guides/operate.md", "python")
        assert_prints_its_comments(
            code.replace("casi.example:50051", f"localhost:{server.port}"),
            cwd=server.folder,
            env={**os.environ, "CASI_TOKEN": (server.folder / "token").read_text()},
        )
