import asyncio
import json
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np

from casi.plugins.calls import CandidateTable, PoolCalls
from casi.plugins.runners import open_runner
from casi.transport.credentials import Credentials
from harness.servers import Process, free_port

PLUGINS = Path(__file__).with_name("plugins.py")


class Served(Process):
    """A plug-in under `serve`, which keeps its port when it is started again."""

    def __init__(self, plugin, settings=None, **flags):
        super().__init__()
        self.flags = {"plugin": plugin, "settings": settings, "port": free_port(), **flags}
        self.spec = f"grpc://127.0.0.1:{self.flags['port']}"

    def spawn(self, **streams):
        program = "import json, sys, casi.evaluators as e; e.serve(**json.loads(sys.argv[1]))"
        return subprocess.Popen([sys.executable, "-c", program, json.dumps(self.flags)], **streams)

    def is_ready(self):
        return "listening" in self.log


def opened(spec, settings=None, *, kind="evaluator", concurrency=None, timeout=60, **credentials):
    return open_runner(
        kind,
        spec,
        settings or {},
        repeats=1,
        concurrency=concurrency,
        timeout=timeout,
        credentials=Credentials(**credentials),
    )


@asynccontextmanager
async def running(place, name, settings=None, **flags):
    """A runner of one of plugins.py, as a "worker" or as a "remote"."""
    spec = f"{PLUGINS}:{name}"
    if place == "worker":
        async with opened(spec, settings, **flags) as runner:
            yield runner
    else:
        with Served(spec, settings) as served:
            async with opened(served.spec, **flags) as runner:
                yield runner


def pools(query, count=1):
    """`count` pools of the same three candidates."""
    table = CandidateTable(query, {}, b"a\0b\0c\0")
    return PoolCalls(table, np.full(count, 3), np.tile([0, 1, 2], count), np.ones(3), fused=False)


def ask(runner, *queries):
    """Starts a batch of one pool for each query. The task's result is their answers."""

    async def send():
        await runner.ready()
        return await runner.run([pools(query) for query in queries], info)

    info = runner.info
    return asyncio.create_task(send())


async def totals(runner, *queries):
    answers = await ask(runner, *queries)
    assert (answers.errors, answers.deferred) == ({}, {})
    return answers.numbers[:, 0].tolist()


def waits(answers):
    return {row: refusal.retry_after for row, refusal in answers.deferred.items()}


def batches(folder):
    """What a scripted plug-in has logged."""
    log = folder / "batches"
    return list(map(json.loads, log.read_text().splitlines())) if log.exists() else []


async def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        await asyncio.sleep(0.01)


def random_table(random, count, text_length=20):
    def maybe(column):
        return column if random.random() < 0.7 else None

    return CandidateTable(
        "é" * random.integers(3),
        {"a": "b"} if random.random() < 0.5 else {},
        "".join(f"{'ü' * random.integers(3)}{row}\0" for row in range(count)).encode(),
        maybe(random.integers(-9, 9, count) / 4),
        maybe(["語" * length for length in random.integers(text_length, size=count)]),
        maybe([b"\0" * length for length in random.integers(4, size=count)]),
    )


def random_pools(random, text_length=20):
    count, fused = random.integers(1, 30), bool(random.integers(2))
    members = [random.permutation(count)[: random.integers(1, count + 1)] for _ in range(20)]
    members = [*members[: random.integers(20)], random.permutation(count)]
    rows = np.concatenate(members).astype(random.choice([np.int16, np.uint32, np.int64]))
    scores = random.integers(99, size=len(rows) if fused else count) / 8
    sizes = np.array([len(each) for each in members])
    return PoolCalls(random_table(random, count, text_length), sizes, rows, scores, fused)


def spelled_out(batch):
    """Each call as a list of its candidates: query, context, key, score, value, text, payload."""
    calls = []
    for part in batch:
        table = getattr(part, "candidates", part)
        keys = table.packed_keys.decode().split("\0")

        def candidate(row, score, table=table, keys=keys):
            value = 0.0 if table.values is None else table.values[row]
            text = "" if table.texts is None else table.texts[row]
            payload = b"" if table.payloads is None else table.payloads[row]
            return table.query, table.context, keys[row], score, value, text, payload

        if part is table:
            calls += [[candidate(row, 0.0)] for row in range(len(table))]
            continue
        cells = iter(enumerate(part.rows))
        for size in part.sizes:
            pool = [next(cells) for _ in range(size)]
            scores = [part.rank_scores[cell if part.fused else row] for cell, row in pool]
            calls.append([candidate(row, s) for (_, row), s in zip(pool, scores, strict=True)])
    return calls
