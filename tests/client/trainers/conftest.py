import pytest

import casi


@pytest.fixture
def client(server):
    with casi.Client(server.address) as client:
        yield client
