import pytest
from hypothesis import settings

from harness.servers import CasiServer, RedisServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def server():
    """A server with the default flags, shared by all tests: its cache may be warm."""
    with CasiServer() as server:
        yield server
