import pytest

from tests.server.evaluators.bench import Bench


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)
