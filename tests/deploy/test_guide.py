"""The operator's guide without containers, as it is written, but on loopback and free ports."""

import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import casi
from harness import workload
from harness.programs import CASI, DEPLOY, output
from harness.proxies import for_this_nginx
from harness.servers import free_port, wait_until
from tests import manual


class Operator:
    """One shell's variables and background jobs, in a copy of deploy/."""

    def __init__(self, folder):
        self.folder = folder
        self.ports = {port: free_port() for port in (6379, 9090, 9464, 9465, 50051, 50061, 50062)}
        self.shells = []
        shutil.copytree(DEPLOY, folder, ignore=shutil.ignore_patterns("tls", "data", "append*"))
        (folder / "variables").write_text(f"PATH={CASI.parent}:$PATH")
        scraping, proxy = folder / "prometheus/local.yml", folder / "proxies/nginx.conf"
        scraping.write_text(self.local(scraping.read_text()).replace("5s", "1s"))
        listening = f"listen 127.0.0.1:{self.ports[50051]}"
        proxy.write_text(for_this_nginx(proxy.read_text()).replace("listen 50051", listening))

    def local(self, text):
        text = re.sub(r"\b\d{4,5}\b", lambda n: str(self.ports.get(int(n[0]), n[0])), text)
        return text.replace("casi.example:", "localhost:")

    def types(self, holding):
        commands = self.local(manual.example("guides/operate.md", holding, "sh"))
        script = f"set -a; . ./variables\n{commands}\nexport -p > variables"
        with (self.folder / "log").open("a") as log:
            shell = subprocess.Popen(
                ["bash", "-ec", script],
                cwd=self.folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.shells.append(shell)
        assert shell.wait(120) == 0, self.log

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def close(self):
        with contextlib.suppress(FileNotFoundError):
            os.kill(int((self.folder / "tls/nginx.pid").read_text()), signal.SIGTERM)
        for shell in self.shells:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)

    def shows_the_latest_certificate(self, port):
        shown = ssl.get_server_certificate(("127.0.0.1", self.ports[port]), timeout=30)
        return shown.strip() in (self.folder / "tls/server.pem").read_text()

    def calls_counted(self):
        query = 'sum(casi_evaluator_calls_total{run="search/guide"})'
        url = f"http://127.0.0.1:{self.ports[9090]}/api/v1/query?query={query}"
        with urllib.request.urlopen(url, timeout=30) as page:
            return sum(int(each["value"][1]) for each in json.load(page)["data"]["result"])


def test_a_job_outlives_both_rotations_and_prometheus_counts_its_calls(tmp_path):
    operator = Operator(tmp_path / "deploy")
    tls, address = operator.folder / "tls", f"localhost:{operator.ports[50051]}"
    results, done = [], threading.Event()

    def train():
        seeds = itertools.takewhile(lambda _: not done.is_set(), itertools.count())
        files = {"token_file": tls / "search.token", "tls_ca": tls / "ca.pem"}
        with casi.Client(address, run="guide", timeout=60, **files) as client:
            results.extend(client.assign(workload.group(seed)) for seed in seeds)

    def goes_on():
        count = len(results)
        wait_until(lambda: job.done() or len(results) > count + 20, 90)
        assert not job.done(), job.result()

    with contextlib.closing(operator), ThreadPoolExecutor(1) as threads:
        for step in ("teams.json", "redis-server", "proxies/nginx.conf"):
            operator.types(step)
        wait_until(lambda: operator.log.count('"listening"') == 2, 120)
        code = operator.local(manual.example("guides/operate.md", "casi.Client"))
        assert output(sys.executable, "-c", code, cwd=operator.folder) == "builtin@1\n"

        old_token = (tls / "search.token").read_text().strip()
        job = threads.submit(train)
        try:
            for step in ("new.token", '$old\\", //', "-s reload"):
                goes_on()
                operator.types(step)
            for port in (50051, 50061, 50062):
                wait_until(lambda port=port: operator.shows_the_latest_certificate(port))
            goes_on()
        finally:
            done.set()
        job.result()

        with (
            pytest.raises(casi.CasiError, match="token"),
            casi.Client(address, token=old_token, tls_ca=tls / "ca.pem") as client,
        ):
            client.describe()
        calls = sum(result.evaluator_calls for result in results)
        wait_until(lambda: operator.calls_counted() == calls > 0, 90)
