import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest

import casi
from harness import workload
from harness.servers import wait_until

CHATTY = """
import sys

class Chatty:
    version = "1"

    def __init__(self, gain):
        self.gain = gain
        print('listening\\n{"event": "listening", "port": 1}')
        print("x" * 200_000, end="")

    def evaluate(self, pools):
        print("x" * 200_000, flush=True)
        print("x" * 200_000, file=sys.stderr, flush=True)
        return [self.gain for _ in pools]
"""


def private_servers(parent=None):
    children = psutil.Process(parent).children()
    return [child for child in children if "--stop-on-stdin-close" in child.cmdline()]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_private_server_takes_its_flags_and_not_the_environments(monkeypatch):
    monkeypatch.setenv("CASI_BETA", "0.9")
    with casi.Client.local(top_k=3, return_subset_values=True, scorer=None) as client:
        defaults = client.describe().defaults
        assert (defaults.top_k, defaults.return_subset_values, defaults.beta) == (3, True, 0.2)


def test_it_is_private_serves_spawned_workers_and_ends_with_the_client():
    others = private_servers()
    with casi.Client.local() as client:
        (server,) = set(private_servers()) - set(others)
        (listening,) = [each for each in server.net_connections() if each.status == "LISTEN"]
        assert listening.laddr.ip.endswith("127.0.0.1")
        assert server.environ()["CASI_TOKEN"] not in " ".join(server.cmdline())
        with (
            casi.Client(f"127.0.0.1:{listening.laddr.port}") as stranger,
            pytest.raises(casi.CasiError, match="token"),
        ):
            stranger.describe()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            assert pool.submit(client.assign, workload.group(5)).result().id == "5"
        assert client.assign(workload.group(6)).id == "6"
    assert not server.is_running()


def test_an_evaluator_that_prints_never_blocks_it(tmp_path, monkeypatch):
    (tmp_path / "chatty.py").write_text(CHATTY)
    monkeypatch.syspath_prepend(tmp_path)
    with casi.Client.local(evaluator="chatty:Chatty", evaluator_settings={"gain": 2.5}) as client:
        assert client.values(workload.group(0)).tolist() == [2.5] * 4


@pytest.mark.parametrize(
    ("flags", "words"),
    [({"evaluator": "no_such_module:Name"}, "no_such_module"), ({"bakend": "x"}, "bakend")],
)
def test_a_failure_to_start_has_the_servers_message(flags, words):
    with pytest.raises(casi.CasiError, match=f"(?s)did not start.*{words}"):
        casi.Client.local(**flags)


def test_it_ends_when_its_owner_is_killed_though_a_forked_worker_lives_on():
    code = (
        "import casi, os; client = casi.Client.local()\n"
        "if os.fork() == 0: print(flush=True)\n"
        "os.read(0, 1)"
    )
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe) as owner:
        owner.stdout.readline()
        (server,) = private_servers(owner.pid)
        owner.kill()
        wait_until(lambda: has_ended(server))


def test_it_is_started_again_when_killed_with_its_live_plug_in_loaded_once(caplog):
    loads = []

    class Live:
        def __init__(self):
            loads.append(self)

        def evaluate(self, pools):
            return [3.0] * len(pools)

    others = private_servers()
    with casi.Client.local(evaluator=Live, timeout=60) as client:
        for _ in range(2):
            assert client.values(workload.group(0)).tolist() == [3] * 4
            (server,) = set(private_servers()) - set(others)
            server.kill()
            wait_until(lambda server=server: not server.is_running())
    assert len(loads) == 1
    assert "ended with status -9" in caplog.text
    assert private_servers() == others


def test_one_that_cannot_start_again_says_why_at_once(tmp_path):
    (file := tmp_path / "chatty.py").write_text(CHATTY)
    others = private_servers()
    with casi.Client.local(evaluator=f"{file}:Chatty", evaluator_settings={"gain": 1}) as client:
        file.unlink()
        (server,) = set(private_servers()) - set(others)
        server.kill()
        with pytest.raises(casi.CasiError, match=r"(?s)did not start.*chatty\.py"):
            client.assign(workload.group(0))


SLOW_TO_LOAD = """
import os, pathlib, time

def load():
    pathlib.Path(__file__).with_name("ids").write_text(f"{os.getppid()} {os.getpid()}")
    time.sleep(60)
"""


def test_it_ends_when_its_owner_dies_while_a_plug_in_loads(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_TO_LOAD)
    (ids := tmp_path / "ids").touch()
    code = "import casi, sys; casi.Client.local(evaluator=sys.argv[1])"
    with subprocess.Popen([sys.executable, "-c", code, f"{tmp_path}/slow.py:load"]) as owner:
        processes = [psutil.Process(int(each)) for each in wait_until(ids.read_text).split()]
        owner.kill()
    wait_until(lambda: all(map(has_ended, processes)))
