"""Evaluators that do next to nothing, so that benchmarks/evaluators.py times casi alone."""

import time


class Totals:
    version = "1"

    def evaluate(self, pools):
        return [sum(pool.values[:10].tolist()) for pool in pools]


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
