"""Short forms of the runs in docs/measurements.md. They check outcomes, and not times."""

import sys

import pytest

import casi
from harness import overload, sabotage, soak, workload
from harness.servers import CasiServer
from tests.faults import fuzz, limits


def test_no_group_is_lost_repeated_or_changed_by_faults():
    chosen = ["SIGKILL replica 1", "SIGTERM replica 2", "SIGKILL Redis", "flush Redis"]
    results, stalls = sabotage.disturbed_run(500, chosen, flags=[])
    assert stalls.keys() >= set(chosen)
    assert results == sabotage.undisturbed_run(len(results), flags=[])


def test_sixty_four_streams_get_their_own_results(server):
    outcomes, _ = soak.soak(server, seconds=1, rate=500, shape=workload.SMALL)
    assert outcomes.keys() == {"ok"}


def test_overload_slows_the_senders_and_leaves_memory_bounded():
    with CasiServer("--max-bytes-in-flight", 2**24) as server:
        idle = workload.megabytes(server.process)
        load = overload.offer(server, rate=1e9, seconds=3, streams=8)
    assert sum(load.served_by_stream) > 0
    assert load.errors == 0
    assert load.peak_megabytes < idle + 300


def test_fuzzed_requests_get_a_finite_result_or_a_refusal(server):
    verdicts, first_seeds = fuzz.fuzz(server, range(1000))
    assert verdicts.keys() <= fuzz.ACCEPTABLE, first_seeds
    assert min(verdicts["result"], verdicts["invalid"]) > 200


@pytest.fixture(scope="module")
def capped():
    if sys.platform != "linux":
        pytest.skip("capping a running process needs prlimit")
    with CasiServer() as server:
        limits.cap_memory(server)
        yield server


@pytest.mark.parametrize("case", limits.CASES)
def test_input_past_a_limit_is_refused_under_a_memory_cap(capped, case):
    with workload.channel(capped) as channel, casi.Client(capped.address) as client:
        assert limits.refusal(channel, limits.CASES[case]())
        assert client.assign(workload.group(0)).id == "0"
