"""Evaluators that do next to nothing, so that the benchmarks time casi alone."""

from hashlib import sha256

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


class Logged(Gains):
    """Writes a digest of all that it sees of each pool."""

    def __init__(self, log, depth):
        self.log, self.depth = open(log, "ab", buffering=0), depth  # noqa: SIM115

    def evaluate(self, pools):
        seen = [repr((p.query, p.keys, p.rank_scores.tobytes(), p.values.tobytes())) for p in pools]
        self.log.write(
            b"".join(b"%s\n" % sha256(each.encode()).hexdigest().encode() for each in seen)
        )
        return super().evaluate(pools)


class Hashes:
    version = "1"
    provides = ("rank_score", "value")

    def score(self, candidates):
        return [hash((each.query, each.key)) % 1000 / 1000 for each in candidates]
