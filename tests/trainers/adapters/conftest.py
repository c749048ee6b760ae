import pytest

import casi


@pytest.fixture(scope="session")
def client():
    with casi.Client.local() as client:
        yield client
