import itertools

import numpy as np
import pytest
import shapiq
from numpy.testing import assert_allclose

from casi.audit import games


def random_tables(actions):
    tables = np.random.default_rng(actions).normal(size=(3, 2**actions))
    tables[:, 0] = 0
    return tables


@pytest.mark.parametrize("actions", [2, 3, 5, 8])
def test_interactions_and_mean_marginals_agree_with_shapiq(actions):
    tables = random_tables(actions)
    marginals = games.marginals_by_size(tables)
    for row, table in enumerate(tables):
        theirs = shapiq.ExactComputer(
            n_players=actions, game=lambda sets, table=table: table[sets @ 2 ** np.arange(actions)]
        )("SII", order=2)
        for i, j in itertools.combinations(range(actions), 2):
            ours = games.interaction_index(tables, i, j)[row]
            assert ours == pytest.approx(theirs[i, j], abs=1e-12)
        assert_allclose(marginals[row].mean(axis=0), [theirs[(i,)] for i in range(actions)])


def test_marginals_by_size_match_their_definition():
    tables = random_tables(4)
    for size, i in itertools.product(range(4), repeat=2):
        joined = [mask for mask in range(16) if mask.bit_count() == size and not mask >> i & 1]
        expected = np.mean([tables[:, mask | 1 << i] - tables[:, mask] for mask in joined], axis=0)
        assert_allclose(games.marginals_by_size(tables)[:, size, i], expected)


def test_interaction_share_is_what_least_squares_leaves():
    tables, design = random_tables(4), np.c_[np.ones(16), games.members(4)]
    residuals = np.linalg.lstsq(design, tables.T, rcond=None)[1]
    assert_allclose(games.interaction_share(tables, 1e-9), residuals / 16 / tables.var(axis=1))


def test_interaction_share_of_additive_and_constant_games():
    tables = np.array([games.members(3) @ [0.1, 0.2, -0.7], np.zeros(8)])
    assert_allclose(games.interaction_share(tables, 1e-9), [0, np.nan])
