"""Real oracles over the scripted plug-ins."""

import asyncio
import hashlib
import json
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np

from casi_server.evaluators.oracle import open_oracle
from casi_server.evaluators.questions import Question, Source
from casi_server.store.memory import MemoryStore
from tests.servers import CasiServer, Process, free_port

PLUGINS = Path(__file__).with_name("plugins.py")
KEYS = ["a", "b", "c", *(f"k{row}" for row in range(3, 500))]


class Tally:
    """A reservation with no limit that counts what it is charged."""

    def __init__(self):
        self.charged = 0

    async def hold(self, calls):
        return True

    async def charge(self, calls):
        self.charged += calls


class Bench:
    """Pool i of a query is candidates i, i + 1 and i + 2, and candidate i is worth i + 1."""

    def __init__(self, folder):
        self.folder = folder
        self.settings = {"log": str(folder / "asked")}
        self.store = MemoryStore(ttl=600, max_bytes=2**26)
        self.tally = Tally()
        self.oracle = None

    @asynccontextmanager
    async def open(self, spec=f"{PLUGINS}:Scripted", kind="evaluator", declare=None, **flags):
        settings = {} if spec.startswith("grpc://") else self.settings | (declare or {})
        defaults = {"repeats": 1, "batch_size": 64, "concurrency": None, "timeout": 60}
        async with open_oracle(
            kind, spec, settings, store=self.store, **defaults | flags
        ) as oracle:
            self.oracle = oracle
            yield oracle

    def server(self, name, *flags, kind="evaluator", server_type=CasiServer, **declare):
        settings = json.dumps(self.settings | declare)
        return server_type(f"--{kind}", f"{PLUGINS}:{name}", f"--{kind}-settings", settings, *flags)

    def questions(self, query, pools=1, *, texts=None, width=3):
        source = Source(query, {"site": "uk"}, KEYS, np.arange(1.0, 501), texts, None)
        questions = []
        for first in range(pools) if isinstance(pools, int) else pools:
            seen = self.oracle.identity.digest + f"{first} {query}".encode()
            rows = np.arange(first, first + width)
            questions.append(
                Question(hashlib.sha256(seen).digest()[:24], source, rows, -1.0 * rows)
            )
        return questions

    def ask(self, query, pools=1, *, reservation=None, need_gains=False, **shape):
        """A task, so that it is under way at once."""
        asking = self.oracle.ask(
            self.questions(query, pools, **shape),
            identity=self.oracle.identity,
            reservation=reservation or self.tally,
            run="test",
            backend="pr_rerun",
            need_gains=need_gains,
        )
        return asyncio.create_task(asking)

    async def totals(self, *arguments, **options):
        answers, calls = await self.ask(*arguments, **options)
        return [answer[0] for answer in answers], calls

    async def occupy(self):
        """Fills a plug-in's two slots until `open_gate`, so that later questions queue up."""
        before = self.tally.charged
        first = self.ask("wait gate")
        await until(lambda: "wait gate" in self.queries)
        second = self.ask("next")
        await until(lambda: self.tally.charged == before + 2)
        return asyncio.gather(first, second)

    async def open_gate(self):
        await asyncio.sleep(0.02)  # lets what was just asked reach the queue
        (self.folder / "gate").touch()

    @property
    def batches(self):
        log = self.folder / "asked"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [json.loads(line) for line in lines]

    @property
    def asked(self):
        return [entry for batch in self.batches for entry in batch["asked"]]

    @property
    def queries(self):
        return [entry[0] for entry in self.asked]


class RemoteEvaluator(Process):
    """A plug-in behind `serve`. It keeps its port, and `settings` may change between starts."""

    def __init__(self, settings, name="Scripted", **options):
        super().__init__()
        self.port = free_port()
        self.spec = f"grpc://127.0.0.1:{self.port}"
        self.settings = dict(settings)
        self.options = {"plugin": f"{PLUGINS}:{name}", "port": self.port, **options}

    def spawn(self, **streams):
        program = "import json, sys, casi.evaluators as e; e.serve(**json.loads(sys.argv[1]))"
        options = json.dumps({**self.options, "settings": self.settings})
        return subprocess.Popen([sys.executable, "-c", program, options], **streams)

    def is_ready(self):
        return "listening on" in self.log


async def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        await asyncio.sleep(0.005)
