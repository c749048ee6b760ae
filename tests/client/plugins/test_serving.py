"""tests/client/plugins/runners calls what `serve` serves."""

import socket
import subprocess
import sys

import psutil
import pytest

from casi import CasiError
from casi.evaluators import serve
from harness.servers import wait_until


class Constant:
    version = "1"

    def evaluate(self, pools):
        return [1.0] * len(pools)


def test_listening_beyond_loopback_needs_a_credential():
    # The plug-in cannot be loaded, so nothing would listen even if the guard were gone.
    with pytest.raises(CasiError, match=r"needs TLS .* insecure=True"):
        serve(object, host="0.0.0.0")


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(CasiError, match=f"cannot listen on 127.0.0.1:{port}"):
            serve(Constant, port=port)


SERVING = """
import gc, os, signal, sys
from casi.evaluators import serve

def state():
    handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
    return gc.get_freeze_count(), gc.get_threshold(), sys.getswitchinterval(), handlers

signal.signal(signal.SIGTERM, print)
before = state(), dict(os.environ)
serve(lambda pools: [], port=0)
assert (state(), dict(os.environ)) == before
"""


def serving():
    process = subprocess.Popen([sys.executable, "-c", SERVING], stderr=subprocess.PIPE, text=True)
    assert "listening on grpc://127.0.0.1:" in process.stderr.readline()
    (gateway,) = psutil.Process(process.pid).children()
    return process, gateway


def test_it_leaves_the_process_as_it_was():
    process, gateway = serving()
    process.terminate()
    assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
    assert not gateway.is_running()


def test_neither_of_its_processes_outlives_the_other():
    process, gateway = serving()
    gateway.kill()
    assert "ended with status -9" in process.communicate(timeout=60)[1]
    process, gateway = serving()
    with process:
        process.kill()
    wait_until(lambda: not gateway.is_running() or gateway.status() == psutil.STATUS_ZOMBIE)
