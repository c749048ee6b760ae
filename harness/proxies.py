"""Real nginx and HAProxy on the shipped configurations, and a run through them."""

import contextlib
import itertools
import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import casi
from harness import workload
from harness.programs import CASI, DEPLOY, attempt, output
from harness.sabotage import served
from harness.servers import CasiServer, Process, RedisServer, free_port, wait_until

TOKEN = "only-for-this-test"
CLIENTS = 6


class Proxy(Process):
    """Runs a configuration with its addresses moved to loopback."""

    def __init__(self, ports, tls=None, config=None):
        super().__init__()
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        config = config or (DEPLOY / "proxies" / self.sample).read_text()
        for number, port in enumerate(ports, 1):
            config = config.replace(f"replica-{number}:50051", f"127.0.0.1:{port}")
        config = config.replace("listen 50051", f"listen {self.address}")
        config = config.replace("bind :50051", f"bind {self.address}")
        self.config = self.folder / self.sample
        self.config.write_text(config.replace("/etc/casi/tls", str(tls)))

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def for_this_nginx(config, program="nginx"):
    """Makes the change that the sample's comment asks for, if the program is that old."""
    if os.geteuid() == 0:  # conda-forge's build would look for the group nobody, which Debian lacks
        config = f"user root;\n{config}"
    version = re.search(r"nginx/([\d.]+)", attempt(program, "-v").stderr)[1]
    if tuple(map(int, version.split("."))) < (1, 25, 1):
        return re.sub(r"ssl;\s+http2 on;", "ssl http2;", config)
    return config


class Nginx(Proxy):
    sample = "nginx.conf"

    def __init__(self, *arguments, program="nginx", reloadable=False, **keywords):
        super().__init__(*arguments, **keywords)
        self.program, self.master = program, "on" if reloadable else "off"
        self.config.write_text(for_this_nginx(self.config.read_text(), program))

    def __exit__(self, *_):
        self.stop()  # a master that is killed leaves its workers
        super().__exit__()

    def spawn(self, **streams):
        settings = f"daemon off; master_process {self.master}; pid {self.folder}/pid;"
        command = [self.program, "-e", "stderr", "-c", self.config, "-g", settings]
        return subprocess.Popen(command, **streams)


class HAProxy(Proxy):
    sample = "haproxy.cfg"

    def spawn(self, **streams):
        return subprocess.Popen(["haproxy", "-db", "-f", self.config], **streams)


PROXIES = {"nginx": Nginx, "haproxy": HAProxy}


@dataclass
class Run:
    results: list
    """The numbers of groups 0, 1, 2 and so on."""
    longest_stall: float
    seconds_to_first_group: float
    """From the start of the new replica."""
    share: float
    """The new replica's, of the groups in its second to fourth connection age."""


def disturbed_run(proxy_kind, least_groups, age, flags=()):
    """Six clients stream through a proxy. Two replicas are killed in turn, and a third is added."""
    with contextlib.ExitStack() as stack:
        tls = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        output(CASI, "certificates", "casi.example", "--out", tls)
        flags = [*flags, "--redis-url", stack.enter_context(RedisServer()).url]
        flags += ["--tls-cert", tls / "server.pem", "--tls-key", tls / "server-key.pem"]
        flags += ["--token", TOKEN, "--max-connection-age", age]
        old = [stack.enter_context(CasiServer(*flags)) for _ in range(2)]
        new = CasiServer(*flags)
        new.port = free_port()
        proxy = stack.enter_context(proxy_kind([each.port for each in [*old, new]], tls))

        seeds, results, stop = itertools.count(), {}, threading.Event()

        def stream():
            stall, previous = 0, time.monotonic()
            wanted = itertools.takewhile(lambda n: n < least_groups or not stop.is_set(), seeds)
            with casi.Client(
                proxy.address, tls_ca=tls / "ca.pem", token=TOKEN, timeout=60
            ) as client:
                sent, again = itertools.tee(wanted)
                for result, seed in zip(
                    client.stream(map(workload.group, sent)), again, strict=True
                ):
                    stall, previous = max(stall, time.monotonic() - previous), time.monotonic()
                    results[seed] = workload.numbers(result)
            return stall

        with ThreadPoolExecutor(CLIENTS) as pool:
            streams = [pool.submit(stream) for _ in range(CLIENTS)]
            try:
                for replica in old:
                    wait_until(lambda replica=replica: served(replica) > 100, 120)
                    replica.stop(signal.SIGKILL)
                    replica.start()
                stack.enter_context(new)
                _, seconds = workload.timed(wait_until, lambda: served(new), 120)
                share = _share(new, old, wait=age - seconds, seconds=3 * age)
            finally:
                stop.set()
                stall = max(each.result() for each in streams)
    return Run([results[seed] for seed in range(len(results))], stall, seconds, share)


def _share(new, old, *, wait, seconds):
    time.sleep(max(wait, 0))
    before = [served(each) for each in [new, *old]]
    time.sleep(seconds)
    counts = [served(each) - count for each, count in zip([new, *old], before, strict=True)]
    return counts[0] / sum(counts)
