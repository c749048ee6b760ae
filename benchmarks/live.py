"""Times a function of the caller's own process as the evaluator, beside the shapiq baseline.

    python -m benchmarks.live [--rounds 3]

Groups go through `Client.local` under pr_rerun, and no pool is met twice.
"""

import argparse
import gc
import statistics
import time

import numpy as np

import casi
from benchmarks import peer
from benchmarks.workloads import as_group


def totals(pools):
    return [sum(pool.values[:10].tolist()) for pool in pools]


def gains(pools):
    return [dict(zip(p.keys[:10], p.values[:10].tolist(), strict=True)) for p in pools]


class Versioned:
    version = "1"
    evaluate = staticmethod(totals)


CASES = {
    "totals": (totals, (8, 5, 100), 200),
    "gains": (gains, (8, 5, 100), 200),
    "versioned": (Versioned(), (8, 5, 100), 200),
    "10x-rollouts": (totals, (80, 5, 100), 20),
    "10x-candidates": (totals, (8, 5, 1000), 20),
}


def time_round(client, workloads):
    """Seconds a group, for casi and for the baseline, whose advantages must be the same."""
    start = time.perf_counter()
    results = list(client.stream(as_group(each) for each in workloads))
    middle = time.perf_counter()
    expected = [peer.assign(each) for each in workloads[: len(workloads) // 5]]
    end = time.perf_counter()
    for result, advantages in zip(results, expected, strict=False):
        got = [rollout.advantages for rollout in result.rollouts]
        np.testing.assert_allclose(got, advantages, rtol=0, atol=1e-9)
    return (middle - start) / len(results), (end - middle) / len(expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    for name, (evaluator, shape, count) in CASES.items():
        workloads = [peer.workload(shape, seed) for seed in range(count * rounds)]
        gc.freeze()  # or both sides would pay for collections that walk all of the inputs
        with casi.Client.local(evaluator=evaluator) as client:
            client.describe()
            times = [time_round(client, workloads[start::rounds]) for start in range(rounds)]
        ours, theirs = map(statistics.median, zip(*times, strict=True))
        print(
            f"{name:15} casi {1e3 * ours:7.2f} ms  baseline {1e3 * theirs:7.1f} ms  "
            f"{theirs / ours:5.1f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
