import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from casi.credit.advantages import centre, project

rows = st.lists(st.floats(-20, 20) | st.sampled_from([-1.0, 0.0, 1.0]), min_size=1, max_size=64)
kappas = st.floats(0.01, 30) | st.sampled_from([1e-30, 1.0, 1e300])


@given(rows, kappas)
def test_the_projection_meets_its_optimality_conditions(row, kappa):
    (u,) = centre(np.array([row]))
    (z,) = project(u[None], kappa)
    assert z.sum() == pytest.approx(0, abs=1e-12)
    assert np.abs(z).max() <= kappa
    # No move of mass from one offset to another that the bounds allow comes any closer to u.
    wanted = u - z
    can_rise, can_fall = z < kappa - 1e-12, z > 1e-12 - kappa
    assert wanted[can_rise].max(initial=-np.inf) <= wanted[can_fall].min(initial=np.inf) + 1e-12


@pytest.mark.parametrize("seed", range(5))
def test_the_projection_matches_a_general_solver(seed):
    (u,) = centre(np.random.default_rng(seed).exponential(size=(1, 7)) ** 2)
    solved = minimize(
        lambda z: ((z - u) ** 2).sum(),
        np.zeros(7),
        bounds=[(-0.8, 0.8)] * 7,
        constraints={"type": "eq", "fun": np.sum},
        tol=1e-12,
    )
    assert project(u[None], 0.8)[0] == pytest.approx(solved.x, abs=1e-5)


def test_what_one_offset_loses_to_the_bound_the_others_share():
    assert project(np.array([[3.0, -1, -1, -1]]), 1)[0] == pytest.approx(
        [1, -1 / 3, -1 / 3, -1 / 3]
    )


def test_a_whole_group_of_peers_at_the_limits_is_projected():
    (u,) = centre(np.random.default_rng(0).exponential(size=(1, 1024 * 64)))
    (z,) = project(u[None], 1.0)
    assert z.sum() == pytest.approx(0, abs=1e-8)
    assert np.ptp((u - z)[np.abs(z) < 1]) < 1e-12
