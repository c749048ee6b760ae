"""Plug-ins whose answers show what they were given, and one that does what its query says."""

import asyncio
import json
import multiprocessing
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from casi.evaluators import TryAgain, TryLater

_FAILURES = {"defer": TryLater(0.25, "busy", alone=True), "stumble": TryAgain("timed out")}


def worth(query, context, key, rank_score, value, text, payload):
    """Depends on every column."""
    lengths = len(query) + 2 * len(context) + 3 * len(key) + 5 * len(text) + 7 * len(payload)
    return lengths + rank_score + 11 * value


def gains_of(source, rows, scores):
    columns = [(source.values, 0.0), (source.texts, ""), (source.payloads, b"")]
    return [
        worth(
            *(source.query, source.context, source.keys[row], score),
            *(blank if column is None else column[row] for column, blank in columns),
        )
        for row, score in zip(rows, scores, strict=True)
    ]


class Gains:
    version = "1"

    def evaluate(self, pools):
        return [
            dict(zip(p.keys, gains_of(p, range(len(p.keys)), p.rank_scores), strict=True))
            for p in pools
        ]


class TableGains:
    version = "1"

    def evaluate_table(self, table):
        assert ((table.rows == -1) == np.isneginf(table.rank_scores)).all()
        pools = zip(table.rows, table.rank_scores, strict=True)
        return np.array([gains_of(table, rows, scores) for rows, scores in pools])


class Scores:
    version = "1"
    provides = ("rank_score", "value")

    def score(self, candidates):
        return [
            (worth(c.query, c.context, c.key, 0, 0, c.text or "", c.payload or b""), len(c.key))
            for c in candidates
        ]


class Scripted:
    """Each pool is worth 1. A query is a verb, and perhaps a word after it."""

    version = "1"

    def __init__(self, folder, **declarations):
        self.folder = Path(folder)
        vars(self).update(declarations)
        if "login" in declarations:
            print("loading with", self.login)

    def evaluate(self, pools):
        self.record(pools)
        if any(pool.query == "hang" for pool in pools):
            time.sleep(600)
        self.act(*pools[0].query.partition(" ")[::2])
        return [_FAILURES.get(pool.query, 1.0) for pool in pools]

    def record(self, pools):
        entry = {
            "query": pools[0].query,
            "pid": os.getpid(),
            "main_thread": threading.current_thread() is threading.main_thread(),
        }
        with (self.folder / "batches").open("a") as log:
            log.write(json.dumps(entry) + "\n")

    def act(self, verb, word):
        if verb == "wait":
            while not (self.folder / "gate").exists():
                time.sleep(0.005)
        elif verb == "crash":
            os._exit(7)
        elif verb == "die" and not (self.folder / "died").exists():
            (self.folder / "died").touch()
            os._exit(9)
        elif verb == "raise":
            raise RuntimeError(word or "the index is corrupt")
        elif verb == "refuse":
            raise TryLater
        elif verb == "exit":
            sys.exit("goodbye")
        elif verb == "sleep":
            time.sleep(float(word))
        elif verb == "hog":  # never lets go of the GIL
            re.match(r"(a*)*b", "a" * 64)
        elif verb == "print":
            print(word)
        elif verb == "spawn":
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])


class Awaiting(Scripted):
    async def evaluate(self, pools):
        self.record(pools)
        while not (self.folder / "gate").exists():
            await asyncio.sleep(0.005)
        return [1.0] * len(pools)


class InTraining(Scripted):
    """Its version is in a file, as a checkpoint's number would be."""

    @property
    def version(self):
        return (self.folder / "version").read_text()


class Restless:
    batches = reads = 0

    @property
    def version(self):
        self.reads += 1
        return f"{self.batches} batches, {self.reads} read since"

    def evaluate(self, pools):
        self.batches, self.reads = self.batches + 1, 0
        return [1.0] * len(pools)


def _check(seconds=0.01):
    time.sleep(seconds)
    return 1.0


class Forking:
    """Each pool is worth 1 if children behave as they do in a plain script."""

    version = "1"

    def evaluate(self, pools):
        fork = multiprocessing.get_context("fork")
        finishing, stuck = (fork.Process(target=_check, args=[time]) for time in (0.01, 60))
        finishing.start()
        stuck.start()
        stuck.terminate()
        finishing.join(20)
        stuck.join(20)
        with fork.Pool(2) as pool:
            mapped = pool.map(_check, [0.01])[0]
            pool.apply_async(_check, [60])  # leaving the block ends it
        with ProcessPoolExecutor(2, fork) as executor:
            lengths = list(executor.map(_length, pools))
        assert (finishing.exitcode, stuck.exitcode) == (0, -15), (finishing, stuck)
        return [mapped * bool(length) for length in lengths]


def _length(pool):
    return len(pool.keys)
