import itertools
import math

import numpy as np
import pytest

from casi.context.facets import Facets
from casi.context.schedulers import SCHEDULERS, Ascp, Mmr, Rotation


def random_facets(rng, passages, facets=4):
    coverage = rng.random((passages, facets)) * (rng.random((passages, facets)) < 0.5)
    return Facets(np.eye(passages), rng.random(passages), coverage, rng.dirichlet([1] * facets))


def objective(chosen, k, facets, u, n):
    """The paper's F, term by term."""
    covered = sum(
        pi * 0.3 ** n[z] * (1 - math.prod(1 - 0.3 ** u[d] * facets.coverage[d, z] for d in chosen))
        for z, pi in enumerate(facets.importance)
    )
    return covered + 0.25 * sum(facets.relevance[d] / (k * (1 + u[d])) for d in chosen)


def three_topics():
    """Passages 0 to 2 share a topic, as do 3 to 5 and 6 to 8. All but the last are relevant."""
    passages = np.repeat(np.eye(4)[:3], 3, axis=0)
    passages[:, 3] = [1.02, 1.01, 1.0] * 2 + [1.02, 1.01, 0.5]
    return Facets.from_embeddings([0, 0, 0, 1], passages)


@pytest.mark.parametrize("seed", range(40))
def test_greedy_follows_the_objective_and_nears_its_optimum(seed):
    rng = np.random.default_rng(seed)
    facets, k = random_facets(rng, 9), int(rng.integers(1, 5))
    scheduler = Ascp(facets)
    for _ in range(3):
        terms = k, facets, scheduler.passage_use, scheduler.facet_use
        chosen = scheduler.choose(k)
        for i in range(k):
            others = set(range(9)) - set(chosen[:i])
            best = max(objective([*chosen[:i], d], *terms) for d in others)
            assert objective(chosen[: i + 1], *terms) == pytest.approx(best, abs=1e-12)
        optimum = max(objective(each, *terms) for each in itertools.combinations(range(9), k))
        assert objective(chosen, *terms) >= (1 - 1 / math.e) * optimum
        scheduler.observe(chosen, rng.dirichlet([0.5] * k))


def test_ascp_covers_each_topic_and_replaces_only_what_was_used():
    scheduler = Ascp(three_topics())
    first = sorted(scheduler.choose(3))
    assert first == [0, 3, 6]
    scheduler.observe(first, np.array([0.0, 0.0, 0.0]))
    assert sorted(scheduler.choose(3)) == first
    scheduler.observe(first, np.array([0.9, 0.1, 0.0]))
    assert scheduler.passage_use.tolist() == [1] + [0] * 8
    assert sorted(scheduler.choose(3)) == [1, 3, 6]


def test_ascp_turns_to_another_facet_once_one_is_used():
    scheduler = Ascp(three_topics())
    topics = []
    for _ in range(3):
        chosen = scheduler.choose(1)
        scheduler.observe(chosen, np.ones(1))
        topics.append(chosen[0] // 3)
    assert sorted(topics) == [0, 1, 2]


def test_rotation_wraps_around():
    scheduler, offered = Rotation(5), []
    for _ in range(3):
        offered.append(scheduler.choose(2))
        scheduler.observe(offered[-1], np.zeros(2))
    assert offered == [[0, 1], [2, 3], [4, 0]]


def test_mmr_avoids_what_is_like_this_round_or_an_earlier_one():
    embeddings = np.array([[1.0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]])
    scheduler = Mmr(Facets(embeddings, np.array([1, 0.9, 0.5, 0.2]), np.ones((4, 1)), np.ones(1)))
    assert scheduler.choose(2) == [0, 2]
    scheduler.observe([0, 2], np.zeros(2))
    assert scheduler.choose(2) == [3, 0]


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(
    "passages",
    [[[1, 2]], [[1, 2]] * 5, [[0, 0]] * 3, [[1, 0], [-1, 0]], [[1, 0], [1, 0], [0, 1], [0, 1]]],
    ids=["one", "identical", "zero", "opposite", "pairs"],
)
def test_degenerate_pools_still_give_k_distinct_passages(name, passages):
    facets = Facets.from_embeddings([1, 0], passages)
    for term in facets.relevance, facets.coverage, facets.importance:
        assert ((term >= 0) & (term <= 1)).all()
    scheduler = SCHEDULERS[name](len(passages), lambda: facets)
    for k in range(1, len(passages) + 1):
        chosen = scheduler.choose(k)
        assert len(set(chosen) & set(range(len(passages)))) == k
        scheduler.observe(chosen, np.full(k, 1 / k))
