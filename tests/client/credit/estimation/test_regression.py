import numpy as np
import pytest

from casi.credit.estimation.regression import PairRegression
from casi.credit.estimation.sampling import draw_pairs
from tests.client.credit.estimation.games import shapley


@pytest.mark.parametrize("actions", [2, 3, 4, 7, 8])
def test_every_pair_gives_the_shapley_value_of_any_game(actions):
    rng = np.random.default_rng(actions)
    values = rng.normal(size=2**actions)
    pairs = draw_pairs(actions, 2**actions, rng)
    masks = pairs @ (1 << np.arange(actions))
    gaps = values[masks] - values[2**actions - 1 - masks]
    regression = PairRegression(pairs)
    credits = values[-1] / actions + regression.weights @ gaps
    np.testing.assert_allclose(credits, shapley(actions, values.__getitem__), atol=1e-13)
    assert not regression.influences(gaps).any()


def test_influences_measure_the_error_of_a_sample():
    rng = np.random.default_rng(0)
    teams = np.array([rng.permutation(24) < rng.integers(1, 7) for _ in range(100)])
    truth = (teams / teams.sum(axis=1, keepdims=True)).sum(axis=0)

    def teams_held(members):
        return (~members @ teams.T == 0).sum(axis=1).astype(float)

    scores = []
    for _ in range(20):
        pairs = draw_pairs(24, 1000, rng)
        regression, gaps = PairRegression(pairs), teams_held(pairs) - teams_held(~pairs)
        misses = len(teams) / 24 + regression.weights @ gaps - truth
        scores.append(misses / np.linalg.norm(regression.influences(gaps), axis=1))
    assert np.sqrt(np.mean(np.square(scores))) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("actions", [6, 14, 64])
def test_a_sample_holds_no_subset_twice(actions):
    pairs = draw_pairs(actions, 2048, np.random.default_rng(0))
    assert len({bytes(row) for row in (*pairs, *~pairs)}) == 2 * len(pairs)
