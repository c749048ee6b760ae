import pytest

from casi import InvalidInputError
from casi.check.samples import made_up_groups, sample_calls
from casi.check.subject import open_subject
from casi.check.trials import run_trials
from casi.transport.credentials import Credentials
from tests.client.check import plugins


@pytest.fixture(scope="module")
def pools():
    return sample_calls(lambda _: made_up_groups(depth=3), 24, [])


@pytest.fixture(scope="module")
def candidates():
    return sample_calls(lambda _: made_up_groups(depth=0), 24, ["value"])


def check(name, calls, timeout=60, **settings):
    with open_subject(f"{plugins.__file__}:{name}", settings, Credentials(), timeout) as subject:
        return run_trials(subject, calls)


def details(report):
    return {finding.promise: f"{finding.status}: {finding.detail}" for finding in report.findings}


def test_the_sample_spans_groups(pools, candidates):
    for calls in pools, candidates:
        assert len(calls) == 24
        assert len({pool.context["answer"] for pool in calls}) > 3
    assert min(len(pool.keys) for pool in pools) > 3


@pytest.mark.parametrize(
    ("name", "backends"), [("Honest", 2), ("Limited", 2), ("Flaky", 2), ("Table", 2), ("Totals", 1)]
)
def test_an_honest_evaluator_passes(name, backends, pools):
    report = check(name, pools)
    assert [finding.status for finding in report.findings] == ["ok"] * 6
    assert report.backends == ["pr_filter", "pr_rerun"][-backends:]
    assert report.seconds_in_a_batch > 0 < report.seconds_alone
    assert report.calls <= 7 * len(pools)


@pytest.mark.parametrize(
    ("name", "promise", "words"),
    [
        ("Random", "deterministic", "--repeats"),
        ("Rounding", "deterministic", "`tolerance`"),
        ("Normalised", "batch", "other calls"),
        ("Positional", "batch", "other calls"),
        ("SumsItsPadding", "batch", "other calls"),
        ("Deeper", "depth", "past the first 3"),
        ("ReadsQuery", "uses_query", "blank"),
        ("ReadsContext", "uses_context", "blank"),
        ("NotANumber", "answers", "returned nan"),
        ("Raises", "answers", "KeyError: 'auction' (plugins.py, line"),
        ("Drifting", "answers", "changed its version"),
    ],
)
def test_each_broken_promise_is_found_and_no_other(name, promise, words, pools):
    report = check(name, pools)
    assert report.broken == [promise]
    assert words in details(report)[promise]


def test_a_declared_tolerance_is_allowed_for(pools):
    assert check("Rounding", pools, tolerance=1e-3).broken == []


def test_a_rate_limit_is_not_waited_for_without_end(pools):
    assert "no tokens left" in details(check("Exhausted", pools))["answers"]
    assert "too large" in details(check("Choosy", pools, timeout=2))["answers"]


def test_scorers(candidates):
    assert check("Scorer", candidates).broken == []
    assert check("RandomScorer", candidates).broken == ["deterministic"]


def test_groups_with_nothing_in_them_are_refused():
    with pytest.raises(InvalidInputError, match="no candidates"):
        sample_calls(lambda _: [], 24, [])
