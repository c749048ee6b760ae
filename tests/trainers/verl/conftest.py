import os
from unittest import mock

import pytest

os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system, this keeps Ray to loopback
    # Few cores: start no idle workers, and wait for slow ones.
    RAY_enable_worker_prestart="0",
    RAY_prestart_worker_first_driver="0",
    RAY_worker_register_timeout_seconds="600",
)


@pytest.fixture(scope="session")
def cluster():
    """A local Ray."""
    import ray

    with (
        # The API server probes cloud metadata addresses, even with usage statistics off.
        mock.patch("ray._private.node.Node.start_api_server"),
        # Picks the minimal agent. The full one can miss Ray's fixed deadline on a busy machine.
        mock.patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()),
    ):
        ray.init(address="local", num_cpus=8, object_store_memory=2**28, include_dashboard=False)
    yield
    ray.shutdown()


@pytest.fixture(scope="module")
def queue(cluster):
    import transfer_queue as tq

    from tests.trainers.verl import job

    tq.init(job.configuration().transfer_queue)
    yield
    tq.close()
