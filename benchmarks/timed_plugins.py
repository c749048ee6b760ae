"""Evaluators that do next to nothing, so that the benchmarks time casi alone."""

import time

import numpy as np


class Totals:
    version = "1"

    def evaluate(self, pools):
        return [sum(pool.values[:10].tolist()) for pool in pools]


class Table:
    version = "1"

    def evaluate_table(self, table):
        return np.append(table.values, 0.0)[table.rows[:, :10]].sum(axis=1)


class Gains:
    version = "1"

    def evaluate(self, pools):
        return [dict(zip(p.keys[:10], p.values[:10].tolist(), strict=True)) for p in pools]


class GainsAtDepth(Gains):
    depth = 10


class Sleepy(Totals):
    """Only its 20 ms of sleep count as busy."""

    def __init__(self, log):
        self.log = open(log, "w", buffering=1)  # noqa: SIM115

    def evaluate(self, pools):
        start = time.perf_counter()
        time.sleep(0.02)
        print(start, time.perf_counter(), file=self.log)
        return super().evaluate(pools)


class SleepyGains(Sleepy, Gains):
    pass


class Hashes:
    version = "1"
    provides = ("rank_score", "value")

    def score(self, candidates):
        return [hash((each.query, each.key)) % 1000 / 1000 for each in candidates]


class Scorer:
    """Logs when it started and ended each batch, and a hash of each call."""

    version = "1"
    provides = ("rank_score", "value")

    def __init__(self, log, seconds):
        self.log = open(log, "ab", buffering=0)  # noqa: SIM115
        self.seconds = seconds

    def score(self, candidates):
        start = time.perf_counter()
        if self.seconds:
            time.sleep(self.seconds)
        end = time.perf_counter()
        hashes = np.array([hash((each.query, each.key)) for each in candidates])
        self.log.write(np.array([start, end, len(hashes)]).tobytes() + hashes.tobytes())
        return hashes % 1000 / 1000
