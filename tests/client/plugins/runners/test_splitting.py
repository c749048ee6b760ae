import numpy as np
import pytest

from casi.plugins import messages, packed
from casi.plugins.runners.splitting import split
from tests.client.plugins.runners.harness import random_pools, random_table, spelled_out


@pytest.mark.parametrize("seed", range(20))
def test_the_requests_hold_the_same_calls_and_keep_the_limit(seed):
    random = np.random.default_rng(seed)
    if seed % 2:
        batch = [random_pools(random, text_length=60) for _ in range(8)]
    else:
        batch = [random_table(random, 200, text_length=60) for _ in range(8)]
    limit = 7000  # room for any one pool
    requests = list(split(batch, limit))
    assert [call for request in requests for call in spelled_out(request)] == spelled_out(batch)
    assert len(requests) > 1
    for request in requests:
        assert len(messages.write_calls(request)) <= limit
        assert len(packed.write_calls(request, "1")) <= limit
