import math

import numpy as np
import pytest
from scipy import stats

from casi.audit.bootstrap import mean_interval, median_interval, ratio_interval


def test_mean_agrees_with_scipy():
    values = np.random.default_rng(0).gamma(2.0, size=200)
    theirs = stats.bootstrap((values,), np.mean, method="percentile", random_state=1)
    ours = mean_interval(values)
    assert ours.estimate == pytest.approx(values.mean())
    assert (ours.low, ours.high) == pytest.approx(theirs.confidence_interval, abs=0.03)


def test_median_is_that_of_resampling_whole_groups():
    rng = np.random.default_rng(0)
    members = [rng.normal(size=size) for size in rng.integers(0, 5, size=15)]
    draw = np.random.default_rng(0).integers
    medians = [
        np.median(np.concatenate([members[i] for i in draw(15, size=15)])) for _ in range(1000)
    ]
    groups = np.repeat(range(15), list(map(len, members)))
    ours = median_interval(np.concatenate(members), groups, 15)
    assert ours.estimate == np.median(np.concatenate(members))
    assert (ours.low, ours.high) == pytest.approx(np.percentile(medians, [2.5, 97.5]))


def test_copies_within_a_group_do_not_narrow_the_interval():
    values = np.random.default_rng(0).normal(size=20)
    copied = median_interval(values.repeat(50), np.arange(20).repeat(50), 20)
    assert copied == median_interval(values, range(20), 20)


def test_undefined_groups_are_counted_and_are_not_zeros():
    interval = mean_interval([2.0, np.nan, 4.0, np.nan])
    assert (interval.estimate, interval.low, interval.high) == (3, 2, 4)
    assert (interval.groups, interval.undefined_groups) == (2, 2)
    assert median_interval([np.nan, 5.0, 7.0], [0, 1, 1], 3).undefined_groups == 2


def test_one_group_gives_no_interval_and_none_gives_no_estimate():
    one = ratio_interval([3, 0], [4, 0])
    assert one.estimate == 0.75
    assert math.isnan(one.low)
    assert math.isnan(mean_interval([]).estimate)
    assert math.isnan(median_interval([np.nan], [0], 1).estimate)


def test_many_groups_get_the_interval_of_the_normal_approximation():
    values = np.sort(np.random.default_rng(0).normal(size=20_000))
    mean, median = mean_interval(values), median_interval(values, range(20_000), 20_000)
    assert (mean.estimate, median.estimate) == pytest.approx((values.mean(), np.median(values)))
    assert mean.groups == median.groups == 20_000
    width = 2 * 1.96 / math.sqrt(20_000)
    assert mean.high - mean.low == pytest.approx(width, rel=0.15)
    assert median.high - median.low == pytest.approx(width * math.sqrt(math.pi / 2), rel=0.3)
