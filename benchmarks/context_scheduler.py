"""Ascp's greedy choice: how near the optimum it comes, and how long a round takes.

python -m benchmarks.context_scheduler
"""

import itertools
import time

import numpy as np

from casi.context.facets import Facets
from casi.context.schedulers import Ascp
from tests.client.context.test_schedulers import objective, random_facets


def shares_of_the_optimum(rng, cases=300, passages=10):
    for _ in range(cases):
        facets, k = random_facets(rng, passages), int(rng.integers(2, 6))
        scheduler = Ascp(facets)
        for _ in range(rng.integers(4)):
            scheduler.observe(scheduler.choose(k), rng.dirichlet([0.5] * k))
        terms = k, facets, scheduler.passage_use, scheduler.facet_use
        best = max(objective(c, *terms) for c in itertools.combinations(range(passages), k))
        yield objective(scheduler.choose(k), *terms) / best


def round_milliseconds(facets, k, repeats=200):
    started = time.process_time()
    for _ in range(repeats):
        scheduler = Ascp(facets)
        for _ in range(5):
            scheduler.observe(scheduler.choose(k), np.full(k, 1 / k))
    return 1e3 * (time.process_time() - started) / (5 * repeats)


def main():
    rng = np.random.default_rng(0)
    shares = list(shares_of_the_optimum(rng))
    print(f"greedy over optimum: least {min(shares):.3f}, mean {np.mean(shares):.3f}")
    vectors = rng.normal(size=(401, 768))
    started = time.process_time()
    facets = Facets.from_embeddings(vectors[0], vectors[1:])
    print(
        f"facets of 400 passages, once a question: {1e3 * (time.process_time() - started):.0f} ms"
    )
    for k in 5, 24:
        print(f"a round over 400 passages, k = {k}: {round_milliseconds(facets, k):.3f} ms")


if __name__ == "__main__":
    main()
