import pytest

from tests.server.calls.asking import Asking


@pytest.fixture
def bench(tmp_path):
    return Asking(tmp_path)
