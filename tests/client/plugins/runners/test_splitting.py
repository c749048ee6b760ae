import functools

import numpy as np
import pytest

from casi.plugins import messages, packed
from casi.plugins.runners.splitting import split
from tests.client.plugins.runners.harness import random_pools, random_table, spelled_out


@pytest.mark.parametrize("seed", range(20))
def test_the_requests_hold_the_same_calls_and_keep_the_limit(seed):
    random = np.random.default_rng(seed)
    if seed % 2:
        batch = [random_pools(random, text_length=60) for _ in range(15)]
    else:
        batch = [random_table(random, 200, text_length=60) for _ in range(15)]
    limit = 7000  # room for any one pool
    for encode in messages.write_calls, functools.partial(packed.write_calls, version="1"):
        parts, requests = zip(*split(batch, encode, limit), strict=True)
        assert [call for part in parts for call in spelled_out(part)] == spelled_out(batch)
        assert list(requests) == list(map(encode, parts))
        assert len(requests) > 1
        assert max(map(len, requests)) <= limit
