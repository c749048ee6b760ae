"""Plug-ins that log what they are asked, and do what a pool's query tells them to."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np

from casi.evaluators import TryLater


class Scripted:
    """The gains are the first two values. A query is a verb, and perhaps a word after it."""

    version = "1"

    def __init__(self, log, **declarations):
        self.log = Path(log)
        self.seen = Counter()
        self.buffers = {}
        vars(self).update(declarations)

    def evaluate(self, pools):
        self.record(pools, [[p.query, p.keys, p.rank_scores.tolist()] for p in pools])
        for query in dict.fromkeys(pool.query for pool in pools):
            self.act(*query.partition(" ")[::2])
        return (self.answer(pool) for pool in pools if pool.query != "short")

    def record(self, batch, asked):
        entry = {
            "asked": asked,
            "pid": os.getpid(),
            "time": time.monotonic(),
            "context": batch[0].context,
        }
        with self.log.open("a") as log:
            log.write(json.dumps(entry) + "\n")

    def act(self, verb, word):
        if verb in ("wait", "wait-crash"):
            while not self.log.with_name(word).exists():
                time.sleep(0.005)
        if verb in ("crash", "wait-crash"):
            os._exit(7)
        elif verb == "raise":
            raise RuntimeError("the index is corrupt")
        elif verb == "exit":
            sys.exit("goodbye")
        elif verb == "sleep":
            time.sleep(float(word))
        elif verb == "hog":  # never lets go of the GIL
            re.match(r"(a*)*b", "a" * 64)
        elif verb == "print":
            print('{"event": "listening"\n' + "x" * 100_000)
            os.write(2, b"\xff\xfe not text\n")
        elif verb == "spawn":
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])

    def answer(self, pool):
        self.seen[alike := (pool.query, pool.keys[0], pool.context.get("attempt"))] += 1
        turn = self.seen[alike]
        faults = {
            "nan": float("nan"),
            "inf": {pool.keys[0]: float("-inf")},
            "huge": 1e301,
            "cancelling": dict(zip(pool.keys, (1e308, -1e308), strict=False)),
            "unknown": {"stranger": 1.0},
            "none": None,
            "text": "1.5",
            "error": KeyError("no such advert"),
            "flaky": OSError("try again") if turn == 1 else 5.0,
        }
        if pool.query in faults and pool.keys[0] == "a":
            return faults[pool.query]
        if pool.query.startswith("later") and pool.values[0] % 2 and turn <= 2:
            return TryLater(float(pool.query[6:] or 0) or None)
        if pool.query == "noisy":
            return {pool.keys[turn % 2]: [3.0, 100.0, 1.0, 5.0][(turn - 1) % 4]}
        buffer = self.buffers.setdefault(threading.get_ident(), {})  # reused, as a plug-in might
        buffer.clear()
        buffer.update(zip(pool.keys[:2], pool.values.tolist(), strict=False))
        return sum(buffer.values()) if pool.query.startswith("total") else buffer


class Lengths(Scripted):
    """Ranks short texts first, and values them at their length."""

    provides = ("rank_score", "value")

    def score(self, candidates):
        self.record(candidates, [[each.query, each.key] for each in candidates])
        scores = [{"rank_score": -len(each.text), "value": len(each.text)} for each in candidates]
        return [{name: each[name] for name in self.provides} for each in scores]


class TopK(Scripted):
    """The built-in evaluator, written as a user would."""

    def evaluate(self, pools):
        seen = [[p.query, p.keys, p.rank_scores.tolist(), p.values.tolist()] for p in pools]
        self.record(pools, seen)
        return [dict(zip(pool.keys[:10], pool.values, strict=False)) for pool in pools]


KEPT = 3


def extra(query, context, text):
    """What the `Worth` plug-ins add to a value, so that all that they see matters."""
    return len(query) + float(context.get("bonus", 0)) + len(text or "") / 4


class WorthGains:
    version = "1"

    def evaluate(self, pools):
        return list(map(self.gains, pools))

    def gains(self, pool):
        columns = zip(pool.keys[:KEPT], pool.values, pool.texts or [""] * KEPT, strict=False)
        return {key: value + extra(pool.query, pool.context, text) for key, value, text in columns}


class WorthAtDepth(WorthGains):
    depth = KEPT


class WorthTotals(WorthGains):
    def evaluate(self, pools):
        return [sum(self.gains(pool).values()) for pool in pools]


class WorthTable:
    version = "1"

    def evaluate_table(self, table):
        texts = table.texts or [""] * len(table.keys)
        worth = table.values + [extra(table.query, table.context, text) for text in texts]
        return worth[table.rows] * (np.arange(table.rows.shape[1]) < KEPT)


class WorthTableTotals(WorthTable):
    def evaluate_table(self, table):
        return (super().evaluate_table(table) * (table.rows >= 0)).sum(axis=1)


class WorthScorer:
    version = "1"

    def __init__(self, provides):
        self.provides = provides

    def score(self, candidates):
        scores = [
            {"rank_score": len(c.key) % 3, "value": len(c.key) + extra(c.query, c.context, c.text)}
            for c in candidates
        ]
        return [{name: each[name] for name in self.provides} for each in scores]


class Flat(WorthScorer):
    def score(self, candidates):
        return [1.0] * len(candidates)


class PoolSizes:
    version = "1"

    def evaluate_table(self, table):
        return (table.rows >= 0).sum(axis=1)
