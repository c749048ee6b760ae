import itertools

import pytest

import casi
from casi.check.noise import check_noise, most_noise_calls
from casi.check.samples import made_up_groups
from tests.client.check import plugins

GROUPS = [entry.content for entry in itertools.islice(made_up_groups(0), 8)]


class RandomWithContext(plugins.Random):
    uses_context = True


@pytest.mark.parametrize(
    ("plugin", "is_random"),
    [
        ({"evaluator": plugins.Totals}, False),
        ({"evaluator": plugins.Random}, True),
        ({"evaluator": RandomWithContext}, True),
        ({"scorer": plugins.RandomScorer}, True),
    ],
)
def test_a_random_evaluator_is_remarked_on_although_it_is_cached(plugin, is_random):
    with casi.Client.local(backend="pr_rerun", **plugin) as client:
        for group in GROUPS:
            client.values(group)
        most, paid = most_noise_calls(client, GROUPS), client.evaluator_calls
        remark = check_noise(client, GROUPS)
        assert 0 < client.evaluator_calls - paid <= most
        assert check_noise(client, GROUPS) == remark
    assert ("looks random" in (remark or "")) == is_random
