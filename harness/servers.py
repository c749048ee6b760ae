"""Real servers on loopback, for tests and benchmarks."""

import contextlib
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import redis
from prometheus_client.parser import text_string_to_metric_families

# Below the ports that the system hands out, which another process could be given at any moment.
_PORTS = itertools.cycle(random.SystemRandom().sample(range(20_000, 32_000), 2000))


def free_port():
    for port in itertools.islice(_PORTS, 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no port is free on loopback")


def wait_until(condition, seconds=30):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.02)
    return value


class Process:
    """A child that can be stopped and started again. Subclasses say when it is ready."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        self.process = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)
        self._folder.cleanup()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def start(self):
        with (self.folder / "log").open("w") as log:
            self.process = self.spawn(stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        wait_until(lambda: self.process.poll() is not None or self.is_ready(), 120)
        assert self.process.poll() is None, self.log
        return self

    def stop(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        return self.process.wait(60)


class RedisServer(Process):
    def __init__(self, *flags):
        super().__init__()
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.flags = [str(flag) for flag in flags]
        self.client = redis.Redis.from_url(self.url, socket_timeout=5)

    def spawn(self, **streams):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        return subprocess.Popen([*command, *self.flags], cwd=self.folder, **streams)

    def is_ready(self):
        return "ready to accept connections" in self.log.lower()


class CasiServer(Process):
    """`casi-server` with these flags. It keeps its ports when it is started again."""

    def __init__(self, *flags, env=None):
        super().__init__()
        self.flags = [str(flag) for flag in flags]
        self.env = {**os.environ, **(env or {})}
        self.port = self.metrics_port = 0

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def spawn(self, **streams):
        ports = ["--port", str(self.port), "--metrics-port", str(self.metrics_port)]
        command = [sys.executable, "-m", "casi_server", *ports, *self.flags]
        return subprocess.Popen(command, env=self.env, **streams)

    def is_ready(self):
        for line in self.log.splitlines(keepends=True):
            if '"event": "listening"' in line and line.endswith("\n"):
                started = json.loads(line)
                self.port, self.metrics_port = started["port"], started["metrics_port"]
                return True
        return False

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        with urllib.request.urlopen(f"http://127.0.0.1:{self.metrics_port}/metrics") as page:
            families = list(text_string_to_metric_families(page.read().decode()))
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )
