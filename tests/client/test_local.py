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


def test_its_death_is_reported_with_its_last_words():
    others = private_servers()
    with casi.Client.local(timeout=30) as client:
        client.assign(workload.group(0))
        (server,) = set(private_servers()) - set(others)
        server.kill()
        with pytest.raises(casi.CasiError, match="private server ended with status -9"):
            client.assign(workload.group(0))
